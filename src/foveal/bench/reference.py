"""transformers as an engine under test: in float32 on a CPU, and in bfloat16 on a GPU."""

import io
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from foveal.bench.workloads import Question, Timing
from foveal.errors import ConfigError
from foveal.loader.entry import find_files
from foveal.loader.gguf.files import GgufFiles
from foveal.ops.selection import resolved_device
from foveal.options.engine import EngineConfig


class _Clock:
    """A streamer, which hears of the prompt and then of each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        try:
            import transformers
        except ImportError as error:
            raise ConfigError('--transformers needs the extra "verify" of foveal.') from error
        if isinstance(find_files(EngineConfig.from_options(model, options)), GgufFiles):
            raise ConfigError("--transformers does not take a GGUF model. Time its original.")
        library: Any = transformers
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        source = {"pretrained_model_name_or_path": model, "revision": options.get("revision")}
        source["trust_remote_code"] = False
        self._sees = hasattr(library.AutoConfig.from_pretrained(**source), "vision_config")
        kind = library.AutoModelForImageTextToText if self._sees else library.AutoModelForCausalLM
        device = resolved_device(options.get("device") or "auto")
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self._model = kind.from_pretrained(**source, dtype=dtype).to(device)
        self._processor = (library.AutoProcessor if self._sees else library.AutoTokenizer).from_pretrained(
            **source
        )
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        self._pad_id = tokenizer.pad_token_id
        self._media_options = options.get("mm_processor_kwargs") or {}

    def ask(self, questions: Sequence[Question]) -> Timing:
        start, clock, tokens = time.perf_counter(), _Clock(), questions[0].tokens
        inputs = self._inputs(questions).to(self._model.device)
        limits = {"max_new_tokens": tokens, "min_new_tokens": 1 if questions[0].may_end else tokens}
        ids = self._model.generate(
            **inputs, **limits, do_sample=False, use_cache=True, streamer=clock, pad_token_id=self._pad_id
        )
        made = int((ids[:, inputs["input_ids"].shape[1] :] != self._pad_id).sum())
        prompt_tokens = int(inputs["attention_mask"][0].sum())
        return Timing(clock.times[1] - start, clock.times[-1] - start, prompt_tokens, tokens=made)

    def _inputs(self, questions: Sequence[Question]) -> Any:
        """Only the first question has media."""
        media: dict[str, Any] = {}
        parts, (image, frames) = [], (questions[0].image, questions[0].frames)
        if image:
            parts, media = [{"type": "image"}], {"images": [[_decoded(image)]], **self._media_options}
        elif frames:
            count = len(frames)
            timing: dict[str, Any] = {"fps": 1, "duration": count, "total_num_frames": count}
            timing["frames_indices"] = list(range(count))
            parts = [{"type": "video"}]
            media = {"videos": [[np.stack(list(map(_decoded, frames)))]], "video_metadata": [[timing]]}
            media |= {"do_sample_frames": False, **self._media_options}
        contents = [[*parts, {"type": "text", "text": q.text}] if self._sees else q.text for q in questions]
        conversations = [[{"role": "user", "content": content}] for content in contents]
        texts = self._processor.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False)
        return self._processor(
            text=texts, **media, padding=True, add_special_tokens=False, return_tensors="pt"
        )


def _decoded(data: bytes) -> Any:
    return PIL.Image.open(io.BytesIO(data)).convert("RGB")
