// Seeded sampling without a sort. Backend.sample states the rule that this follows.
#pragma once

#include "turns.h"

namespace kvbaton {
namespace {

struct SampleArgs {
  int32_t* out;         // [rows]
  const float* logits;  // [rows, vocabulary]
  const float* temperatures;
  const int32_t* top_ks;
  const float* top_ps;
  const uint32_t* noise_keys;  // [rows, 2]
  int64_t rows, vocabulary;
};

KVBATON_INLINE Bits scramble(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

KVBATON_INLINE Floats gumbel_noise(Ints token_ids, const uint32_t* key) {
  const Bits random = scramble(scramble(reinterpret<Bits>(token_ids) ^ key[0]) + key[1]);
  const Floats steps = __builtin_convertvector(reinterpret<Ints>(random >> 9), Floats);
  return -logarithm(-logarithm((steps + 0.5f) * 0x1p-23f));
}

// The total weight of the tokens whose gap is at most `limit`. Without weights, their number.
inline float weigh(const float* gaps, const float* weights, int64_t size, float limit) {
  Floats total{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats weight = weights ? load<Floats>(weights + i) : splat(1);
    total += load<Floats>(gaps + i) <= limit ? weight : Floats{};
  }
  return sum_lanes(total);
}

// The least limit that weighs `wanted`. Positive floats are ordered as their bits are.
inline float least_limit(const float* gaps, const float* weights, int64_t size, float limit,
                         float wanted) {
  uint32_t low = 0, high = reinterpret<uint32_t>(limit);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (weigh(gaps, weights, size, reinterpret<float>(middle)) >= wanted) high = middle;
    else low = middle + 1;
  }
  return reinterpret<float>(low);
}

// The first token with the highest score(token_ids, offset), or -1 if a score is NaN or none is finite.
template <class Score>
KVBATON_INLINE int32_t best_token(int64_t size, Score score) {
  Floats best = splat(-kInfinity);
  Ints best_ids{}, broken{}, ids = lane_numbers();
  for (int64_t i = 0; i < size; i += kLanes, ids += kLanes) {
    const Floats value = score(ids, i);
    broken |= value != value;
    best_ids = value > best ? ids : best_ids;
    best = greater(value, best);
  }
  const float top = max_lane(best);
  int32_t winner = INT32_MAX;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (broken[lane]) return -1;
    if (best[lane] == top) winner = lesser(winner, best_ids[lane]);
  }
  return __builtin_isfinite(top) ? winner : -1;
}

inline int32_t sample_row(const SampleArgs& args, int64_t row, const Thread& thread) {
  const int64_t size = args.vocabulary, padded = round_up(size, kLanes);
  const float* logits = args.logits + row * size;
  const auto logits_at = [&](Ints, int64_t i) { return load_some(logits + i, size - i, -kInfinity); };
  const int32_t greedy = best_token(size, logits_at);
  const float temperature = args.temperatures[row];
  if (greedy < 0 || temperature == 0) return greedy;

  // A token's gap is how far its log-probability lies below the likeliest token's.
  auto* gaps = static_cast<float*>(thread.scratch(2 * padded * sizeof(float)));
  for (int64_t i = 0; i < size; i += kLanes)
    store(gaps + i, (logits[greedy] - logits_at(Ints{}, i)) / temperature);
  float limit = __FLT_MAX__;
  if (args.top_ks[row] > 0) limit = least_limit(gaps, nullptr, padded, limit, args.top_ks[row]);
  if (args.top_ps[row] < 1) {
    float* weights = gaps + padded;
    for (int64_t i = 0; i < size; i += kLanes) store(weights + i, exponential(-load<Floats>(gaps + i)));
    const float wanted = args.top_ps[row] * weigh(gaps, weights, padded, limit);
    limit = least_limit(gaps, weights, padded, limit, wanted);
  }
  return best_token(size, [&](Ints ids, int64_t i) {
    const Floats gap = load<Floats>(gaps + i);
    return gap <= limit ? gumbel_noise(ids, args.noise_keys + 2 * row) - gap : splat(-kInfinity);
  });
}

template <class>
void sample(const SampleArgs& args, const Thread& thread) {
  for (const int64_t row : row_turns(args.rows, thread)) args.out[row] = sample_row(args, row, thread);
}

}  // namespace
}  // namespace kvbaton
