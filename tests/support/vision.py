"""Tiny checkpoints that see images, pictures for them, and transformers' answers as the oracle."""

import base64
import hashlib
import io
import itertools
import json
from unittest import mock

import numpy as np
import torch
import transformers
from msgspec.structs import replace
from PIL import Image

from engine.models.tokenizer import read_tokenizer
from engine.protocol.messages import PromptImage
from engine.vision.describe import with_vision
from engine.vision.processor import import_processor
from gpucheck.tiny_checkpoints import random_model
from tests.support.models import EOS, SECOND_EOS, byte_tokenizer, engine_settings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FIRST_ID = 263  # The byte tokenizer has the ids below.
_VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2}
_QWEN_VIT |= {"patch_size": 4, "out_hidden_size": 96}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 64}
_QWEN_PIXELS = {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
_QWEN_TOKENS |= {"vision_end_token": "<|vision_end|>", "video_token": "<|video_pad|>"}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def _mrope(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"rope_parameters": rope | more}


def _qwen(text, tower, processor, text_keys):
    return {
        "text": (text, text_keys),
        "tower": tower,
        "tokens": _QWEN_TOKENS,
        "written": _QWEN_IMAGE,
        "processor": (processor, {}),
        "images": ("Qwen2VLImageProcessor", _QWEN_PIXELS),
    }


def _smolvlm(processor, images):
    return {
        "text": ("llama", {}),
        "tower": _VIT | {"image_size": 16},
        "keys": {"scale_factor": 2},
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "written": "<image>",
        "processor": (processor, {"image_seq_len": 4}),
        "images": (images, {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    }


def _pixtral(text, merge_size, keys):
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
VISION_FAMILIES = {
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
        "keys": {"mm_tokens_per_image": 16, "boi_token_index": _FIRST_ID + 1},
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
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}WRITTEN{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_vision_checkpoint(folder, family, dtype=torch.float32, **text_overrides):
    own = VISION_FAMILIES[family]
    (text_type, text_keys), tokenizer = own["text"], byte_tokenizer()
    tokenizer.add_tokens([*own["tokens"].values()], special_tokens=True)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=_TEMPLATE.replace("WRITTEN", own["written"]),
        **tokenizer.special_tokens_map | own["tokens"],
    )
    id_key = "image_token_index" if family in ("gemma3", "llava", "mistral3") else "image_token_id"
    wrapper = own.get("keys", {}) | {id_key: _FIRST_ID, "vision_config": own["tower"]}
    keys = text_keys | {"pad_token_id": None} | text_overrides
    model = random_model(text_type, wrapper=(family, wrapper), **keys)
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, key, (kind, options) in (
        ("processor_config", "processor_class", own["processor"]),
        ("preprocessor_config", "image_processor_type", own["images"]),
    ):
        (folder / f"{name}.json").write_text(json.dumps(options | {key: kind}))
    return folder


def vision_settings(folder, capacity, **overrides):
    """Returns the settings of a worker that holds the tower."""
    settings = engine_settings(folder, capacity, **{"encodes_images": True} | overrides)
    return replace(settings, model=with_vision(settings.model, folder, read_tokenizer(folder)))


def picture(seed, size=(56, 40), format="PNG"):
    """Returns a file's bytes. Every seed gives other pixels."""
    pixels = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(
        file := io.BytesIO(), format
    )
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def chat_of(*parts):
    """Returns OpenAI's messages for one turn. A part is a text, or the bytes of an image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def _own_processor(folder):
    """It is AutoProcessor's, but without the parts for videos, which need further packages."""
    kind = json.loads((folder / "processor_config.json").read_text())["processor_class"]
    is_hidden = kind == "PixtralProcessor"  # transformers offers it only beside torchvision.
    kind = import_processor(f"pixtral.{kind}") if is_hidden else getattr(transformers, kind)
    parts = {"video_processor": object()} if "video_processor" in kind.get_attributes() else {}
    options = json.loads((folder / "preprocessor_config.json").read_text())
    name = options["image_processor_type"]
    images = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch.object(kind, "__repr__", lambda self: ""),
        mock.patch.dict(kind.__init__.__globals__, num2words=str),
    ):
        return kind.from_pretrained(folder, image_processor=images.from_dict(options), **parts)


class VisionOracle:
    """Its methods take the parts of one turn, as `chat_of` does."""

    def __init__(self, folder, wrap=lambda model: model):
        kind = transformers.AutoModelForImageTextToText
        self._model = wrap(kind.from_pretrained(folder, dtype=torch.float32))
        self.processor = _own_processor(folder)

    def inputs(self, *parts):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self.processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        files = [part for part in parts if not isinstance(part, str)]
        images = [Image.open(io.BytesIO(each)).convert("RGB") for each in files]
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        return self.processor(images=images or None, text=[text], **options)

    def prompt_ids(self, *parts):
        return self.inputs(*parts)["input_ids"][0].tolist()

    def prompt(self, *parts):
        """Returns the ids and the images of a resume record, worked out without the router."""
        ids, wanted = self.prompt_ids(*parts), self._model.config.image_token_id
        places, images = (at for at, each in enumerate(ids) if each == wanted), []
        for data in (part for part in parts if not isinstance(part, str)):
            alone = self.inputs(data)
            own = [*itertools.islice(places, int((alone["input_ids"] == wanted).sum()))]
            starts = [at for at in own if at - 1 not in own]
            ends = [at + 1 for at in own if at + 1 not in own]
            grid = alone.get("image_grid_thw")
            grid = None if grid is None else tuple((grid[0, 1:] // 2).tolist())
            spans = tuple(zip(starts, ends, strict=True))
            images.append(PromptImage(hashlib.sha256(data).digest(), spans, grid, data))
        return ids, tuple(images)

    def answer(self, *parts, count):
        """Returns so many greedy tokens, past any EOS, and the log-probability of each."""
        inputs = self.inputs(*parts)
        output = self._model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=EOS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return tokens, [float(logits.log_softmax(1).max()) for logits in output.logits]
