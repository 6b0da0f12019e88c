import numpy as np
import pytest
import torch
import transformers

from foveal import LLM
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import open_image
from foveal.media.sources import MediaAccess
from foveal.models.idefics3.processor import Idefics3Processor
from tests.support.checkpoints import save_idefics3
from tests.support.engines import greedy, mean_kl, noise, recorded_logits, user

CONVERSATIONS = {
    "text": user("What is a bridge?"),
    "wide": user(noise(161, 84), "Describe it."),
    "tall, after text": user("Look.", noise(33, 184)),
    "enlarged": user(noise(5, 7)),
    "two images, two turns": [
        *user(noise(seed=1), "One"),
        {"role": "assistant", "content": [{"type": "text", "text": "A river."}]},
        *user("and", noise(40, 40, seed=2), "two"),
    ],
}


@pytest.fixture(scope="module", params=["Idefics3", "SmolVLM2"])
def folder(request, tmp_path_factory, tiny_smolvlm):
    return tiny_smolvlm if request.param == "SmolVLM2" else save_idefics3(tmp_path_factory.mktemp("idefics3"))


def reference_logits(folder, inputs, answer):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]])], dim=1)
    with torch.no_grad():
        return model(input_ids=ids, pixel_values=inputs.get("pixel_values")).logits[0, -len(answer) :]


def run(folder, messages, dtype, options):
    with recorded_logits() as rows:
        [output] = LLM(folder, dtype=dtype).chat(messages, greedy(), mm_processor_kwargs=options)
    return output, torch.stack(rows)


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize(
    "options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 50}}], ids=str
)
def test_equals_transformers(folder, name, options):
    inputs = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(
        CONVERSATIONS[name],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=dict(options),
    )
    output, logits = run(folder, CONVERSATIONS[name], "float32", options)
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    expected = reference_logits(folder, inputs, output.outputs[0].token_ids)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    output, logits = run(folder, CONVERSATIONS[name], "auto", options)
    assert mean_kl(reference_logits(folder, inputs, output.outputs[0].token_ids), logits) < 2e-5


def test_video_equals_transformers(tiny_smolvlm):
    frames = np.stack([np.asarray(noise(60, 40, seed)) for seed in range(3)])
    metadata = {"fps": 10, "duration": 75.5, "total_num_frames": 755, "frames_indices": [0, 305, 754]}
    prompt = "<|im_start|>User: <video>What happens?"
    inputs = transformers.AutoProcessor.from_pretrained(tiny_smolvlm)(
        text=prompt,
        videos=[[frames]],
        video_metadata=[[dict(metadata)]],
        do_sample_frames=False,
        return_tensors="pt",
    )
    with recorded_logits() as rows:
        [output] = LLM(tiny_smolvlm, dtype="float32").generate(
            {"prompt": prompt, "multi_modal_data": {"video": (frames, metadata)}}, greedy()
        )
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert output.media[0].frame_times == (0, 30.5, 75.4)
    expected = reference_logits(tiny_smolvlm, inputs, output.outputs[0].token_ids)
    torch.testing.assert_close(torch.stack(rows), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("edge", [31, 32, 33, 64, 97])
def test_tiles_equal_the_reference_around_every_rounding_edge(tiny_smolvlm, edge):
    ours = Idefics3Processor(Checkpoint(str(tiny_smolvlm)))
    theirs = transformers.AutoProcessor.from_pretrained(tiny_smolvlm).image_processor
    sizes = [
        (161, 184),
        (1, 1),
        (499, 1),
        (22, 3),
        *((96, side) for side in (31, 32, 33, 63, 64, 65, 66, 95, 96)),
    ]
    for size in [*sizes, *(size[::-1] for size in sizes)]:
        image, options = noise(*size), {"size": {"longest_edge": edge}}
        plan = ours.plan_image(open_image(image, MediaAccess()), options, 0)
        expected = theirs(image, **options, do_rescale=False, do_normalize=False, return_tensors="pt")[
            "pixel_values"
        ][0]
        assert len(plan.slots) == len(expected), size
        assert np.array_equal(np.concatenate(list(plan.cut())), expected.permute(0, 2, 3, 1)), size


def test_only_a_great_change_of_shape_is_noted(tiny_smolvlm):
    def notes(*size, **options):
        return processor.plan_image(open_image(noise(*size), MediaAccess()), options, 0).notes

    processor = Idefics3Processor(Checkpoint(str(tiny_smolvlm)))
    assert "4096x18 is stretched to 96x32" in notes(4096, 18)[0]
    assert "18x4096 is stretched to 32x96" in notes(18, 4096)[0]
    assert notes(257, 27) == notes(210, 90, do_image_splitting=False) == ()
