import json
import os
from contextlib import closing
from itertools import islice
from pathlib import Path

import pillow_heif
import pytest

from foveal import LLM, ConfigError, RequestError, SamplingParams
from foveal.batch.media_files import MediaFiles
from foveal.media.pages import pages_of
from tests.media.documents import portfolio, written_pdf
from tests.support.batch import answer, answers, records
from tests.support.engines import noise, user
from tests.support.media_fixtures import counter_clip, pdf_bytes
from tests.support.shared import shared_file

ASK = {"prompt": "What <image>?", "max_tokens": 5}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my photos"
    (folder / "写真").mkdir(parents=True)
    noise(seed=1).save(folder / "A b.PNG")
    noise(seed=2).save(folder / "写真" / "é.png")
    (folder / "clip").write_bytes(counter_clip(9))
    (folder / "scan.PDF").write_bytes(pdf_bytes([noise(seed=3), noise(seed=4)]))
    return folder


def test_each_image_clip_and_page_is_a_row(job, output, folder, tiny_smolvlm):
    first, second = pages_of(folder / "scan.PDF")
    items = {
        "A b.PNG": noise(seed=1),
        "clip": {"video": folder / "clip"},
        "scan.PDF#page=1": first,
        "scan.PDF#page=2": second,
        "写真/é.png": noise(seed=2),
    }
    list(job(folder, system="Be brief.", **ASK))
    chats = [[{"role": "system", "content": "Be brief."}, *user(i, ASK["prompt"])] for i in items.values()]
    expected = [
        o.outputs[0].text for o in LLM(tiny_smolvlm).chat(chats, SamplingParams(temperature=0, max_tokens=5))
    ]
    assert answers(output) == list(zip(items, expected, strict=True))
    assert len(set(expected)) > 2


def test_damaged_files_get_errors_and_skipped_ones_are_named(job, output, folder, caplog):
    (folder / "empty.JPG").touch()
    (folder / "torn.pdf").write_bytes(b"%PDF-1.7")
    (folder / "gone.png").symlink_to("nowhere")
    (folder / "notes.txt").write_text("hello")
    (folder / "._A b.PNG").write_text("resource fork")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    noise().save(folder / os.fsdecode(b"caf\xe9.png"))
    list(job(folder, **ASK))
    errors = {record["custom_id"]: (record["error"] or {}).get("message") for record in records(output)}
    assert len(errors) == 9
    assert {name for name in errors if errors[name]} == {"empty.JPG", "torn.pdf", "gone.png"}
    assert "empty" in errors["empty.JPG"]
    assert "cannot read the PDF" in errors["torn.pdf"]
    assert errors["caf\udce9.png"] is None
    for name in ("notes.txt", "._A b.PNG", "loop", "pipe"):
        assert f"Skipped {folder / name}: " in caplog.text


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.png", ["A b.PNG"]),
        ("**/*.png", ["A b.PNG", "写真/é.png"]),
        ("scan.PDF", ["scan.PDF#page=1", "scan.PDF#page=2"]),
    ],
)
def test_patterns_and_single_files(job, output, folder, pattern, names):
    list(job(folder / pattern, **ASK))
    assert [name for name, _ in answers(output)] == names


def test_a_file_that_is_read_in_part_is_named(job, output, tmp_path, caplog):
    (folder := tmp_path / "in").mkdir()
    burst = pillow_heif.from_pillow(noise())
    for seed in (1, 2):
        burst.add_from_pillow(noise(seed=seed))
    burst.save(folder / "burst.heic")
    for name in ("moving.png", "moving.webp"):
        noise().save(folder / name, save_all=True, append_images=[noise(seed=1)])
    (folder / "torn.pdf").write_bytes(written_pdf("BT (Tot", size=(400, 100)))
    (folder / "whole.pdf").write_bytes(written_pdf(size=(400, 100)))
    (folder / "wrapped.pdf").write_bytes(portfolio(files=2))
    list(job(folder, **ASK))
    *answered, wrapped = records(output)
    assert "portfolio" in wrapped["error"]["message"]
    assert [len(row["response"]["body"]["media"][0]["doubts"]) for row in answered] == [1, 1, 1, 1, 0]
    assert "burst.heic: only the primary one of 3 images is used." in caplog.text
    assert "moving.webp: only the first of 2 frames is used." in caplog.text
    assert "torn.pdf#page=1: the PDF is damaged (content)" in caplog.text
    assert "`doubts`: 4." in caplog.text


