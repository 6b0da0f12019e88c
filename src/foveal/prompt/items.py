"""The media items of a request, and the options that apply to each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from foveal.core.units import Modality
from foveal.errors import Place, RequestError
from foveal.media.image import DEFAULT_MAX_TOKENS, Image
from foveal.media.video import Video
from foveal.media.video.frames import has_metadata
from foveal.options import checks
from foveal.prompt.embeddings import Precomputed, may_be_three_images, precomputed_images
from foveal.prompt.files import PDF_OPTIONS, check_pdf_options
from foveal.prompt.frames import FRAME_OPTIONS, is_set
from foveal.prompt.processor import Options, Processor

BACKGROUND = "rgba_background_color"
_IO_OPTIONS = {
    "image": {BACKGROUND, DEFAULT_MAX_TOKENS},
    "video": {BACKGROUND, *FRAME_OPTIONS},
    "pdf": PDF_OPTIONS,
}


@dataclass(frozen=True)
class Attachment:
    """An item as the caller gave it."""

    modality: Modality
    source: object
    options: Options = field(default_factory=dict)  # those of its own content part
    low_detail: bool = False


@dataclass(frozen=True)
class Item:
    """An item that has been probed, but not decoded."""

    modality: Modality
    ordinal: int  # among the request's items of its modality
    media: Image | Video
    options: Options
    low_options: Options | None = None  # replace `options` if they make it cheaper

    @property
    def name(self) -> str:
        return str(Place(self.modality, self.ordinal))


@dataclass(frozen=True)
class MediaOptions:
    """`mm_processor_kwargs` and `media_io_kwargs` of an engine, a call or a prompt."""

    processor: Options = field(default_factory=dict)
    io: Mapping[str, Options] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, processor: Processor, processor_kwargs: object, io_kwargs: object = None
    ) -> "MediaOptions":
        io = checks.mapping("media_io_kwargs", io_kwargs, _IO_OPTIONS)
        options = cls(
            dict(checks.mapping("mm_processor_kwargs", processor_kwargs, option_names(processor))),
            {
                kind: dict(checks.mapping(f"media_io_kwargs.{kind}", io[kind], _IO_OPTIONS[kind]))
                for kind in io
            },
        )
        check_pdf_options(options.io.get("pdf", {}))
        if (limit := options.io.get("image", {}).get(DEFAULT_MAX_TOKENS)) is not None:
            checks.integer(f"media_io_kwargs.image.{DEFAULT_MAX_TOKENS}", limit, 1)
        return options

    def for_item(self, modality: Modality, ordinal: int, count: int) -> dict[str, Any]:
        options = {**self.io.get(modality, {}), **self.processor}
        rates = options.get("fps")
        if modality == "video" and isinstance(rates, list | tuple):  # qwen-vl-utils gives one for each video
            if len(rates) not in (1, count):
                raise RequestError(f"fps has {len(rates)} entries for {count} videos.", "fps")
            options["fps"] = rates[ordinal % len(rates)]
        return {name: value for name, value in options.items() if value is not None}


def layered(*layers: Options) -> dict[str, Any]:
    """From the engine's options to a part's. Each layer overrules what would contradict it."""
    options: dict[str, Any] = {}
    for layer in layers:
        overruled = {"min_pixels", "max_pixels"} if "size" in layer else set()
        bounds: list[Any] = [{**options, **layer}.get(name) for name in ("min_pixels", "max_pixels")]
        are_crossed = all(isinstance(bound, int | float) for bound in bounds) and bounds[0] > bounds[1]
        if are_crossed and layer.keys() & {"min_pixels", "max_pixels"}:
            overruled |= {"min_pixels", "max_pixels"}
        if is_set(layer, "num_frames"):
            overruled |= {"fps", "do_sample_frames"}
        chooses = any(is_set(layer, name) for name in ("fps", "start", "end"))
        if chooses and options.get("do_sample_frames") is False:
            overruled |= {"do_sample_frames"}
        if layer.get("do_sample_frames") is False:
            overruled |= {"fps", "num_frames"}
        options = {name: value for name, value in options.items() if name not in overruled} | dict(layer)
    return options


def option_names(processor: Processor) -> frozenset[str]:
    return processor.options | (FRAME_OPTIONS if "video" in processor.markers else frozenset())


def attachments_of(multi_modal_data: object, unit_width: int) -> list[Attachment]:
    data = checks.mapping("multi_modal_data", multi_modal_data, ("image", "video"))
    images, videos = data.get("image"), data.get("video")
    images = [] if images is None else images if _is_list_of(images, dimensions=3) else [images]
    images = [image for given in images for image in precomputed_images(given, unit_width) or [given]]
    videos = [] if videos is None else videos if _is_list_of_videos(videos) else [videos]
    return [*(Attachment("image", x) for x in images), *map(_video_attachment, videos)]


def unstacked(attachments: Sequence[Attachment], image_markers: int, unit_width: int) -> Sequence[Attachment]:
    """Takes what may be a picture or three images' rows as the latter, if the markers ask for that."""
    split: list[Attachment] = []
    for each in attachments:
        source: Any = each.source
        if each.modality == "image" and may_be_three_images(source, unit_width):
            split += [Attachment("image", Precomputed(rows)) for rows in source]
        else:
            split.append(each)
    return split if sum(each.modality == "image" for each in split) == image_markers else attachments


def _video_attachment(source: object) -> Attachment:
    """vLLM's scripts may put `do_sample_frames` into the metadata."""
    match source:
        case [frames, {"do_sample_frames": samples, **metadata}]:
            return Attachment("video", (frames, metadata), {"do_sample_frames": samples})
    return Attachment("video", source)


def _is_list_of(value: object, dimensions: int) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == dimensions + 1


def _is_list_of_videos(value: Any) -> bool:
    """A list may hold videos, or the frames of one. Decoded pictures are frames; files are videos."""
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray | memoryview):
        return _is_list_of(value, dimensions=4)
    if has_metadata(value):
        return False
    return not any(hasattr(entry, "getbands") or getattr(entry, "ndim", 0) in (2, 3) for entry in value[:1])
