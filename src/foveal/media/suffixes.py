"""What a name suggests, for when the content cannot be read or has not been fetched."""

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm")
_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".gif",
    ".tif",
    ".tiff",
    ".bmp",
    ".avif",
    ".heic",
    ".heif",
)
MEDIA_SUFFIXES = (*_IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".pdf")
