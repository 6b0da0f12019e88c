import gc
import io
import shutil
import weakref
from dataclasses import replace

import numpy as np
import PIL.ImageDraw
import pytest
import torch

from foveal import (
    LLM,
    CheckpointError,
    ConfigError,
    EngineError,
    MediaError,
    PromptTooLongError,
    RequestError,
    SamplingParams,
)
from foveal.worker.encoder import Encoder
from foveal.worker.model_runner import ModelRunner
from tests.support.engines import bits, greedy, ledger, noise, runner_of, user


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture
def fresh(tiny_smolvlm):
    return LLM(tiny_smolvlm)


def test_a_result_has_vllms_fields_and_what_the_model_saw(fresh):
    [output] = fresh.chat(user(noise(96, 60), "Hi"), greedy(3, logprobs=2))
    [answer], [image] = output.outputs, output.media
    assert output.prompt == "<|im_start|>User: <image>Hi<end_of_utterance>\nAssistant:"
    assert (output.finished, output.num_cached_tokens, answer.finish_reason) == (True, 0, "length")
    chosen = [step[token_id] for step, token_id in zip(answer.logprobs, answer.token_ids, strict=True)]
    assert [entry.rank for entry in chosen] == [1, 1, 1]
    assert answer.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
    metrics = output.metrics
    assert (
        metrics.arrival_time
        <= metrics.first_scheduled_time
        <= metrics.first_token_time
        <= metrics.finished_time
    )

    assert (image.source_size, image.size, image.num_encoded_units) == ((96, 60), (96, 64), 7)
    assert (image.boxes[4], image.boxes[6]) == ((1 / 3, 0.5, 2 / 3, 1), (0, 0, 1, 1))
    pad = fresh.get_tokenizer().convert_tokens_to_ids("<image>")
    pads = [index for index, token_id in enumerate(output.prompt_token_ids) if token_id == pad]
    assert pads == [index for start, end in image.spans for index in range(start, end)]


def test_a_changed_tile_costs_itself_and_the_overview(fresh):
    screen = noise(96, 96)
    fresh.chat(user(screen, "What is there?"), greedy(1))
    PIL.ImageDraw.Draw(screen).rectangle((40, 40, 50, 50), "red")
    [image] = fresh.chat(user(screen, "What is there?"), greedy(1))[0].media
    assert [index for index, cached in enumerate(image.cached) if not cached] == [4, 9]


def test_a_repeated_file_is_not_decoded_again(fresh, monkeypatch):
    file = io.BytesIO()
    noise().save(file, "PNG")
    [first] = fresh.chat(user({"image": file.getvalue()}), greedy())
    monkeypatch.setattr("foveal.media.image._FileImage.decode", None)
    assert bits(fresh.chat(user({"image": file.getvalue()}), greedy())[0]) == bits(first)


def test_a_salt_keeps_both_caches_apart(fresh):
    prompt = {"prompt": "<image>?", "multi_modal_data": {"image": noise()}}
    outputs = [fresh.generate({**prompt, "cache_salt": salt}, greedy())[0] for salt in ("a", "b", "a")]
    assert [(bool(o.num_cached_tokens), o.media[0].num_encoded_units) for o in outputs] == [
        (0, 7),
        (0, 7),
        (1, 0),
    ]


def test_an_image_may_be_a_picture_an_array_a_tensor_or_a_path(llm, tmp_path):
    image, array = noise(), np.array(noise())
    image.save(tmp_path / "a.png")
    sources = [
        image,
        [image],
        array,
        array[None],
        torch.from_numpy(array).permute(2, 0, 1),
        tmp_path / "a.png",
    ]
    prompts = [{"prompt": "<image>?", "multi_modal_data": {"image": source}} for source in sources]
    assert len({repr(bits(output)) for output in llm.generate(prompts, greedy())}) == 1


def test_n_samples_differ_and_a_seed_repeats_them(llm):
    first, again, other = llm.generate(["Once"] * 3, [SamplingParams(n=3, seed=seed) for seed in (1, 1, 99)])
    assert [answer.index for answer in first.outputs] == [0, 1, 2]
    assert len({tuple(answer.token_ids) for answer in first.outputs}) == 3
    assert bits(first) == bits(again) != bits(other)


def test_the_engines_seed_covers_requests_without_one(tiny_llama):
    first, again, other = (bits(LLM(tiny_llama, seed=seed).generate("Once")[0]) for seed in (1, 1, 2))
    assert first == again != other


