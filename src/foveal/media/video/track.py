"""A container's video stream: its packets, read on past damage, and their decoder."""

from collections.abc import Callable, Iterator
from typing import TypeAlias, cast

import av
from av.container import InputContainer
from av.stream import Disposition

from foveal.errors import MediaError
from foveal.media.ffmpeg import decoder_options, fraction_of
from foveal.media.limits import MediaLimits

Packet: TypeAlias = "av.Packet[av.VideoStream]"

CODEC_NAMES = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg2video": "MPEG-2",
    "mpeg4": "MPEG-4",
    "mjpeg": "Motion JPEG",
    "prores": "ProRes",
    "gif": "GIF",
}
HOLE_SECONDS = 0.5  # the least loss that is more than a few frames
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave out WebM's transparency
_MOST_ERRORS = 16  # in a row; a demuxer that cannot go on repeats its error for ever
_TRANSPORT = ("mpegts", "hls")
_STATES_ITS_LENGTH = ("mov", "matroska", "hls")  # For others, FFmpeg guesses it.
_TOLERATED_SECONDS = 0.9  # less than a playlist's segment, and more than sound outlasts its pictures
_PARSER_DELAY = 4  # packets by which the sign of damage may come before its place


class Track:
    def __init__(self, container: InputContainer, limits: MediaLimits, *other_codecs: str) -> None:
        moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        if not moving:
            raise MediaError("the file has no video stream")
        stream = next((s for s in moving if s.disposition & Disposition.default), moving[0])
        self.codec = codec = "unknown" if stream.codec_context is None else stream.codec_context.name
        if codec not in (*CODEC_NAMES, *other_codecs):
            raise MediaError(
                f"the video's codec is {codec}; expected one of {', '.join(CODEC_NAMES.values())}"
            )
        if all(size := (stream.codec_context.width, stream.codec_context.height)):
            limits.check_pixels(*size)
        if not stream.time_base:
            raise MediaError("the video has no frame that can be decoded")
        self.container, self.stream, self.tick = container, stream, fraction_of(stream.time_base)
        self.format = container.format.name.partition(",")[0]
        self.decoder = _decoder_of(stream)
        self.decoder.options = decoder_options(limits)
        self._first_aspect = self.decoder.sample_aspect_ratio
        self.reached = 0
        """The byte at which the furthest packet of any stream ends."""
        self.packed = 0
        """The bytes in all of those packets."""
        self.seconds = 0.0
        """The time at which the latest of them ends."""
        self.stated_seconds = (container.duration or 0) / av.time_base * (self.format in _STATES_ITS_LENGTH)
        self.has_lost_frames = self._has_begun = False

    def falls_short(self, seconds: float) -> bool:
        """Whether the container states that it is longer."""
        return seconds < self.stated_seconds - _TOLERATED_SECONDS

    def leaves_unread(self, size: int) -> bool:
        """Whether FFmpeg searched the end of `size` bytes in vain, which it reports as an ordinary end."""
        may_have_more = self.falls_short(self.seconds) or not self.stated_seconds
        return self.format in ("matroska", "mpegts") and may_have_more and self.is_far_from(size)

    def is_far_from(self, size: int) -> bool:
        """Whether more of `size` bytes follow the packets than a closing index would take."""
        return self.reached + 4096 < 0.95 * size

    @property
    def pixel_aspect(self) -> float:
        """Of the latest frame. The container overrules the codec, until that changes its own."""
        own = self.decoder.sample_aspect_ratio
        has_changed = own and self._first_aspect and own != self._first_aspect
        return float((own if has_changed else self.stream.sample_aspect_ratio) or own or 1)

    def packets(self, check: Callable[[], None] = lambda: None) -> Iterator[Packet]:
        """`check` is called for each packet of any stream, and whenever there is none yet. It may raise.

        After a hole, they go on at a keyframe, since the frames before that would show the old picture.
        """
        suspect, last, awaits_keyframe = 0, None, False
        for packet in self._demuxed(check):
            if packet is None or packet.is_corrupt:
                suspect = _PARSER_DELAY
            if packet is None:
                continue
            # MPEG-TS also marks the joint of two sound segments, so the decoder is the judge.
            packet.is_corrupt &= self.format not in _TRANSPORT
            if suspect and packet.dts is not None and last is not None:
                awaits_keyframe |= (packet.dts - last - (packet.duration or 0)) * self.tick > HOLE_SECONDS
            suspect, last = max(0, suspect - 1), packet.dts
            awaits_keyframe &= not packet.is_keyframe
            if not awaits_keyframe:
                yield packet

    def decode(self, packet: "Packet | None") -> list[av.VideoFrame]:
        """The sound frames that `packet` releases; None releases the rest. Damage shows as missing frames."""
        try:
            frames = None if packet is not None and packet.is_corrupt else self.decoder.decode(packet)
        except MemoryError:  # which says nothing about the packet
            raise
        except av.FFmpegError:
            frames = None
        sound = [frame for frame in frames or () if not frame.is_corrupt]
        # A stream that is joined midway begins with packets that lack their keyframe.
        self.has_lost_frames |= self._has_begun and (frames is None or len(sound) < len(frames))
        self._has_begun |= bool(sound)
        return sound

    def _demuxed(self, check: Callable[[], None]) -> Iterator["Packet | None"]:
        """None stands for an error, after which FFmpeg may well find its way again."""
        errors = 0
        while True:
            try:
                for packet in self.container.demux():
                    check()
                    if packet.size:
                        errors = 0
                        self._count(packet)
                        if packet.stream_index == self.stream.index:
                            yield cast(Packet, packet)
                return
            except av.error.BlockingIOError:  # from MPEG-TS within a hole, and from a camera between frames
                check()
            except av.InvalidDataError:
                if (errors := errors + 1) == _MOST_ERRORS:
                    raise
            yield None

    def _count(self, packet: "av.Packet[av.stream.Stream]") -> None:
        self.packed += packet.size
        self.reached = max(self.reached, (packet.pos or 0) + packet.size)
        if packet.pts is not None and (tick := packet.time_base):
            self.seconds = max(self.seconds, (packet.pts + (packet.duration or 0)) * float(tick))


def _decoder_of(stream: av.VideoStream) -> av.VideoCodecContext:
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and (name := _ALPHA_DECODERS.get(stream.codec_context.name)):
        return cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
    return stream.codec_context
