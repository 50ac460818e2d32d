"""A whole model: against `reference`, and its graphs against its eager steps."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from decode.graphs import GraphRunner
from engine.backends.interface import BackendOptions
from engine.backends.reference import ReferenceBackend
from engine.messages import AttemptId, Counters, SamplingParams
from engine.plan import Row, StepPlan
from engine.runner import ModelRunner
from gpucheck.shapes import BLOCK_SIZE, Shapes

# Of the logits' norm. A wrong head, slot or position moves them by about their whole size.
_ROUNDING = 0.05


def decode_plan(contexts: Sequence[int], blocks_each: int, vocab: int) -> StepPlan:
    """A row on blocks of its own for each context. Every other one samples as Qwen3 does."""
    rules = (SamplingParams(1), SamplingParams(1, 0.6, 20, 0.95))
    return StepPlan(
        tuple(
            Row(
                AttemptId(str(row)),
                context,
                [random.randrange(vocab)],
                tuple(range(1 + row * blocks_each, 1 + (row + 1) * blocks_each)),
                False,
                rules[row % 2],
                samples=context,
            )
            for row, context in enumerate(contexts)
        )
    )


def fill_at_random(runner: ModelRunner) -> None:
    for cache in runner.cache.layers:
        cache.keys.normal_()
        cache.values.normal_()


def check_graphs(shapes: Shapes) -> dict[str, Any]:
    random.seed(0)
    torch.manual_seed(0)
    distance = _distance_from_reference(shapes)
    assert distance < _ROUNDING, f"two layers' logits are {distance:.3f} from the reference's"
    blocks_each, counters = -(-shapes.chunk_tokens // BLOCK_SIZE), Counters()
    runner = ModelRunner(shapes.engine(max(shapes.buckets) * blocks_each))
    graphs = GraphRunner(runner, shapes.buckets, counters)
    fill_at_random(runner)
    differences = {}
    for smaller, bucket in zip((0, *shapes.buckets), shapes.buckets, strict=False):
        for rows in {smaller + 1, bucket}:
            contexts = [random.randrange(shapes.chunk_tokens) for _ in range(rows)]
            plan = decode_plan(contexts, blocks_each, shapes.model.vocab_size)
            differences[rows] = _graph_against_eager(runner, graphs, plan, bucket)
    assert counters.graph_steps == len(differences), "a step did not replay a graph"
    _check_overlap(graphs, decode_plan([3, 1], blocks_each, shapes.model.vocab_size))
    return {"distance_from_reference": distance, "distance_from_eager_by_rows": differences}


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest of any row's."""
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


def _distance_from_reference(shapes: Shapes) -> float:
    """Two chunks of a prompt and a decode step, in two layers of the model's widths."""
    chunk = shapes.chunk_tokens
    settings = shapes.engine(chunk, model=replace(shapes.model, layers=2))
    ours = ModelRunner(settings)
    oracle = ReferenceBackend(BackendOptions(ours.backend.options.dtype))
    oracle.device = ours.backend.device
    theirs = ModelRunner(settings, oracle)
    tokens = random.choices(range(shapes.model.vocab_size), k=2 * chunk + 1)
    blocks, distances = tuple(range(-(-len(tokens) // BLOCK_SIZE), 0, -1)), []
    for start in range(0, len(tokens), chunk):
        row = Row(AttemptId(""), start, tokens[start:][:chunk], blocks, True, SamplingParams(1), 0)
        for runner in (ours, theirs):
            runner.start(StepPlan((row,)))()
        distances.append(_distance(ours.model.logits[:1], theirs.model.logits[:1]))
    return float(torch.tensor(distances).max())  # Unlike Python's max, it keeps a NaN.


def _graph_against_eager(
    runner: ModelRunner, graphs: GraphRunner, plan: StepPlan, bucket: int
) -> float:
    """The eager step is padded too, so that cuBLAS has the same shapes."""
    rows, logits = len(plan.rows), runner.model.logits
    logits.fill_(torch.nan)
    replayed, replayed_logits = graphs.start(plan)().token_ids, logits[:rows].clone()
    logits.fill_(torch.nan)
    runner.launch(*runner.inputs.fill(plan, bucket))
    eager, distance = runner.finish(plan)().token_ids, _distance(replayed_logits, logits[:rows])
    assert distance < _ROUNDING, f"with {rows} rows, the graph's logits are {distance:.3f} off"
    assert distance > 0 or replayed == eager, f"with {rows} rows, equal logits gave other tokens"
    return distance


def _check_overlap(graphs: GraphRunner, first: StepPlan, steps: int = 4) -> None:
    """Steps that are all queued before any is read give what steps in turn give."""
    # The first row has all that is done outside the graph, but for a grammar.
    params = SamplingParams(1, 0.8, repetition_penalty=1.3, frequency_penalty=-1, min_p=0.1)
    params = replace(params, presence_penalty=0.5, logit_bias=((7, 2.0),), logprobs=2)
    steered = replace(first.rows[0], params=params, history=[5, 6, 5], samples=2)
    first = StepPlan((steered, *first.rows[1:]))

    def later(step: int, **changes: Sequence[Any]) -> StepPlan:
        return StepPlan(
            tuple(
                replace(row, start=row.start + step, **{k: v[at] for k, v in changes.items()})
                for at, row in enumerate(first.rows)
            )
        )

    in_turn = [graphs.start(first)()]
    for step in range(1, steps):
        known = [[token_id] for token_id in in_turn[-1].token_ids]
        in_turn.append(graphs.start(later(step, token_ids=known))())
    fed = [later(step, feed_row=range(len(first.rows))) for step in range(1, steps)]
    queued = [graphs.start(plan) for plan in (first, *fed)]
    assert [read() for read in queued] == in_turn, "queued steps gave other tokens"