def test_the_ways_to_stop(llm):
    tokenizer = llm.get_tokenizer()
    eos, (a, b) = tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(["a", "b"])

    def answer(**options):
        [result] = llm.generate("x", SamplingParams(temperature=0, max_tokens=5, **options))[0].outputs
        return result.text, len(result.token_ids), result.finish_reason, result.stop_reason

    wants_eos, wants_a = {eos: 100, a: 50}, {a: 100, b: 50}
    assert answer(logit_bias=wants_eos) == ("", 1, "stop", None)
    assert answer(logit_bias=wants_eos, min_tokens=2) == ("aa", 3, "stop", None)
    assert answer(logit_bias=wants_eos, ignore_eos=True) == ("", 5, "length", None)
    assert (
        answer(logit_bias=wants_eos, ignore_eos=True, skip_special_tokens=False)[0]
        == "<end_of_utterance>" * 5
    )
    assert answer(logit_bias=wants_a, stop_token_ids=[a]) == ("", 1, "stop", a)
    assert answer(logit_bias=wants_a, stop_token_ids=[a], min_tokens=1) == ("b", 2, "stop", a)
    assert answer(logit_bias=wants_a, stop="aaa") == ("", 3, "stop", "aaa")
    assert answer(logit_bias=wants_a, stop=["aaa"], include_stop_str_in_output=True)[0] == "aaa"
    assert answer(logit_bias=wants_a, stop="aa", min_tokens=3) == ("aa", 4, "stop", "aa")
    assert answer(logit_bias=wants_a, stop="ab") == ("aaaaa", 5, "length", None)


def test_no_parameters_means_the_generation_config(tiny_llama, tmp_path):
    for file in tiny_llama.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.7, "max_new_tokens": 3}')
    llm = LLM(tmp_path)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, temperature=0.7, max_tokens=3)
    assert llm.generate("x")[0].outputs[0].token_ids == llm.generate("x", greedy(3))[0].outputs[0].token_ids


@pytest.mark.parametrize("length", [255, 256, 257])
def test_the_limit_is_exact_and_a_refusal_says_what_to_lower(tiny_smolvlm, monkeypatch, length):
    llm = LLM(tiny_smolvlm, max_model_len=256)
    image_tokens = len(
        llm.generate({"prompt": "<image>", "multi_modal_data": {"image": noise()}})[0].prompt_token_ids
    )
    prompt = {
        "prompt": "<image>" + "~" * (length - image_tokens),
        "multi_modal_data": {"image": noise(seed=1)},
    }
    if length < 256:
        [answer] = llm.generate(prompt, greedy(9))[0].outputs
        assert (len(answer.token_ids), answer.finish_reason) == (1, "length")
        return
    monkeypatch.setattr("foveal.media.image._PillowImage.decode", None)
    expected = (
        rf"is 256 .*{length} tokens \(text {length - image_tokens}, image 1: {image_tokens}\).*longest_edge"
    )
    with pytest.raises(PromptTooLongError, match=expected):
        llm.generate(prompt)
    monkeypatch.undo()
    assert llm.generate({**prompt, "prompt": "<image>?"})[0].finished


def test_old_media_is_dropped_only_on_request_whole_and_reported(tiny_smolvlm):
    llm = LLM(tiny_smolvlm, max_model_len=350)
    turns = [turn for seed in range(3) for turn in user(noise(seed=seed), "Next")]
    with pytest.raises(PromptTooLongError, match="image 3: "):
        llm.chat(turns, greedy())
    [output] = llm.chat(turns, greedy(), drop_oldest_media=True)
    assert [(item.dropped, len(item.spans)) for item in output.media] == [(True, 0), (False, 7), (False, 7)]
    assert bits(output) == bits(llm.chat([*user("Next"), *turns[1:]], greedy())[0])


def test_a_unit_runs_whatever_the_budgets(tiny_smolvlm, llm):
    tight = LLM(tiny_smolvlm, mm_processor_cache_gb=1e-9, max_num_batched_tokens=5)
    tight._engine._core.scheduler._budgets = replace(tight._engine._core.scheduler._budgets, encode_cost=1)
    conversations = [user(noise(seed=seed)) for seed in (1, 2, 3, 1)]
    assert list(map(bits, tight.chat(conversations, greedy()))) == list(
        map(bits, llm.chat(conversations, greedy()))
    )


