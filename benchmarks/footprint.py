"""A cluster's time to ready, its memory at rest and with full block pools, and a restart's time.

Usage: python -m benchmarks.footprint [FILE [--set KEY=VALUE]...]
"""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

STARTS = 3
REST_S = 8  # By then, the cluster has done all that it does after a start or a restart.
# These are more tokens than all the default block pools of a shipped cluster hold.
PROMPTS, PROMPT_TOKENS = 52, 500


def memory_gb(launcher: int) -> float:
    """Sums the processes' PSS, in which a shared page counts once in all."""
    root = psutil.Process(launcher)
    return sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)]) / 1e9


def restart_s() -> float:
    """Kills the last worker, and returns the time until it is ready again."""
    [path] = Path(os.environ["KVBATON_HOME"]).glob("*/state.json")

    def last_worker() -> dict[str, Any]:
        return dict(json.loads(path.read_bytes())["workers"][-1])

    time.sleep(REST_S)
    before, started = last_worker(), time.monotonic()
    os.kill(before["pid"], signal.SIGKILL)
    while (now := last_worker())["state"] != "ready" or now["restarts"] == before["restarts"]:
        time.sleep(0.02)
    return time.monotonic() - started


def fill_block_pools(url: str) -> None:
    def ask(seed: int) -> None:
        prompt = random.Random(seed).choices(range(100, 10_000), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True}
        httpx.post(f"{url}/v1/completions", json=body, timeout=None).raise_for_status()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(PROMPTS)))


def start_once(arguments: list[str], fills_pools: bool) -> tuple[float, float]:
    command = [str(Path(sys.executable).with_name("cluster")), "up", *arguments]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout is not None
            ready = next(line for line in launcher.stdout if " is ready at " in line)
            times_s = time.monotonic() - started, restart_s()
            if fills_pools:
                time.sleep(REST_S)
                print(f"memory at rest: {memory_gb(launcher.pid):.2f} GB")
                fill_block_pools(ready.partition(" at ")[2].split()[0])
                print(f"memory with full block pools: {memory_gb(launcher.pid):.2f} GB")
        finally:
            launcher.terminate()
            launcher.communicate()
    return times_s


def main() -> None:
    arguments = sys.argv[1:] or ["deploy/2p1d.yaml"]
    with tempfile.TemporaryDirectory() as home:
        os.environ["KVBATON_HOME"] = home
        runs = [start_once(arguments, fills_pools=run == STARTS - 1) for run in range(STARTS)]
    for name, times_s in zip(("start", "restart"), zip(*runs, strict=True), strict=True):
        spread = f"{min(times_s):.2f} to {max(times_s):.2f}"
        print(f"{name}: {statistics.median(times_s):.2f} s (median of {STARTS}: {spread})")


if __name__ == "__main__":
    main()
