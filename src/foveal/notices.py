"""Things that users should hear about, but that stop nothing. They go to the logger "foveal"."""

import logging
from functools import lru_cache

logger = logging.getLogger("foveal")


@lru_cache(maxsize=256)
def notice_once(message: str) -> None:
    logger.warning(message)
