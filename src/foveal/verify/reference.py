"""The same checkpoint in transformers: float32, on the CPU, and with no remote code."""

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.image_processing_backends import TorchvisionBackend

from foveal.core.units import Pixels
from foveal.engine.startup import given_template
from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint
from foveal.media.sources import MediaAccess
from foveal.media.video import open_video
from foveal.models.generic.architecture import config_of
from foveal.models.generic.processor import OF_THE_TEXT, GenericProcessor
from foveal.models.generic.tower import planes_of
from foveal.options.engine import EngineConfig
from foveal.prompt.processor import Clip, Processor
from foveal.verify.trace import Decoded, Trace

_hf: Any = transformers  # its automatic classes are untyped
_LEVELS = {"do_rescale": True, "rescale_factor": 1.0, "do_normalize": False}  # pixels stay 0..255, as floats
_PIXEL_KEYS = ("pixel_values", "pixel_values_images", "pixel_values_videos")


class Outputs(NamedTuple):
    features: list[Tensor]  # for each unit, [rows, planes * width]
    logits: Tensor


class Reference:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, ours: Processor) -> None:
        """Loads no weights."""
        self._folder, self._ours = checkpoint.folder, ours
        self._auto = _hf.AutoModelForImageTextToText if ours.markers else _hf.AutoModelForCausalLM
        self._config = _config_of(checkpoint, bool(ours.markers))
        vocabulary = checkpoint.vocabulary
        self._processor = self._tokenizer = _hf.AutoTokenizer.from_pretrained(
            vocabulary.folder, trust_remote_code=False
        )
        if ours.markers:
            source = checkpoint.processor_source or checkpoint
            self._processor = _hf.AutoProcessor.from_pretrained(source.folder, trust_remote_code=False)
        self._template = given_template(config.chat_template)
        if ours.markers and vocabulary is not checkpoint:
            self._processor.tokenizer = self._tokenizer
            self._template = self._template or self._tokenizer.chat_template
        # The other options choose frames, which has been done by the time that transformers sees them.
        given = config.mm_processor_kwargs or {}
        self._options = {name: given[name] for name in ours.options if given.get(name) is not None}
        self._levels: Mapping[str, Any] = _LEVELS
        if isinstance(ours, GenericProcessor):  # whose units hold pixels as transformers normalised them
            self._options, self._levels = ours.image_options.checked(self._options), {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template or self._processor.chat_template)

    def spelled(self, token_id: int) -> str:
        return repr(self._tokenizer.decode([token_id]))

    def takes_our_size(self, source: Decoded) -> bool:
        """Whether foveal sized a video by a rule that transformers lacks, such as Qwen's for files."""
        if source.clip is None:
            return False
        known = self._processor.video_processor.valid_kwargs.__annotations__
        options = {name: value for name, value in self._options.items() if name in known}
        handed_over = open_video(source.frames, MediaAccess(limits=source.clip.video.limits))
        plain = replace(source.clip, video=handed_over, windowed=False, thinned_from=None)
        return self._ours.plan_video(plain, options).size != source.size

    def inputs(self, trace: Trace) -> Mapping[str, Any]:
        """What transformers makes of the case by itself, with pixels as levels."""
        if not self.has_chat_template:
            return dict(self._tokenizer(trace.case.text, return_tensors="pt"))
        text = trace.case.text
        content: Any = text if self._processor is self._tokenizer else [{"type": "text", "text": text}]
        settings: dict[str, Any] = {}
        if source := trace.source:
            options, frames = {**copy.deepcopy(self._options), **self._levels}, _channels_first(source.frames)
            if self.takes_our_size(source):
                resizer, (width, height) = self._processor.video_processor, source.size
                size = _hf.image_utils.SizeDict(height=height, width=width)
                frames = TorchvisionBackend.resize(resizer, frames, size, resizer.resample)
                options["do_resize"] = False
            if source.clip:
                options |= {"video_metadata": [[_metadata(source.clip)]], "do_sample_frames": False}
            kind = "video" if source.clip else "image"
            content.insert(0, {"type": kind, kind: frames if source.clip else frames[0]})
            settings["processor_kwargs"] = options
        chat = partial(
            self._processor.apply_chat_template,
            [{"role": "user", "content": content}],
            chat_template=self._template,
            add_generation_prompt=True,
        )
        try:
            return dict(chat(tokenize=True, return_dict=True, return_tensors="pt", **settings))
        except ValueError:
            if not isinstance(self._ours, GenericProcessor):
                raise
        # Some processors take neither text alone, nor images as their own chat helper nests them.
        if not source:
            return dict(self._tokenizer(chat(tokenize=False), return_tensors="pt"))
        return dict(
            self._processor(text=chat(tokenize=False), images=frames[0], return_tensors="pt", **options)
        )

    def packed(self, trace: Trace, *, as_levels: bool) -> Mapping[str, Any]:
        """foveal's resized pixels in the layout that transformers' model reads."""
        if trace.source is None:
            return {}
        if arrays := trace.prompt.units[0].arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays if name not in OF_THE_TEXT}
        units = [span.unit.pixels for span in trace.prompt.spans]
        options = {"do_resize": False, "return_tensors": "pt", **(_LEVELS if as_levels else {})}
        if "max_soft_tokens" in self._options:  # which sets the padding
            options["max_soft_tokens"] = self._options["max_soft_tokens"]
        if hasattr(self._processor.image_processor, "reshape_by_patch"):
            return self._packed_slices(units, options, is_video=bool(trace.source.clip))
        if trace.source.clip:
            frames = _channels_first([frame for unit in units for frame in unit])
            return dict(self._processor.video_processor(videos=[frames], do_sample_frames=False, **options))
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            options["do_image_splitting"] = False
        return dict(
            self._processor.image_processor([[_channels_first(unit)[0] for unit in units]], **options)
        )

    def _packed_slices(
        self, units: Sequence[Pixels], options: Mapping[str, Any], *, is_video: bool
    ) -> Mapping[str, Any]:
        """An image processor that packs slices always resizes them, but its video processor does not."""
        slices = [_channels_first(unit) for unit in units]
        packed = self._processor.video_processor(videos=slices, do_sample_frames=False, **options)
        suffix = "_videos" if is_video else ""
        return {name + suffix: packed[f"{name}_videos"] for name in ("pixel_values", "target_sizes")}

    def load_model(self) -> Any:
        if not sys.stderr.isatty():
            _hf.logging.disable_progress_bar()
        return self._auto.from_pretrained(
            self._folder,
            config=self._config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_safetensors=True,
        ).eval()

    @torch.no_grad()
    def outputs(self, model: Any, trace: Trace, inputs: Mapping[str, Any]) -> Outputs:
        """On foveal's ids and pixels, so that a fault in either is not counted again."""
        ids = torch.tensor([[*trace.prompt.token_ids, *trace.answer[:-1]]])
        arguments = {**inputs, **self.packed(trace, as_levels=False)}
        arguments |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "downsample_mode" in self._options:
            arguments["downsample_mode"] = self._options["downsample_mode"]
        for name in arguments.keys() & {"mm_token_type_ids", "token_type_ids"}:
            arguments[name] = self._token_types(ids)
        # Towers are called in many ways, but all of them end in the text decoder's arguments.
        seen: dict[str, Any] = {}
        with model.get_decoder().register_forward_pre_hook(
            lambda *call: seen.update(call[2]), with_kwargs=True
        ):
            logits = model(**arguments, use_cache=False, logits_to_keep=len(trace.answer)).logits[0]
        logits = logits[-len(trace.answer) :]  # some models give every row all the same
        spans, units = trace.prompt.spans, trace.prompt.units
        if not spans:
            return Outputs([], logits)
        embeddings = torch.cat([seen["inputs_embeds"][0, span.start : span.end] for span in spans])
        planes = planes_of(embeddings, seen, model.config.get_text_config())
        return Outputs(list(torch.split(planes, [unit.rows for unit in units])), logits)

    def _token_types(self, ids: Tensor) -> Tensor:
        if not self._ours.markers:
            return torch.zeros_like(ids)
        return torch.tensor(self._processor.create_mm_token_type_ids(ids))


