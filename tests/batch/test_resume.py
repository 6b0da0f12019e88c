import json
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

from foveal import ConfigError
from foveal.batch import answerer
from foveal.batch.state import State
from foveal.engine.engine import Engine
from foveal.options.engine import EngineConfig
from tests.server.client import image, question
from tests.support.batch import answers, lines_in, records, request, save_requests
from tests.support.engines import noise

ALL = [f"r{index}" for index in range(6)]


@pytest.fixture
def source(job, tmp_path):
    """Its job has written three of six rows."""
    source = save_requests(tmp_path / "in.jsonl", 6)
    list(islice(job(source), 3))
    return source


def names(output):
    return [name for name, _ in answers(output)]


def refused(running, output, message):
    before = {path: path.read_bytes() for path in output.parent.glob("out*")}
    with pytest.raises(ConfigError, match=message):
        list(running)
    assert {path: path.read_bytes() for path in output.parent.glob("out*")} == before


@pytest.mark.parametrize("tear", [lambda line: line[:1], lambda line: line[:-1], lambda line: b"\0" * 99])
def test_a_torn_last_line_is_written_again(job, source, output, tear):
    *kept, last = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(kept) + tear(last))
    assert len(list(job(source))) == 4
    assert names(output) == ALL
    assert output.read_bytes().startswith(b"".join(kept))


def test_a_finished_job_loads_no_model(job, source, monkeypatch):
    list(job(source))
    monkeypatch.setattr(answerer, "Service", None)
    assert list(job(source)) == []


def test_what_changes_no_answer_may_change(job, source, output, tiny_smolvlm, tmp_path):
    source.write_text(source.read_text(), encoding="utf-16", newline="\r\n")
    model = shutil.copytree(tiny_smolvlm, tmp_path / "moved")
    assert len(list(job(source, model=model, dtype="auto", max_num_seqs=2, enforce_eager=True))) == 3
    assert names(output) == ALL


