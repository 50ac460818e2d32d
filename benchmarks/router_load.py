"""The CPU time and memory of the routers and the dispatcher, while they stream from stand-ins.

Usage: python -m benchmarks.router_load [--short] [--routers N ...] [--model MODEL]
"""

import argparse
import contextlib
import gc
import itertools
import os
import random
import resource
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import tokenizers

from benchmarks.service_process import ServiceProcess, service_process
from benchmarks.stand_in import StandIns, Streams
from engine.models.hf_config import GenerationDefaults
from engine.models.hub import find_tokenizer
from engine.models.tokenizer import read_tokenizer
from engine.protocol.address import Address
from router.config import ClusterView, RouterConfig, RouterSettings, ServedModel

ROUTER, WORKERS_PORT = Address("127.0.0.1", 8120), 26000
STREAMS = (100, 256, 1000)
PROMPT_TOKENS = (1024, 4096)
ANSWER_TOKENS = 100
CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": ANSWER_TOKENS}


def zipf_tokens(vocab_size: int, count: int) -> list[int]:
    """Draws tokens as skewed as text is. After the bytes, BPE's ids are ordered by frequency."""
    ranked = [*range(260, vocab_size), *range(260)]
    weights = [1 / rank for rank in range(1, vocab_size + 1)]
    return random.Random(0).choices(ranked, weights, k=count)


@dataclass(frozen=True)
class Wave:
    """The figures of one set of concurrent chats. Each list has one for each process."""

    tokens_per_s: float
    # This is a process's CPU time between the first tokens and the last, for each that it passed.
    token_us: list[float]
    all_in_us: list[float]  # This adds the CPU time for the connections and the requests.
    resident_mb: list[float]  # The memory is read just before the last tokens.


class Bench:
    def __init__(self, model: str) -> None:
        self._folder = find_tokenizer(model, None)
        self._tokenizer = tokenizers.Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        self._script = zipf_tokens(self._tokenizer.get_vocab_size(), 1 << 20)
        self._processes: list[ServiceProcess] = []  # The dispatcher's comes first.

    @contextlib.contextmanager
    def running(self, routers: int, cpus: Sequence[int]) -> Iterator[None]:
        """The processes take the CPUs in turn."""
        model = ServedModel(
            names=("HuggingFaceTB/SmolLM2-135M-Instruct",),
            vocab_size=self._tokenizer.get_vocab_size(),
            max_model_len=8192,
            defaults=GenerationDefaults(),
            tokenizer=read_tokenizer(self._folder),
        )
        settings = RouterSettings(RouterConfig(host=ROUTER.host, port=ROUTER.port), (model,))
        self._workers, cpu = StandIns(WORKERS_PORT, self._script), itertools.cycle(cpus)
        self._seeds = itertools.count(ANSWER_TOKENS, ANSWER_TOKENS)  # No answer repeats another.
        self.tokens_served = 0
        with contextlib.closing(self._workers), contextlib.ExitStack() as stack:
            starts = [service_process("dispatcher", next(cpu), settings, Address(ROUTER.host, 0))]
            starts += [service_process("router", next(cpu), settings) for _ in range(routers)]
            dispatcher, *others = self._processes = [stack.enter_context(each) for each in starts]
            address = dispatcher.call("address")
            for router in others:  # The stand-ins would be silent while a router loads.
                router.call("update", address)
            dispatcher.call("update", ClusterView(list(self._workers.entries)))
            self._workers.pass_canary()
            self._workers.serve_until(
                lambda: all(router.call("update", address).is_open for router in others)
            )
            yield

    def resident_mb(self) -> list[float]:
        return [process.resident_mb() for process in self._processes]

    def idle_percent(self, duration_s: float) -> list[float]:
        before_s, end = self._cpu_s(), time.monotonic() + duration_s
        self._workers.serve_until(lambda: time.monotonic() > end)
        return [100 * spent_s / duration_s for spent_s in self._cpu_s(before_s)]

    def wave(self, count: int) -> Wave:
        opened_s = self._cpu_s()
        streams = self._open(count, CHAT)
        shares = [count, *(max(router.clients(ROUTER.port), 1) for router in self._processes[1:])]
        first_s, started, steps = self._cpu_s(), time.monotonic(), ANSWER_TOKENS - 2
        for _ in range(steps):
            streams.step()
        wall_s, streaming_s = time.monotonic() - started, self._cpu_s(first_s)
        resident_mb = self.resident_mb()
        streams.step()
        streams.close()
        all_in_s = self._cpu_s(opened_s)
        self._check(streams)
        self.tokens_served += count * ANSWER_TOKENS
        return Wave(
            count * steps / wall_s,
            [1e6 * s / (share * steps) for s, share in zip(streaming_s, shares, strict=True)],
            [1e6 * s / (share * ANSWER_TOKENS) for s, share in zip(all_in_s, shares, strict=True)],
            resident_mb,
        )

    def request_us(self, beside: int, requests: int) -> list[list[float]]:
        """Times two-token completions of each prompt size, one at a time, beside open streams.

        A request passes the dispatcher and any one router, so each router is given their mean.
        """
        costs_us = []
        with contextlib.closing(self._open(beside, CHAT)):
            for size in PROMPT_TOKENS:
                body, before_s = {"prompt": self._script[:size], "max_tokens": 2}, self._cpu_s()
                for _ in range(requests):
                    with contextlib.closing(self._open(1, body)) as stream:
                        stream.step()
                dispatcher, *routers = (1e6 * s / requests for s in self._cpu_s(before_s))
                costs_us.append([dispatcher, *[sum(routers)] * len(routers)])
        return costs_us

    def _open(self, count: int, body: Mapping[str, Any]) -> Streams:
        return Streams(ROUTER, self._workers, list(itertools.islice(self._seeds, count)), body)

    def _cpu_s(self, since_s: Sequence[float] = ()) -> list[float]:
        pairs = zip(self._processes, since_s or itertools.repeat(0.0), strict=False)
        return [process.cpu_s() - before_s for process, before_s in pairs]

    def _check(self, streams: Streams) -> None:
        for seed, events in zip(streams.seeds, streams.events(), strict=True):
            texts = [msgspec.json.decode(e)["choices"][0]["delta"]["content"] for e in events]
            if "".join(texts) != self._tokenizer.decode(self._workers.answer(seed, ANSWER_TOKENS)):
                raise ValueError(f"a stream has the wrong text: {texts}")


