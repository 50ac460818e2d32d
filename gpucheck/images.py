"""Does what tokens.py does, for a prompt with an image beside one without.

The vision tower then runs on the GPU too, on a stream of its own.
"""

import importlib.util
import io
import itertools
import json
import random
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from engine.backends.triton.availability import is_interpreted
from engine.config import EngineSettings
from engine.models.hf_config import describe_model
from engine.models.spec import ModelSpec
from engine.models.tokenizer import TokenizerSpec
from engine.protocol.messages import Capacity, PromptImage, ResumeRecord, SamplingParams
from engine.vision.describe import with_vision
from gpucheck.tokens import compare_each, generate, missing_transformers, require_best

# Between them, these have every kind of tower, of M-RoPE and of attention within an image.
FAMILIES = (
    "idefics3", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "mistral3", "paddleocr_vl",
)  # fmt: skip
# So many tokens are asked for after an image of this size. Its tokens then span several chunks.
_ON_A_GPU = 12, (56, 40)
_REHEARSAL = 2, (16, 16)


def check_images() -> dict[str, Any]:
    if reason := missing_transformers():
        return {"skipped": reason}
    if not importlib.util.find_spec("PIL"):
        return {"skipped": "Pillow is missing. Run `pip install pillow`, and then this part alone"}
    names, sizes = (("qwen3_vl",), _REHEARSAL) if is_interpreted() else (FAMILIES, _ON_A_GPU)
    return compare_each(names, lambda name: compare_family(name, "triton", *sizes))


def compare_family(name: str, backend: str, count: int, size: tuple[int, int]) -> None:
    from PIL import Image

    from engine.vision.processor import ImageProcessor
    from gpucheck.tiny_vision import random_vision_model, write_processor_configs

    picture = Image.frombytes("RGB", size, random.Random(name).randbytes(3 * size[0] * size[1]))
    picture.save(file := io.BytesIO(), "PNG")
    with tempfile.TemporaryDirectory() as folder:
        (theirs := random_vision_model(name).eval()).save_pretrained(folder)
        write_processor_configs(Path(folder), name)
        spec, special_ids = _described(Path(folder), name)
        assert spec.vision
        text, grid, inputs = ImageProcessor(spec.vision).process(picture)
        prompt = [1, 2, *_tokenized(text, special_ids), 3]
        is_image = [token_id == spec.vision.feature_token_id for token_id in prompt]
        image = PromptImage(bytes(32), _spans(is_image), grid, file.getvalue())
        params, longest = SamplingParams(count), len(prompt) + count
        records = [ResumeRecord(tuple(prompt), params, images=(image,)), ResumeRecord((4,), params)]
        options: dict[str, Any] = {"async_scheduling": True, "encodes_images": True}
        settings = EngineSettings(
            spec, backend, Capacity(64, 16, 2), longest, 16, capture_sizes=(1, 2), **options
        )
        answer, _ = generate(settings, records)
    types = torch.tensor([is_image + [False] * (count - 1)]).long()
    if spec.vision.mrope or spec.vision.bidirectional_tokens:
        inputs["mm_token_type_ids" if spec.vision.mrope else "token_type_ids"] = types
    with torch.inference_mode():
        output = theirs(input_ids=torch.tensor([prompt + answer[:-1]]), use_cache=False, **inputs)
    require_best(answer, output.logits[0, len(prompt) - 1 :], len(prompt))


def _described(folder: Path, name: str) -> tuple[ModelSpec, dict[str, int]]:
    """Also returns the ids of the special tokens, which are all that its tokenizer has."""
    from gpucheck.tiny_vision import FIRST_ID, VISION_FAMILIES

    named = VISION_FAMILIES[name]["tokens"]
    ids = {text: token_id for token_id, text in enumerate(named.values(), FIRST_ID)}
    added = [{"id": token_id, "content": text} for text, token_id in ids.items()]
    tokenizer = TokenizerSpec(json.dumps({"added_tokens": added}).encode(), named)
    return with_vision(describe_model(folder, "float32"), folder, tokenizer), ids


def _tokenized(text: str, special_ids: dict[str, int]) -> list[int]:
    """Any other character is a token of its own."""
    pieces = re.findall("|".join([*map(re.escape, special_ids), "."]), text, re.DOTALL)
    return [special_ids.get(piece) or ord(piece) for piece in pieces]


def _spans(is_image: list[bool]) -> tuple[tuple[int, int], ...]:
    pairs = enumerate(itertools.pairwise(is_image), 1)
    edges = [at for at, (before, here) in pairs if before != here]
    return tuple(zip(edges[::2], edges[1::2], strict=True))
