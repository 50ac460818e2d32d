"""Times attention, experts and whole steps, beside cuDNN and the memory's bandwidth."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from decode.graphs import GraphRunner
from engine.backends.base import BackendOptions
from engine.backends.runtime import Runtime
from engine.backends.triton.backend import triton_backend
from engine.models.quantization import on_load
from engine.models.spec import MoeSpec, item_bytes
from engine.protocol.messages import AttemptId, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner, PendingResult
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck import workloads
from gpucheck.graphs import decode_plan, fill_at_random
from gpucheck.op_kernels import Rows
from gpucheck.shapes import BLOCK_SIZE, Shapes
from gpucheck.timing import Timer

_LONG_ROW = "one long row among short ones"


class _Kernels:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._layer = shapes, workloads.attention_layer(shapes)
        self._backend = triton_backend(BackendOptions(getattr(torch, shapes.model.dtype)))
        self._timer = Timer(self._backend.runtime, shapes.repeats)

    def bandwidth(self) -> float:
        """Returns the bytes a second of reading or of copying (both ways), whichever is more."""
        source, to = torch.rand(2, self._shapes.copy_bytes // 4, device=self._backend.device)
        time_s = self._timer.time_s
        each_s = min(time_s(source.sum), time_s(lambda: to.copy_(source)) / 2)
        return self._shapes.copy_bytes / each_s

    def attention(self, rows: Rows) -> dict[str, Any]:
        """SDPA gets the same numbers, but contiguous and not paged."""
        work = workloads.attention(self._backend, self._layer, rows)
        times = {"ours_s": self._timer.replayed_s(work.run), "kv_bytes": work.read_bytes}
        qkv, (keys, values) = work.inputs
        queries = qkv[:, : self._layer.output_size].unflatten(1, (self._layer.heads, -1))
        counts, lengths = [new for _, new in rows], [*map(sum, rows)]
        by_row = [
            [x.transpose(0, 1)[None] for x in row]
            for row in zip(
                queries.split(counts), keys.split(lengths), values.split(lengths), strict=True
            )
        ]
        expected = torch.cat([_sdpa(*row)[0].transpose(0, 1).flatten(1) for row in by_row]).float()
        distance = float((work.out - expected).norm() / expected.norm())
        assert distance < 0.02, f"attention over {max(lengths)} tokens is {distance:.3f} from SDPA"
        # With a mask, SDPA leaves its fastest kernels, so beating it would say nothing.
        cached, new = rows[0]
        if len(set(rows)) > 1 or (cached and new > 1):
            return times
        q, k, v = (torch.cat(each).contiguous() for each in zip(*by_row, strict=True))
        times["sdpa_s"] = self._timer.replayed_s(lambda: _sdpa(q, k, v))
        return times if cached else times | self._cudnn(q, k, v)

    def _cudnn(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        is_gpu = self._backend.device.type == "cuda"  # A rehearsal times the CPU's own kernel.
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if is_gpu else contextlib.nullcontext():
            try:
                _sdpa(q, k, v)
            except RuntimeError as error:
                return {"cudnn_error": str(error)}
            return {"cudnn_s": self._timer.replayed_s(lambda: _sdpa(q, k, v))}

    def experts(self, spec: MoeSpec, hidden: int, tokens: int) -> dict[str, float]:
        work = workloads.experts(self._backend, spec, hidden, tokens)
        return {
            "ours_s": self._timer.replayed_s(work.run),
            "weight_bytes": work.read_bytes,
            "operations": tokens * spec.chosen * 6 * hidden * spec.expert.inner_size,
        }

    def quantized(self, scheme: str, rows: int) -> dict[str, float]:
        """Times one product beside cuBLAS's. It is as large as the head, so no cache holds it."""
        sizes = (rows, self._shapes.model.vocab_size, self._shapes.model.hidden_size)
        return {
            name: self._timer.replayed_s(workloads.linear(self._backend, each, *sizes).run)
            for name, each in (("ours_s", scheme), ("dense_s", None))
        }


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries are those of the last tokens. Each tensor is [rows, heads, tokens, size]."""
    new, length, mask = q.shape[2], k.shape[2], None
    if 1 < new < length:
        mask = torch.ones(new, length, dtype=torch.bool, device=q.device).tril(length - new)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=new == length, enable_gqa=True)


def _taken_bytes(runtime: Runtime) -> tuple[int, int]:
    """Returns the GPU memory that torch does not count, and all that any program has taken."""
    if not (memory := runtime.memory()):
        return 0, 0
    taken_bytes = memory.total_bytes - memory.free_bytes
    return taken_bytes - memory.held_bytes, taken_bytes


def _step_s(
    timer: Timer, start: Callable[[SchedulerOutput], PendingResult], plan: SchedulerOutput
) -> float:
    """Times steps as a worker runs them: it queues a step, then reads the one before."""
    queued = [start(plan)]

    def step() -> None:
        queued.append(start(plan))
        queued.pop(0)()

    return timer.time_s(step)


def _steps(shapes: Shapes, buckets: tuple[int, ...], **overrides: Any) -> dict[str, Any]:
    """Times the whole model. With `overrides` of its settings, no eager decode step is timed."""
    gc.collect()  # The last model's weights have to be gone before these load.
    prompt, vocab = shapes.prompt_tokens, shapes.model.vocab_size
    blocks_each = shapes.chunk_tokens // BLOCK_SIZE + 1
    prompt_blocks = tuple(range(1, 1 + prompt // BLOCK_SIZE))
    blocks = max(max(shapes.timed_rows) * blocks_each, len(prompt_blocks))
    runner = ModelRunner(
        shapes.engine(blocks, max_model_len=prompt, max_num_batched_tokens=prompt, **overrides)
    )
    timer = Timer(runner.runtime, shapes.repeats)
    context_bytes, before = _taken_bytes(runner.runtime)
    graphs = GraphRunner(runner, buckets, Counters())
    graph_bytes = _taken_bytes(runner.runtime)[1] - before
    fill_at_random(runner)
    times = {}
    for rows in shapes.timed_rows:
        plan = decode_plan([shapes.chunk_tokens] * rows, blocks_each, vocab)
        times[rows] = {"graph_s": _step_s(timer, graphs.start, plan)}
        if not overrides:
            times[rows]["eager_s"] = _step_s(timer, runner.start, plan)
    token_ids = torch.randint(vocab, (prompt,)).tolist()
    row = Row(AttemptId(""), 0, token_ids, prompt_blocks, True, SamplingParams(1), 0, 1)
    plan = SchedulerOutput.of([row], BLOCK_SIZE)
    return {
        "step_context_tokens": shapes.chunk_tokens,
        "steps_by_rows": times,
        "prefill_tokens_per_s": prompt / timer.time_s(lambda: runner.start(plan)(), 1),
        "context_bytes": context_bytes,
        "graphs": len(graphs),
        "graph_bytes": graph_bytes,
    }


def _time_kernels(shapes: Shapes) -> dict[str, Any]:
    kernels = _Kernels(shapes)
    return {
        "bandwidth_bytes_per_s": kernels.bandwidth(),
        "attention": {
            f"{rows} rows of {new} after {cached}": kernels.attention([(cached, new)] * rows)
            for rows, cached, new in shapes.timed_attention
        }
        | {_LONG_ROW: kernels.attention(workloads.one_long_row(shapes))},
        "experts": {
            f"{other.architecture}, {count} tokens": kernels.experts(each, other.hidden_size, count)
            for other in shapes.architectures
            for each in other.sublayers
            if isinstance(each, MoeSpec)
            for count in (max(shapes.timed_rows), shapes.prompt_tokens)
        },
        "quantized": {
            f"{scheme}, {rows} rows": kernels.quantized(scheme, rows)
            for scheme, rows in shapes.timed_quantized
        },
    }


def _target(figure: str, measured: float, bound: float, is_least: bool) -> dict[str, Any]:
    target = f"at {'least' if is_least else 'most'} {bound}"
    met = measured >= bound if is_least else measured <= bound
    return {"figure": figure, "measured": measured, "target": target, "met": met}


def targets(found: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Sets the measurements beside what an H100 should reach."""
    at_least, at_most = (functools.partial(_target, is_least=each) for each in (True, False))
    attention, steps = found["attention"], found["steps_by_rows"]
    for figure, times in (
        ("decode attention over the bandwidth", next(iter(attention.values()))),
        (f"the same with {_LONG_ROW}", attention[_LONG_ROW]),
    ):
        share = times["kv_bytes"] / times["ours_s"] / found["bandwidth_bytes_per_s"]
        yield at_least(figure, share, 0.85)
    for times in attention.values():
        if "cudnn_s" in times:
            share = times["cudnn_s"] / times["ours_s"]
            yield at_least("prefill attention's speed over cuDNN's", share, 0.8)
    one_row_s = steps[1]["graph_s"]
    slowdown = one_row_s / found["reading_the_weights_s"]
    yield at_most("a one-row step over reading the weights", slowdown, 1.25)
    speedup = one_row_s / found["fp8"]["steps_by_rows"][1]["graph_s"]
    yield at_least("a one-row step's speed in FP8 over 16 bits", speedup, 1.5)
    invariant = found["batch_invariant"]
    slowdown = max(invariant["steps_by_rows"][n]["graph_s"] / steps[n]["graph_s"] for n in steps)
    yield at_most("decode's time with batch_invariant over without, at worst", slowdown, 1.2)
    slowdown = found["prefill_tokens_per_s"] / invariant["prefill_tokens_per_s"]
    yield at_most("prefill's time with batch_invariant over without", slowdown, 1.2)


def measure_speed(shapes: Shapes) -> dict[str, Any]:
    model, found = shapes.model, _time_kernels(shapes)
    # A step reads one row of the embedding table.
    table_bytes = model.vocab_size * model.hidden_size * item_bytes(model.dtype)
    read_bytes = model.weight_bytes - table_bytes
    found["reading_the_weights_s"] = read_bytes / found["bandwidth_bytes_per_s"]
    found |= _steps(shapes, shapes.buckets)
    in_fp8 = replace(model, quantization=on_load(model, "fp8"))
    found["fp8"] = _steps(shapes, shapes.timed_rows, model=in_fp8)
    found["batch_invariant"] = _steps(shapes, shapes.timed_rows, batch_invariant=True)
    return found | {"targets": [*targets(found)]}
