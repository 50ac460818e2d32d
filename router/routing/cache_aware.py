"""The default routing policy: a prompt goes where its first token is expected soonest."""

import math

from router.routing.candidates import Routes
from router.routing.decision import Decision, RoutingContext, lowest
from router.routing.offload import offload
from router.routing.prefix_index import PrefixLookup
from router.routing.request import RoutingRequest
from router.routing.worker_state import PromptCost, WorkerState

# Predictions that differ by less than this share of the prompt's own time count as equal.
# Otherwise a shared first block, or noise in the timings, would send every new prompt to one
# worker, and leave the others' caches empty.
_TOLERANCE = 0.1
_TRANSFER_WEIGHT = 2  # A token to transfer counts as this many tokens held by a decode worker.
_LOCAL_PREFILL_SHARE = 0.75  # A decode worker must cache this much of a prompt to finish it.
_USUAL_OUTPUT_TOKENS = 128
# Loading an adapter counts as so many tokens to prefill or to transfer. A cost, unlike a rule, lets
# a popular adapter spread over the workers.
_ADAPTER_TOKENS = 256


def cache_aware(request: RoutingRequest, routes: Routes, context: RoutingContext) -> Decision:
    prefix = PrefixLookup(request, context.hasher)
    if not routes.sources:
        target, cost, _ = _soonest_first_token(request, prefix, routes.targets, context)
        return Decision((target,), cost)
    target = _best_decode_worker(request, prefix, routes.targets)
    if local_cost := _local_prefill_cost(request, prefix, target, context):
        return Decision((target,), local_cost)
    sources = routes.sources_for(target)
    # What a short prompt's cached blocks save is less than the noise in the timings.
    warm = [each for each in sources if not each.backlog.prompts and prefix.holds_all(each)]
    source, cost, wait_s = _soonest_first_token(request, prefix, warm or sources, context)
    if context.settings.offloads and (
        offloaded := offload(request, prefix, routes.targets, context, cost.time_s, wait_s)
    ):
        return offloaded
    return Decision((source, target), cost)


def _best_decode_worker(
    request: RoutingRequest, prefix: PrefixLookup, workers: list[WorkerState]
) -> WorkerState:
    """Weighs the tokens that a worker holds against the transfer that its cache would save."""
    scores, best, adapter = {}, math.inf, request.record.adapter
    for worker in workers:
        held_tokens = worker.blocks * worker.capacity.block_size
        if adapter and worker.must_load(adapter):
            held_tokens += _TRANSFER_WEIGHT * _ADAPTER_TOKENS
        if prefix.may_hold(worker, (held_tokens - best) / _TRANSFER_WEIGHT):
            scores[worker] = held_tokens - _TRANSFER_WEIGHT * prefix.expected_tokens(worker)
            best = min(best, scores[worker])
    return lowest(scores, scores.__getitem__)


def _soonest_first_token(
    request: RoutingRequest,
    prefix: PrefixLookup,
    workers: list[WorkerState],
    context: RoutingContext,
) -> tuple[WorkerState, PromptCost, float]:
    """Returns the worker, what the prompt itself costs there, and the time that others add."""
    prefill, tokens, now = context.latency.prefill.model, request.tokens, context.now
    # On a worker that also decodes, each running request slows every token of the output.
    output_tokens = min(request.record.params.max_tokens, _USUAL_OUTPUT_TOKENS)
    row_s = context.latency.decode.model.token_s * output_tokens
    predictions, best_s, leeway_s = {}, math.inf, 0.0
    adapter, images = request.record.adapter, request.record.images
    for worker in workers:
        chunk_tokens = worker.chunk_tokens
        budget_s = best_s * (1 + _TOLERANCE) / worker.slowdown
        if not prefix.may_hold(worker, tokens - prefill.tokens_within(budget_s, chunk_tokens)):
            continue  # It caches too little to come close to the best worker so far.
        uncached = tokens - prefix.expected_tokens(worker)
        own_s = worker.slowdown * prefill.prompt_s(uncached, chunk_tokens)
        others_s = row_s * worker.requests if worker.decodes else 0
        if images and (encode_s := context.encode_s(request, worker, tokens - uncached)):
            own_s += encode_s
            # A worker encodes one image at a time, so this prompt is taken to overtake no other.
            others_s += worker.backlog.wait_s(now, math.inf, math.inf, request.record.tenant)
        elif worker.backlog.prompts:
            # A prompt that finds no free blocks overtakes no other prompt.
            priority_s = own_s if worker.has_blocks(tokens) else math.inf
            chunk_s = prefill.at(chunk_tokens)
            others_s += worker.backlog.wait_s(now, priority_s, chunk_s, request.record.tenant)
        total_s = own_s + others_s
        # A load is no wait for others, which could get the prompt offloaded.
        if adapter and worker.must_load(adapter):
            total_s += prefill.token_s * _ADAPTER_TOKENS
        predictions[worker] = total_s, own_s, others_s, uncached
        if total_s < best_s:
            best_s, leeway_s = total_s, _TOLERANCE * own_s
    close = [w for w, (total_s, *_) in predictions.items() if total_s <= best_s + leeway_s]
    if adapter:
        close = [worker for worker in close if not worker.must_load(adapter)] or close
    chosen = lowest(close, lambda w: w.blocks if w.decodes else w.recent_prefill_tokens)
    _, own_s, others_s, uncached = predictions[chosen]
    return chosen, PromptCost(own_s, uncached, prefix.keys(chosen)), others_s


def _local_prefill_cost(
    request: RoutingRequest, prefix: PrefixLookup, worker: WorkerState, context: RoutingContext
) -> PromptCost | None:
    """Returns what the rest of a prompt costs a decode worker, or None if it is handed off."""
    if request.must_hand_off or not context.latency.is_measured:
        return None
    if request.record.images and not worker.encodes_images:
        return None
    least_tokens = _LOCAL_PREFILL_SHARE * request.tokens
    if not prefix.may_hold(worker, least_tokens):
        return None
    if (cached := prefix.certain_tokens(worker)) < least_tokens:
        return None
    prefill = context.latency.prefill.model
    rows, uncached = max(worker.requests, 1), request.tokens - cached
    decode_step_s = context.latency.decode.model.at(rows)
    mixed_step_s = worker.slowdown * prefill.prompt_s(rows + uncached, worker.chunk_tokens)
    cost_s = max(mixed_step_s - decode_step_s, prefill.token_s * uncached)
    if request.record.images:
        cost_s += context.encode_s(request, worker, cached)
    # The prompts that the worker has yet to compute may share the step, so they share the limit.
    if worker.backlog.total_s + cost_s >= context.settings.local_prefill_steps * decode_step_s:
        return None
    return PromptCost(cost_s, uncached, block_keys=[])
