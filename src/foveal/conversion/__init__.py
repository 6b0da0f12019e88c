"""Converts files and folders of documents, as a job that resumes."""

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
FORMATS = ("md", "html", "json", "doctags")
HEADERS = ("auto", "keep", "drop")
TEXT_SOURCES = ("auto", "model")
