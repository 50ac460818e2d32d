"""Estimates what a vision tower takes of the memory of the rank that holds it."""

import contextlib
import json
import math
from typing import Any, NamedTuple

from engine.config import IMAGE_CACHE_BYTES, EngineSettings
from engine.models.spec.vision import VisionSpec

# It covers transformers' modules, and the pixels of the one image that is being decoded.
_PROCESS_BYTES = 300 << 20
# Most processors scale an image down to at most this many tokens. Qwen2-VL's has the most.
_MOST_IMAGE_TOKENS = 16_384


class TowerMemory(NamedTuple):
    # These two lie on the rank's device.
    weight_bytes: int = 0
    activation_bytes: int = 0
    host_bytes: int = 0


def tower_memory(engine: EngineSettings) -> TowerMemory:
    """A worker encodes one image at a time, and only on its first rank."""
    if not (vision := engine.model.vision) or not engine.encodes_images or engine.shard.rank:
        return TowerMemory()
    tokens = min(most_image_tokens(vision), engine.max_model_len)
    return TowerMemory(
        vision.weight_bytes,
        tokens * vision.activation_token_bytes,
        IMAGE_CACHE_BYTES + _PROCESS_BYTES,
    )


def most_image_tokens(vision: VisionSpec) -> int:
    """Reads it from the processor's options, since the processor itself would need torch."""
    spec = vision.processor
    options = json.loads(spec.options) | json.loads(spec.image_options)
    # The checkpoint may leave a limit to the processor's default.
    with contextlib.suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        return math.ceil(_most_tokens(vision, {k: v for k, v in options.items() if v is not None}))
    return _MOST_IMAGE_TOKENS


def _most_tokens(vision: VisionSpec, options: dict[str, Any]) -> float:
    if vision.bidirectional_tokens:  # Each crop has so many, and so has the whole image.
        crops: int = options.get("pan_and_scan_max_num_crops", 4)
        return vision.bidirectional_tokens * (1 + crops if options.get("do_pan_and_scan") else 1)
    if vision.mrope:  # These limit an image's area, even under the name of an edge.
        pixels: int = options.get("max_pixels") or options["size"]["longest_edge"]
        return pixels / float(options["patch_size"] * vision.mrope.merge_size) ** 2
    if "max_tiles" in options:  # A thumbnail follows the tiles.
        side = options["encoder_patch_size"] * options.get("downsample_factor", 2)
        tiles = options["max_tiles"] * (options["tile_size"] / side) ** 2
        return float(tiles + options["max_image_tokens"])
    edge = options["size"]["longest_edge"]
    if "max_image_size" in options:
        tiles = math.ceil(edge / options["max_image_size"]["longest_edge"]) ** 2
        tiles = tiles if options.get("do_image_splitting", True) else 0
        return float((tiles + 1) * options["image_seq_len"])
    patch, merged = options["patch_size"], options.get("spatial_merge_size", 1)
    side = merged * (patch["height"] if isinstance(patch, dict) else patch)
    return float(math.ceil(edge / side) ** 2)
