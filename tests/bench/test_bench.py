"""That the benchmark runs and counts rightly. Nothing here judges a time."""

import io
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

from foveal import LLM, ConfigError, EngineError, SamplingParams
from foveal.bench.inputs import Inputs
from foveal.bench.own import Foveal
from foveal.bench.peer import Peer
from foveal.bench.work import WorkCounter
from foveal.bench.workloads import WORKLOADS, Question, Timing
from foveal.cli.commands import cli
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.media.pages import Page
from foveal.media.sources import MediaAccess
from foveal.models.registry import family_of
from tests.support.architecture_checkpoints import save_architecture
from tests.support.engines import greedy, noise, user
from tests.support.minicpmv import prompt_of
from tests.support.server import serving, serving_here


@pytest.mark.slow
def test_all_engines_get_the_same_prompts(tiny_smolvlm, caplog, monkeypatch):
    # At the usual pace of a stream, the tiny model's whole answer may fit in one event.
    monkeypatch.setattr("foveal.engine.aio.engine_loop._SECONDS_PER_UPDATE", 0)
    with serving_here(tiny_smolvlm) as (_, url):
        flags = [
            "--only",
            "followup,video,decode1",
            "--repeats",
            "1",
            "--transformers",
            "--peer",
            f"served={url}",
        ]
        result = CliRunner().invoke(cli, ["bench", str(tiny_smolvlm), *flags], catch_exceptions=False)
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines() if "|" in line
    )
    assert header[2:] == ["foveal", "Share of peak", "transformers", "served"]
    assert [row[0] for row in rows[:3]] == ["followup, s", "video, s", "decode1, tokens/s"]
    assert rows[0][1].endswith("(0 units encoded)")
    assert rows[1][1].endswith("(16 units encoded)")
    assert all(cell.endswith("x)") for row in rows[:3] for cell in row[4:])
    assert "followup: the prompts differ" not in caplog.text
    assert "decode1: the prompts differ" not in caplog.text


def test_a_peers_own_words_say_why_it_failed(tiny_llama):
    with serving_here(tiny_llama) as (_, url):
        peer = Peer(url)
        with pytest.raises(ConfigError, match=r"400.*max_model_len"):
            peer.ask([Question(text="~" * 5000, tokens=1)])

        async def breaking_off(*_):
            yield b"data: {}\n\n"
            raise EngineError("injected")

        with (
            mock.patch("foveal.server.service._events", breaking_off),
            pytest.raises(ConfigError, match="injected"),
        ):
            peer.ask([Question(text="Hi", tokens=1)])


def test_prose_counts_the_tokens_that_each_engine_made(tiny_llama):
    questions = [Question(text, tokens=9, may_end=True) for text in Inputs(0, None, (8, 8)).requests(3)]
    outputs = LLM(tiny_llama).chat([user(each.text) for each in questions], greedy(9, ignore_eos=False))
    expected = sum(len(output.outputs[0].token_ids) for output in outputs)
    with serving_here(tiny_llama) as (_, url):
        assert [engine.ask(questions).tokens for engine in (Peer(url), Foveal(str(tiny_llama), {}))] == [
            expected
        ] * 2
    refused = CliRunner().invoke(cli, ["bench", "--only", "prose1,decode1"])
    assert "prose1 runs with drafts" in refused.output


def test_an_answer_in_one_piece_has_no_rate():
    engine = mock.Mock(ask=lambda _: Timing(1.0, 1.0, 20))
    with pytest.raises(ConfigError, match="in one piece"):
        WORKLOADS["decode1"].run(engine, Inputs(0, photo=None, photo_size=(8, 8), pdf=None))


def test_work_is_counted_as_by_hand(tiny_smolvlm):
    llm, messages = LLM(tiny_smolvlm), user({"image": noise(), "do_image_splitting": False})
    [output], [span] = llm.chat(messages, greedy(1)), prompt_of(llm, messages).spans
    tokens = len(output.prompt_token_ids)
    tower = 64 * (48 * 40 + 2 * (4 * 40 * 40 + 2 * 40 * 56 + 2 * 64 * 40)) + 16 * 160 * 48
    layers = tokens * 2 * (48 * 96 + 48 * 48 + 3 * 48 * 80 + 2 * 48 * (tokens + 1) // 2)
    checkpoint = SafetensorsCheckpoint(str(tiny_smolvlm))
    work = WorkCounter(checkpoint, family_of(checkpoint), None).work([output], [span.unit])
    assert work == (2 * (tower + layers + 48 * llm._engine.info.vocab_size), 0)


def test_a_tower_from_transformers_is_timed_but_not_counted(tmp_path):
    engine = Foveal(str(save_architecture(tmp_path, "mistral3")), {"max_model_len": 256})
    photo = Inputs(0, photo=None, photo_size=(150, 90), pdf=None).photo()
    assert engine.ask([Question("What is this?", photo)]).encoded_units == 1
    assert engine.last_work() is None


def test_the_question_script_scores_answers(tiny_smolvlm, tmp_path, monkeypatch, capsys):
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks/questions.py")
    for answer, target, right in [
        (" 52", "50", 1),
        ("53", "50", 0),
        ("17%", "0.17", 1),
        ("0.01", "0", 0),
        ("YES ", "Yes", 1),
    ]:
        assert script["is_right"](answer, target) == right

    noise().save(tmp_path / "a.png")
    [output] = LLM(tiny_smolvlm).chat(user(noise(), "Q: Why?"), SamplingParams(temperature=0, max_tokens=32))
    rows = [
        {"id": i, "image": "a.png", "question": "Why?", "answers": [a]}
        for i, a in enumerate([output.outputs[0].text, "no"])
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "prompt.txt").write_text("Q: {question}\n")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--model", str(tiny_smolvlm)])
    script["main"]()
    assert capsys.readouterr().out == "right: 1 of 2 (50.0%)\n"


def test_the_page_is_a_pdf_for_foveal_and_the_same_pixels_for_a_peer():
    with Inputs(0, None, (8, 8)).page() as (pdf, picture):
        page = Page(pdf, 1).open(MediaAccess(any_local_file=True), (255, 255, 255))
        assert page.text_layer().startswith("Keeping a small weather station A station needs open ground.")
        assert np.array_equal(np.asarray(PIL.Image.open(io.BytesIO(picture)))[1:], page.decode()[1:])


def test_no_cache_serves_a_page_that_is_repeated(tiny_smolvlm):
    engine = Foveal(str(tiny_smolvlm), {})
    with mock.patch("foveal.bench.own.PageReader", return_value=mock.AsyncMock()) as reader:
        for workload in ("page", "page", "page_model"):
            WORKLOADS[workload].run(engine, Inputs(0, None, (8, 8)))
    _, readings, salts = zip(*(call.args for call in reader.call_args_list), strict=True)
    assert [reading.text_source for reading in readings] == ["auto", "auto", "model"]
    assert len(set(salts)) == 3


@pytest.mark.slow
def test_a_page_is_timed_both_ways_beside_one_answer_of_a_peer(tiny_smolvlm, caplog):
    with serving(tiny_smolvlm) as url:
        flags = ["--only", "page", "--repeats", "1", "--max-model-len", "300", "--peer", f"served={url}"]
        result = CliRunner().invoke(cli, ["bench", str(tiny_smolvlm), *flags], catch_exceptions=False)
    rows = re.findall(r"\| (page\w*), s .*\| (\S+) \(\S+x\)", result.stdout)
    assert [name for name, _ in rows] == ["page", "page_model"]
    assert rows[0][1] == rows[1][1]
    assert "the prompts differ" not in caplog.text
