"""Things that users should hear about, but that stop nothing. They go to the logger "foveal"."""

import logging
from functools import lru_cache

MAX_CLIENT_NOTICES = 256
logger = logging.getLogger("foveal")
access_logger = logger.getChild("access")  # a line for each request
stages = logger.getChild("stages")  # of starting, at the level DEBUG, which a server shows
stages.setLevel(logging.INFO)
client_notices: set[str] = set()  # those that have been given


@lru_cache(maxsize=256)
def notice_once(message: str) -> None:
    logger.warning(message)


def notice_for_client(message: str) -> None:
    """Once too, but for words that a client chooses, which must not be able to fill the log."""
    if message not in client_notices and len(client_notices) < MAX_CLIENT_NOTICES:
        client_notices.add(message)
        is_last = len(client_notices) == MAX_CLIENT_NOTICES
        logger.warning(message + " No more notices of this kind will be given." * is_last)
