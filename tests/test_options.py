"""Options are declared once. Their checks, flags and descriptions follow."""

import copy
import dataclasses
import json
import math
import os
import pickle
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType
from unittest import mock

import numpy as np
import pytest
import torch

import foveal
from foveal import (
    ConfigError,
    LoRARequest,
    PoolerConfig,
    PoolingParams,
    RepetitionDetectionParams,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from foveal.media.limits import MediaLimits
from foveal.options import base
from foveal.options.engine import EngineConfig
from foveal.server.protocol.requests import validated
from foveal.server.routes.chat import ChatBody
from foveal.server.routes.completions import CompletionBody
from foveal.server.settings import ServerSettings

NEW_FIELDS = {
    "options/sampling.py": ("    min_tokens: ", 'owl: Annotated[float, Field(gt=0, le=3), "Hoot."] = 1.0'),
    "options/engine.py": (
        "    max_loras: ",
        'owl_count: Annotated[int, Field(ge=1, le=9), "Keep owls."] = 2',
    ),
    "server/settings.py": ("    max_body_bytes: ", 'max_wrens: Annotated[Positive, "Admit wrens."] = 5'),
}
PROBE = """
import json, sys
from importlib.machinery import PathFinder

sys.meta_path.insert(0, PathFinder)  # or an editable install's finder would come before PYTHONPATH

from types import SimpleNamespace
from unittest import mock

from click.testing import CliRunner

from foveal import FovealError, SamplingParams
from foveal.cli.commands import cli
from foveal.options.engine import EngineConfig
from foveal.server.app import create_app
from foveal.server.protocol.requests import validated
from foveal.server.routes.chat import ChatBody
from foveal.server.routes.completions import CompletionBody
from foveal.server.routes.responses.body import ResponseBody
from foveal.server.routes.sglang.generate import GenerateParams
from foveal.server.settings import ServerSettings

def outcome(function, value):
    try:
        return function(value)
    except FovealError as error:
        return [str(error), getattr(error, "param", None)]

def through(body, rest):
    return lambda value: validated(body, {**rest, "owl": value}).sampling(SamplingParams()).owl

ways = [lambda value: SamplingParams(owl=value).owl, through(ChatBody, {"messages": []})]
ways += [through(CompletionBody, {"prompt": ""}), through(ResponseBody, {"input": ""})]
ways += [through(GenerateParams, {})]
app = create_app(SimpleNamespace(settings=ServerSettings(("m",))))
schemas = app.openapi()["components"]["schemas"]
serve = lambda line: CliRunner().invoke(cli, ["serve", "m", "--port=0", *line.split()])
with mock.patch("foveal.server.app.Service", side_effect=FovealError) as service:
    serve("--owl-count 7 --max-wrens 8")
    (model, settings), given = service.call_args
    refused = [[done.exit_code, done.output] for done in map(serve, ["--owl-count 10", "--max-wrens 0"])]
found = {
    "taken": [outcome(way, 2) for way in ways],
    "refused": [outcome(way, 4) for way in ways],
    "described": {name: s["properties"]["owl"] for name, s in schemas.items() if "owl" in s["properties"]},
    "flags": [EngineConfig.from_options(model, given).owl_count, settings.max_wrens],
    "bad flags": refused,
    "help": " ".join(serve("--help").output.split()),
}
json.dump(found, sys.stdout)
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """What a copy of the package does once each of three files has one more line."""
    root = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(foveal.__file__).parent, root / "foveal")
    for file, (anchor, line) in NEW_FIELDS.items():
        (package / file).write_text((package / file).read_text().replace(anchor, f"    {line}\n{anchor}", 1))
    environment = {**os.environ, "PYTHONPATH": str(root)}
    return json.loads(subprocess.check_output([sys.executable, "-c", PROBE], env=environment))


def test_one_field_adds_a_sampling_option(extended):
    assert extended["taken"] == [2.0] * 5
    assert extended["refused"] == [["owl must be a finite number above 0 and at most 3, not 4.", "owl"]] * 5
    forms = [{"type": "number", "exclusiveMinimum": 0, "maximum": 3}, {"type": "null"}]
    bodies = {"ChatBody", "CompletionBody", "ResponseBody", "MessagesBody", "GenerateParams"}
    assert extended["described"].keys() == bodies
    for schema in extended["described"].values():
        assert (schema["anyOf"], schema["description"]) == (forms, "Hoot.")


def test_one_field_adds_an_engine_option_or_a_server_option(extended):
    assert extended["flags"] == [7, 8]
    assert "--owl-count INTEGER Keep owls. [default: 2]" in extended["help"]
    assert "--max-wrens INTEGER Admit wrens. [default: 5]" in extended["help"]
    (owl_status, about_owls), (wren_status, about_wrens) = extended["bad flags"]
    assert (owl_status, wren_status) == (2, 2)
    assert "owl_count must be an integer from 1 to 9, not 10." in about_owls
    assert "max_wrens must be an integer of at least 1, not 0." in about_wrens


@pytest.mark.parametrize("kind", [SamplingParams, EngineConfig, StructuredOutputsParams, MediaLimits])
def test_no_field_goes_unchecked_for_want_of_help(kind):
    assert list(kind._options) == [field.name for field in dataclasses.fields(kind)]


@pytest.mark.parametrize(
    ("given", "param", "message"),
    [
        ({"top_p": 2}, "top_p", "top_p must be a finite number above 0 and at most 1, not 2."),
        ({"ignore_eos": 1}, "ignore_eos", "ignore_eos must be true or false, not 1."),
        ({"stop": 3}, "stop", "stop must be a string or a list, not 3."),
        ({"stop": ["a", ""]}, "stop", "stop[1] must have a length of at least 1, not 0."),
        ({"stop": ["a"] * 257}, "stop", "stop exceeds the limit of 256 entries."),
        ({"stop": "\ud800"}, "stop", "stop must be valid Unicode, without lone surrogates, not '\\ud800'."),
        (
            {"stop_token_ids": [1, -1]},
            "stop_token_ids",
            "stop_token_ids[1] must be an integer from 0 to 2147483647, not -1.",
        ),
        (
            {"logit_bias": {"5": 101}},
            "logit_bias",
            "logit_bias.5 must be a finite number from -100 to 100, not 101.",
        ),
        (
            {"repetition_detection": {"min_count": -1}},
            "repetition_detection.min_count",
            "repetition_detection.min_count must be an integer of at least 0, not -1.",
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_program_and_a_client_hear_the_same_words(given, param, message):
    with pytest.raises(RequestError) as program:
        SamplingParams(**given)
    with pytest.raises(RequestError) as client:
        validated(ChatBody, {"messages": [], **given})
    assert (str(program.value), program.value.param) == (message, param)
    assert (str(client.value), client.value.param) == (message, param.partition(".")[0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "prompt is required."),
        ({"prompt": None}, "prompt is required."),
        ({"prompt": "", "topP": 1}, "topP is not a known field. Did you mean top_p?"),
        ({"prompt": "", "n_predict": 1}, "n_predict is not supported. Send max_tokens."),
        ({"prompt": "", "best_of": 2}, "best_of must be 1, not 2."),
        ({"prompt": "", "logprobs": 21}, "logprobs must be an integer from 0 to 20, not 21."),
        ({"prompt": "", "max_tokens": -1}, "max_tokens must be an integer of at least 0, not -1."),
        ({"prompt": [1, -1]}, "prompt[1]: Input should be greater than or equal to 0."),
        (
            {"prompt": "", "stream_options": {"include_usage": 1}},
            "stream_options.include_usage must be true or false, not 1.",
        ),
    ],
)
def test_a_body_checks_its_own_fields(given, message):
    with pytest.raises(RequestError) as raised:
        validated(CompletionBody, given)
    assert str(raised.value) == message


def test_a_fields_name_that_is_not_unicode_is_refused_in_words_that_can_be_sent():
    with pytest.raises(RequestError, match="Did you mean max_tokens") as raised:
        validated(CompletionBody, {"prompt": "", "max_tokens\ud800": 1})
    assert (str(raised.value) + raised.value.param).isascii()


def test_numbers_of_other_libraries_become_plain():
    params = SamplingParams(
        n=np.int64(2),
        temperature=np.float32(0.5),
        top_p=1,
        stop=("a",),
        stop_token_ids=(np.int32(3), 3),
        logit_bias=MappingProxyType({"4": np.int8(1), np.int64(5): 2}),
    )
    found = params.n, params.temperature, params.top_p, params.stop, params.stop_token_ids, params.logit_bias
    assert repr(found) == "(2, 0.5, 1.0, ['a'], [3], {4: 1.0, 5: 2.0})"


@pytest.mark.parametrize(
    "value", [True, np.True_, "1", math.nan, math.inf, Decimal(1), torch.tensor(1), np.array(1)], ids=repr
)
def test_what_only_looks_like_a_number_is_refused(value):
    uses = {"n": value, "top_p": value, "stop_token_ids": [value], "logit_bias": {1: value}}
    for name, given in uses.items():
        with pytest.raises(RequestError, match=f"^{name}.* must be"):
            SamplingParams(**{name: given})


def test_engine_options_take_vllms_forms_and_keep_those_that_batch_jobs_store():
    stored = {"hf_overrides": {"size": (1, 2)}}
    theirs = {"dtype": torch.half, "device": torch.device("cpu"), "max_model_len": -1, "max_num_seqs": None}
    config = EngineConfig.from_options(Path("m"), {**theirs, "tensor_parallel_size": 0, **stored})
    assert config == EngineConfig(model="m", dtype="float16", device="cpu", **stored)
    assert all(getattr(config, name) is value for name, value in stored.items())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: EngineConfig(model="m", runner="owl"),
            "runner must be one of 'auto', 'generate', 'pooling'",
        ),
        (lambda: EngineConfig(model="\ud800"), "model must be valid Unicode"),
        (lambda: EngineConfig(model="m", limit_mm_per_prompt={"owl": 1}), "the key 'owl' is not supported"),
        (lambda: EngineConfig(model="m", limit_mm_per_prompt={"audio": 1}), "audio must be 0"),
        (lambda: MediaLimits(max_frames=0), "media_limits.max_frames must be a finite number above 0"),
        (lambda: ServerSettings(("m",), max_body_bytes=0), "max_body_bytes must be an integer"),
    ],
)
def test_a_bad_setting_is_a_config_error(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(stop="a", structured_outputs={"regex": "a"}, repetition_detection={}),
        StructuredOutputsParams(choice=("a", "b")),
        RepetitionDetectionParams(max_pattern_size=2, min_count=2),
        PoolingParams(dimensions=2),
        PoolerConfig(pooling_type="MEAN"),
        LoRARequest("owl", 1, Path("owl")),
    ],
    ids=lambda params: type(params).__name__,
)
def test_public_options_are_ordinary_dataclasses(params):
    rebuilt = type(params)(**dataclasses.asdict(params))
    assert params == rebuilt == dataclasses.replace(params) == copy.deepcopy(params)
    assert params == pickle.loads(pickle.dumps(params))


def test_a_subclass_keeps_the_ranges_and_may_add_any_field():
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Mine(SamplingParams):
        top_p: float = 0.5
        note: "Undefined" = None  # noqa: F821

    assert (Mine(note=len).top_p, Mine(stop="a").stop) == (0.5, ["a"])
    with pytest.raises(RequestError, match="top_p must be"):
        Mine(top_p=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_p", 2), ("stop_token_ids", [100]), ("allowed_token_ids", [100]), ("logit_bias", {"100": 1})],
)
def test_a_field_that_is_set_later_is_checked_at_submission(name, value):
    setattr(params := SamplingParams(), name, value)
    with pytest.raises(RequestError) as raised:
        params._checked_copy(100)
    assert raised.value.param == name


@pytest.mark.parametrize(
    "given",
    [{"stop_token_ids": [-1] * 1000}, {"logit_bias": dict.fromkeys(range(1000), 101)}],
    ids=["list", "dict"],
)
def test_many_bad_entries_cost_one_complaint(given):
    with mock.patch.object(base, "refusal", wraps=base.refusal) as spy, pytest.raises(RequestError):
        SamplingParams(**given)
    assert spy.call_args.args[0].error_count() == 1
