import base64
import contextvars
import hashlib
import os
from unittest import mock
from urllib.parse import quote_from_bytes

import pytest

from foveal.errors import ConfigError, MediaError
from foveal.media import blobs
from foveal.media.cancellation import is_cancelled
from foveal.media.formats import sniff_modality
from foveal.media.image import open_image
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess, open_blob
from tests.support.media_fixtures import card, counter_clip, image_bytes, noise

JPEG = image_bytes(noise(16, 16), "JPEG")
JPEG += b"\0" * ((1 - len(JPEG)) % 3)  # So that its base64 has padding.
BASE64 = base64.b64encode(JPEG).decode()
SPELLINGS = {
    "data": f"data:image/jpeg;base64,{BASE64}",
    "charset": f"DATA:image/jpeg;charset=utf-8;base64,{BASE64}",
    "mislabelled": f"data:image/png;base64,{BASE64}",
    "unpadded": f"data:;base64,{BASE64.rstrip('=')}",
    "wrapped": f"data:image/jpeg;base64,{base64.encodebytes(JPEG).decode()}",
    "percent": f"data:image/jpeg,{quote_from_bytes(JPEG)}",
    "url-safe": base64.urlsafe_b64encode(JPEG).decode(),
    "bare": BASE64,
    "bytes": JPEG,
}


@pytest.fixture
def root(tmp_path):
    """An allowed folder, beside one that is not."""
    for folder in ("media", "media-private"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a cat.jpg").write_bytes(JPEG)
    return tmp_path / "media"


def refusal(source, access):
    with pytest.raises(MediaError) as caught:
        open_blob(source, access, "image")
    return str(caught.value)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_bytes_under_the_same_limit(spelling):
    exact, short = (MediaAccess(limits=MediaLimits(max_image_bytes=len(JPEG) - less)) for less in (0, 1))
    assert open_blob(SPELLINGS[spelling], exact, "image").read() == JPEG
    assert open_image(SPELLINGS[spelling], exact).digest() == open_image(JPEG, exact).digest()
    assert "max_image_bytes" in refusal(SPELLINGS[spelling], short)


@pytest.mark.parametrize("stray", ["!", "é", "=", "\0"])
@pytest.mark.parametrize("prefix", ["", "data:image/jpeg;base64,"])
def test_stray_characters_in_base64_are_refused(prefix, stray):
    assert "stray" in refusal(prefix + BASE64[:100] + stray + BASE64[100:], MediaAccess())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "empty"),
        ("data:image/png", "comma"),
        ("s3://bucket/cat.jpg", "s3: URLs"),
        ("file://elsewhere/cat.jpg", "no host"),
        ("x" * 10**6, "not a URL, a path"),
        ("line\nbreak\0" * 300, "not a readable file"),
    ],
    ids=range(6),
)
def test_bad_strings_are_refused_in_one_short_line(source, cause):
    message = refusal(source, MediaAccess(any_local_file=True))
    assert cause in message
    assert message.isprintable()
    assert len(message) < 300


def test_local_files_need_permission(root):
    path = root / "a cat.jpg"
    for source in (path, str(path), path.as_uri(), path.as_uri().replace("//", "//localhost", 1)):
        assert "local files are not read" in refusal(source, MediaAccess())
        assert open_blob(source, MediaAccess(local_root=root), "image").read() == JPEG
        assert open_blob(source, MediaAccess(any_local_file=True), "image").read() == JPEG


def test_missing_forbidden_and_irregular_files_get_one_answer(root):
    outside = root.with_name("media-private") / "a cat.jpg"
    (root / "link.jpg").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    os.mkfifo(root / "pipe")
    names = ["link.jpg", "../media-private/a cat.jpg", "missing.jpg", "loop", "pipe", "."]
    access = MediaAccess(local_root=root, any_local_file=True)
    answers = {refusal(path, access).replace(str(path), "") for path in [outside, *(root / n for n in names)]}
    assert answers == {" is not a readable file in the allowed media folder"}


def test_links_that_stay_inside_the_root_are_followed(root):
    (root / "link.jpg").symlink_to(root / "a cat.jpg")
    alias = root.with_name("alias")
    alias.symlink_to(root)
    assert open_blob(alias / "link.jpg", MediaAccess(local_root=alias), "image").read() == JPEG


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(JPEG + b"x"), lambda path: path.unlink()])
def test_a_file_that_changes_after_opening_is_refused(root, change):
    image = open_image(root / "a cat.jpg", MediaAccess(local_root=root))
    change(root / "a cat.jpg")
    with pytest.raises(MediaError, match="changed or vanished"):
        image.decode()


def test_hashing_stops_when_its_request_is_cancelled(root):
    blob, context = (
        open_blob(root / "a cat.jpg", MediaAccess(local_root=root), "video"),
        contextvars.Context(),
    )
    context.run(is_cancelled.set, lambda: True)
    with pytest.raises(MediaError, match="cancelled"):
        context.run(lambda: blob.sha256)


@pytest.mark.parametrize(("settled_seconds", "hashings"), [(-1, 1), (3600, 2)])
def test_a_settled_file_is_hashed_once_until_it_changes(root, monkeypatch, settled_seconds, hashings):
    def digest():
        return open_blob(path, MediaAccess(local_root=root), "video").sha256

    path, expected = root / "a cat.jpg", hashlib.sha256(JPEG).digest()
    monkeypatch.setattr(blobs, "_SETTLED_SECONDS", settled_seconds)
    with mock.patch.object(blobs, "hashlib", wraps=hashlib) as spy:
        assert (digest(), digest(), spy.sha256.call_count) == (expected, expected, hashings)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # only ctime gives this change away
        path.write_bytes(JPEG[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest() == hashlib.sha256(JPEG[::-1]).digest()


def test_a_streamed_video_may_exceed_what_is_held_in_memory(root):
    access = MediaAccess(
        local_root=root, limits=MediaLimits(max_video_bytes_in_memory=10, max_image_bytes=10)
    )
    assert open_blob(root / "a cat.jpg", access, "video").size == len(JPEG)
    assert "max_image_bytes" in refusal(root / "a cat.jpg", access)
    with pytest.raises(MediaError, match="max_video_bytes_in_memory"):
        open_blob(JPEG, access, "video")


def test_modality_follows_content_not_name(tmp_path):
    animation = image_bytes(card(), "GIF", save_all=True, append_images=[card().rotate(180)])
    files = [JPEG, image_bytes(card(), "GIF"), image_bytes(card(), "AVIF"), animation, counter_clip(2)]
    found = []
    for data in files:
        (tmp_path / "file.png").write_bytes(data)
        found.append(sniff_modality(tmp_path / "file.png"))
    assert found == ["image"] * 3 + ["video"] * 2
    with pytest.raises(MediaError, match="No such file"):
        sniff_modality(tmp_path / "missing")


@pytest.mark.parametrize("value", [0, -1, float("nan"), None])
def test_limits_must_be_positive(value):
    with pytest.raises(ConfigError, match="max_pixels"):
        MediaLimits(max_pixels=value)
