import json
import re
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest

from foveal import LLM, SamplingParams
from foveal.cli.ask import ask
from foveal.cli.run_batch import run_batch
from foveal.cli.serve import serve
from foveal.media.pages import pages_of
from foveal.options.engine import EngineConfig
from foveal.utils.notices import escaped, logger
from tests.support import batch
from tests.support.checkpoints import save_llama
from tests.support.engines import noise, recorded_logits, user
from tests.support.media_fixtures import pdf_bytes


def answer(folder, messages):
    [result] = LLM(folder).chat(messages, SamplingParams(temperature=0, max_tokens=6))
    return escaped(result.outputs[0].text.lstrip())


def test_ask_answers_about_images_and_videos(foveal, tiny_smolvlm):
    status, out, err = foveal(
        "ask", "a photo.PNG", "clip.dat", "What?", "-m", tiny_smolvlm, "--max-tokens", 6
    )
    assert (status, out) == (0, answer(tiny_smolvlm, user(noise(), {"video": "clip.dat"}, "What?")) + "\n")
    assert err == "foveal: the answer was cut off by --max-tokens.\n"


def test_no_escape_code_reaches_a_terminal_even_through_a_pipe(foveal, tiny_smolvlm, tmp_path):
    name, shown = "a\x1b]0;b\x07\x9b\udcff.png", r"a\x1b]0;b\x07\x9b\udcff.png"
    assert foveal("ask", name, "What?")[2] == f"foveal: {shown} is not a file.\n"
    (tmp_path / f"{name}.txt").touch()
    _, _, err = foveal(
        "run-batch", "-i", ".", "-o", "out", "-m", tiny_smolvlm, "--prompt", "?", "--max-tokens", 1
    )
    assert ("Skipped a" in err, err.replace("\n", "").isprintable()) == (True, True)
    with recorded_logits(LLM(tiny_smolvlm).get_tokenizer().encode("\x1b[2J", False)):
        assert foveal("ask", "What?", "-m", tiny_smolvlm, "--max-tokens", 4)[1] == "\\x1b[2J\n"


def test_a_program_s_own_log_gets_no_escape_code(caplog):
    logger.warning("Skipped %s, 100%%", "a\x1b[2J.png")
    assert caplog.messages == [r"Skipped a\x1b[2J.png, 100%"]


def test_chat_keeps_its_history_and_outlives_errors(foveal, tiny_smolvlm):
    typed = (
        "/attach missing.png\n/attach a photo.PNG\nOne\n" + "~" * 2000 + "\nTwo\n/clear\nTwo\n/quit\nThree\n"
    )
    status, out, err = foveal("chat", "-m", tiny_smolvlm, "--max-tokens", 6, typed=typed)
    first = answer(tiny_smolvlm, user(noise(), "One"))
    second = answer(
        tiny_smolvlm, [*user(noise(), "One"), {"role": "assistant", "content": first}, *user("Two")]
    )
    assert (status, out) == (0, f"{first}\n{second}\n{answer(tiny_smolvlm, user('Two'))}\n")
    assert "missing.png is not a file" in err
    assert "is 1024 tokens (max_model_len)" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jpg", "What?"], "missing.jpg is not a file"),
        (["a photo.PNG"], "put a question after it"),
        (["What?", "--temperature", "-1"], "temperature must be"),
        (["What?", "--mm-processor-kwargs", "{"], "not valid JSON"),
        (["What?", "--quantization", "awq"], "quantization"),
        (["What?", "-m", "."], "has no config.json"),
        (["What?", "-m", "./no/such/folder"], "is no folder"),
        (["a photo.PNG", "What?", "--max-model-len", "50"], "image 1: "),
    ],
)
def test_an_error_is_one_line(foveal, tiny_smolvlm, arguments, message):
    status, out, err = foveal("ask", "-m", tiny_smolvlm, *arguments)
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert message in err


