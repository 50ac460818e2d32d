"""The names that implement a backend. docs/backends.md shows how they fit together."""

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    ExpertWork,
    IndexerOptions,
    LatentCache,
    LayerCache,
    LoraWeights,
    MlaOptions,
    Norm,
    Penalties,
    Sampling,
    ScanWeights,
    StateCache,
)
from engine.backends.base import Attention, Backend, BackendOptions, Matmul, Ops, Sampler
from engine.backends.cuda import CudaRuntime
from engine.backends.loader import create_backend
from engine.backends.reference.attention import ReferenceAttention
from engine.backends.reference.backend import reference_backend
from engine.backends.reference.matmul import ReferenceMatmul
from engine.backends.reference.ops import ReferenceOps
from engine.backends.reference.sampler import ReferenceSampler, gumbel_noise
from engine.backends.runtime import DeviceMemory, Runtime
from engine.backends.wrapped_attention import WrappedAttention
from engine.models.spec import Activation, KVSpec, LatentSpec, Routing, StateSpec
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.weight import Weight

__all__ = [
    "Activation",
    "Attention",
    "AttentionOptions",
    "Backend",
    "BackendOptions",
    "Batch",
    "CudaRuntime",
    "DeviceMemory",
    "ExpertWork",
    "IndexerOptions",
    "KVSpec",
    "LatentCache",
    "LatentSpec",
    "LayerCache",
    "LoraWeights",
    "Matmul",
    "MlaOptions",
    "Norm",
    "Ops",
    "Penalties",
    "QuantizedWeight",
    "ReferenceAttention",
    "ReferenceMatmul",
    "ReferenceOps",
    "ReferenceSampler",
    "Routing",
    "Runtime",
    "Sampler",
    "Sampling",
    "ScanWeights",
    "StateCache",
    "StateSpec",
    "Weight",
    "WrappedAttention",
    "create_backend",
    "gumbel_noise",
    "reference_backend",
]
