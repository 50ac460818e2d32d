// Repetition, frequency and presence penalties, and min-p. Sampler.penalize states the rule.
#pragma once

#include "turns.h"

namespace kvbaton {
namespace {

struct PenalizeArgs {
  float* logits;                // [samples, vocabulary]
  const int32_t* token_ids;     // [tokens]
  const int32_t* logit_tokens;  // [samples]
  const int32_t* counts;        // [requests, vocabulary]
  const int32_t* rows;          // This and the other pointers are [samples].
  const int32_t* uncounted;
  const float* repetition;
  const float* frequency;
  const float* presence;
  const float* min_p_gaps;
  int64_t samples, vocabulary;
};

__attribute__((noinline)) void apply_penalties(const PenalizeArgs& args, int64_t sample,
                                               const Thread& thread) {
  float* logits = args.logits + sample * args.vocabulary;
  const int32_t* counts = args.counts + args.rows[sample] * args.vocabulary;
  const float repetition = args.repetition[sample], frequency = args.frequency[sample];
  const float presence = args.presence[sample];
  const auto penalized = [=](float x, int32_t count) {
    x = x > 0 ? x / repetition : x * repetition;
    return count > 1 ? x - frequency * float(count >> 1) - presence : x;
  };

  // The uncounted tokens' results are worked out from the untouched logits, and stored last.
  const int64_t uncounted = args.uncounted[sample];
  const int32_t* ids = args.token_ids + args.logit_tokens[sample] + 1 - uncounted;
  auto* results = static_cast<float*>(thread.scratch(uncounted * sizeof(float)));
  for (int64_t i = 0; i < uncounted; ++i) {
    int32_t count = counts[ids[i]];
    for (int64_t j = 0; j < uncounted; ++j)
      if (ids[j] == ids[i]) count += 2;
    results[i] = penalized(logits[ids[i]], count);
  }
  for (int64_t id = 0, size = args.vocabulary; id < size; ++id)
    if (counts[id]) logits[id] = penalized(logits[id], counts[id]);
  for (int64_t i = 0; i < uncounted; ++i) logits[ids[i]] = results[i];
}

__attribute__((noinline)) void apply_min_p(float* logits, int64_t size, float gap) {
  Floats best = splat(-kInfinity);
  for (int64_t i = 0; i < size; i += kLanes)
    best = greater(load_some(logits + i, size - i, -kInfinity), best);
  const float least = max_lane(best) + gap;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats x = load_some(logits + i, size - i);
    store_some(logits + i, x < least ? splat(-kInfinity) : x, size - i);
  }
}

template <class>
void penalize(const PenalizeArgs& args, const Thread& thread) {
  for (const int64_t sample : row_turns(args.samples, thread)) {
    if (args.rows[sample] >= 0) apply_penalties(args, sample, thread);
    if (args.min_p_gaps[sample] > -kInfinity)
      apply_min_p(args.logits + sample * args.vocabulary, args.vocabulary, args.min_p_gaps[sample]);
  }
}

}  // namespace
}  // namespace kvbaton
