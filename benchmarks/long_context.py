"""What a long prompt costs in scratch memory and in the handoff, and what its next turn computes.

The models are tiny and have dummy weights, so that 131,072 tokens take a CPU a minute or two. Each
worker fills its caches as it starts. So whatever its peak memory gains later is scratch.

Usage: python -m benchmarks.long_context [MODEL_TYPE]...
"""

import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from types import MappingProxyType
from typing import Any

import httpx

from benchmarks.resume import cluster, status

LENGTHS = (8192, 32_768, 131_072)
ANSWER_TOKENS, NEW_TOKENS = 40, 50
_SIZES = {"vocab_size": 49_152, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 1 << 18}
# The layer that attends to every token comes first, since most chunks skip the last one's work.
MODELS: MappingProxyType[str, dict[str, Any]] = MappingProxyType(
    {
        "gemma2": {"head_dim": 32, "sliding_window": 512}
        | {"layer_types": ["full_attention", "sliding_attention"]},
        "qwen3_5_text": {"head_dim": 32, "layer_types": ["full_attention", "linear_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        "deepseek_v32": {"kv_lora_rank": 32, "q_lora_rank": 32}
        | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
        | {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 256},
    }
)


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def handed_over_mib(client: httpx.Client) -> float:
    time.sleep(1.5)  # A worker reports its counters several times a second.
    found = re.findall(
        r"^kvbaton_kv_transfer_bytes_total.* (\S+)$", client.get("/metrics").text, re.M
    )
    return sum(map(float, found)) / 2**20


def complete(client: httpx.Client, prompt: list[int]) -> Any:
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    reply = client.post("/v1/completions", json=body | {"return_token_ids": True})
    return reply.raise_for_status().json()


def measure(client: httpx.Client, model_type: str) -> None:
    workers = status()["workers"]
    for length in LENGTHS:
        prompt = random.Random(length).choices(range(100, 40_000), k=length)
        before, started = handed_over_mib(client), time.monotonic()
        answer = complete(client, prompt)["choices"][0]["token_ids"]
        elapsed_s, sent = time.monotonic() - started, handed_over_mib(client) - before
        peaks = ", ".join(f"{w['engine_id']} {peak_mib(w['pid']):.0f}" for w in workers)
        usage = complete(client, prompt + answer + [7] * NEW_TOKENS)["usage"]
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        print(
            f"{model_type}, {length} tokens: {elapsed_s:.1f} s, {sent:.2f} MiB handed over, peak"
            f" MiB {peaks}. The next turn, of {NEW_TOKENS} new tokens, computes {computed}",
            flush=True,
        )


def main() -> None:
    file = str(Path(__file__).parents[1] / "deploy/2p1d.yaml")
    for model_type in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
            os.environ["KVBATON_HOME"] = home
            config = {"model_type": model_type} | _SIZES | MODELS[model_type]
            Path(folder, "config.json").write_text(json.dumps(config))
            settings = {
                "model": folder,
                "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "load_format": "dummy",
                "max_model_len": LENGTHS[-1] + 1024,
                "poison_free_blocks": "true",
                "elastic": "false",
                "prefill.replicas": 1,
            }
            cluster("up", file, "--detach", *(f"--set={k}={v}" for k, v in settings.items()))
            try:
                with httpx.Client(
                    base_url=status()["url"], timeout=None, trust_env=False
                ) as client:
                    measure(client, model_type)
            finally:
                cluster("down")


if __name__ == "__main__":
    main()
