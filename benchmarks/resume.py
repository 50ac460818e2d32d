"""How long a stream pauses when its decode worker is killed and a spare one is there.

Usage: python -m benchmarks.resume
"""

import itertools
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

ROUNDS, PROMPT_TOKENS, KILL_AFTER = 5, 256, 100
COMMAND = str(Path(sys.executable).with_name("cluster"))


def cluster(*arguments: str) -> str:
    return subprocess.check_output([COMMAND, *arguments], text=True)


def status() -> Any:
    return json.loads(cluster("status", "--json"))


def token_times(client: httpx.Client, prompt_tokens: int, max_tokens: int) -> Iterator[float]:
    prompt = random.choices(range(100, 40_000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", json=body) as response:
        yield from (time.monotonic() for line in response.iter_lines() if '"choices"' in line)


def measure(client: httpx.Client) -> tuple[float, float]:
    """Returns the pause, and the first-token time of a prompt as long as the stream's context."""
    while (now := status())["state"] != "ready":
        time.sleep(0.5)
    started = time.monotonic()
    [first_at] = token_times(client, PROMPT_TOKENS + KILL_AFTER, 1)
    pids, times = {worker["engine_id"]: worker["pid"] for worker in now["workers"]}, []
    for at in token_times(client, PROMPT_TOKENS, 2 * KILL_AFTER):
        times.append(at)
        if len(times) == KILL_AFTER:
            busy = r'kv_blocks_held{engine_id="(decode-\d)".*} [1-9]'
            os.kill(pids[re.findall(busy, client.get("/metrics").text)[0]], signal.SIGKILL)
    assert len(times) == 2 * KILL_AFTER
    return max(b - a for a, b in itertools.pairwise(times)), first_at - started


def main() -> None:
    file = str(Path(__file__).parents[1] / "deploy/2p1d.yaml")
    for caching in ("true", "false"):
        with tempfile.TemporaryDirectory() as os.environ["KVBATON_HOME"]:
            overrides = ["--set", "decode.replicas=2", "--set", f"enable_prefix_caching={caching}"]
            cluster("up", file, "--detach", *overrides)
            try:
                with httpx.Client(base_url=status()["url"], timeout=60, trust_env=False) as client:
                    pauses, prefills = zip(*(measure(client) for _ in range(ROUNDS)), strict=True)
            finally:
                cluster("down")
        print(
            f"prefix caching {caching}: the pause is {statistics.median(pauses):.2f} s (at most"
            f" {max(pauses):.2f}), and prefilling the context {statistics.median(prefills):.2f} s"
        )


if __name__ == "__main__":
    main()
