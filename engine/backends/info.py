"""What a backend declares about itself. Planning reads this, so it imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from engine.quantization.scheme import FORMATS

DeviceKind = Literal["cpu", "cuda"]
# What some models need beyond a dense transformer's kernels. docs/backends.md explains each.
Feature = Literal[
    "moe",
    "mla",
    "ssm",
    "partial_rope",
    "attention_gate",
    "fp8_cache",
    "sliding_window",
    "attention_sinks",
    "attention_soft_cap",
    "any_head_size",
    "rotary_options",
    "sparse_attention",
    "elementwise",
    "expert_options",
    "short_convolution",
    "state_checkpoints",
    "movable_experts",
    "lora",
    "multimodal_rope",
]
ALL_FEATURES: frozenset[Feature] = frozenset(get_args(Feature))
# A plug-in of version 1 has at most these.
V1_FEATURES: frozenset[Feature] = frozenset(
    {
        "moe",
        "mla",
        "ssm",
        "partial_rope",
        "attention_gate",
        "elementwise",
        "expert_options",
        "short_convolution",
        "state_checkpoints",
    }
)
DENSE_ONLY = frozenset({"dense"})
ALL_FORMATS = DENSE_ONLY.union(FORMATS)


@dataclass(frozen=True)
class StepCosts:
    """Hints from which schedulers work out how many draft tokens and prompts a step should take."""

    # A decode step takes about the same time up to this many tokens, as it waits for the weights.
    free_tokens: float = 3.5
    # The same for a mixture of experts, where a further token brings further experts' weights.
    free_moe_tokens: float = 2
    # In a step of more tokens than this, a draft token costs as much as its acceptance saves.
    max_verified_tokens: int = 32
    # Whether a replay leaves its padding out, so that a step costs the same in any bucket.
    skips_padding: bool = True
    # A prefill step takes further prompts up to this share of `max_num_batched_tokens`. On a CPU,
    # a small step runs at full speed, so more would only delay the first prompt's token.
    prefill_fill: float = 0.25


GPU_STEP_COSTS = StepCosts(
    free_tokens=128,
    free_moe_tokens=4,
    max_verified_tokens=256,
    skips_padding=False,
    prefill_fill=1.0,  # It takes thousands of tokens to hide the launches and the experts' weights.
)


@dataclass(frozen=True)
class BackendInfo:
    """The object that a backend's entry point names. Its module must not import torch."""

    # The "module:name" of a callable that takes BackendOptions and returns the Backend.
    factory: str
    # With "cuda", each rank is assigned an NVIDIA GPU, and sees it as its only one.
    device: DeviceKind = "cpu"
    # Whether kernels are queued, and run behind the host. Scheduling then overlaps steps.
    is_async: bool = False
    # The weight formats that its matrix products take. Any other is dequantised as it loads.
    formats: frozenset[str] = DENSE_ONLY
    # A model that needs a feature which is not listed here is refused.
    features: frozenset[Feature] = frozenset()
    step_costs: StepCosts = StepCosts()
    # Returns why the backend cannot run on this host, with the fix, or None if it can. It is given
    # the newest major version of CUDA that the driver runs, or 0 if no GPU is involved.
    missing_reason: Callable[[int], str | None] = lambda driver_cuda: None
    # Returns the words that `cluster up` prints beside the backend's name.
    note: Callable[[], str] = lambda: ""
    # Returns an environment variable that is set and makes a GPU backend run on the CPU.
    emulated_by: Callable[[], str | None] = lambda: None
    # Whether any step can be captured, prompts too, for no more time than its launch takes.
    records_eager_steps: bool = False
    # Returns whether this host's workers can share one copy of the weights: see BackendOptions.
    shares_weights: Callable[[], bool] = lambda: False
    # Whether it honours BackendOptions.batch_invariant. If not, that key is refused.
    can_be_batch_invariant: bool = False
