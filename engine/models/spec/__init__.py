"""A model as plain numbers: enough to plan its memory and to build it, without torch."""

from engine.models.spec.activation import SWIGLU, Activation
from engine.models.spec.attention import AttentionSpec, QueryScaling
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
from engine.models.spec.layer import LayerSpec, MixerSpec
from engine.models.spec.lora import LoraSpec
from engine.models.spec.mixer import RopeScaling, RopeSpec
from engine.models.spec.mla import MlaSpec
from engine.models.spec.mlp import MlpSpec
from engine.models.spec.model import DrafterSpec, ModelSpec
from engine.models.spec.moe import MoeSpec, ParallelMoeSpec, Routing
from engine.models.spec.per_layer_embedding import PerLayerEmbeddingSpec
from engine.models.spec.recurrent import Rows, ShortConvSpec, SsmSpec, rows_in_turn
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
    "DrafterSpec",
    "Dtype",
    "KVSpec",
    "LatentSpec",
    "LayerSpec",
    "LoraSpec",
    "MatrixSpec",
    "MixerSpec",
    "MlaSpec",
    "MlpSpec",
    "ModelSpec",
    "MoeSpec",
    "NormSpec",
    "ParallelMoeSpec",
    "PerLayerEmbeddingSpec",
    "QueryScaling",
    "RopeScaling",
    "RopeSpec",
    "Routing",
    "Rows",
    "ShortConvSpec",
    "SsmSpec",
    "StateSpec",
    "SublayerSpec",
    "divisions",
    "item_bytes",
    "part_of",
    "rows_in_turn",
]
