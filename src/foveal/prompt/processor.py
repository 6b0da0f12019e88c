"""What a family tells the planner. A processor has no weights and keeps no request's state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from foveal.core.units import Arrays, Modality, Pixels, Positions
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import Image
from foveal.media.video import Video
from foveal.tokenizer.tokenizer import Tokenizer

Options: TypeAlias = Mapping[str, Any]
Box: TypeAlias = tuple[float, float, float, float]
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class Slot:
    """A unit before its pixels exist."""

    pad: str  # the control token that stands under each of its rows
    grid: tuple[int, int]  # its tokens, as rows by columns
    cost: int  # the patches that the tower reads
    box: Box = WHOLE  # the part of the picture that it shows: left, top, right, bottom
    time: int = 0  # its rotary position in time, from the start of its item

    @property
    def rows(self) -> int:
        return self.grid[0] * self.grid[1]


@dataclass(frozen=True)
class MediaPlan:
    """All about one item that is known from its sizes and times alone."""

    pieces: Sequence[str | Slot]  # what replaces its marker; the text may hold control tokens
    size: tuple[int, int]  # width and height after resizing
    cut: Callable[[], Iterable[Pixels | Arrays]]  # decodes; gives [frames, height, width, 3] for each unit
    recipe: object  # with the source and the chosen frames, its repr determines what `cut` gives
    notes: tuple[str, ...] = ()
    cpu_notes: tuple[str, ...] = ()  # given only where a CPU has to encode it
    is_one_unit: bool = False  # whose rows fill all the slots in turn; otherwise each slot is a unit
    unit_bytes: int = 0  # of the arrays that `cut` gives in place of pixels

    @property
    def slots(self) -> list[Slot]:
        return [piece for piece in self.pieces if isinstance(piece, Slot)]

    @property
    def units(self) -> list[Slot]:
        """A slot for each unit."""
        if not self.is_one_unit:
            return self.slots
        rows, cost = sum(slot.rows for slot in self.slots), sum(slot.cost for slot in self.slots)
        return [Slot(self.slots[0].pad, (1, rows), cost)]


class TextPlan(NamedTuple):
    """A whole prompt of text, as the unit that a text tower reads."""

    arrays: Arrays
    cost: int  # as if in patches


class Timeline(NamedTuple):
    """The frames that there are to choose from, as if evenly spaced."""

    frames: int
    fps: float
    duration: float


@dataclass(frozen=True)
class Clip:
    """The frames chosen from a video."""

    video: Video
    indices: Sequence[int]
    times: Sequence[float]  # seconds, on the video's own clock
    rate: float  # chosen frames a second
    duration: float  # of the video, or of the window
    windowed: bool  # if so, a frame's size must not depend on how many were chosen
    thinned_from: int | None = None  # how many frames there would be, if the context had room
    rate_is_assumed: bool = False  # the frames came without one
    notes: tuple[str, ...] = ()
    ordinal: int = 0  # counts the prompt's videos

    @property
    def frames_wanted(self) -> int:
        """The count to size frames by: were they to grow as they are thinned, no tokens would be saved."""
        return self.thinned_from or len(self.indices)

    def decode(self) -> Iterator[Pixels]:
        return self.video.decode(self.indices)


class Placed(NamedTuple):
    start: int
    slot: Slot


class Processor:
    """This base serves text models. A family overrides what it has."""

    markers: ClassVar[Mapping[Modality, Sequence[str]]] = {}
    """What stands for an item in a prompt's text. Chat uses the first spelling."""
    chat_markers: ClassVar[Mapping[Modality, str]] = {}
    """What chat writes instead, where a marker needs tokens around it that the template would not add."""
    options: ClassVar[frozenset[str]] = frozenset()
    """The `mm_processor_kwargs` that it reads, apart from those that choose frames."""
    costly_options: ClassVar[frozenset[str]] = frozenset()
    """Those of `options` that can raise an item's cost. A server's own values are the most that it allows."""
    image_only_options: ClassVar[frozenset[str]] = frozenset()
    """Those of `options` that a video does not read."""
    size_hint: ClassVar[str] = ""
    """The options that make an item take fewer tokens, for errors and warnings."""
    size_hint_covers_video: ClassVar[bool] = True
    area_weight: ClassVar[int] = 1
    """How many times an image's area counts towards the option `max_pixels`."""
    low_detail: ClassVar[Options] = {}
    """The options of `detail: "low"`. They apply only where they make an item cheaper."""
    control_tokens: ClassVar[Sequence[str]] = ()
    """Those of its expansions that a tokenizer may not mark as special. Users' text cannot spell them."""
    stop_tokens: ClassVar[Sequence[str]] = ()
    """Those that end an answer although the generation config omits them."""
    turn_token: ClassVar[str] = ""
    """That which opens each turn of a chat."""
    shown_tokens: ClassVar[Sequence[str]] = ()
    """Special tokens that mark an answer's thoughts and calls, and so stay in its text."""
    typed_tokens: Sequence[str] = ()
    """Special tokens that name the model's tasks, and so are tokens even where a user has typed them."""
    tokenizer_source: str | None = None
    """What to read in place of tokenizer.json."""
    lowers_case: bool = False
    """Whether text is put in lower case before the tokenizer's own rules."""
    has_text_tower: ClassVar[bool] = False
    """If so, there is no decoder. A prompt is one picture or one text, whose unit's row is its embedding."""
    preamble: str = ""
    """The text before every prompt."""
    adds_special_tokens: bool = True
    """Whether the tokenizer adds its own tokens to a raw prompt by default."""
    chat_adds_special_tokens: bool = False
    """The same for a chat, unless the template began it with `bos_token`."""
    frames_per_unit: int = 1
    default_frames: int | None = None
    """How many are spread over a whole video by default, if that is not set by a rate."""
    video_fps: float = 1.0
    """The rate at which frames are chosen by default."""
    bare_frames_fps: float = 24.0
    """The rate of frames that are handed over without one."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        pass

    def chat_marker(self, modality: Modality) -> str:
        return self.chat_markers.get(modality) or self.markers[modality][0]

    def marker_brackets(self, modality: Modality) -> tuple[str, str]:
        """The tokens that stand before and after a marker, and have no meaning without it."""
        before, _, after = self.chat_marker(modality).partition(self.markers[modality][-1])
        return before, after

    def edge_options(self, options: Options, edge: int) -> Options:
        """What to add to `options`, so that the model sees an image with at most `edge` pixels a side."""
        return {}

    def plan_image(self, image: Image, options: Options, ordinal: int) -> MediaPlan:
        """`ordinal` counts the prompt's images from 0."""
        raise NotImplementedError

    def plan_video(self, clip: Clip, options: Options) -> MediaPlan:
        raise NotImplementedError

    def plan_text(self, token_ids: Sequence[int], tokenizer: Tokenizer) -> TextPlan:
        """For a family that `has_text_tower`."""
        raise NotImplementedError

    def count_frames(self, timeline: Timeline, fps: float) -> int:
        """How many frames the family's rule takes at this rate."""
        raise NotImplementedError

    def spread_frames(self, timeline: Timeline, count: int) -> Sequence[int]:
        """Which `count` frames of the timeline it takes."""
        return [round(index) for index in np.linspace(0, timeline.frames - 1, count)]

    def positions(self, length: int, items: Sequence[Sequence[Placed]]) -> Positions:
        """Rotary positions for a whole prompt. Generated tokens follow the largest."""
        return np.arange(length, dtype=np.int64)[None]

    def prompt_positions(self, token_ids: Sequence[int], items: Sequence[Sequence[Placed]]) -> Positions:
        """For a family whose positions depend on the tokens too."""
        return self.positions(len(token_ids), items)
