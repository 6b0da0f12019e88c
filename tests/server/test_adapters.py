import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import click
import pytest
import transformers

from foveal import LLM, ConfigError, LoRARequest, run_batch
from foveal.cli.serve import serve
from tests.server.client import CHAT, GREEDY, image, question, refusal, said, served
from tests.support.adapters import save_adapter
from tests.support.batch import request
from tests.support.engines import greedy, noise
from tests.support.server import latched, wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
BODY = question(image(), "What?", logprobs=True)


@pytest.fixture(scope="module")
def folders(tiny_smolvlm, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("owl", "wren")):
        model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_smolvlm)
        save_adapter(model, root / name, "all-linear", seed=seed)
    return root


@pytest.fixture(scope="module")
def expected(tiny_smolvlm, folders):
    """The logprobs of the answer to BODY, by adapter."""
    found = {}
    for name in ("owl", "wren", None):
        adapter = name and LoRARequest(name, 1, folders / name)
        (answer,) = LLM(tiny_smolvlm).chat(BODY["messages"], greedy(6), lora_request=adapter)[0].outputs
        found[name] = [row[i].logprob for i, row in zip(answer.token_ids, answer.logprobs, strict=True)]
    assert len(set(map(tuple, found.values()))) == 3
    return found


@pytest.fixture(scope="module")
def tuned(tiny_smolvlm, folders):
    settings = {"lora_modules": {"owl": str(folders / "owl")}, "allow_runtime_lora_updating": True}
    with served(tiny_smolvlm, {**settings, "api_keys": ("none",)}) as client:
        client.headers["Authorization"] = "Bearer none"
        yield client


def logprobs(client, model):
    (choice,) = client.ask({**BODY, "model": model})["choices"]
    return [step["logprob"] for step in choice["logprobs"]["content"]]


def load(client, name, folder, **fields):
    return client.post(LOAD, json={"lora_name": name, "lora_path": str(folder), **fields})


def test_adapters_are_listed_and_chosen_as_models(tuned, expected):
    assert [(card.id, card.parent) for card in tuned.openai.models.list()] == [
        ("tiny", None),
        ("owl", "tiny"),
    ]
    assert tuned.openai.models.retrieve("owl").id == "owl"
    assert (logprobs(tuned, "owl"), logprobs(tuned, "tiny")) == (expected["owl"], expected[None])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, question()),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/pooling", {"messages": said("Hi")}),
        ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 1}}),
        ("/encode", {"text": "Hi"}),
    ],
)
def test_every_route_runs_the_adapter(tuned, path, body):
    with mock.patch.object(tuned.core, "add", wraps=tuned.core.add) as add:
        assert tuned.ask({**body, "model": "owl"}, path).get("model", "owl") == "owl"
    assert add.call_args.args[0].prepared.prompt.adapter is tuned.service.adapters.named("owl", "model")


def test_lora_path_names_a_loaded_adapter_and_never_a_folder(tuned, folders):
    batch = tuned.ask({"text": ["Hi", "Hi"], "lora_path": ["owl", None]}, "/encode")
    alone = [tuned.ask({"text": "Hi", "model": model}, "/encode") for model in ("owl", "tiny")]
    assert batch[0]["embedding"] == alone[0]["embedding"] != alone[1]["embedding"] == batch[1]["embedding"]
    body = {"text": "Hi", "lora_path": str(folders / "wren"), "sampling_params": GREEDY}
    assert refusal(tuned.post("/generate", json=body), 404)["param"] == "lora_path"
    assert refusal(tuned.post("/generate", json={**body, "model": "owl"}))["param"] == "lora_path"


