"""Runs other projects' converters on several checkpoints, in a process that has them on its path.

Its argument is a JSON list of jobs, each a function's name and its arguments. One that fails leaves its
traceback beside its folder.
"""

import json
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import torch
import transformers


def by_llama_cpp(source, folder, rule, has_tower, *flags):
    """The converter knows vocabularies by their hashes, so it is told the rule of these tiny ones."""
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from conversion.ernie import Ernie4_5Model
    from conversion.gemma import Gemma4Model

    Path(folder).mkdir()
    with (
        mock.patch.object(TextModel, "get_vocab_base_pre", return_value=rule),
        mock.patch.object(Ernie4_5Model, "set_vocab", TextModel._set_vocab_gpt2),
        mock.patch.object(Gemma4Model, "set_vocab", TextModel._set_vocab_gpt2),
    ):
        for name, own in [("model", flags), *[("mmproj-model", ["--mmproj"])] * has_tower]:
            sys.argv[1:] = [source, "--outfile", f"{folder}/{name}-F32.gguf", "--outtype", "f32", *own]
            convert_hf_to_gguf.main()


def by_auto_round(source, folder, layout, settings):
    """Its format "fake" has the dequantised weights."""
    # It imports this for data to calibrate on, which plain rounding does without.
    sys.modules["datasets"] = mock.MagicMock(__spec__=ModuleSpec("datasets", None), __version__="4.0.0")
    from auto_round import AutoRound

    for name, own in (("quantised", layout), ("float", "fake")):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tool = AutoRound(
            model, tokenizer, iters=0, disable_opt_rtn=True, amp=False, device_map="cpu", **settings
        )
        tool.quantize_and_save(f"{folder}/{name}", format=own)


def by_bitsandbytes(source, folder, settings):
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    model.save_pretrained(f"{folder}/quantised")
    plain = transformers.AutoModelForCausalLM.from_pretrained(source)
    plain.load_state_dict(model.dequantize(torch.float32).state_dict())
    plain.save_pretrained(f"{folder}/float")


if __name__ == "__main__":
    for function, source, folder, *arguments in json.loads(sys.argv[1]):
        try:
            globals()[function](source, folder, *arguments)
        except (Exception, SystemExit):
            Path(f"{folder}.error").write_text(traceback.format_exc())
