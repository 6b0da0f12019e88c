"""Converts files and folders of documents, as a job that resumes."""

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
FORMATS = ("md", "html", "json", "doctags")
MAX_TOKENS = 8192  # of a page
