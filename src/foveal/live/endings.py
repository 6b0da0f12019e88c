"""Tells a source that has ended from one that FFmpeg has given up on, which it reports in the same way."""

from foveal.errors import MediaError
from foveal.live.readers import Reader
from foveal.media.video.track import Packet, Track

_MOST_HELD = 16  # packets whose frames a decoder holds back


class Progress:
    def __init__(self, track: Track) -> None:
        self._track, self._packets, self._fruitless = track, 0, 0
        self._seconds = self._step = 0.0
        self._last: int | None = None

    @property
    def undecoded_seconds(self) -> float:
        """Of the video since the last frame."""
        return max(0, self._fruitless - _MOST_HELD) * self._seconds / max(1, self._packets)

    def note(self, packet: Packet, frames: int) -> None:
        self._packets += 1
        self._fruitless = 0 if frames else self._fruitless + (not packet.is_discard)
        if packet.dts is not None:
            if self._last is not None and packet.dts > self._last:  # A playlist's clock may start again.
                self._step = float((packet.dts - self._last) * self._track.tick)
            self._seconds, self._last = self._seconds + self._step, packet.dts

    def check_end(self, reader: Reader | None) -> None:
        track = self._track
        if self.undecoded_seconds or (self._fruitless > _MOST_HELD and not self._seconds):
            raise MediaError(f"its last {self._fruitless:,} frames cannot be decoded")
        reached = self._seconds + self._step if track.format == "hls" else track.seconds
        if track.falls_short(reached):
            raise MediaError(f"only {reached:.1f} of its {track.stated_seconds:.1f} s could be read")
        is_fragmented = track.format == "mov" and track.stream.frames < self._packets
        size = reader.position if reader else track.container.size or 0
        if track.leaves_unread(size) or (is_fragmented and self._has_unread_fragments(reader)):
            raise MediaError(f"it is damaged after {self._seconds + self._step:.1f} s")

    def _has_unread_fragments(self, reader: Reader | None) -> bool:
        """What may follow the last frame is an index, which is smaller than those of all the fragments."""
        most = 2 * self._track.reached - self._track.packed + 1024
        if reader is None:
            return (self._track.container.size or 0) > most
        while reader.position <= most and reader.read(2**16):
            pass
        return reader.position > most
