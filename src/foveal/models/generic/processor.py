"""Plans an image by running transformers' processor on a picture of its size that has no pixels."""

import inspect
import json
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.core.units import Arrays, Positions
from foveal.errors import CheckpointError, MediaError, RequestError
from foveal.media.image import Image
from foveal.models.generic.architecture import blaming, quietly
from foveal.models.generic.options import FOR_THE_MODEL, ImageOptions
from foveal.prompt.processor import MediaPlan, Options, Placed, Processor, Slot

_SAMPLE_SIZE = (112, 84)  # of the picture with which a processor or a tower is tried
_AXES = 3
_MOST_STRETCH = 200  # some processors enlarge the short side first, and the long one with it
_PATCH_VALUES = 3 * 16 * 16  # to weigh an image against the scheduler's budget of patches
OF_THE_TEXT = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True)
class _Run(Slot):
    grids: Mapping[str, Tensor] = field(default_factory=dict)  # what the model's positions depend on


class _Processed(NamedTuple):
    expansions: list[str]  # of each marker
    tensors: dict[str, Tensor]


class _Outline(NamedTuple):
    """All that follows from an image's size."""

    expansion: str
    size: tuple[int, int]
    values: int
    grids: Mapping[str, Tensor]


class GenericProcessor(Processor):
    """An image is one unit. It is processed alone, whatever other images its prompt has."""

    def __init__(self, theirs: Any, skeleton: Any) -> None:
        self._theirs, tokenizer, config = theirs, theirs.tokenizer, skeleton.config
        self._marker: str = getattr(theirs, "image_placeholder_token", "") or getattr(
            theirs, "image_token", ""
        )
        if not self._marker:
            raise CheckpointError(f"{type(theirs).__name__} has no token that marks an image in a prompt.")
        owners = (model for model in (skeleton.base_model, skeleton) if hasattr(model, "get_rope_index"))
        self._rope_index = next((model.get_rope_index for model in owners), None)
        self._rope_inputs = inspect.signature(self._rope_index).parameters if self._rope_index else {}
        self.image_options = ImageOptions(theirs)
        self._outline = lru_cache(maxsize=256)(self._outline_of)

        with blaming(f"process an image with {type(theirs).__name__}"):
            blank, cheap = _blank(*_SAMPLE_SIZE), self.image_options.low_detail
            self.sample = self._process([blank], cheap)
            self.preamble, self.adds_special_tokens = self._framing()
            self._number_at = self._place_of_number(*self._process([blank, blank], cheap).expansions)
            with quietly():  # It warns once that it would resize otherwise on the meta device.
                self._outline(*_SAMPLE_SIZE, "{}")
        added = [token for token in tokenizer.get_added_vocab() if token in self.sample.expansions[0]]
        # A tower with indicator tokens gives rows for all the tokens that frame an image.
        has_indicators = hasattr(getattr(config, "vision_config", None), "num_visual_indicator_tokens")
        pads = [tokenizer.convert_ids_to_tokens(config.image_token_id)]
        if has_indicators:
            pads += (
                tokenizer.convert_ids_to_tokens(getattr(config, "visual_indicator_token_ids", [])) or added
            )
        if pads[0] not in added:
            raise CheckpointError(
                f"image_token_id stands for {pads[0]!r}, which the processor does not write."
            )
        self.pad_ids = torch.tensor(tokenizer.convert_tokens_to_ids(pads))
        self._pad = re.compile(f"({'|'.join(map(re.escape, pads))})")
        self.tokenizer_source = tokenizer.backend_tokenizer.to_str()
        self.chat_adds_special_tokens = self.adds_special_tokens
        vars(self).update(  # which other families know by their class
            markers={"image": [self._marker]},
            control_tokens=[*{*added, *pads}],
            options=self.image_options.names,
            costly_options=self.image_options.names,
            size_hint=self.image_options.hint,
            low_detail=self.image_options.low_detail,
        )

    @property
    def has_own_positions(self) -> bool:
        return self._rope_index is not None

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        if max(image.width, image.height) > _MOST_STRETCH * min(image.width, image.height):
            raise MediaError(f"its aspect ratio, {image.width}:{image.height}, is beyond {_MOST_STRETCH}:1")
        settings = self.image_options.checked(options)
        recipe = json.dumps(settings, sort_keys=True)
        outline = self._outline(image.width, image.height, recipe)

        def cut() -> Iterator[Arrays]:
            processed = self._process([torch.from_numpy(image.decode()).permute(2, 0, 1)], settings)
            if processed.expansions != [outline.expansion]:
                raise MediaError("its tokens depend on its pixels, so its prompt cannot be planned")
            yield {name: tensor.contiguous().numpy() for name, tensor in processed.tensors.items()}

        text, cost = outline.expansion, max(1, outline.values // _PATCH_VALUES)
        if (at := self._number_at) is not None:
            text = f"{text[:at]}{int(text[at]) + ordinal}{text[at + 1 :]}"
        pieces: list[str | Slot] = []
        for piece, run in groupby(filter(None, self._pad.split(text))):
            count = len(list(run))
            if self._pad.fullmatch(piece):
                pieces.append(_Run(piece, (1, count), cost, grids=outline.grids))
                cost = 0
            else:
                pieces.append(piece * count)
        return MediaPlan(pieces, outline.size, cut, recipe, is_one_unit=True, unit_bytes=4 * outline.values)

    def prompt_positions(self, token_ids: Sequence[int], items: Sequence[Sequence[Placed]]) -> Positions:
        grids = [item[0].slot.grids for item in items if item and isinstance(item[0].slot, _Run)]
        if not (self._rope_index and grids):
            return self.positions(len(token_ids), items).repeat(_AXES, axis=0)
        ids = torch.tensor([token_ids])
        inputs = {name: torch.cat([each[name] for each in grids]) for name in grids[0]}
        if "mm_token_type_ids" in self._rope_inputs:
            inputs["mm_token_type_ids"] = torch.tensor(self._theirs.create_mm_token_type_ids(ids))
        try:
            positions, _ = self._rope_index(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs)
            return np.array(positions.reshape(_AXES, len(token_ids)).numpy(), np.int64)
        except Exception as error:  # such as for a raw prompt that lacks the tokens around an image
            raise RequestError(
                f"transformers finds no positions for this prompt: {error!r}", "prompt"
            ) from error

    def _process(self, images: Sequence[Tensor], settings: Options) -> _Processed:
        outputs = dict(
            self._theirs(
                text=[" ".join([self._marker] * len(images))],
                images=list(images),
                input_data_format="channels_first",  # or a picture that is 3 pixels wide would be misread
                return_tensors="pt",
                return_text_replacement_offsets=True,
                **settings,
            )
        )
        if not (replaced := outputs.pop("text_replacement_offsets", None)):
            raise CheckpointError(
                f"{type(self._theirs).__name__} does not tell what replaces an image's marker."
            )
        for name in FOR_THE_MODEL:
            if settings.get(name, getattr(self._theirs, name, False)):
                outputs[name] = True
        tensors = {name: torch.as_tensor(value) for name, value in outputs.items()}
        return _Processed([each["replacement"] for each in replaced[0]], tensors)

    def _outline_of(self, width: int, height: int, recipe: str) -> _Outline:
        """Most processors run on the meta device, where a picture of any size costs nothing."""
        outline = None
        with suppress(Exception):
            outline = self._outline_from(_blank(width, height, "meta"), json.loads(recipe))
        try:
            return outline or self._outline_from(_blank(width, height), json.loads(recipe))
        except Exception as error:
            raise MediaError(f"transformers' processor refuses {width}x{height} pixels: {error}") from error

    def _outline_from(self, blank: Tensor, settings: Options) -> _Outline:
        (expansion,), tensors = self._process([blank], settings)
        media = {name: tensor for name, tensor in tensors.items() if name not in OF_THE_TEXT}
        grids = {name: media[name].cpu() for name in media if name in self._rope_inputs}
        pixels, (height, width) = max(media.values(), key=torch.numel), blank.shape[1:]
        if "image_grid_thw" in media:
            height, width = (
                media["image_grid_thw"][0, 1:] * self._theirs.image_processor.patch_size
            ).tolist()
        elif pixels.shape[-3:-2] == (3,) and pixels.shape[:-3].numel() == 1:
            height, width = pixels.shape[-2:]
        return _Outline(expansion, (width, height), sum(map(torch.numel, media.values())), grids)

    def _framing(self) -> tuple[str, bool]:
        """The text that the processor puts before every prompt, and whether it adds special tokens."""
        tokenizer, (expansion,) = self._theirs.tokenizer, self.sample.expansions
        ids = self.sample.tensors["input_ids"][0].tolist()
        before = ids[: len(ids) - len(tokenizer.encode(expansion, add_special_tokens=False))]
        for preamble in ("", tokenizer.decode(before[1:]), tokenizer.decode(before)):
            for adds in (True, False):
                if ids == tokenizer.encode(preamble + expansion, add_special_tokens=adds):
                    return preamble, adds
        raise CheckpointError(f"{type(self._theirs).__name__} rewrites a prompt beyond its images.")

    def _place_of_number(self, first: str, second: str) -> int | None:
        """Some processors number a prompt's images. The arguments are the expansions of two equal ones."""
        if first == second:
            return None
        at = sum(takewhile(bool, map(operator.eq, first, second)))
        if not first[at : at + 1].isdigit() or second != f"{first[:at]}{int(first[at]) + 1}{first[at + 1 :]}":
            raise CheckpointError(f"{type(self._theirs).__name__} expands an image by the others beside it.")
        return at


def _blank(width: int, height: int, device: str = "cpu") -> Tensor:
    return torch.zeros(height, width, 3, dtype=torch.uint8, device=device).permute(2, 0, 1)