def pixels_in(inputs: Mapping[str, Any]) -> Tensor:
    pixels: Tensor = next(inputs[key] for key in _PIXEL_KEYS if key in inputs)
    return pixels.float()


def _config_of(checkpoint: Checkpoint, has_media: bool) -> Any:
    models = _hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if has_media else _hf.MODEL_FOR_CAUSAL_LM_MAPPING
    if (config := config_of(checkpoint, models)) is None:
        raise CheckpointError(
            f"{checkpoint.name} cannot be verified: transformers {_hf.__version__} has no implementation of "
            f"{' or '.join(checkpoint.config['architectures'])} to compare with, "
            "and remote code is never run."
        )
    return config


def _metadata(clip: Clip) -> dict[str, Any]:
    """transformers takes a time to be index / fps, and the rate to be fps times the share of frames taken."""
    fps = clip.video.fps or clip.rate
    total = len(clip.times) * fps / clip.rate if clip.windowed else clip.video.source_frame_count
    indices = [round(moment * fps, 6) for moment in clip.times]
    return {"fps": fps, "duration": clip.duration, "frames_indices": indices, "total_num_frames": total}


def _channels_first(frames: Any) -> Tensor:
    """[frames, 3, height, width]. Left to guess, transformers misreads a picture that is 3 pixels tall."""
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
