"""A model as plain numbers: enough to plan its memory and to build it, without torch."""

from engine.models.spec.activation import SWIGLU, Activation
from engine.models.spec.cache import (
    FP8_LIMIT,
    HEAD_SIZES,
    CacheDtype,
    CacheSpec,
    Dtype,
    KVSpec,
    LatentSpec,
    StateSpec,
    divisions,
    item_bytes,
)
from engine.models.spec.mixer import (
    AttentionSpec,
    RopeScaling,
    RopeSpec,
    Rows,
    SsmSpec,
    rows_in_turn,
)
from engine.models.spec.mla import MlaSpec
from engine.models.spec.mlp import MlpSpec, MoeSpec, Routing
from engine.models.spec.model import LayerSpec, ModelSpec
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec, part_of

__all__ = [
    "FP8_LIMIT",
    "HEAD_SIZES",
    "SWIGLU",
    "Activation",
    "AttentionSpec",
    "BufferSpec",
    "CacheDtype",
    "CacheSpec",
    "Dtype",
    "KVSpec",
    "LatentSpec",
    "LayerSpec",
    "MatrixSpec",
    "MlaSpec",
    "MlpSpec",
    "ModelSpec",
    "MoeSpec",
    "NormSpec",
    "RopeScaling",
    "RopeSpec",
    "Routing",
    "Rows",
    "SsmSpec",
    "StateSpec",
    "SublayerSpec",
    "divisions",
    "item_bytes",
    "part_of",
    "rows_in_turn",
]
