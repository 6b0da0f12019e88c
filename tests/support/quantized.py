"""Quantises a tiny checkpoint, and saves the float32 model of its dequantised weights beside it."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file


def by_compressed_tensors(source, folder, weights, activations=None):
    """Gives the quantised folder and the float one."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    model, plain = (transformers.AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    generator = torch.Generator().manual_seed(0)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            arguments, scale, zero = (
                module.quantization_scheme.weights,
                module.weight_scale.data,
                module.weight_zero_point.data,
            )
            top = (
                {4: 6, 8: 448}[arguments.num_bits]
                if arguments.type == "float"
                else 2 ** (arguments.num_bits - 1)
            )
            scales = (
                (0.7 + torch.rand(scale.shape, generator=generator)) * module.weight.data.abs().max() / top
            )
            if (whole := getattr(module, "weight_global_scale", None)) is not None:
                scales = (scales * whole.data.fill_(300)).to(arguments.scale_dtype)
            scale.copy_(scales.log2().round().exp2() if arguments.scale_dtype == torch.uint8 else scales)
            zero.copy_(torch.randint(-3, 4, zero.shape, generator=generator) * (not arguments.symmetric))
            plain.get_submodule(name).weight.data = fake_quantize(
                module.weight.data, scale, zero, arguments, global_scale=whole
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folders = [shutil.copytree(source, folder / name) for name in ("quantised", "float")]
    model.save_pretrained(folders[0])
    compressor.update_config(str(folders[0]))
    plain.save_pretrained(folders[1])
    return folders


def _words(fields, bits, order=None):
    """Packs each row into int32."""
    fields = fields.reshape(len(fields), -1, 32 // bits).long()
    return (fields << bits * torch.tensor(order or range(32 // bits))).sum(dim=-1).int().contiguous()


def by_layout(source, folder, settings, chosen=lambda name: "_proj" in name and "layers" in name):
    """AWQ, GPTQ and block FP8, whose own libraries need a GPU.

    `zero_less` among the settings is what the writer takes off GPTQ's zeros, whatever its config says.
    """
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    plain = dict(tensors)
    for name in [
        name for name in plain if chosen(name) and name.endswith("weight") and plain[name].ndim == 2
    ]:
        encode = encoded_fp8 if settings["quant_method"] == "fp8" else _integers
        rules = (settings.get("dynamic") or {}).items()
        own = next((own for pattern, own in rules if re.match(pattern.removeprefix("+:"), name)), {})
        parts, plain[name] = encode(tensors.pop(name), settings | own, generator)
        tensors |= {name.removesuffix("weight") + end: part.contiguous() for end, part in parts.items()}
    folders = [shutil.copytree(source, folder / name) for name in ("quantised", "float")]
    for each, own in zip(folders, (tensors, plain), strict=True):
        save_file(own, each / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders


def encoded_fp8(weight, settings, generator):
    (outputs, inputs), (height, width) = weight.shape, settings["weight_block_size"]
    scales = (1 + torch.rand(-(-outputs // height), -(-inputs // width), generator=generator)) / 200
    each = torch.kron(scales, torch.ones(height, width))[:outputs, :inputs]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def _integers(weight, settings, generator):
    (outputs, inputs), bits = weight.shape, settings["bits"]
    groups = torch.arange(inputs) // (settings["group_size"] if settings["group_size"] > 0 else inputs)
    if settings.get("desc_act"):
        groups = groups[torch.randperm(inputs, generator=generator)]
    shape, middle = (int(groups.max()) + 1, outputs), 2 ** (bits - 1)
    scales = ((0.7 + torch.rand(shape, generator=generator)) * weight.abs().max() / middle).half()
    zeros = middle + torch.randint(-3, 4, shape, generator=generator) * (not settings.get("sym"))
    codes = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1)
    if settings["quant_method"] == "awq":
        order = [0, 4, 1, 5, 2, 6, 3, 7]
        parts = {"qweight": _words(codes, 4, order), "qzeros": _words(zeros, 4, order)}
    else:
        stored = zeros - settings.get("zero_less", int(settings.get("checkpoint_format") != "gptq_v2"))
        parts = {"qweight": _words(codes.T, bits).T, "qzeros": _words(stored, bits), "g_idx": groups.int()}
    return parts | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
