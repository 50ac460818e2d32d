"""What an attention backend declares about itself. Planning reads this, so it imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.backends.info import DeviceKind, Feature

# These features ask something of `Attention`. The others concern only the rest of a backend.
ATTENTION_FEATURES: frozenset[Feature] = frozenset(
    {
        "mla",
        "partial_rope",
        "fp8_cache",
        "sliding_window",
        "attention_sinks",
        "attention_soft_cap",
        "any_head_size",
        "rotary_options",
        "sparse_attention",
        "multimodal_rope",
    }
)


@dataclass(frozen=True)
class AttentionInfo:
    """The object that an attention backend's entry point names. Its module imports no torch."""

    # The "module:name" of a callable that takes a Backend and returns the Attention to use in it.
    factory: str
    # It works in the backends that run on these devices.
    devices: frozenset[DeviceKind] = frozenset({"cpu", "cuda"})
    # A model that needs one of ATTENTION_FEATURES which is not listed here is refused.
    features: frozenset[Feature] = frozenset()
    # Whether a CUDA graph can hold its work for a step without prompts. That work must then read
    # nothing on the host, and its shapes must not depend on the rows' lengths.
    can_capture: bool = False
    # Whether it honours `BackendOptions.batch_invariant`.
    can_be_batch_invariant: bool = False
    # Returns why it cannot run on this host, with the fix, or None if it can.
    missing_reason: Callable[[], str | None] = lambda: None
    # Returns the words that `cluster up` prints beside its name, in a backend for this device.
    note: Callable[[DeviceKind], str] = lambda device: ""
