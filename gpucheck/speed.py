"""Times attention, experts and whole steps, beside torch's SDPA and the memory's bandwidth."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from decode.graphs import GraphRunner
from engine.backends.arguments import (
    ExpertWork,
)
from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from engine.models.spec import AttentionSpec, MoeSpec, item_bytes
from engine.protocol.messages import AttemptId, Counters, SamplingParams
from engine.quantization.rounding import quantize
from engine.runner.model_runner import ModelRunner, PendingResult
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck.graphs import decode_plan, fill_at_random
from gpucheck.paged import Paged, attention_options
from gpucheck.quantized import SCHEMES
from gpucheck.shapes import BLOCK_SIZE, Shapes

_ROUNDS = 3


class _Bench:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._backend = backend = triton_backend(BackendOptions(getattr(torch, shapes.model.dtype)))
        self._kind: dict[str, Any] = {"dtype": backend.options.dtype, "device": backend.device}
        # Graphs are kept, because their shared pool lasts only as long as one of them.
        self._graphs: list[Callable[[], None]] = []

    def time_s(self, call: Callable[[], object], repeats: int = 0) -> float:
        """Returns the median of a few rounds of calls back to back, after one to warm up."""
        times_s = []
        for calls in (1, *[repeats or self._shapes.repeats] * min(_ROUNDS, self._shapes.repeats)):
            started = time.perf_counter()
            for _ in range(calls):
                call()
            self._backend.runtime.record_event()()
            times_s.append((time.perf_counter() - started) / calls)
        return statistics.median(times_s[1:])

    def replayed_s(self, call: Callable[[], object]) -> float:
        """Times a graph, because the host takes longer to launch a short kernel than it runs."""

        def calls() -> None:
            for _ in range(self._shapes.repeats):
                call()

        self._graphs.append(self._backend.runtime.capture(calls))
        return self.time_s(self._graphs[-1], 1) / self._shapes.repeats

    def bandwidth(self) -> float:
        """Returns the bytes a second of reading or of copying (both ways), whichever is more."""
        source, to = torch.rand(2, self._shapes.copy_bytes // 4, device=self._backend.device)
        each_s = min(self.time_s(source.sum), self.time_s(lambda: to.copy_(source)) / 2)
        return self._shapes.copy_bytes / each_s

    def attention(self, rows: int, cached: int, new: int) -> dict[str, float]:
        """SDPA gets the same numbers, but contiguous and not paged."""
        backend, mixer, length = self._backend, self._shapes.model.layers[0].mixer, cached + new
        assert isinstance(mixer, AttentionSpec)
        paged = Paged([(cached, new)] * rows, BLOCK_SIZE, mixer.kv_heads, mixer.head_size)
        data = torch.randn(2, rows * length, mixer.kv_heads, mixer.head_size, **self._kind)
        cache, batch = paged.cache(backend, data), paged.batch(backend)
        qkv = torch.randn(rows * new, mixer.qkv_size, **self._kind)
        out = torch.empty(rows * new, mixer.output_size, **self._kind)
        query = qkv[:, : mixer.output_size].unflatten(1, (mixer.heads, -1))
        q, k, v = (x.unflatten(0, (rows, -1)).transpose(1, 2).contiguous() for x in (query, *data))
        mask = None
        if cached and new > 1:
            mask = torch.ones(new, length, dtype=torch.bool, device=backend.device).tril(cached)

        sdpa = functools.partial(
            scaled_dot_product_attention, attn_mask=mask, is_causal=not cached, enable_gqa=True
        )
        options = attention_options(mixer.head_size**-0.5)
        ours_s = self.replayed_s(
            lambda: backend.attention.paged_attention(out, qkv, cache, batch, options)
        )
        by_row = [sdpa(*(x[row, None] for x in (q, k, v))) for row in range(rows)]
        expected = torch.cat(by_row).transpose(1, 2).reshape(out.shape).float()
        distance = float((out - expected).norm() / expected.norm())
        assert distance < 0.02, f"attention over {length} tokens is {distance:.3f} from SDPA's"
        times = {"ours_s": ours_s, "kv_bytes": data.nbytes}
        # With a mask, SDPA leaves its fastest kernels, so beating it would say nothing.
        return times | {"sdpa_s": self.replayed_s(lambda: sdpa(q, k, v))} if mask is None else times

    def experts(self, spec: MoeSpec, hidden: int, tokens: int) -> dict[str, float]:
        """Times one layer's routed experts, chosen at random."""
        backend, inner = self._backend, spec.expert.inner_size
        gate_up, down = (
            torch.randn(spec.count, *shape, **self._kind) / hidden**0.5
            for shape in ((2 * inner, hidden), (hidden, inner))
        )
        weights, ids = torch.rand(tokens, spec.count, device=backend.device).topk(spec.chosen)
        out, x = torch.randn(2, tokens, hidden, **self._kind)
        widths = (2 * inner, inner, hidden)
        work = ExpertWork(*(torch.empty(*ids.shape, width, **self._kind) for width in widths))
        arguments = (out, x, (gate_up, down), ids.int(), weights, work, False)
        return {
            "ours_s": self.replayed_s(lambda: backend.matmul.run_experts(*arguments)),
            "weight_bytes": len(ids.unique()) * 3 * down[0].nbytes,
            "operations": ids.numel() * 6 * hidden * inner,
        }

    def quantized(self, scheme: str, rows: int) -> dict[str, float]:
        """Times one product beside cuBLAS's. It is as large as the head, so no cache holds it."""
        matmul, model = self._backend.matmul, self._shapes.model
        dense = torch.randn(model.vocab_size, model.hidden_size, **self._kind)
        weight = matmul.prepare_weight(quantize(dense, SCHEMES[scheme]))
        out, x = (torch.randn(rows, size, **self._kind) for size in dense.shape)
        return {
            "ours_s": self.replayed_s(lambda: matmul.linear(out, x, weight, None)),
            "dense_s": self.replayed_s(lambda: matmul.linear(out, x, dense, None)),
        }

    def steps(self) -> dict[str, Any]:
        shapes, prompt = self._shapes, self._shapes.prompt_tokens
        blocks_each = shapes.chunk_tokens // BLOCK_SIZE + 1
        prompt_blocks = tuple(range(1, 1 + prompt // BLOCK_SIZE))
        blocks = max(max(shapes.timed_rows) * blocks_each, len(prompt_blocks))
        settings = shapes.engine(blocks, max_model_len=prompt, max_num_batched_tokens=prompt)
        runner = ModelRunner(settings, self._backend)
        context_bytes, before = self._taken_bytes()
        graphs = GraphRunner(runner, shapes.buckets, Counters())
        graph_bytes = self._taken_bytes()[1] - before
        fill_at_random(runner)
        times = {}
        for rows in shapes.timed_rows:
            plan = decode_plan([shapes.chunk_tokens] * rows, blocks_each, shapes.model.vocab_size)
            times[rows] = {
                "graph_s": self._step_s(graphs.start, plan),
                "eager_s": self._step_s(runner.start, plan),
            }
        token_ids = torch.randint(shapes.model.vocab_size, (prompt,)).tolist()
        row = Row(AttemptId(""), 0, token_ids, prompt_blocks, True, SamplingParams(1), 0, 1)
        plan = SchedulerOutput.of([row], BLOCK_SIZE)
        return {
            "step_context_tokens": shapes.chunk_tokens,
            "steps_by_rows": times,
            "prefill_tokens_per_s": prompt / self.time_s(lambda: runner.start(plan)(), 1),
            "context_bytes": context_bytes,
            "graphs": len(graphs),
            "graph_bytes": graph_bytes,
        }

    def _taken_bytes(self) -> tuple[int, int]:
        """Returns the GPU memory that torch does not count, and all that any program has taken."""
        if not (memory := self._backend.runtime.memory()):
            return 0, 0
        taken_bytes = memory.total_bytes - memory.free_bytes
        return taken_bytes - memory.held_bytes, taken_bytes

    def _step_s(
        self, start: Callable[[SchedulerOutput], PendingResult], plan: SchedulerOutput
    ) -> float:
        """Times steps as a worker runs them: it queues a step, then reads the one before."""
        queued = [start(plan)]

        def step() -> None:
            queued.append(start(plan))
            queued.pop(0)()

        return self.time_s(step)


def measure_speed(shapes: Shapes) -> dict[str, Any]:
    bench, model, tokens = _Bench(shapes), shapes.model, shapes.prompt_tokens
    bandwidth = bench.bandwidth()
    attention = {
        f"{rows} rows of {new} after {cached}": bench.attention(rows, cached, new)
        for rows, cached, new in shapes.timed_attention
    }
    experts = {
        f"{other.architecture}, {count} tokens": bench.experts(sublayer, other.hidden_size, count)
        for other in shapes.architectures
        for sublayer in other.sublayers
        if isinstance(sublayer, MoeSpec)
        for count in (max(shapes.timed_rows), tokens)
    }
    quantized = {
        f"{scheme}, {rows} rows": bench.quantized(scheme, rows)
        for scheme, rows in shapes.timed_quantized
    }
    steps = bench.steps()
    decode, one_row = next(iter(attention.values())), steps["steps_by_rows"][1]
    # A step reads one row of the embedding table.
    table_bytes = model.vocab_size * model.hidden_size * item_bytes(model.dtype)
    weights_s = (model.weight_bytes - table_bytes) / bandwidth
    share = decode["kv_bytes"] / decode["ours_s"] / bandwidth
    slowdown, speedup = one_row["graph_s"] / weights_s, one_row["eager_s"] / one_row["graph_s"]
    targets = (
        ("decode attention over the bandwidth", share, "at least 0.8", share >= 0.8),
        ("a one-row step over reading the weights", slowdown, "at most 1.3", slowdown <= 1.3),
        ("an eager one-row step over its graph", speedup, "at least 2", speedup >= 2),
    )
    return {
        "bandwidth_bytes_per_s": bandwidth,
        "reading_the_weights_s": weights_s,
        "attention": attention,
        "experts": experts,
        "quantized": quantized,
        **steps,
        "targets": [
            dict(zip(("figure", "measured", "target", "met"), t, strict=True)) for t in targets
        ],
    }