def test_a_file_of_the_model_that_is_cut_short_is_named_in_one_line(foveal, tiny_smolvlm, tmp_path, capsys):
    sharded = save_llama(tmp_path / "sharded", shard_size="100KB")
    assert (sharded / "model.safetensors.index.json").exists()
    capsys.readouterr()
    for folder in (sharded, shutil.copytree(tiny_smolvlm, tmp_path / "whole")):
        for file in folder.iterdir():
            whole = file.read_bytes()
            for size in (0, len(whole) // 2):
                file.write_bytes(whole[:size])
                status, out, err = foveal("ask", "Hi", "-m", folder, "--max-tokens", 1)
                assert (status, out, err.count("\n"), file.name in err) == (1, "", 1, True), (file.name, err)
            file.write_bytes(whole)


def test_ask_and_chat_read_each_page_of_a_pdf(foveal, tiny_smolvlm, tmp_path):
    (path := tmp_path / "scan").write_bytes(pdf_bytes([noise(seed=1), noise(seed=2)]))
    expected = answer(tiny_smolvlm, user(*pages_of(path), "What?")) + "\n"
    flags = "-m", tiny_smolvlm, "--max-tokens", 6
    assert foveal("ask", "scan", "What?", *flags)[:2] == (0, expected)
    assert foveal("chat", *flags, typed="/attach scan\nWhat?\n")[:2] == (0, expected)


def test_ask_and_chat_read_the_chosen_pages(foveal, tiny_smolvlm):
    noise().save("fax.tif", save_all=True, append_images=[noise(seed=1), noise(seed=2)])
    expected = answer(tiny_smolvlm, user(noise(seed=1), noise(seed=2), "What?")) + "\n"
    flags = "-m", tiny_smolvlm, "--max-tokens", 6, "--pages"
    assert foveal("ask", "fax.tif", "What?", *flags, "2-")[:2] == (0, expected)
    assert foveal("chat", *flags, "3,2", typed="/attach fax.tif\nWhat?\n")[:2] == (0, expected)
    assert "none of the pages 4" in foveal("ask", "fax.tif", "What?", *flags, "4")[2]
    assert "rising ranges" in foveal("ask", "a photo.PNG", "What?", *flags, "3-1")[2]


def test_a_document_model_keeps_its_tags_and_may_fill_its_context(foveal, tiny_docling):
    only_tags = {"allowed_token_ids": [LLM(tiny_docling).get_tokenizer().convert_tokens_to_ids("<doctag>")]}
    ask = "ask", "Hi", "-m", tiny_docling, "--max-model-len", 600, "--sampling-params", json.dumps(only_tags)
    _, out, err = foveal(*ask)
    assert (out.count("<doctag>") > 512, err) == (
        True,
        "foveal: the answer was cut off by the context's end.\n",
    )
    assert foveal(*ask, "--override-generation-config", '{"max_new_tokens": 2}')[1] == "<doctag><doctag>\n"
    _, out, err = foveal(*ask, "--max-tokens", 2, "--override-generation-config.skip_special_tokens", "true")
    assert (out, "strips this answer's tags" in err) == ("", True)
    assert "'top' is not supported" in foveal(*ask, "--override-generation-config", '{"top": 2}')[2]
    assert "Only one answer" in foveal(*ask[:-1], '{"n": 2}')[2]


def test_run_batch_shows_progress_and_says_what_failed(foveal, tiny_smolvlm, tmp_path, monkeypatch):
    (tmp_path / "empty.png").touch()
    (tmp_path / "schema.json").write_text('{"enum": ["yes"]}', encoding="utf-16")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    job = "run-batch", "-o", "out", "-m", tiny_smolvlm, "--prompt", "What?", "--json-schema", "schema.json"
    status, out, err = foveal(*job, "-i", ".")
    assert (status, out) == (3, "")
    assert re.search(r"3/3 \[\S+<\S+, .*row.*, errors=1\]", err)
    assert "foveal: Skipped schema.json" in err
    assert "foveal: 1 of 3 rows failed" in err
    assert batch.answer(batch.records(tmp_path / "out")[0]) == '"yes"'
    assert foveal(*job, "-i", ".")[0] == 3  # a job that is already complete has the same status
    assert "Put a glob pattern in quotes" in foveal(*job, "-i", "a.png", "b.png")[2]
    assert "not valid JSON" in foveal(*job, "-i", ".", "--json-schema", "missing.json")[2]
    assert "needs a prompt" in foveal("run-batch", "-i", "out", "-o", "other", "--temperature", 0)[2]


def test_ask_and_chat_follow_the_generation_config(foveal, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    settings = json.loads((path := folder / "generation_config.json").read_text())
    path.write_text(json.dumps({**settings, "top_k": 1}))
    flags, expected = ("-m", folder, "--max-tokens", 6, "--temperature", 2), answer(folder, user("Hi")) + "\n"
    assert foveal("ask", "Hi", *flags)[1] == foveal("chat", *flags, typed="Hi\n")[1] == expected


@pytest.mark.parametrize(
    "flag", [("--max-tokens", 0), ("--dtype", "owl"), ("--max-model-len", "1x"), ("--owl",)]
)
def test_a_wrong_flag_has_status_2(foveal, flag):
    for command in (("ask", "Hi"), ("chat",), ("run-batch", "-i", ".", "-o", "out", "--prompt", "Hi")):
        assert foveal(*command, "-m", ".", *flag)[0] == 2


def parsed(command, line):
    return command.make_context("foveal", line.split()).params


def test_the_key_is_read_whole_and_may_not_be_empty(foveal, monkeypatch):
    monkeypatch.setenv("FOVEAL_API_KEY", "two words")
    assert parsed(serve, "model")["api_keys"] == ("two words",)
    assert parsed(serve, "model --api-key flag")["api_keys"] == ("flag",)
    for empty in ("", " "):
        monkeypatch.setenv("FOVEAL_API_KEY", empty)
        assert foveal("serve", ".", "--port", 0) == (2, "", "foveal: FOVEAL_API_KEY is empty.\n")
        assert foveal("serve", ".", "--port", 0, "--api-key", empty) == (
            2,
            "",
            "foveal: --api-key is empty.\n",
        )


def test_vllms_spellings_of_flags_are_taken():
    theirs = (
        "model --served-model-name a b --api_key=c d --allowed-media-domains e f -tp 2 -pp 3 -dp 4 "
        "--max_model_len 32k --max-num-batched-tokens 2K --limit-mm-per-prompt.image 2 "
        "--media-io-kwargs.video.num_frames=8 --limit_mm_per_prompt.video 0 --enforce_eager"
    )
    ours = (
        "--served-model-name a --served-model-name b model --api-key c --api-key d --allowed-media-domains e "
        "--allowed-media-domains f --tensor-parallel-size 2 --pipeline-parallel-size 3 "
        "--data-parallel-size 4 "
        '--max-model-len 32000 --max-num-batched-tokens 2048 --limit-mm-per-prompt {"image":2,"video":0} '
        '--media-io-kwargs {"video":{"num_frames":8}} --enforce-eager'
    )
    assert parsed(serve, theirs) == parsed(serve, ours)
    asked = parsed(ask, "a.png --system --a_b --allowed-media-domains e b.png Why?")
    assert (asked["system"], asked["files"], asked["question"]) == ("--a_b", ("a.png", "b.png"), "Why?")
    assert parsed(run_batch, "-i a -o b --lora-modules c=d e=f")["lora_modules"] == {"c": "d", "e": "f"}


def test_vllms_flags_without_effect_take_their_values():
    given = parsed(ask, "--swap-space 4 --disable-log-stats --compilation-config.level 3 Why?")
    assert (given["files"], given["question"]) == ((), "Why?")
    assert all(given[name] for name in ("swap_space", "disable_log_stats", "compilation_config"))
    assert given["block_size"] is given["skip_mm_profiling"] is None


def test_every_engine_option_has_a_flag():
    assert {field.name for field in fields(EngineConfig)} <= {flag.name for flag in ask.params}


def test_help_needs_no_torch_and_answering_no_transformers(tiny_llama):
    script = (
        "import sys, foveal.cli.commands; assert 'torch' not in sys.modules;"
        "foveal.LLM(sys.argv[1]).generate('x');"
        "assert not {'av', 'fastapi', 'num2words', 'pypdfium2', 'ray', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script, tiny_llama], check=True)
