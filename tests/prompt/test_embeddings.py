import base64
import io

import numpy as np
import pytest
import torch
from safetensors.torch import save

from foveal import LLM, RequestError
from tests.support.engines import bits, greedy, noise, user
from tests.support.minicpmv import save_minicpmv
from tests.support.qwen import END, START, save_qwen_vl


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm)


def answer(llm, part, **options):
    return bits(llm.chat(user(part, "What?"), greedy(), **options)[0])


def base64_of(write):
    file = io.BytesIO()
    write(file)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize("family", ["smolvlm", "qwen", "minicpmv"])
def test_embeddings_stand_for_their_image_to_the_bit(tiny_smolvlm, tmp_path, family):
    {"smolvlm": lambda _: None, "qwen": lambda folder: save_qwen_vl(folder, "3"), "minicpmv": save_minicpmv}[
        family
    ](tmp_path)
    llm, image = LLM(tiny_smolvlm if family == "smolvlm" else tmp_path), noise(90, 61)
    embeds = llm.image_embeds(image)
    for given in (embeds, base64.b64encode(save(embeds)).decode()):
        assert answer(llm, {"image_embeds": given}) == answer(llm, image)
    assert answer(llm, {"image_embeds": {**embeds, "image_embeds": -embeds["image_embeds"]}}) != answer(
        llm, image
    )


def test_rows_alone_are_one_unit(llm):
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    rows = llm.image_embeds(noise(), **options)["image_embeds"]
    expected = answer(llm, noise(), **options)
    assert answer(llm, {"image_embeds": base64_of(lambda file: np.save(file, rows.numpy()))}) == expected
    raw = [
        {"prompt": "<image>?<image>", "multi_modal_data": {"image": images}}
        for images in (torch.stack([rows, rows]), [noise()] * 2)
    ]
    assert len({repr(bits(output)) for output in llm.generate(raw, greedy(), **options)}) == 1


def test_markers_tell_three_stacked_images_from_a_picture(llm):
    tensor = torch.full((3, 16, 48), 100.0)
    for count, size in ((3, (448, 448)), (1, (48, 16))):
        [output] = llm.generate(
            {"prompt": "<image>" * count, "multi_modal_data": {"image": tensor}}, greedy(1)
        )
        assert [report.source_size for report in output.media] == [size] * count


def test_vllms_form_for_qwen_holds_several_images(tmp_path):
    llm, images = LLM(save_qwen_vl(tmp_path, "2.5")), [noise(84, 56), noise(56, 112)]
    rows = torch.cat([llm.image_embeds(image)["image_embeds"] for image in images])
    given = {"image_embeds": rows, "image_grid_thw": torch.tensor([[1, 4, 6], [1, 8, 4]])}
    prompts = [
        {"prompt": f"{START}<|image_pad|>{END}" * 2, "multi_modal_data": {"image": x}}
        for x in (given, images)
    ]
    first, second = llm.generate(prompts, greedy())
    assert bits(first) == bits(second)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.ones(16, 47), r"takes \[rows, 48\]"),
        (torch.ones(17, 48), "17 rows, but an image without image_size takes 16"),
        (
            {"image_embeds": torch.ones(16, 48), "image_size": [96, 64]},
            "96x64 pixels with these options takes 112",
        ),
        ({"image_embeds": torch.ones(16, 48), "image_size": [0, 64]}, "image_size"),
        ({"image_embeds": torch.ones(16, 48), "image_grid_thw": [1, 4, 4]}, "image_grid_thw"),
        ({"image_embeds": torch.ones(16, 48), "colour": 1}, "'colour' is not supported"),
        (torch.full((16, 48), torch.nan), "not finite"),
        (torch.ones(16, 48, dtype=torch.int32), "floats"),
        (torch.ones(16, 48).to_sparse(), "dense"),
        (base64_of(lambda file: torch.save(torch.ones(16, 48), file)), "pickles are never read"),
        (base64_of(lambda file: np.save(file, np.array([{}]))), "pickles are never read"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_embeddings_are_refused(llm, given, message):
    with pytest.raises(RequestError, match=message):
        answer(llm, {"image_embeds": given})


def test_embeddings_can_be_turned_off(tiny_smolvlm):
    with pytest.raises(RequestError, match="enable_mm_embeds"):
        answer(LLM(tiny_smolvlm, enable_mm_embeds=False), {"image_embeds": torch.ones(16, 48)})
