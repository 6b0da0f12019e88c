"""Converts documents to Markdown, HTML or JSON, a page at a time."""

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
FORMATS = ("md", "html", "json", "doctags")
MAX_TOKENS = 8192  # of a page
