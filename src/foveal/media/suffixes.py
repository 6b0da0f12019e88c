from foveal.media.formats import MEDIA_SUFFIXES as MEDIA_SUFFIXES
from foveal.media.formats import VIDEO_SUFFIXES as VIDEO_SUFFIXES
