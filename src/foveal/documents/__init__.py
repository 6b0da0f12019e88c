"""Reads pages into elements, and writes those as one document."""

MAX_TOKENS = 8192  # of a page