@pytest.mark.parametrize("fault", ["a row too few", "NaN", "an exception"])
def test_a_failing_encoder_costs_only_its_own_request(fresh, llm, fault):
    conversations = [user(PIL.Image.new("RGB", (64, 64), (level,) * 3), "Hi") for level in (10, 20, 30)]
    models = runner_of(fresh)._models
    model = models._base

    def encode(units):
        rows = model.encode(units)
        if not any(unit.pixels.max() == 20 for unit in units):
            return rows
        if fault == "an exception":
            raise MemoryError
        return rows[1:] if fault == "a row too few" else rows.index_fill(0, torch.tensor([0]), torch.nan)

    models._base = replace(model, encode=encode)
    with pytest.raises(
        EngineError, match=r"prompts\[1\]: Encoding media failed.*2 others finished"
    ) as caught:
        fresh.chat(conversations, greedy())
    expected = list(map(bits, llm.chat(conversations, greedy())))
    first, failed, third = caught.value.results
    assert (bits(first), failed, bits(third)) == (expected[0], caught.value, expected[2])
    assert ledger(fresh) == (0, 0, 0)

    models._base = model  # nothing of the failure was cached
    assert bits(fresh.chat(conversations[1], greedy())[0]) == expected[1]


def test_a_failing_decoder_batch_is_retried_member_by_member(fresh, llm, monkeypatch):
    decode = ModelRunner._decode

    def fail_late(runner, result, chunks):
        decode(runner, result, chunks)
        if any(chunk.sequence_id == 1 and chunk.start > 2 for chunk in chunks):
            raise RuntimeError("planted")

    expected = list(map(bits, llm.generate(["a", "b", "c"], greedy(9))))
    monkeypatch.setattr(ModelRunner, "_decode", fail_late)
    with pytest.raises(EngineError, match="planted") as caught:
        fresh.generate(["a", "b", "c"], greedy(9))
    assert [bits(caught.value.results[index]) for index in (0, 2)] == expected[::2]


def test_a_file_that_breaks_while_decoding_costs_only_its_own_request(llm):
    file = io.BytesIO()
    noise().save(file, "JPEG")
    with pytest.raises(MediaError, match=r"prompts\[0\]: image 1: ") as caught:
        llm.chat([user({"image": file.getvalue()[:-128]}), user("Hi")], greedy())
    assert bits(caught.value.results[1]) == bits(llm.chat(user("Hi"), greedy())[0])