def test_an_adapter_changes_only_when_it_is_loaded_again(tuned, folders, expected, tmp_path):
    shutil.copytree(folders / "owl", tmp_path, dirs_exist_ok=True)
    assert load(tuned, "mine", tmp_path).status_code == 200
    shutil.copytree(folders / "wren", tmp_path, dirs_exist_ok=True)
    assert refusal(load(tuned, "mine", tmp_path, load_inplace=False))["param"] == "lora_name"
    assert refusal(load(tuned, "mine", folders))["param"] == "lora_path"
    assert logprobs(tuned, "mine") == expected["owl"]
    assert load(tuned, "mine", tmp_path).status_code == 200
    assert logprobs(tuned, "mine") == expected["wren"]

    with ThreadPoolExecutor(1) as pool:
        with latched(tuned.service.llm._engine._planner, "prepare") as calls:
            in_flight = pool.submit(logprobs, tuned, "mine")
            wait_until(lambda: calls)
            assert tuned.post(UNLOAD, json={"lora_name": "mine"}).status_code == 200
        assert in_flight.result() == expected["wren"]
    assert refusal(tuned.post(CHAT, json={**BODY, "model": "mine"}), 404)["param"] == "model"
    assert refusal(tuned.post(UNLOAD, json={"lora_name": "mine"}), 404)["param"] == "lora_name"


def test_loading_needs_the_flag_the_key_and_a_name_of_its_own(server, tuned, folders):
    for path, body in (
        (LOAD, {"lora_name": "a", "lora_path": str(folders / "owl")}),
        (UNLOAD, {"lora_name": "owl"}),
    ):
        assert "--allow-runtime-lora-updating" in refusal(server.post(path, json=body), 403)["message"]
        refusal(tuned.post(path, json=body, headers={"Authorization": "Bearer other"}), 401)
    for name in ("tiny", " "):
        assert refusal(load(tuned, name, folders / "owl"))["param"] == "lora_name"


def test_a_bad_adapter_stops_the_start(tiny_smolvlm, tmp_path):
    message = r"^--lora-modules: The adapter 'owl' was not loaded: .* has no adapter_config\.json\.$"
    with (
        pytest.raises(ConfigError, match=message),
        served(tiny_smolvlm, {"lora_modules": {"owl": str(tmp_path)}}),
    ):
        pass


def test_the_flag_takes_vllms_forms():
    def parsed(*words):
        return serve.make_context("serve", list(words)).params

    as_json = json.dumps({"name": "c", "path": "z=1", "base_model_name": "m"})
    found = parsed("--lora-modules", "a=x", "b=y=2", as_json, "--lora-modules=d=w", "e=v", "model")
    assert found["lora_modules"] == {"a": "x", "b": "y=2", "c": "z=1", "d": "w", "e": "v"}
    assert found["model"] == "model"
    for bad in (["a"], ["a="], ["{"], ['{"name": "a", "path": "x", "owl": 1}'], ["a=x", "a=y"]):
        with pytest.raises(click.BadParameter):
            parsed("model", "--lora-modules", *bad)


def test_a_batch_job_uses_adapters_and_knows_them_by_content(tiny_smolvlm, folders, expected, tmp_path):
    def job(name, source="in", **options):
        paths = tmp_path / source, tmp_path / f"{source}.out"
        return list(run_batch(*paths, model=tiny_smolvlm, lora_modules={"mine": name}, **options))

    (tmp_path / "in").write_text(f"{request('mine', {**BODY, 'model': 'mine'})}\n{request('base', BODY)}")
    choices = {row["custom_id"]: row["response"]["body"]["choices"][0] for row in job(folders / "owl")}
    found = {name: [step["logprob"] for step in choices[name]["logprobs"]["content"]] for name in choices}
    assert found == {"mine": expected["owl"], "base": expected[None]}
    assert job(shutil.copytree(folders / "owl", tmp_path / "moved")) == []
    with pytest.raises(ConfigError, match=r"lora_modules\.mine was"):
        job(folders / "wren")
    noise().save(tmp_path / "a.png")
    [row] = job(folders / "owl", "a.png", prompt="What?", max_tokens=1)
    assert row["response"]["body"]["model"] == "mine"
