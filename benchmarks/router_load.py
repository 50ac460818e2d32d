"""The router's CPU time and memory, on one core, while it streams from stand-in workers.

Usage: python -m benchmarks.router_load [--short] [--model MODEL]
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import psutil
import tokenizers

from benchmarks.stand_in import StandIns, Streams
from cluster.ray_runtime.actors import ServiceActor
from engine.models.hf_config import GenerationDefaults
from engine.models.hub import find_tokenizer
from engine.models.tokenizer import read_tokenizer
from engine.protocol.address import Address
from router.config import ClusterView, RouterConfig, RouterSettings, ServedModel
from router.dispatcher_server import DispatcherServer

ROUTER, WORKERS_PORT = Address("127.0.0.1", 8120), 26000
STREAMS = (100, 256, 1000)
PROMPT_TOKENS = (1024, 4096)
ANSWER_TOKENS = 100
CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": ANSWER_TOKENS}


def host_router(settings: Any, cpu: int, log_path: str, pipe: Connection) -> None:
    """Runs the router's actor without Ray, and answers each True with its CPU time so far."""
    os.sched_setaffinity(0, [cpu])
    host = ServiceActor("router", log_path, {})
    host.load(settings[0])
    dispatcher = DispatcherServer(settings[0], Address(ROUTER.host, 0))
    threading.Thread(target=dispatcher.serve, daemon=True).start()
    dispatcher.update(ClusterView(list(settings[1])))
    serving = threading.Thread(target=host.call, args=["serve"], daemon=True)
    serving.start()
    while not host.call("update", dispatcher.address).is_open:
        time.sleep(0.01)
    while pipe.recv():
        pipe.send(time.process_time())
    host.call("stop")
    serving.join()


def zipf_tokens(vocab_size: int, count: int) -> list[int]:
    """Draws tokens as skewed as text is. After the bytes, BPE's ids are ordered by frequency."""
    ranked = [*range(260, vocab_size), *range(260)]
    weights = [1 / rank for rank in range(1, vocab_size + 1)]
    return random.Random(0).choices(ranked, weights, k=count)


@dataclass(frozen=True)
class Wave:
    """The figures of one set of concurrent chats, from their start to their end."""

    tokens_per_s: float
    token_us: float  # This is the router's CPU time between the first tokens and the last.
    all_in_us: float  # This adds the CPU time for the connections and the requests.
    resident_mb: float  # The memory is read just before the last tokens.


