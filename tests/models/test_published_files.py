"""Each family around its published files, and in each way that transformers, PEFT and trainers save it."""

import shutil
from functools import cache

import pytest
import torch
import transformers

from foveal import LLM, CheckpointError, LoRARequest
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_idefics3, save_llama
from tests.support.engines import greedy, noise, recorded_logits, user
from tests.support.minicpmv import prompt_of
from tests.support.published import QWEN_VL, save_published_minicpmv, save_published_qwen_vl
from tests.support.qwen import save_qwen

MESSAGES = user(noise(84, 56), "What is in this picture?")
TEXT = [{"role": "user", "content": "What is a bridge?"}]
_OTHERS = {
    "idefics3": save_idefics3,
    "smolvlm": lambda folder: save_idefics3(folder, video=True),
    "llama": save_llama,
    "qwen2": lambda folder: save_qwen(folder, "2"),
    "qwen3": lambda folder: save_qwen(folder, "3"),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("published")
        return save_published_qwen_vl(folder, name) if name in QWEN_VL else _OTHERS[name](folder)

    return folder_of


def first_logits(folder, messages=MESSAGES, adapter=None, **options):
    llm = LLM(folder, dtype="float32", max_model_len=1024, **options)
    with recorded_logits() as rows:
        [output] = llm.chat(messages, greedy(1), lora_request=adapter and LoRARequest("a", 1, adapter))
    return output.prompt_token_ids, rows[0]


class Reference:
    def __init__(self, folder):
        self.sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        auto = transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(folder, dtype=torch.float32)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.messages = MESSAGES if self.sees else TEXT

    @torch.no_grad()
    def check(self, folder, **options):
        inputs = self.processor.apply_chat_template(
            self.messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids, logits = first_logits(folder, self.messages, **options)
        assert ids == inputs["input_ids"][0].tolist()
        torch.testing.assert_close(logits, self.model(**inputs).logits[0, -1], atol=1e-4, rtol=1e-5)

    def save_as_a_trainer(self, folder, processing_class):
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
        transformers.Trainer(self.model, arguments, processing_class=processing_class).save_model()


@pytest.mark.parametrize(
    "name", [QWEN_VL[0], *(pytest.param(n, marks=pytest.mark.slow) for n in QWEN_VL[1:])]
)
def test_qwen_vl_as_published_equals_transformers(folder_of, name):
    Reference(folder_of(name)).check(folder_of(name))


@pytest.mark.slow
def test_minicpmv_as_published_equals_its_oracle(tmp_path):
    oracle = save_published_minicpmv(tmp_path)
    ids, logits = first_logits(tmp_path)
    [span] = prompt_of(LLM(tmp_path, max_model_len=1024), MESSAGES).spans
    # <image_id>0</image_id><image>, a run of <unk>, and </image>
    assert ids[span.start - 4 : span.end + 1] == [151658, 15, 151659, 151646, *[128244] * 64, 151647]
    torch.testing.assert_close(logits, oracle.logits(ids, [span])[-1], atol=1e-4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QWEN_VL, *_OTHERS])
class TestEachWayToSave:
    def test_transformers(self, folder_of, name, tmp_path):
        reference = Reference(folder_of(name))
        reference.processor.save_pretrained(tmp_path)
        reference.model.save_pretrained(tmp_path, max_shard_size="40KB")
        reference.check(tmp_path)
        reference.model.to(torch.bfloat16).save_pretrained(tmp_path, save_original_format=False)
        Reference(tmp_path).check(tmp_path)

    def test_over_the_published_files(self, folder_of, name, tmp_path):
        reference = Reference(shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True))
        reference.save_as_a_trainer(tmp_path, reference.processor)
        reference.check(tmp_path)

    def test_a_trainer_that_saves_no_processor(self, folder_of, name, tmp_path):
        reference = Reference(folder_of(name))
        reference.save_as_a_trainer(tmp_path, getattr(reference.processor, "tokenizer", None))
        missing = "preprocessor_config.json" if reference.sees else "tokenizer.json"
        with pytest.raises(CheckpointError, match=f"has no {missing}.*tokenizer="):
            LLM(tmp_path)
        reference.check(tmp_path, tokenizer=str(folder_of(name)))

    def test_peft(self, folder_of, name, tmp_path):
        reference = Reference(folder_of(name))
        reference.model = save_adapter(reference.model, tmp_path / "first", "all-linear")
        reference.save_as_a_trainer(tmp_path / "adapter", reference.processor)
        reference.check(folder_of(name), adapter=tmp_path / "adapter")

        reference.model = reference.model.merge_and_unload()
        reference.save_as_a_trainer(tmp_path / "merged", reference.processor)
        reference.check(tmp_path / "merged")

        reference = Reference(folder_of(name))  # transformers saves an adapter that it holds itself
        reference.model.load_adapter(tmp_path / "adapter")
        reference.model.save_pretrained(tmp_path / "held")
        reference.check(folder_of(name), adapter=tmp_path / "held")
