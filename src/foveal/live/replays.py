"""A playlist that is opened again begins some segments back. Their frames must not pass for new ones."""

import zlib
from collections import OrderedDict

from foveal.media.video.track import Packet

_REMEMBERED = 8192  # packets: some minutes


class Replays:
    def __init__(self) -> None:
        self._checksums = OrderedDict[int | None, int]()  # by stamp; an encoder that restarts repeats stamps
        self._repeated: set[int | None] = set()
        self._last = self._old_until = -(2**63)

    def reopen(self, *, has_ended: bool) -> None:
        """One that has ended is read from its very start."""
        self._repeated.clear()
        self._old_until = self._last if has_ended else -(2**63)

    def note(self, packet: Packet) -> None:
        if self._checksums.get(packet.pts) == (checksum := zlib.crc32(packet)):
            self._repeated.add(packet.pts)
        self._checksums[packet.pts] = checksum
        if len(self._checksums) > _REMEMBERED:
            self._repeated.discard(self._checksums.popitem(last=False)[0])

    def is_new(self, stamp: int | None) -> bool:
        if stamp is not None and (stamp in self._repeated or stamp <= self._old_until):
            self._repeated.discard(stamp)
            return False
        self._last = self._last if stamp is None else stamp
        return True
