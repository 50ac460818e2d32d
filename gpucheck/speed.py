"""Attention and whole steps, beside torch's SDPA and the memory's measured bandwidth."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from decode.graphs import GraphRunner
from engine.backends.interface import BackendOptions
from engine.backends.triton.backend import TritonBackend
from engine.messages import Counters
from engine.models.spec import item_bytes
from engine.plan import StepPlan
from engine.runner import ModelRunner, Sampled
from gpucheck.graphs import decode_plan, fill_at_random
from gpucheck.paged import Paged
from gpucheck.shapes import BLOCK_SIZE, Shapes

_ROUNDS = 3


class _Bench:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._backend = TritonBackend(BackendOptions(getattr(torch, shapes.model.dtype)))

    def time_s(self, call: Callable[[], object]) -> float:
        """The median of a few rounds of calls back to back, after one to warm up."""
        times_s = []
        for repeats in (1, *[self._shapes.repeats] * _ROUNDS):
            started = time.perf_counter()
            for _ in range(repeats):
                call()
            self._backend.streams.mark()()
            times_s.append((time.perf_counter() - started) / repeats)
        return statistics.median(times_s[1:])

    def bandwidth(self) -> float:
        """In bytes a second: the better of reading, and of copying with both directions counted."""
        source, to = torch.rand(2, self._shapes.copy_bytes // 4, device=self._backend.device)
        each_s = min(self.time_s(source.sum), self.time_s(lambda: to.copy_(source)) / 2)
        return self._shapes.copy_bytes / each_s

    def attention(self, rows: int, cached: int, new: int) -> dict[str, float]:
        """SDPA gets the same numbers, but contiguous and not paged."""
        backend, model = self._backend, self._shapes.model
        kind: dict[str, Any] = {"dtype": backend.options.dtype, "device": backend.device}
        paged = Paged([(cached, new)] * rows, BLOCK_SIZE, model.kv_heads, model.head_size)
        data = torch.randn(2, rows * (cached + new), model.kv_heads, model.head_size, **kind)
        cache, batch = paged.cache(backend, data), paged.batch(backend)
        qkv = torch.randn(rows * new, model.qkv_width, **kind)
        out = torch.empty(rows * new, model.query_width, **kind)
        query = qkv[:, : model.query_width].unflatten(1, (model.heads, -1))
        q, k, v = (x.unflatten(0, (rows, -1)).transpose(1, 2).contiguous() for x in (query, *data))

        def sdpa() -> torch.Tensor:
            return scaled_dot_product_attention(q, k, v, is_causal=new > 1, enable_gqa=True)

        ours_s = self.time_s(
            lambda: backend.attention(out, qkv, cache, batch, model.head_size**-0.5)
        )
        expected = sdpa().transpose(1, 2).reshape(out.shape).float()
        distance = float((out - expected).norm() / expected.norm())
        assert distance < 0.02, (
            f"attention over {cached + new} tokens is {distance:.3f} from SDPA's"
        )
        return {"ours_s": ours_s, "sdpa_s": self.time_s(sdpa), "kv_bytes": data.nbytes}

    def steps(self) -> dict[int, dict[str, float]]:
        shapes = self._shapes
        blocks_each = shapes.chunk_tokens // BLOCK_SIZE + 1
        runner = ModelRunner(shapes.engine(max(shapes.timed_rows) * blocks_each), self._backend)
        graphs = GraphRunner(runner, shapes.timed_rows, Counters())
        fill_at_random(runner)
        times = {}
        for rows in shapes.timed_rows:
            plan = decode_plan([shapes.chunk_tokens] * rows, blocks_each, shapes.model.vocab_size)
            times[rows] = {
                "graph_s": self._step_s(graphs.start, plan),
                "eager_s": self._step_s(runner.start, plan),
            }
        return times

    def _step_s(self, start: Callable[[StepPlan], Sampled], plan: StepPlan) -> float:
        """As a worker runs them: fill the inputs and queue a step, then read the one before."""
        queued = [start(plan)]

        def step() -> None:
            queued.append(start(plan))
            queued.pop(0)()

        return self.time_s(step)


def measure_speed(shapes: Shapes) -> dict[str, Any]:
    bench, model, tokens = _Bench(shapes), shapes.model, shapes.attention_tokens
    bandwidth = bench.bandwidth()
    decode = bench.attention(shapes.attention_rows, tokens - 1, 1)
    prefill = bench.attention(1, 0, tokens)
    steps = bench.steps()
    # A step reads one row of the embedding table.
    table_bytes = model.vocab_size * model.hidden_size * item_bytes(model.dtype)
    weights_s = (model.weight_bytes - table_bytes) / bandwidth
    share = decode["kv_bytes"] / decode["ours_s"] / bandwidth
    slowdown, speedup = steps[1]["graph_s"] / weights_s, steps[1]["eager_s"] / steps[1]["graph_s"]
    targets = (
        ("decode attention over the bandwidth", share, "at least 0.8", share >= 0.8),
        ("a one-row step over reading the weights", slowdown, "at most 1.3", slowdown <= 1.3),
        ("an eager one-row step over its graph", speedup, "at least 2", speedup >= 2),
    )
    return {
        "bandwidth_bytes_per_s": bandwidth,
        "reading_the_weights_s": weights_s,
        "decode_attention": decode,
        "prefill_attention": prefill,
        "step_context_tokens": shapes.chunk_tokens,
        "steps_by_rows": steps,
        "targets": [
            dict(zip(("figure", "measured", "target", "met"), t, strict=True)) for t in targets
        ],
    }
