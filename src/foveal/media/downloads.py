"""The URLs that the prompts of one call name. They are fetched before any prompt is planned."""

import asyncio
import re
from collections.abc import Callable

from foveal.core.units import Modality
from foveal.errors import Place, RequestError
from foveal.media.fetch import fetch
from foveal.media.sources import Download, MediaAccess, limit_in_memory
from foveal.media.video.frames import has_metadata

_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_AT_ONCE = 4


class Downloads:
    """A URL that is named several times is fetched, and held, once."""

    def __init__(self, access: MediaAccess) -> None:
        self._access = access
        self._wanted: dict[tuple[str, Modality], tuple[Download, tuple[Place, ...]]] = {}

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def without_urls(self, source: object, modality: Modality, path: tuple[Place, ...]) -> object:
        """`source` with a `Download` for each URL in it. `path` is for the error, should one fail."""
        if isinstance(source, str) and _URL.match(source):
            return self._wanted.setdefault((source.strip(), modality), (Download(), path))[0]
        if modality != "video" or not isinstance(source, list | tuple):
            return source
        frames, metadata = source if has_metadata(source) else (source, None)
        if not isinstance(frames, list | tuple) or not any(isinstance(frame, str) for frame in frames):
            return source
        self._access.limits.check_frames_kept(len(frames))
        return [
            self.without_urls(f, "image", (*path, Place("frame", i))) for i, f in enumerate(frames)
        ], metadata

    async def fetch(self, charge: Callable[[int], None] = lambda _: None) -> None:
        """`charge` hears of bytes before they are kept. The first failure ends the other downloads."""
        access, wanted = self._access, iter(self._wanted.items())

        async def fetch_in_turn() -> None:
            for (url, modality), (download, path) in wanted:
                limit, seconds = limit_in_memory(access.limits, modality), access.limits.fetch_seconds
                try:
                    download.data = await fetch(url, access.allowed_domains, limit, seconds, charge=charge)
                except RequestError as error:
                    error.path = path
                    raise

        tasks = [asyncio.create_task(fetch_in_turn()) for _ in range(_AT_ONCE)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
