"""Tiny random checkpoints of every family that takes images. The tests use them too."""

import json
from pathlib import Path
from typing import Any

from gpucheck.tiny_checkpoints import Keys, random_model

FIRST_ID = 263  # A family's special tokens have the ids from here on, in their order.
_VIT: Keys = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT: Keys = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2}
_QWEN_VIT |= {"patch_size": 4, "out_hidden_size": 96}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 64}
_QWEN_PIXELS = {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
_QWEN_TOKENS |= {"vision_end_token": "<|vision_end|>", "video_token": "<|video_pad|>"}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def _mrope(sections: list[int], **more: float) -> Keys:
    rope: Keys = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"rope_parameters": rope | more}


def _qwen(text: str, tower: Keys, processor: str, text_keys: Keys) -> Keys:
    return {
        "text": (text, text_keys),
        "tower": tower,
        "tokens": _QWEN_TOKENS,
        "written": _QWEN_IMAGE,
        "processor": (processor, {}),
        "images": ("Qwen2VLImageProcessor", _QWEN_PIXELS),
    }


def _smolvlm(processor: str, images: str) -> Keys:
    return {
        "text": ("llama", {}),
        "tower": _VIT | {"image_size": 16},
        "keys": {"scale_factor": 2},
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "written": "<image>",
        "processor": (processor, {"image_seq_len": 4}),
        "images": (images, {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    }


def _pixtral(text: str, merge_size: int, keys: Keys) -> Keys:
    return {
        "text": (text, {}),
        "tower": _VIT | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        "keys": keys | {"vision_feature_layer": -1},
        "tokens": {"image_token": "[IMG]", "row_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "written": "[IMG]",
        "processor": ("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": merge_size}),
        "images": ("PixtralImageProcessor", {"size": {"longest_edge": 24 * merge_size}}),
    }


_QWEN2_TEXT = _mrope([4, 6, 6]) | {"hidden_size": 128}  # These ignore `head_dim`.
_QWEN2_5_VIT = _QWEN_VIT | {"out_hidden_size": 128, "window_size": 16, "fullatt_block_indexes": [1]}
_QWEN2_VIT = {"embed_dim": 32, "hidden_size": 128, "depth": 1, "num_heads": 2, "patch_size": 4}
_DEEPSTACK = _QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_PARTIAL = _mrope([3, 3, 2], partial_rotary_factor=0.5)
# Each has its text model, its tower, its special tokens, what the template writes for an image, and
# the classes and options of its processor and of its image processor.
VISION_FAMILIES: dict[str, Keys] = {
    "idefics3": _smolvlm("Idefics3Processor", "Idefics3ImageProcessor"),
    "smolvlm": _smolvlm("SmolVLMProcessor", "SmolVLMImageProcessor"),
    "qwen2_vl": _qwen("qwen2_vl_text", _QWEN2_VIT, "Qwen2VLProcessor", _QWEN2_TEXT),
    "qwen2_5_vl": _qwen("qwen2_5_vl_text", _QWEN2_5_VIT, "Qwen2_5_VLProcessor", _QWEN2_TEXT),
    "qwen3_vl": _qwen("qwen3_vl_text", _DEEPSTACK, "Qwen3VLProcessor", _mrope([6, 5, 5])),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe_text", _DEEPSTACK, "Qwen3VLProcessor", _mrope([8, 4, 4]) | _EXPERTS
    ),
    "qwen3_5": _qwen("qwen3_5_text", _QWEN3_VIT, "Qwen3VLProcessor", _PARTIAL),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text", _QWEN3_VIT, "Qwen3VLProcessor", _PARTIAL),
    "gemma3": {
        # With its tower, transformers never applies a soft cap, and no published model has one.
        "text": ("gemma3_text", {"final_logit_softcapping": None, "tie_word_embeddings": False}),
        "tower": _VIT | {"image_size": 32},
        "keys": {"mm_tokens_per_image": 16, "boi_token_index": FIRST_ID + 1},
        "tokens": {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
        "written": "<boi>",
        "processor": ("Gemma3Processor", {"image_seq_length": 16}),
        "images": ("Gemma3ImageProcessor", {"size": {"height": 32, "width": 32}}),
    },
    "llava": _pixtral("mistral", 1, {"vision_feature_select_strategy": "full"}),
    "mistral3": _pixtral("ministral3", 2, {"spatial_merge_size": 2}),
    "lfm2_vl": {
        "text": ("lfm2", {}),
        "tower": _VIT | {"num_patches": 16, "vision_use_head": False},
        "keys": {"projector_hidden_size": 40},
        "tokens": {"image_token": "<image>", "image_start_token": "<|image_start|>"},
        "written": "<image>",
        "processor": ("Lfm2VlProcessor", {}),
        "images": (
            "Lfm2VlImageProcessor",
            {"encoder_patch_size": 4, "tile_size": 32, "max_tiles": 4}
            | {"min_image_tokens": 4, "max_image_tokens": 16},
        ),
    },
    "paddleocr_vl": {
        "text": ("paddleocr_vl_text", _mrope([4, 6, 6]) | {"use_bias": True}),
        "tower": _VIT | {"image_size": 32},
        "tokens": _QWEN_TOKENS,
        "written": _QWEN_IMAGE,
        "processor": ("PaddleOCRVLProcessor", {}),
        "images": ("PaddleOCRVLImageProcessor", _QWEN_PIXELS),
    },
}


def random_vision_model(family: str, **text_overrides: Any) -> Any:
    own = VISION_FAMILIES[family]
    text_type, text_keys = own["text"]
    id_key = "image_token_index" if family in ("gemma3", "llava", "mistral3") else "image_token_id"
    wrapper = own.get("keys", {}) | {id_key: FIRST_ID, "vision_config": own["tower"]}
    keys = text_keys | {"pad_token_id": None} | text_overrides
    return random_model(text_type, wrapper=(family, wrapper), **keys)


def write_processor_configs(folder: Path, family: str) -> None:
    own = VISION_FAMILIES[family]
    for name, key, (kind, options) in (
        ("processor_config", "processor_class", own["processor"]),
        ("preprocessor_config", "image_processor_type", own["images"]),
    ):
        (folder / f"{name}.json").write_text(json.dumps(options | {key: kind}))
