"""Things that users should hear about, but that stop nothing. They go to the logger "foveal"."""

import logging
import re
from functools import lru_cache

MAX_CLIENT_NOTICES = 256
# All but tabs and line feeds. The surrogates are the bytes of a file's name that are not UTF-8.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
logger = logging.getLogger("foveal")
access_logger = logger.getChild("access")  # a line for each request
stages = logger.getChild("stages")  # of starting, at the level DEBUG, which a server shows
stages.setLevel(logging.INFO)
client_notices: set[str] = set()  # those that have been given


def escaped(text: str) -> str:
    """A file's name or a model's answer may hold anything, and a terminal obeys codes even through a pipe."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def _escape_message(record: logging.LogRecord) -> bool:
    """On the logger, so that it holds for a program's own handlers too."""
    if (shown := escaped(message := record.getMessage())) != message:
        record.msg, record.args = shown, ()
    return True


logger.addFilter(_escape_message)


@lru_cache(maxsize=256)
def notice_once(message: str) -> None:
    logger.warning(message)


def notice_for_client(message: str) -> None:
    """Once too, but for words that a client chooses, which must not be able to fill the log."""
    if message not in client_notices and len(client_notices) < MAX_CLIENT_NOTICES:
        client_notices.add(message)
        is_last = len(client_notices) == MAX_CLIENT_NOTICES
        logger.warning(message + " No more notices of this kind will be given." * is_last)
