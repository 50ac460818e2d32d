"""A cluster's time to ready, and its resident memory at rest and once its block pools are full.

Usage: python -m benchmarks.footprint [FILE]
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

STARTS = 5
# These are more tokens than all the default block pools of a shipped cluster hold.
PROMPTS, PROMPT_TOKENS = 52, 500


def resident_gb(launcher: int) -> float:
    """It is a plain sum, so pages that processes share count once for each."""
    root = psutil.Process(launcher)
    return sum(p.memory_info().rss for p in [root, *root.children(recursive=True)]) / 1e9


def fill_block_pools(url: str) -> None:
    def ask(seed: int) -> None:
        prompt = random.Random(seed).choices(range(100, 10_000), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True}
        httpx.post(f"{url}/v1/completions", json=body, timeout=None).raise_for_status()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(PROMPTS)))


def start_once(file: str, measure_memory: bool) -> float:
    command = [str(Path(sys.executable).with_name("cluster")), "up", file]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout is not None
            ready = next(line for line in launcher.stdout if " is ready at " in line)
            ready_s = time.monotonic() - started
            if measure_memory:
                print(f"resident at rest: {resident_gb(launcher.pid):.2f} GB")
                fill_block_pools(ready.partition(" at ")[2].split()[0])
                print(f"resident with full block pools: {resident_gb(launcher.pid):.2f} GB")
        finally:
            launcher.terminate()
            launcher.communicate()
    return ready_s


def main() -> None:
    file = sys.argv[1] if len(sys.argv) > 1 else "deploy/2p1d.yaml"
    with tempfile.TemporaryDirectory() as home:
        os.environ["KVBATON_HOME"] = home
        times_s = [start_once(file, measure_memory=run == STARTS - 1) for run in range(STARTS)]
    spread = f"{min(times_s):.1f} to {max(times_s):.1f}"
    print(f"ready in {statistics.median(times_s):.1f} s (median of {STARTS}: {spread})")


if __name__ == "__main__":
    main()
