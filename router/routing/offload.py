"""When a decode worker computes a prompt for prefill workers that are behind."""

import math

from router.routing.decision import Decision, RoutingContext
from router.routing.prefix_index import PrefixLookup
from router.routing.request import RoutingRequest
from router.routing.worker_state import PromptCost, WorkerState

# Shorter prompts overtake a waiting one, so it is in danger well before its prediction says so.
_TTFT_SHARE = 0.5
# A decode worker must be this much sooner, since the prefill workers' caches miss the prompt.
_LEAST_GAIN = 1.25


def offload(
    request: RoutingRequest,
    prefix: PrefixLookup,
    targets: list[WorkerState],
    context: RoutingContext,
    own_s: float,
    wait_s: float,
) -> Decision | None:
    """`own_s` and `wait_s` are predicted for the best prefill worker. None keeps the handoff."""
    record, latency, handoff_s = request.record, context.latency, own_s + wait_s
    # The choices of one prompt share its blocks on a prefill worker.
    if request.must_hand_off or record.choice_group or record.is_bulk:
        return None
    if not (latency.prefill.steps and _is_behind(context, own_s, wait_s, targets[0].chunk_tokens)):
        return None
    best, best_s = None, handoff_s / _LEAST_GAIN
    for worker in targets:
        # The report may be from before the worker's last answer ended.
        tokens_per_s = worker.headroom.prompt_tokens_per_s if worker.requests else math.inf
        if not tokens_per_s or (record.images and not worker.encodes_images):
            continue
        uncached = request.tokens - prefix.expected_tokens(worker)
        whole_s = worker.slowdown * latency.prefill.model.prompt_s(uncached, worker.chunk_tokens)
        cost_s = max(whole_s, uncached / tokens_per_s)
        if record.images:
            cost_s += context.encode_s(request, worker, request.tokens - uncached)
        total_s = cost_s + worker.backlog.wait_s(context.now, math.inf, 0, record.tenant)
        if total_s < best_s:
            best, best_s = Decision((worker,), PromptCost(cost_s, uncached, []), handoff_s), total_s
    return best


def _is_behind(context: RoutingContext, own_s: float, wait_s: float, chunk_tokens: int) -> bool:
    if ttft_s := context.settings.ttft_s:
        return wait_s > 0 and own_s + wait_s > _TTFT_SHARE * ttft_s
    # Even a short prompt waits for the chunk under way.
    return wait_s > max(own_s, context.latency.prefill.model.at(chunk_tokens))
