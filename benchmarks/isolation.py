"""What heavy requests do to other clients: to a running stream, and to a new short chat.

It starts deploy/2p1d.yaml with a 128k context, sends each heavy request ten times at once, and then
all of them together. The router is killed if it takes more than 1 GiB with its children.
Usage: python -m benchmarks.isolation [PART OF A REQUEST'S NAME]...
"""

import contextlib
import itertools
import multiprocessing
import os
import resource
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.heavy_requests import CONTEXT_TOKENS, HEAVY_REQUESTS, send
from benchmarks.resume import cluster, status
from engine.protocol.address import Address

COPIES, DURATION_S, MEMORY_CAP_BYTES = 10, 8.0, 1 << 30
ROUTER = Address("127.0.0.1", 8130)
SETTINGS = {
    "router.port": ROUTER.port,
    "max_model_len": CONTEXT_TOKENS,
    "hf_overrides.max_position_embeddings": CONTEXT_TOKENS,
    "prefill.kv_cache_memory_bytes": "3GiB",
    "decode.kv_cache_memory_bytes": "3.5GiB",
}


class Figures(NamedTuple):
    longest_gap_s: float
    slowest_first_token_s: float
    peak_bytes: int


def send_heavy(names: list[str], start: threading.Barrier) -> Counter[str]:
    """Runs in a process of low priority, since a real client would not take the workers' CPUs."""
    requests = [HEAVY_REQUESTS[name] for name in names]
    offset = secrets.randbelow(1 << 16)  # No round finds an earlier one's grammar in a cache.
    jobs = [(each, each.pieces(offset + copy)) for each in requests for copy in range(COPIES)]
    start.wait()
    with ThreadPoolExecutor(len(jobs) or 1) as threads:
        return Counter(threads.map(lambda job: send(ROUTER, job[0], job[1], DURATION_S), jobs))


def token_times(client: httpx.Client, max_tokens: int) -> Iterator[float]:
    messages = [{"role": "user", "content": f"Hi, I am {secrets.token_hex(2)}."}]
    body = {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        yield from (time.monotonic() for line in response.iter_lines() if '"choices"' in line)


def slowest_first_token_s(client: httpx.Client, end: float) -> float:
    waits_s = []
    while (started := time.monotonic()) < end:
        waits_s.append(min(token_times(client, 2)) - started)
        time.sleep(0.5)
    return max(waits_s)


def peak_bytes(router: psutil.Process, end: float) -> int:
    peak = 0
    while time.monotonic() < end:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (router, *router.children())))
        if peak > MEMORY_CAP_BYTES:
            router.kill()
            raise MemoryError(f"the router took {peak >> 20} MiB")
        time.sleep(0.05)
    return peak


def measure(client: httpx.Client, router: psutil.Process, start: threading.Barrier) -> Figures:
    """It goes on for a second after the heavy requests have hung up."""
    stream = token_times(client, 4000)
    next(stream)
    start.wait()
    times, end = [time.monotonic()], time.monotonic() + DURATION_S + 1
    with ThreadPoolExecutor() as threads:
        first_token = threads.submit(slowest_first_token_s, client, end)
        memory = threads.submit(peak_bytes, router, end)
        while times[-1] < end:
            times.append(next(stream))
    gap_s = max(b - a for a, b in itertools.pairwise(times))
    return Figures(gap_s, first_token.result(), memory.result())


def run_rounds(client: httpx.Client, names: list[str]) -> None:
    router = psutil.Process(status()["router"]["pid"])
    rounds = {"quiet": [], **{name: [name] for name in names}, "all together": names}
    print(f"{'':30} longest gap  first token  memory    outcomes")
    with (
        multiprocessing.Manager() as manager,
        ProcessPoolExecutor(1, None, os.nice, (10,)) as sender,
    ):
        for label, heavy in rounds.items():
            start = manager.Barrier(2)
            sending = sender.submit(send_heavy, heavy, start)
            gap_s, first_token_s, peak = measure(client, router, start)
            outcomes = ", ".join(f"{n} x {each}" for each, n in sending.result().most_common())
            figures = f"{1000 * gap_s:8.0f} ms {1000 * first_token_s:9.0f} ms {peak >> 20:4} MiB"
            print(f"{label:30} {figures}   {outcomes}", flush=True)
    now = status()
    print("restarts:", sum(each["restarts"] for each in (now["router"], *now["workers"])))


def main() -> None:
    names = [name for name in HEAVY_REQUESTS if any(part in name for part in sys.argv[1:] or [""])]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    file = str(Path(__file__).parents[1] / "deploy/2p1d.yaml")
    with tempfile.TemporaryDirectory() as os.environ["KVBATON_HOME"]:
        cluster("up", file, "--detach", *(f"--set={key}={to}" for key, to in SETTINGS.items()))
        try:
            with httpx.Client(base_url=f"http://{ROUTER}", timeout=60, trust_env=False) as client:
                run_rounds(client, names)
        finally:
            cluster("down")


if __name__ == "__main__":
    main()
