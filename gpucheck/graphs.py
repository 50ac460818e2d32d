"""Compares a whole model with `reference`, and its graphs with its eager steps."""

import dataclasses
import gc
import random
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from decode.graphs import GraphRunner
from engine.backends.arguments import (
    StateCache,
)
from engine.backends.reference.backend import reference_backend
from engine.backends.runtime import Runtime
from engine.models.spec import LayerSpec, MlaSpec, ModelSpec, MoeSpec
from engine.protocol.messages import AttemptId, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck.shapes import BLOCK_SIZE, Shapes, in_few_bits, with_layers

# This is a share of the logits' norm. A wrong head, slot or position moves them by about 1.
_ROUNDING = 0.05


def decode_plan(contexts: Sequence[int], blocks_each: int, vocab: int) -> SchedulerOutput:
    """Gives each context a row with its own blocks. Every other row samples as Qwen3 does."""
    rules = (SamplingParams(1), SamplingParams(1, 0.6, 20, 0.95))
    return SchedulerOutput.of(
        [
            Row(
                AttemptId(str(row)),
                context,
                [random.randrange(vocab)],
                tuple(range(1 + row * blocks_each, 1 + (row + 1) * blocks_each)),
                False,
                rules[row % 2],
                samples=context,
                request_row=1 + row,
            )
            for row, context in enumerate(contexts)
        ],
        BLOCK_SIZE,
    )


def fill_at_random(runner: ModelRunner) -> None:
    for cache in runner.cache.layers:
        for tensor in cache.tensors:
            tensor.copy_(torch.randn_like(tensor, dtype=torch.float16))  # FP8 has no `normal_`.


def _states(runner: ModelRunner) -> list[torch.Tensor]:
    """Leaves out the scratch state, which rows of padding write in any order."""
    caches = (cache for cache in runner.cache.layers if isinstance(cache, StateCache))
    return [pool[1:] for cache in caches for pool in (cache.inputs, cache.memories)]


def check_graphs(shapes: Shapes) -> dict[str, Any]:
    result, graphs = _check_model(shapes, with_layers(shapes.model, 2), recaptures=True)
    # Penalties and min_p are in the graph. A bias and logprobs add work outside it.
    in_graph = SamplingParams(1, 0.8, repetition_penalty=1.3, frequency_penalty=-1, min_p=0.1)
    in_graph = replace(in_graph, presence_penalty=0.5)
    for params in (in_graph, replace(in_graph, logit_bias=((7, 2.0),), logprobs=2)):
        plan = decode_plan([3, 1], _blocks_each(shapes), shapes.model.vocab_size)
        _check_overlap(graphs, plan, params)
    return result


def _choosing_everything(layer: LayerSpec) -> LayerSpec:
    """Otherwise rounding could tip a choice of experts or tokens, which moves the logits far."""
    if isinstance(layer.mixer, MlaSpec) and layer.mixer.top_k:
        layer = replace(layer, mixer=replace(layer.mixer, top_k=2048))
    if not isinstance(moe := layer.mlp, MoeSpec):
        return layer
    routing = replace(moe.routing, groups=1, kept_groups=1)
    return replace(layer, mlp=replace(moe, count=moe.chosen, routing=routing))


def check_architectures(shapes: Shapes) -> dict[str, Any]:
    results = {}
    for model in (*shapes.architectures, in_few_bits(shapes.architectures[0])):
        steady = replace(model, layers=tuple(map(_choosing_everything, model.layers)))
        try:
            # Only the result is kept, so that a model's memory is free before the next loads.
            sizes = dataclasses.replace(shapes, model=model)
            results[model.architecture] = _check_model(sizes, steady)[0]
        except AssertionError as error:
            raise AssertionError(f"{model.architecture}: {error}") from error
    return {"models": results}