def test_an_interrupt_leaves_the_engine_clean(fresh, llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "_decode", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fresh.chat([user(noise()), user("Hi")], greedy())
    assert ledger(fresh) == (0, 0, 0)
    assert bits(fresh.chat(user(noise()), greedy())[0]) == bits(llm.chat(user(noise()), greedy())[0])


@pytest.mark.parametrize("field", ["prompt_token_ids", "stop_token_ids", "allowed_token_ids", "logit_bias"])
def test_ids_outside_the_vocabulary_are_refused(llm, field):
    for token_id in (-1, llm._engine.info.vocab_size, 2**70, 1.0, True):
        options = {field: {token_id: 1} if field == "logit_bias" else [token_id]}
        with pytest.raises(RequestError, match=field):
            llm.generate(options) if field == "prompt_token_ids" else llm.generate(
                "x", SamplingParams(**options)
            )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        (7, "a string or a dict"),
        ("\ud800", "lone surrogates"),
        ({"prompt": "x", "colour": 1}, "'colour' is not supported"),
        ("<image>", "marks 1 images, but 0"),
        ({"prompt": "x", "multi_modal_data": {"image": noise()}}, "marks 0 images, but 1"),
        ({"prompt": "x", "multi_modal_data": {"audio": b""}}, "'audio' is not supported"),
        ({"prompt": "<image>", "multi_modal_data": {"image": [None]}}, "no data"),
        ({"prompt": "x", "mm_processor_kwargs": {"max_pixels": 5}}, "'max_pixels' is not supported"),
        (["fine", {"prompt": None}], r"prompts\[1\]: prompt must be a string"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_prompts_are_refused_by_name(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompt)


def test_limits_on_items(tiny_smolvlm, tiny_llama):
    with pytest.raises(RequestError, match="2 images, but limit_mm_per_prompt is 1"):
        LLM(tiny_smolvlm, limit_mm_per_prompt={"image": 1}).chat(user(noise(), noise()))
    with pytest.raises(RequestError, match="takes no images"):
        LLM(tiny_llama).chat(user(noise()))


def test_local_files_can_be_confined_to_a_folder(tiny_smolvlm, tmp_path):
    (tmp_path / "open").mkdir()
    for name in ("open/a.png", "b.png"):
        noise().save(tmp_path / name)
    llm = LLM(tiny_smolvlm, allowed_local_media_path=tmp_path / "open")
    assert llm.chat(user({"image_url": {"url": (tmp_path / "open/a.png").as_uri()}}))[0].finished
    with pytest.raises(MediaError, match="allowed media folder"):
        llm.chat(user({"image": tmp_path / "b.png"}))


@pytest.mark.parametrize(
    "options",
    [
        {"colour": 1},
        {"quantization": "awq"},
        {"tensor_parallel_size": -1},
        {"pipeline_parallel_size": 0},
        {"distributed_executor_backend": "mpi"},
        {"distributed_executor_backend": "uni", "tensor_parallel_size": 2},
        {"dtype": "int3"},
        {"max_num_seqs": 0},
        {"max_model_len": 10**6},
        {"kv_cache_memory_bytes": 10},
        {"mm_processor_kwargs": {"colour": 1}},
        {"media_limits": {"max_pixels": -1}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"chat_template": "missing.jinja"},
        {"pooler_config": {"dimensions": 999}},
        {"allowed_local_media_path": "/no/such/folder"},
    ],
    ids=str,
)
def test_engine_options_are_refused_by_name(tiny_llama, options):
    with pytest.raises(ConfigError, match="max_pixels" if "media_limits" in options else next(iter(options))):
        LLM(tiny_llama, **options)


def test_a_bad_file_is_named_at_the_start(tiny_llama, tmp_path):
    (tmp_path / "latin.jinja").write_bytes(b"{{ messages }}\xe9")
    with pytest.raises(ConfigError, match=r"chat_template: .*latin\.jinja.*UTF-8"):
        LLM(tiny_llama, chat_template=str(tmp_path / "latin.jinja"))
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_p": 0}')
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*top_p"):
        LLM(folder)


def test_the_tokenizers_chat_options_are_honoured_or_refused_by_name(llm):
    apply = llm.get_tokenizer().apply_chat_template
    ids = apply(user("Hi"), padding=True)
    assert apply(user("Hi"), return_dict=True) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
    assert torch.equal(apply(user("Hi"), return_tensors="pt"), torch.tensor([ids]))
    assert apply(user("Hi"), return_tensors="np", return_dict=True)["input_ids"].tolist() == [ids]
    refused = {"return_tensors": "tf", "truncation": True, "max_length": 2, "padding": "max_length"}
    for name, value in refused.items():
        with pytest.raises(RequestError, match=f"^{name}"):
            apply(user("Hi"), **{name: value})


def test_a_recipes_harmless_options_are_accepted_with_a_notice(tiny_llama, caplog):
    llm = LLM(
        tiny_llama, tensor_parallel_size=0, trust_remote_code=True, gpu_memory_utilization=0.9, swap_space=4
    )
    assert llm.generate("x", greedy())[0].finished
    assert "swap_space has no effect" in caplog.text
    assert "gpu_memory_utilization has no effect" in caplog.text


@pytest.mark.parametrize("way", ["with", "collection"])
def test_closing_releases_the_model_without_the_cycle_collector(tiny_smolvlm, way):
    gc.disable()
    try:
        llm = LLM(tiny_smolvlm)
        llm.chat(user(noise()))
        runner = weakref.ref(runner_of(llm))
        if way == "with":
            with llm, pytest.raises(PromptTooLongError) as _kept:  # its traceback holds the engine
                llm.generate("~" * 5000)
            with pytest.raises(EngineError, match="closed"):
                llm.generate("x")
        else:
            del llm
        assert runner() is None
    finally:
        gc.enable()


def test_a_long_list_holds_few_prompts_pixels_at_once(tiny_smolvlm, monkeypatch):
    llm, alive, peak = LLM(tiny_smolvlm, mm_processor_cache_gb=0, max_num_seqs=2), weakref.WeakSet(), []
    encode = Encoder._store

    def watch(encoder, units):
        alive.update(
            span.unit
            for sequence in llm._engine._core.scheduler.waiting.values()
            for span in sequence.prompt.spans
        )
        alive.update(units)
        peak.append(len(alive))
        encode(encoder, units)

    monkeypatch.setattr(Encoder, "_store", watch)
    gc.disable()
    try:
        llm.chat([user(noise(seed=seed)) for seed in range(40)], greedy(2))
        assert max(peak) <= 6 * 7
        assert not alive
    finally:
        gc.enable()


def test_prompts_run_in_the_order_of_priority_and_return_in_their_own(tiny_llama):
    llm, prompts = LLM(tiny_llama, max_num_seqs=1), ["a", "b", "c", "d"]
    outputs = llm.generate(prompts, greedy(), priority=[2, 0, -1, 0])
    assert [output.prompt for output in outputs] == prompts
    assert [o.prompt for o in sorted(outputs, key=lambda o: o.metrics.finished_time)] == ["c", "b", "d", "a"]
    for priority, cause in [
        ([0], "1 entries for 4 prompts"),
        ([0, 0, 0.5, 0], r"prompts\[2\]: priority must"),
    ]:
        with pytest.raises(RequestError, match=cause):
            llm.generate(prompts, priority=priority)
