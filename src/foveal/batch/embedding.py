"""What a job with `embed` asks for in place of an answer: a vector for each of its media files."""

from pathlib import Path
from typing import Any

from foveal.batch.question import part_of
from foveal.media.pages import Page
from foveal.server.protocol.wire import Json


class Embedding:
    def body(self, item: Path | Page) -> Json:
        """For the route of embeddings."""
        return {"messages": [{"role": "user", "content": [part_of(item)]}]}

    def settings(self) -> dict[str, Any]:
        return {"embed": True}