def _blocks_each(shapes: Shapes) -> int:
    return -(-shapes.chunk_tokens // BLOCK_SIZE)


def _check_model(
    shapes: Shapes, for_reference: ModelSpec, recaptures: bool = False
) -> tuple[dict[str, Any], GraphRunner]:
    random.seed(0)
    torch.manual_seed(0)
    distance = _distance_from_reference(shapes, for_reference)
    assert distance < _ROUNDING, f"two layers' logits are {distance:.3f} from the reference's"
    blocks_each, counters = _blocks_each(shapes), Counters()
    runner = ModelRunner(shapes.engine(max(shapes.buckets) * blocks_each))
    if recaptures:
        # A change of role drops a worker's graphs, and a later one captures others. All of them
        # point into the cuBLAS workspace of the capturing stream, which torch frees whenever any
        # one of them is destroyed. So no old graph may be destroyed once a new one exists.
        GraphRunner(runner, shapes.buckets[:1], Counters())
        gc.collect()
    graphs = GraphRunner(runner, shapes.buckets, counters)
    runner.runtime.memory()  # Freed memory goes back to the driver, so a stale pointer faults.
    fill_at_random(runner)
    differences = {}
    for smaller, bucket in zip((0, *shapes.buckets), shapes.buckets, strict=False):
        for rows in {smaller + 1, bucket}:
            contexts = [random.randrange(shapes.chunk_tokens) for _ in range(rows)]
            plan = decode_plan(contexts, blocks_each, shapes.model.vocab_size)
            differences[rows] = _graph_against_eager(runner, graphs, plan, bucket)
    assert counters.graph_steps == len(differences), "a step did not replay a graph"
    return {"distance_from_reference": distance, "distance_from_eager_by_rows": differences}, graphs


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Returns the largest distance of any row."""
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


def _distance_from_reference(shapes: Shapes, model: ModelSpec) -> float:
    """Runs two chunks of a prompt and a decode step."""
    chunk = shapes.chunk_tokens
    settings = shapes.engine(chunk, model=model)
    ours = ModelRunner(settings)
    runtime = Runtime()
    runtime.device = ours.backend.device
    theirs = ModelRunner(settings, reference_backend(ours.backend.options, runtime))
    tokens = random.choices(range(shapes.model.vocab_size), k=2 * chunk + 1)
    blocks, distances = tuple(range(-(-len(tokens) // BLOCK_SIZE), 0, -1)), []
    for start in range(0, len(tokens), chunk):
        row = Row(
            AttemptId(""), start, tokens[start:][:chunk], blocks, True, SamplingParams(1), 0, 1
        )
        for runner in (ours, theirs):
            runner.start(SchedulerOutput.of([row], BLOCK_SIZE))()
        distances.append(_distance(ours.model.logits[:1], theirs.model.logits[:1]))
    return float(torch.tensor(distances).max())  # Unlike Python's max, it keeps a NaN.


def _graph_against_eager(
    runner: ModelRunner, graphs: GraphRunner, plan: SchedulerOutput, bucket: int
) -> float:
    """The eager step is padded too, so that cuBLAS has the same shapes."""
    rows, logits = len(plan.rows), runner.model.logits
    states = _states(runner)
    before = [state.clone() for state in states]
    logits.fill_(torch.nan)
    replayed, replayed_logits = graphs.start(plan)().token_ids, logits[:rows].clone()
    after = [state[:rows].clone() for state in states]
    for state, saved in zip(states, before, strict=True):
        assert state[rows:].equal(saved[rows:]), f"with {rows} rows, it changed another's state"
        state.copy_(saved)
    logits.fill_(torch.nan)
    runner.launch(runner.fill(plan, bucket))
    eager, distance = runner.finish(plan)().token_ids, _distance(replayed_logits, logits[:rows])
    assert distance < _ROUNDING, f"with {rows} rows, the graph's logits are {distance:.3f} off"
    assert distance > 0 or replayed == eager, f"with {rows} rows, equal logits gave other tokens"
    for state, saved in zip(states, after, strict=True):
        gap = _distance(saved.flatten(1), state[:rows].flatten(1))
        assert gap < _ROUNDING, f"with {rows} rows, the graph's states are {gap:.3f} off"
    return distance


def _check_overlap(
    graphs: GraphRunner, first: SchedulerOutput, params: SamplingParams, steps: int = 4
) -> None:
    """Steps that are all queued before any is read give what steps in turn give.

    The first row samples with `params`.
    """
    processed = replace(first.rows[0], params=params, history=[5, 6, 5], samples=2)
    first = SchedulerOutput.of([processed, *first.rows[1:]], BLOCK_SIZE)

    def later(step: int, **changes: Sequence[Any]) -> SchedulerOutput:
        return SchedulerOutput.of(
            [
                replace(row, start=row.start + step, **{k: v[at] for k, v in changes.items()})
                for at, row in enumerate(first.rows)
            ],
            BLOCK_SIZE,
        )

    in_turn = [graphs.start(first)()]
    for step in range(1, steps):
        known = [[token_id] for token_id in in_turn[-1].token_ids]
        in_turn.append(graphs.start(later(step, token_ids=known))())
    fed = [later(step, feed_row=range(len(first.rows))) for step in range(1, steps)]
    queued = [graphs.start(plan) for plan in (first, *fed)]
    assert [read() for read in queued] == in_turn, "queued steps gave other tokens"
