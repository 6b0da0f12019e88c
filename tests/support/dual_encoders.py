"""Tiny SigLIP, SigLIP 2 and CLIP checkpoints, and what transformers makes of them."""

import torch
import transformers
from tokenizers import processors
from torch.nn.functional import normalize

from tests.support.checkpoints import randomized, tiny_tokenizer

POSITIONS = 24
_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4}


def save_dual_encoder(folder, kind="siglip"):
    tokenizer = tiny_tokenizer(["<pad>", "<bos>", "<eos>"], pad_token="<pad>", eos_token="<eos>")
    ends = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<bos>", "<eos>")]
    layout = "<bos> $A <eos>" if kind == "clip" else "$A <eos>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(layout, special_tokens=ends)
    tokenizer.save_pretrained(folder)
    text = {**_TOWER, "vocab_size": len(tokenizer), "max_position_embeddings": POSITIONS}
    text |= {"bos_token_id": ends[0][1], "eos_token_id": ends[1][1]}
    vision, square = {**_TOWER, "patch_size": 6, "image_size": 32}, {"height": 32, "width": 32}
    if kind == "clip":
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=40)
        pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 36}, crop_size=square)
    elif kind == "siglip":
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        pictures = transformers.SiglipImageProcessor(size=square)
    else:
        vision = {**_TOWER, "patch_size": 6, "num_patches": 16}
        config = transformers.Siglip2Config(text_config=text, vision_config=vision)
        pictures = transformers.Siglip2ImageProcessor(patch_size=6, max_num_patches=30)
    pictures.save_pretrained(folder)
    randomized(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    return folder


@torch.no_grad()
def reference_vectors(folder, pictures, texts, tokenizer=transformers.TokenizersBackend, **options):
    """Normalised: the pictures' and then the texts'."""
    model = transformers.AutoModel.from_pretrained(folder)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt", **options)
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer.from_pretrained(folder)(texts, padding="max_length", max_length=length)["input_ids"]
    outputs = model(input_ids=torch.tensor(ids), **pixels)
    return normalize(torch.cat([outputs.image_embeds, outputs.text_embeds]))


def as_prompts(pictures, texts=()):
    return [*({"multi_modal_data": {"image": picture}} for picture in pictures), *texts]


def vectors(llm, prompts, **options):
    return torch.tensor([result.outputs.embedding for result in llm.embed(prompts, **options)])
