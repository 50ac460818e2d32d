"""Penalties and min-p, with a program for each sample. Sampler.penalize states the rule."""

import triton
import triton.language as tl


@triton.jit
def penalize(
    all_logits: tl.tensor,  # [samples, VOCAB]
    token_ids: tl.tensor,
    logit_tokens: tl.tensor,
    all_counts: tl.tensor,  # [requests, VOCAB]
    rows: tl.tensor,
    all_uncounted: tl.tensor,
    repetitions: tl.tensor,
    frequencies: tl.tensor,
    presences: tl.tensor,
    min_p_gaps: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,  # No fewer than the threads, so that one thread holds each logit.
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    logits = all_logits + sample * VOCAB
    lanes = tl.arange(0, LANES)
    row = tl.load(rows + sample).to(tl.int64)
    if row >= 0:
        last_token = token_ids + tl.load(logit_tokens + sample)
        uncounted = tl.load(all_uncounted + sample)
        repetition = tl.load(repetitions + sample)
        frequency = tl.load(frequencies + sample)
        presence = tl.load(presences + sample)
        for first in range(0, VOCAB, LANES):
            ids = first + lanes
            counts = tl.load(all_counts + row * VOCAB + ids, ids < VOCAB, 0)
            for back in range(uncounted):
                counts += tl.where(ids == tl.load(last_token - back), 2, 0)
            x = tl.load(logits + ids, ids < VOCAB, 0.0)
            # Triton's `/` is approximate.
            changed = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
            lowered = changed - frequency * (counts >> 1).to(tl.float32) - presence
            changed = tl.where(counts > 1, lowered, changed)
            tl.store(logits + ids, tl.where(counts > 0, changed, x), ids < VOCAB)
    tl.debug_barrier()

    gap = tl.load(min_p_gaps + sample)
    if gap > float("-inf"):
        best = tl.full([LANES], float("-inf"), tl.float32)
        for start in range(0, VOCAB, LANES):
            scores = tl.load(logits + start + lanes, start + lanes < VOCAB, float("-inf"))
            best = tl.maximum(best, scores)
        floor = tl.max(best, 0) + gap
        for start in range(0, VOCAB, LANES):
            inside = start + lanes < VOCAB
            kept = tl.load(logits + start + lanes, inside, 0.0)
            tl.store(logits + start + lanes, tl.where(kept < floor, float("-inf"), kept), inside)
