"""Declares three plug-ins. The command line imports this module, so it must not import torch."""

from kvbaton.backend import GPU_STEP_COSTS, AttentionInfo, BackendInfo

TORCH_ATTENTION = BackendInfo(
    "example_backends.attention:create",
    features=frozenset({"moe", "ssm", "partial_rope", "attention_gate"}),
)
TORCH_GPU = BackendInfo(
    "example_backends.gpu:create", device="cuda", is_async=True, step_costs=GPU_STEP_COSTS
)
PLAIN_TORCH = AttentionInfo(
    "example_backends.attention:create_attention", features=frozenset({"sliding_window"})
)