def measure(bench: Bench, routers: int, short: bool) -> None:
    names = ["dispatcher", *(f"router {index}" for index in range(routers))]
    bench.wave(8 * routers)  # A router's first chat compiles the template.
    rest_mb, idle = bench.resident_mb(), bench.idle_percent(1 if short else 3)
    for name, size_mb, percent in zip(names, rest_mb, idle, strict=True):
        print(f"{name} at rest: {size_mb:.1f} MB, {percent:.2f}% of a core")
    waves: dict[int, list[Wave]] = {count: [] for count in STREAMS}
    for _ in range(1 if short else 3):  # Taking turns spreads any noise over all sizes.
        for count in STREAMS:
            waves[count] += [bench.wave(count) for _ in range(max(1, 512 // count))]
        sizes = ", ".join(f"{size_mb:.1f}" for size_mb in bench.resident_mb())
        print(f"after {bench.tokens_served:,} tokens: {sizes} MB")

    columns = ["streams", "tokens/s", "   process", "us/token", "with requests", "MB"]
    columns += [f"us/{size}-id request" for size in PROMPT_TOKENS]
    print("  ".join(f"{column:>8}" for column in columns))
    for count, runs in waves.items():
        request_us = bench.request_us(count, 50 if short else 200)
        for index, name in enumerate(names):
            cells = [
                f"{count}",
                f"{statistics.median(wave.tokens_per_s for wave in runs):,.0f}",
                name,
                f"{statistics.median(wave.token_us[index] for wave in runs):.1f}",
                f"{statistics.median(wave.all_in_us[index] for wave in runs):.1f}",
                f"{runs[0].resident_mb[index]:.1f}",  # Later waves reuse what the largest freed.
                *(f"{costs_us[index]:.0f}" for costs_us in request_us),
            ]
            print("  ".join(f"{c:>{max(8, len(h))}}" for c, h in zip(cells, columns, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="one round instead of three")
    parser.add_argument(
        "--routers",
        type=int,
        nargs="+",
        default=[1, 2],
        choices=range(1, 9),
        metavar="N",
        help="the numbers of routers to measure, from 1 to 8 (default: 1 2)",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    *others, own = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own])
    cpus = others or [own]
    print(f"the services take CPUs {cpus} in turn, and the stand-ins and the client CPU {own}")
    bench = Bench(options.model)
    gc.freeze()
    for routers in options.routers:
        print(f"\nrouters: {routers}")
        with bench.running(routers, cpus):
            if not others:  # The client must not interrupt a router at every token.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            measure(bench, routers, options.short)
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # Processes inherit it.


if __name__ == "__main__":
    main()
