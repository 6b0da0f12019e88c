"""A video from any source: upright frames with their times. Only the frames asked for are decoded."""

from collections.abc import Sequence

from foveal.errors import MediaError
from foveal.media.arrays import is_array
from foveal.media.inline import decode_base64, read_data_header
from foveal.media.limits import MediaLimits
from foveal.media.pixels import WHITE, Colour, checked_colour
from foveal.media.sources import MediaAccess, is_encoded_source, open_blob
from foveal.media.video.base import FramesLost, Video
from foveal.media.video.frames import FrameList, has_metadata

__all__ = ["FramesLost", "Video", "open_video"]

_FRAME_LIST_URL = "data:video/jpeg"


def open_video(source: object, access: MediaAccess, *, background: Colour = WHITE) -> Video:
    """Arrays and loaded PIL images are not copied: they must stay as they are until decoded."""
    background = checked_colour(background)
    if isinstance(source, Video):
        return source
    if isinstance(source, str) and source[: len(_FRAME_LIST_URL) + 1].lower() == _FRAME_LIST_URL + ";":
        return FrameList(_inline_frames(source, access.limits), None, access, background)
    if is_encoded_source(source):
        from foveal.media.video.file import VideoFile  # Loads PyAV, which images do not need.

        return VideoFile(open_blob(source, access, "video"), access.limits, background)
    frames, metadata = source, None
    if isinstance(source, Sequence) and has_metadata(source):
        frames, metadata = source
    if is_encoded_source(frames):
        raise MediaError("metadata goes with decoded frames only; a video file has its own")
    if not (is_array(frames) or isinstance(frames, Sequence)):
        raise MediaError(
            "a video must be bytes, a path, a URL, a list of frames, an array, a tensor "
            f"or (frames, metadata), not {type(frames).__name__}"
        )
    return FrameList(frames, metadata, access, background)


def _inline_frames(url: str, limits: MediaLimits) -> list[bytes]:
    is_base64, start = read_data_header(url)
    if not is_base64:
        raise MediaError(f"the frames of a {_FRAME_LIST_URL} URL must be in base64")
    limits.check_frames_kept(url.count(","))
    whole = limits.byte_limit("max_video_bytes", "max_video_bytes_in_memory")
    frames, size = [], 0
    while start <= len(url):
        end = comma if (comma := url.find(",", start)) >= 0 else len(url)
        frames.append(decode_base64(url, limits.byte_limit("max_image_bytes"), start, end))
        size, start = size + len(frames[-1]), end + 1
        whole.check(size)
    return frames