def test_another_job_is_refused_with_the_reason(job, source, output, tiny_smolvlm, tmp_path):
    weights = shutil.copytree(tiny_smolvlm, tmp_path / "tuned") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[len(data) // 2] ^= 1
    weights.write_bytes(data)
    refused(job(source, model=weights.parent), output, "the model was .* and is now .*tuned")
    refused(job(source, dtype="float32"), output, "dtype was not set and is now 'float32'")
    refused(job(source, mm_processor_kwargs={"do_image_splitting": False}), output, "mm_processor_kwargs")
    source.write_text(source.read_text().replace("About r5", "About r6"))
    refused(job(source), output, "content or names have changed")
    refused(job(save_requests(source, 7)), output, "had 6 rows and now has 7")


def test_a_second_run_is_refused_until_the_first_ends(job, source, output, tmp_path):
    first = job(source)
    next(first)
    (link := tmp_path / "link").symlink_to(output)
    refused(job(source), output, "Another run is writing")
    refused(job(source, link), output, "Another run is writing")
    first.close()
    list(job(source, link))
    assert names(output) == ALL


def test_no_file_is_overwritten(job, source, output):
    lines, state = output.read_text().splitlines(keepends=True), Path(f"{output}.state")
    for content, place in [("my notes", 1), ('{"mine": 1}', 1), (lines[0] * 2, 2), ("{\n" + lines[0], 1)]:
        output.write_text(content)
        refused(job(source), output, f"line {place} is damaged, repeated or from another job")
    state.write_text(json.dumps({**json.loads(state.read_text()), "version": 3}))
    refused(job(source), output, "is of version 3, and this foveal reads up to version 2")
    output.unlink()
    state.write_text("Texas")
    refused(job(source), output, "is not the state of a foveal job")
    refused(job(source, source), source, "it is no job to resume")
    assert lines_in(source) == 6


@pytest.mark.parametrize(
    "damage", [bytes, lambda _: b"", lambda state: state[:9], lambda state: state.replace(b": 2,", b": 3,")]
)
def test_removing_the_output_starts_afresh(job, source, output, damage):
    output.unlink()
    state = Path(f"{output}.state")
    state.write_bytes(damage(state.read_bytes()))
    list(job(source, dtype="float32"))
    assert names(output) == ALL


def test_failed_rows_run_again_only_when_asked(job, output, tmp_path):
    source, late = tmp_path / "in.jsonl", tmp_path / "late.png"
    source.write_text("\n".join([request("a"), request("b", question(image(late.as_uri()))), "oops"]))
    list(job(source))
    output.chmod(0o600)
    answered = records(output)[0]
    noise().save(late)
    assert list(job(source, allowed_local_media_path=tmp_path)) == []
    retry = job(source, allowed_local_media_path=tmp_path, retry_failed=True)
    next(retry)
    refused(job(source), output, "Another run is writing")
    assert len(list(retry)) == 1
    assert [(r["custom_id"], bool(r["error"])) for r in records(output)] == [("a", 0), ("b", 0), (None, 1)]
    assert (records(output)[0], output.stat().st_mode & 0o777) == (answered, 0o600)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("requests.jsonl", {"seed": 7}, ["a", "b", None, "c"]),
        (
            "media",
            {"prompt": "What?", "max_tokens": 3, "json_schema": {"type": "boolean"}},
            ["a.bmp", "b.pdf#page=1", "b.pdf#page=2", "c/D.png"],
        ),
    ],
)
def test_jobs_of_version_1_still_resume(job, tmp_path, tiny_smolvlm, monkeypatch, name, options, expected):
    """Never regenerate these files. Their model is only fingerprinted, and the tiny one answers for it."""
    folder = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "job")
    load = answerer.Service.__init__
    monkeypatch.setattr(answerer.Service, "__init__", lambda s, _, *a, **o: load(s, tiny_smolvlm, *a, **o))
    output = folder / f"{name}.out"
    whole_lines = output.read_bytes().rpartition(b"\n")[0]
    assert len(list(job(folder / name, output, model=folder / "model", **options))) == 2
    assert [record["custom_id"] for record in records(output)] == expected
    assert output.read_bytes().startswith(whole_lines)


def test_a_job_of_version_1_keeps_its_rows_and_defaults(job, tmp_path, tiny_docling, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "job")
    load, add, asked = answerer.Service.__init__, Engine.add, set()

    def watched(engine, request):
        asked.add((request.params.max_tokens, request.params.skip_special_tokens))
        request.params.max_tokens = 2
        add(engine, request)

    monkeypatch.setattr(answerer.Service, "__init__", lambda s, _, *a, **o: load(s, tiny_docling, *a, **o))
    monkeypatch.setattr(Engine, "add", watched)
    assert len(list(job(folder / "scans", folder / "scans.out", model=folder / "model", prompt="Read."))) == 3
    assert [row["custom_id"] for row in records(folder / "scans.out")] == ["a.png", "b.tif", "c.pdf", "d.png"]
    list(job(folder / "requests.jsonl", folder / "requests.jsonl.out", model=folder / "model", seed=7))
    assert {skips for _, skips in asked} == {True}
    assert (512, True) in asked
    asked.clear()
    assert len(list(job(folder / "scans", model=folder / "model", prompt="Read."))) == 5
    assert asked == {(None, False)}


@pytest.mark.parametrize("stored", [{"normalize": False}, {"use_activation": False, "dimensions": None}])
def test_a_pooler_config_that_was_stored_as_typed_still_matches(tiny_llama, tmp_path, stored):
    now = State.of(EngineConfig(model=str(tiny_llama), pooler_config={"use_activation": False}), {})
    (path := tmp_path / "state").write_bytes(replace(now, settings={"pooler_config": stored}).encoded())
    assert State.read(path).differences(now) == []
