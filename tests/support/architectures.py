"""The tiny settings of each architecture that runs with transformers' processor and tower.

The manual's list of those is checked against `ARCHITECTURES`. In a config, a token stands for its id.
"""

from typing import NamedTuple

PAD, START, END = "<image>", "<start>", "<end>"

_WIDTH = 48
TEXT = {
    "hidden_size": _WIDTH,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": "<bos>",
    "eos_token_id": "<eos>",
    "pad_token_id": "<pad>",
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 2]}
_TURNING = {"head_dim": 12, "rope_parameters": _AXES}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 48,
    "rope_parameters": _AXES,
    **{f"linear_{name}_head_dim": 12 for name in ("key", "value")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
_LLAMA, _QWEN2 = {"model_type": "llama"}, {"model_type": "qwen2"}
_QWEN3 = {"model_type": "qwen3", "head_dim": 16}

_BLOCKS = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILE = _BLOCKS | {"image_size": 32, "patch_size": 8}
_CLIP, _SIGLIP = (_TILE | {"model_type": f"{name}_vision_model"} for name in ("clip", "siglip"))
_SAM = {
    "hidden_size": 32,
    "output_channels": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 4,
    "window_size": 6,
    "global_attn_indexes": [1],
    "mlp_dim": 44,
}
_NATIVE = {"hidden_size": 32, "intermediate_size": 44, "depth": 2, "num_heads": 2, "out_hidden_size": _WIDTH}
_WINDOWED = _NATIVE | {"window_size": 56, "fullatt_block_indexes": [1]}
_STACKED = _NATIVE | {"patch_size": 14, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
_PIXTRAL = _BLOCKS | {"model_type": "pixtral", "image_size": 128, "patch_size": 8, "head_dim": 16}
_AUDIO = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}

_SQUARE = {"size": {"height": 32, "width": 32}}
_TILES = _SQUARE | {"max_patches": 4}
_CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_GRIDS = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
_AREA = {"size": {"shortest_edge": 3136, "longest_edge": 50176}}
_CLASS_TOKEN = {
    "patch_size": 8,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
_BRACKETS = {"vision_start_token_id": START, "vision_end_token_id": END}
_VIDEO = {"video_token_id": "<video>"}
_CELLS = [(row, column) for row in range(1, 5) for column in range(1, 5)]


class Architecture(NamedTuple):
    text: dict
    tower: dict
    images: dict  # the settings of its image processor
    processor: dict | None = None
    config: dict | None = None
    marker: str = PAD  # as its chat template writes it
    pad: str = PAD
    tokens: tuple = ()
    classes: str = ""  # the type whose processors it uses, if not its own


def _bracketed(text, tower, images=_AREA, config=None, pad=PAD, **fields):
    return Architecture(
        text,
        tower,
        images,
        config=_BRACKETS | _VIDEO | (config or {}),
        marker=START + pad + END,
        pad=pad,
        **fields,
    )


def _glm(classes):
    text = {
        "model_type": "glm4v_text",
        "rope_parameters": _AXES | {"mrope_section": [1, 1, 1], "partial_rotary_factor": 0.5},
    }
    ids = {
        f"{kind}_{end}_token_id": token
        for kind, ends in (("image", (START, END)), ("video", ("<video_start>", "<video_end>")))
        for end, token in zip(("start", "end"), ends, strict=True)
    }
    tower = _NATIVE | {"model_type": "glm4v_vision", "image_size": 56}
    return _bracketed(
        text, tower, config=ids, classes=classes, tokens=("<|begin_of_video|>", "<|end_of_video|>")
    )


def _minicpm(config):
    tower = _BLOCKS | {"patch_size": 14, "image_size": 980}
    images = {"scale_resolution": 56, "max_slice_nums": 4, "use_image_id": True}
    return Architecture(_HYBRID, tower, images, config={"insert_layer_id": 0} | _VIDEO | config)


def _omni(text, tower, classes):
    config = {"audio_config": _AUDIO | {"output_dim": _WIDTH}, "audio_token_id": "<audio>"}
    config |= {"audio_start_token_id": "<audio_start>", "audio_end_token_id": "<audio_end>"}
    return _bracketed(text | _TURNING, tower, config=config, classes=classes)


_OVIS = ("<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>")
_INTERN = _BLOCKS | {"image_size": [32, 32], "patch_size": [8, 8], "use_qk_norm": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 24}

ARCHITECTURES = {
    "aya_vision": Architecture(
        {"model_type": "cohere2", "logit_scale": 0.5} | _MIXED,
        _SIGLIP,
        _TILES,
        {"patch_size": 16, "img_size": 32, "start_of_img_token": START, "end_of_img_token": END},
        {"alignment_intermediate_size": 40},
        pad="<|IMG_PATCH|>",
    ),
    "cohere2_vision": Architecture(
        {"model_type": "cohere2", "logit_scale": 0.5} | _MIXED,
        _SIGLIP,
        _TILES | {"patch_size": 2},
        config={"alignment_intermediate_size": 40},
    ),
    "cohere_compass": _bracketed(
        _MIXED
        | {"logit_scale": 0.5, "rope_parameters": {"sliding_attention": _AXES, "full_attention": None}},
        _STACKED,
        _AREA | {"patch_size": 14},
        pad="<|IMAGE_PAD|>",
    ),
    "cosmos3_omni": _bracketed({"model_type": "qwen3_vl_text"} | _TURNING, _STACKED, classes="qwen3_vl"),
    "deepseek_vl": Architecture(_LLAMA, _SIGLIP, _SQUARE, {"num_image_tokens": 16}),
    "deepseek_vl_hybrid": Architecture(
        _LLAMA,
        _SIGLIP,
        _SQUARE | {"high_res_size": {"height": 64, "width": 64}},
        {"num_image_tokens": 16},
        {"high_res_vision_config": _SAM | {"model_type": "sam_vision_model"}},
    ),
    "exaone4_5": _bracketed({"model_type": "exaone4"} | _MIXED, _WINDOWED | {"num_key_value_heads": 1}),
    "fast_vlm": Architecture(
        _QWEN2,
        {
            "model_type": "timm_wrapper",
            "architecture": "fastvit_mci3",
            "hidden_size": 64,
            "model_args": {"inference_mode": True, "embed_dims": [8, 8, 16, 32, 32], "layers": [1] * 5},
        },
        {"size": {"shortest_edge": 256}, "crop_size": {"height": 256, "width": 256}},
        {"patch_size": 64},
        classes="llava",
    ),
    "gemma3": Architecture(
        {"head_dim": 16, "query_pre_attn_scalar": 200} | _MIXED,
        _SIGLIP | {"image_size": 64, "vision_use_head": False},
        {"size": {"height": 64, "width": 64}},
        {"image_seq_length": 16},
        {"mm_tokens_per_image": 16, "boi_token_index": START, "eoi_token_index": END},
        marker=START,
    ),
    "gemma4_unified": Architecture(
        {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 9.0}
        | _MIXED
        | {"sliding_window": 80},
        {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32},
        {"patch_size": 2, "max_soft_tokens": 70},
        config=_VIDEO | {"audio_token_id": "<audio>", "boi_token_id": START, "eoi_token_id": END},
        tokens=("<|video|>",),
    ),
    "glm46v": _glm("glm46v"),
    "glm4v": _glm("glm4v"),
    "glmga": _glm("glm46v"),
    "got_ocr2": Architecture(
        _QWEN2,
        _SAM | {"image_size": 128, "patch_size": 2, "window_size": 8, "global_attn_indexes": []},
        {"size": {"height": 128, "width": 128}},
        marker="<imgpad>",
        pad="<imgpad>",
    ),
    "granite4_vision": Architecture(
        _GRANITE | {"num_hidden_layers": 4},
        _SIGLIP | {"hidden_size": 64},
        _CROP | _GRIDS,
        {"patch_size": 8, "vision_feature_select_strategy": "full", "downsample_rate": "2/4"},
        _GRIDS
        | {
            "vision_feature_select_strategy": "full",
            "downsample_rate": "2/4",
            "deepstack_layer_map": [[-1, 0]],
            "spatial_target_layers": [1, 3, 3, 3],
            "qformer_config": {
                "model_type": "blip_2_qformer",
                "num_hidden_layers": 1,
                "intermediate_size": 24,
                "cross_attention_frequency": 1,
            },
        },
    ),
    "granite_docling": Architecture(
        _GRANITE,
        _TILE | {"out_hidden_size": _WIDTH, "scale_factor": 2, "deepstack_visual_indexes": [0]},
        _TILES,
        {"image_seq_len": 4},
        tokens=(
            "<doclang>",
            "<fake_token_around_image>",
            "<global-img>",
            *(f"<row_{r}_col_{c}>" for r, c in _CELLS),
        ),
    ),
    "hyperclovax_vision_v2": _bracketed(_GRANITE, _WINDOWED | {"model_type": "qwen2_5_vl_vision"}),
    "internvl": Architecture(_QWEN2, _INTERN, _TILES, {"image_seq_length": 4}),
    "janus": Architecture(
        _LLAMA,
        _TILE | {"projection_dim": _WIDTH, "num_image_tokens": 16},
        _SQUARE,
        {"num_image_tokens": 16, "use_default_system_prompt": True},
        {
            "vq_config": {
                "base_channels": 32,
                "channel_multiplier": [1],
                "num_res_blocks": 1,
                "num_embeddings": 8,
                "latent_channels": 8,
                "projection_dim": 8,
                "image_token_embed_dim": _WIDTH,
            }
        },
    ),
    "lfm2_vl": Architecture(
        {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
        _BLOCKS | {"patch_size": 8, "num_patches": 16},
        {
            "encoder_patch_size": 8,
            "tile_size": 48,
            "min_image_tokens": 4,
            "max_image_tokens": 12,
            "max_tiles": 4,
        },
        config={"projector_hidden_size": 40},
        tokens=("<|img_thumbnail|>", *(f"<|img_row_{r}_col_{c}|>" for r, c in _CELLS)),
    ),
    "lfm3_vl": _bracketed(
        _MIXED | {"num_hidden_layers": 3, "head_dim": 16, "layer_types": ["conv", *_MIXED["layer_types"]]},
        _BLOCKS | {"patch_size": 14, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
        config={"projector_hidden_size": 40},
    ),
    "lighton_ocr": Architecture(
        _QWEN3, _PIXTRAL, {"size": {"longest_edge": 96}, "patch_size": 16}, {"patch_size": 8}
    ),
    "llava": Architecture(_LLAMA, _CLIP, _CROP, _CLASS_TOKEN),
    "llava_next": Architecture(
        {"model_type": "mistral", "sliding_window": 24}, _CLIP, _CROP | _GRIDS, _CLASS_TOKEN, _GRIDS
    ),
    "llava_next_video": Architecture(_LLAMA, _CLIP, _CROP | _GRIDS, _CLASS_TOKEN, _GRIDS | _VIDEO),
    "llava_onevision": Architecture(
        _QWEN2,
        _SIGLIP,
        _SQUARE | _GRIDS,
        {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        _GRIDS | _VIDEO,
    ),
    "llava_onevision1_5": _bracketed(_QWEN3, _NATIVE, _AREA | {"temporal_patch_size": 1}),
    "minicpm_ocr": _minicpm({}),
    "minicpmv4_7": _minicpm(
        {
            "image_start_id": START,
            "image_end_id": END,
            "slice_start_id": "<slice_start>",
            "slice_end_id": "<slice_end>",
            "newline_id": "Ċ",
        }
    ),
    "mistral3": Architecture(
        {"model_type": "ministral3", "head_dim": 16},
        _PIXTRAL,
        {"size": {"longest_edge": 96}, "patch_size": 8},
        {
            "patch_size": 8,
            "spatial_merge_size": 2,
            "image_token": PAD,
            "image_break_token": "<break>",
            "image_end_token": END,
        },
    ),
    "muse_glimmer": Architecture(
        _MIXED | {"head_dim": 16, "qk_scale_factor": 1.3, "post_norm_eps": 0.01},
        _BLOCKS
        | {"pos_emb_height": 4, "pos_emb_width": 4, "layer_types": ["window_attention", "full_attention"]},
        {},
        config=_VIDEO | {"out_hidden_size": 128, "projector_hidden_size": 40},
        marker="<|patch|>",
        pad="<|patch|>",
        tokens=("<|image_start|>", "<|image_end|>"),
    ),
    "ovis2": Architecture(
        _QWEN2,
        _TILE | {"vocab_size": 24, "hidden_stride": 2},
        _TILES | {"crop_to_patches": True},
        {"image_seq_length": 4},
        {"hidden_size": _WIDTH, "visual_indicator_token_ids": list(_OVIS)},
        pad="<IMG_ATOM>",
        tokens=_OVIS,
    ),
    "ovis2_5": Architecture(
        _QWEN3,
        _BLOCKS | {"image_size": 64, "vocab_size": 24, "window_size": 64},
        _AREA,
        config=_VIDEO | {"image_start_token_id": START, "image_end_token_id": END},
    ),
    "paddleocr_vl": _bracketed(_TURNING, _BLOCKS | {"image_size": 56}),
    "perception_lm": Architecture(
        _LLAMA,
        {
            "model_type": "timm_wrapper",
            "architecture": "vit_pe_core_large_patch14_336",
            "model_args": {
                "embed_dim": 32,
                "depth": 2,
                "num_heads": 2,
                "img_size": [56, 56],
                "ref_feat_shape": [4, 4],
                "global_pool": "",
                "use_post_transformer_norm": False,
                "init_values": 0.1,
            },
        },
        {"tile_size": 56, "max_num_tiles": 1},  # transformers cannot batch unequal numbers of tiles
        {"patch_size": 14},
        _VIDEO | {"projector_pooling_ratio": 2},
    ),
    "qianfan_ocr": Architecture(
        _QWEN3,
        _INTERN,
        _TILES,
        {"image_seq_length": 4, "image_placeholder_token": "<picture>"},
        marker="<picture>",
    ),
    "qwen2_5_omni_thinker": _omni({}, _WINDOWED, "qwen2_5_omni"),
    "qwen3_omni_moe_thinker": _omni(_EXPERTS, _STACKED, "qwen3_omni_moe"),
    "video_llama_3": Architecture(
        _QWEN2,
        _BLOCKS | {"patch_size": 14},
        {"size": {"shortest_edge": 784, "longest_edge": 6272}},
        config=_VIDEO,
    ),
    "video_llava": Architecture(_LLAMA, _CLIP, _CROP, _CLASS_TOKEN, _VIDEO),
    "vipllava": Architecture(_LLAMA, _CLIP, _CROP, _CLASS_TOKEN, {"vision_feature_layer": [-2, -1]}),
}
