"""What every live source gives, and the one whose frames a program makes."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sized
from enum import Enum
from numbers import Real
from typing import NamedTuple

from foveal.errors import naming
from foveal.media.image import open_image
from foveal.media.pixels import Colour, Pixels
from foveal.media.sources import MediaAccess
from foveal.options import checks


class Shot(NamedTuple):
    """A frame as it arrives. Few are used, so it has no pixels yet; they must be asked for at once."""

    stamp: float  # seconds on the source's own clock, which may jump
    pixels: Callable[[], Pixels]


class Dropped(NamedTuple):
    """The source is lost. It comes now and then while that lasts, and just before each try to open it."""

    keeps_clock: bool  # Otherwise the next stamp is on a new one.


class Pace(Enum):
    WAITS = "It waits for the model, as a file does."
    BURSTS = "It may run ahead of the wall clock, and waits for the model only that far."
    LIVE = "It never waits."


class FrameSource(ABC):
    pace = Pace.WAITS  # known by the first frame
    rate: float | None = None  # the frames a second that it states

    def __init__(self) -> None:
        self.stopped = threading.Event()

    @abstractmethod
    def events(self) -> Generator[Shot | Dropped]:
        """On the reading thread. It ends soon after `stopped` is set."""


class Pushed(FrameSource):
    """Pairs of a time in seconds and an image, or images, which are timed as they come.

    A list or an array is all there already, and so is as a file whose rate is `fps`.
    """

    def __init__(self, frames: Iterable[object], fps: float, access: MediaAccess, background: Colour) -> None:
        super().__init__()
        self._fps, self._frames, self._access, self._background = fps, frames, access, background

    def events(self) -> Generator[Shot | Dropped]:
        is_whole = isinstance(self._frames, Sized)
        for index, given in enumerate(self._frames):
            with naming("frame", index):
                match given:
                    case (Real() as seconds, image):
                        stamp, pace = checks.number("a frame's time", seconds, -1e18), Pace.BURSTS
                    case image:
                        stamp, pace = index / self._fps if is_whole else time.monotonic(), Pace.LIVE
                self.pace = Pace.WAITS if is_whole else pace

            def pixels(image: object = image, index: int = index) -> Pixels:
                with naming("frame", index):
                    return open_image(image, self._access, background=self._background).decode()

            yield Shot(stamp, pixels)
