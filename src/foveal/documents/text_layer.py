"""Compares what the model read with a page's text layer."""

from collections import Counter

from foveal.utils.words import words


def share_read(text: str, text_layer: str) -> float:
    """Of the layer's words. One that is printed twice must be read twice."""
    printed = Counter(words(text_layer))
    return (printed & Counter(words(text))).total() / printed.total() if printed else 1.0