class Bench:
    def __init__(self, model: str) -> None:
        self._folder = find_tokenizer(model, None)
        self._tokenizer = tokenizers.Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        self._script = zipf_tokens(self._tokenizer.get_vocab_size(), 1 << 20)
        self._workers = StandIns(WORKERS_PORT, self._script)
        self._seeds = itertools.count(ANSWER_TOKENS, ANSWER_TOKENS)  # No answer repeats another.
        self._pipe, self._routers_pipe = multiprocessing.Pipe()
        self.tokens_served = 0

    @contextlib.contextmanager
    def running(self, cpu: int) -> Iterator[None]:
        model = ServedModel(
            names=("HuggingFaceTB/SmolLM2-135M-Instruct",),
            vocab_size=self._tokenizer.get_vocab_size(),
            max_model_len=8192,
            defaults=GenerationDefaults(),
            tokenizer=read_tokenizer(self._folder),
        )
        config = RouterConfig(host=ROUTER.host, port=ROUTER.port)
        settings = RouterSettings(config, (model,)), self._workers.entries
        with tempfile.NamedTemporaryFile("r") as log, contextlib.closing(self._workers):
            process = multiprocessing.get_context("spawn").Process(
                target=host_router, args=(settings, cpu, log.name, self._routers_pipe), daemon=True
            )
            process.start()
            self._process = psutil.Process(process.pid)
            try:
                self._workers.pass_canary()
                self._cpu_s()  # The router answers once it is ready.
                yield
                self._pipe.send(False)
                process.join(10)
            except Exception as error:
                error.add_note("The router's log ends:\n" + "".join(log.readlines()[-30:]))
                raise
            finally:
                process.kill()

    def resident_mb(self) -> float:
        return self._process.memory_info().rss / 1e6

    def idle_percent(self, duration_s: float) -> float:
        before_s, end = self._cpu_s(), time.monotonic() + duration_s
        self._workers.serve_until(lambda: time.monotonic() > end)
        return 100 * (self._cpu_s() - before_s) / duration_s

    def wave(self, count: int) -> Wave:
        opened_s = self._cpu_s()
        streams = self._open(count, CHAT)
        first_s, started, steps = self._cpu_s(), time.monotonic(), ANSWER_TOKENS - 2
        for _ in range(steps):
            streams.step()
        wall_s, streaming_s = time.monotonic() - started, self._cpu_s() - first_s
        resident_mb = self.resident_mb()
        streams.step()
        streams.close()
        all_in_s = self._cpu_s() - opened_s
        self._check(streams)
        self.tokens_served += count * ANSWER_TOKENS
        return Wave(
            count * steps / wall_s,
            1e6 * streaming_s / (count * steps),
            1e6 * all_in_s / (count * ANSWER_TOKENS),
            resident_mb,
        )

    def request_us(self, beside: int, requests: int) -> list[float]:
        """Times two-token completions of each prompt size, one at a time, beside open streams."""
        costs_us = []
        with contextlib.closing(self._open(beside, CHAT)):
            for size in PROMPT_TOKENS:
                body, before_s = {"prompt": self._script[:size], "max_tokens": 2}, self._cpu_s()
                for _ in range(requests):
                    with contextlib.closing(self._open(1, body)) as stream:
                        stream.step()
                costs_us.append(1e6 * (self._cpu_s() - before_s) / requests)
        return costs_us

    def _open(self, count: int, body: Mapping[str, Any]) -> Streams:
        return Streams(ROUTER, self._workers, list(itertools.islice(self._seeds, count)), body)

    def _cpu_s(self) -> float:
        self._pipe.send(True)
        if not self._pipe.poll(60):
            raise TimeoutError("the router's process does not answer")
        return float(self._pipe.recv())

    def _check(self, streams: Streams) -> None:
        for seed, events in zip(streams.seeds, streams.events(), strict=True):
            texts = [msgspec.json.decode(e)["choices"][0]["delta"]["content"] for e in events]
            if "".join(texts) != self._tokenizer.decode(self._workers.answer(seed, ANSWER_TOKENS)):
                raise ValueError(f"a stream has the wrong text: {texts}")


def measure(bench: Bench, short: bool) -> None:
    bench.wave(1)  # The first chat compiles the template.
    rest_mb = bench.resident_mb()
    print(f"at rest: {rest_mb:.1f} MB, {bench.idle_percent(1 if short else 3):.2f}% of a core")
    waves: dict[int, list[Wave]] = {count: [] for count in STREAMS}
    for _ in range(1 if short else 3):  # Taking turns spreads any noise over all sizes.
        for count in STREAMS:
            waves[count] += [bench.wave(count) for _ in range(max(1, 512 // count))]
        print(f"after {bench.tokens_served:,} tokens: {bench.resident_mb():.1f} MB")

    columns = ["streams", "tokens/s", "us/token", "with requests", "MB", "kB/stream"]
    columns += [f"us/{size}-id request" for size in PROMPT_TOKENS]
    print("  ".join(f"{column:>8}" for column in columns))
    for count, runs in waves.items():
        resident_mb = runs[0].resident_mb  # Later waves reuse what the largest has freed.
        cells = [
            f"{count}",
            f"{statistics.median(wave.tokens_per_s for wave in runs):,.0f}",
            f"{statistics.median(wave.token_us for wave in runs):.1f}",
            f"{statistics.median(wave.all_in_us for wave in runs):.1f}",
            f"{resident_mb:.1f}",
            f"{1000 * (resident_mb - rest_mb) / count:.0f}",
            *(f"{cost_us:.0f}" for cost_us in bench.request_us(count, 50 if short else 200)),
        ]
        print("  ".join(f"{c:>{max(8, len(h))}}" for c, h in zip(cells, columns, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="one round instead of three")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpus[-1]])
    print(f"the router is on CPU {cpus[0]}, and the stand-ins and the client on CPU {cpus[-1]}")
    bench = Bench(options.model)
    gc.freeze()
    with bench.running(cpus[0]):
        if len(cpus) == 1:  # The client must not interrupt the router at every token.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        measure(bench, options.short)


if __name__ == "__main__":
    main()
