"""A reader of pages that needs no trained model."""

import asyncio
from contextlib import contextmanager
from unittest import mock

from foveal.documents.page import ReadPage
from foveal.documents.page_reader import PageReader


@contextmanager
def reading_as(pages):
    """Each page, by its number, is a list of elements, a `ReadPage`, an error, or None to wait for ever.

    Yields the numbers of the pages that have been asked for.
    """
    asked = []

    async def read(_, source, number):
        asked.append(number)
        if (page := pages[number]) is None:
            await asyncio.Event().wait()
        if isinstance(page, Exception):
            raise page
        return page if isinstance(page, ReadPage) else ReadPage(number, "model", 500, 200, elements=page)

    with mock.patch.object(PageReader, "read", read):
        yield asked