def surveyed(given):
    with closing(MediaFiles(given)) as source:
        source.survey()
        return [row.custom_id for row in source.rows(lambda _: False)]


def test_a_pattern_skips_what_a_folder_does_unless_it_names_it(folder, caplog, monkeypatch):
    (folder / "link").symlink_to(folder / "写真")
    noise().save(folder / ".hidden.png")
    monkeypatch.chdir(folder)
    for pattern in (folder / "**/*.png", Path("**/*.png")):
        assert surveyed(pattern) == ["A b.PNG", "写真/é.png"]
    assert f"Skipped {folder / 'link'}: links to folders" in caplog.text
    assert f"Skipped {folder / '.hidden.png'}: it is hidden" in caplog.text
    assert surveyed(folder / "**") == surveyed(folder / "**/*") == surveyed(folder)
    assert surveyed(folder / "*/é.png") == ["写真/é.png"]
    assert surveyed(folder / "link/*") == ["é.png"]
    assert surveyed(folder / ".*.png") == [".hidden.png"]


def test_a_tiff_gives_a_row_for_each_chosen_page(job, output, tmp_path):
    (folder := tmp_path / "in").mkdir()
    noise().save(folder / "fax.tif", save_all=True, append_images=[noise(seed=1), noise(seed=2)])
    noise(seed=2).save(folder / "one.tif")
    (folder / "short.pdf").write_bytes(pdf_bytes([noise()]))
    assert surveyed(folder) == [*(f"fax.tif#page={n}" for n in (1, 2, 3)), "one.tif", "short.pdf#page=1"]
    list(job(folder, pages="3-", **ASK))
    third, one, short = records(output)
    assert (third["custom_id"], answer(third)) == ("fax.tif#page=3", answer(one))
    assert "none of the pages 3-" in short["error"]["message"]
    with pytest.raises(ConfigError, match="Cannot resume"):
        list(job(folder, pages="2", **ASK))


def test_a_password_is_used_and_not_stored(job, output):
    (row,) = job(shared_file("documents/password.pdf"), password="openpassword", **ASK)
    assert (row["custom_id"], row["error"]) == ("password.pdf#page=1", None)
    assert "openpassword" not in output.read_text() + Path(f"{output}.state").read_text()


def test_sampling_params_apply_to_each_row_and_are_stored(job, folder):
    (row,) = job(folder / "A b.PNG", sampling_params={"n": 2, "logprobs": 3, "prediction": "A"}, **ASK)
    first, _ = row["response"]["body"]["choices"]
    assert len(first["logprobs"]["content"][0]["top_logprobs"]) == 3
    for given, message in [({"n": 3}, "n was 2"), ({"max_tokens": 1}, "both"), ({"topk": 1}, "topk")]:
        with pytest.raises((ConfigError, RequestError), match=message):
            list(job(folder / "A b.PNG", sampling_params=given, **ASK))


def test_answers_follow_a_schema(job, folder):
    schema = {"properties": {"cat": {"type": "boolean"}}, "required": ["cat"], "additionalProperties": False}
    rows = job(folder, prompt="Cat?", json_schema={"type": "object", **schema}, max_tokens=200)
    assert [list(json.loads(answer(row))) for row in rows] == [["cat"]] * 5


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("*.tif", ASK, "No image, video or PDF"),
        ("", {}, "give --prompt"),
        ("", {**ASK, "lora_modules": {"a": "x", "b": "y"}}, "takes one adapter"),
        ("", {"prompt": " "}, "prompt is empty"),
        ("", {"prompt": "x", "temperature": -1}, "temperature"),
        ("", {"prompt": "x", "json_schema": {"type": "colour"}}, "colour"),
    ],
)
def test_what_would_fail_every_row_is_refused_once(job, folder, tmp_path, pattern, options, message):
    with pytest.raises((ConfigError, RequestError), match=message):
        list(job(folder / pattern, **options))
    assert list(tmp_path.iterdir()) == [folder]


def test_a_folder_may_move_but_the_question_may_not_change(job, output, folder):
    list(islice(job(folder, **ASK), 2))
    folder = folder.rename(folder.with_name("moved [1]"))
    (folder / "Thumbs.db").write_text("new")
    with pytest.raises(ConfigError, match=r"prompt was 'What <image>\?' and is now 'Who\?'"):
        list(job(folder, **ASK | {"prompt": "Who?"}))
    assert len(list(job(folder, **ASK))) == 3
    assert len(answers(output)) == 5
