"""The attention backend `sdpa`. It is written against the public names alone, as a plug-in is."""

from engine.backends.attention_info import ATTENTION_FEATURES, AttentionInfo

# On a GPU, a row with fewer new tokens goes to the backend's own kernel. SDPA takes one call for
# each row and layer, and the host could not launch those as fast as the GPU finishes short rows.
LEAST_GPU_TOKENS = 128

SDPA = AttentionInfo(
    "engine.backends.sdpa.attention:SdpaAttention",
    features=ATTENTION_FEATURES - {"attention_sinks", "attention_soft_cap", "sparse_attention"},
    can_capture=True,  # On a GPU, a step without prompts goes to the backend's own kernel.
    note=lambda device: (
        f"for prompt chunks of {LEAST_GPU_TOKENS} tokens or more" if device == "cuda" else ""
    ),
)
