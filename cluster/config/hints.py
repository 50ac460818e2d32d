"""Explains an unknown key: a typo, a key in the wrong section, or one of vLLM's settings."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

_ROLES = (
    "A worker's role is the section that it is in: write `prefill: {replicas: 1}` for kv_producer"
    " and `decode: {replicas: 1}` for kv_consumer, or `prefill: {replicas: 0}` for kv_both"
)
_GRAPHS = "Write `cudagraph_mode: FULL_DECODE_ONLY` (or NONE) under `decode:`"
_ASSIGNED = "Engine ids and ranks are assigned for you: remove it"

_FROM_VLLM: Mapping[str, str] = MappingProxyType(
    {
        "kv_role": _ROLES,
        "kv_transfer_config": "Write `kv_transfer: {transport: mooncake}` (or zmq), and give each"
        " role its `kv_port`",
        "kv_connector": "Write `kv_transfer: {transport: mooncake}` (or zmq)",
        "kv_ip": "Write `kv_transfer: {host: ADDRESS}`",
        "kv_rank": _ASSIGNED,
        "engine_id": _ASSIGNED,
        "kv_parallel_size": "Write `replicas` under `prefill:` and `decode:`",
        "data_parallel_size": "Write `replicas` under `prefill:` and `decode:`",
        "full_cuda_graph": _GRAPHS,
        "compilation_config": _GRAPHS,
        "enforce_eager": "Write `cudagraph_mode: NONE` under `decode:`",
        "enable_chunked_prefill": "Prefill is always chunked: set the size with"
        " `max_num_batched_tokens` under `prefill:`",
        "enable_auto_tool_choice": "Tool calls are always on: remove it",
        "structured_outputs_config": "Structured output is always on, with llguidance: remove it",
        "trust_remote_code": "A checkpoint's own code is never run: remove it",
    }
)


def explain_unknown(key: str, nested: Iterable[str], section: str, known: Sequence[str]) -> str:
    """`nested` holds the words below the key, and `known` holds every dotted key that exists."""
    for name in (*nested, key):
        if name in _FROM_VLLM and key in _FROM_VLLM:
            return f"`{name}` is a vLLM setting. {_FROM_VLLM[name]}"
    if homes := [path.rpartition(".")[0] for path in known if path.rpartition(".")[2] == key]:
        places = " or ".join(f"under `{home}:`" if home else "at the top level" for home in homes)
        return f"unknown key here. It belongs {places}"
    siblings = [
        name for home, _, name in (path.rpartition(".") for path in known) if home == section
    ]
    if close := difflib.get_close_matches(key, siblings, 1):
        return f"unknown key. Did you mean `{close[0]}`?"
    return f"unknown key. The keys here are: {', '.join(siblings)}"
