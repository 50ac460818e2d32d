// Seeded sampling without a sort. Sampler.sample states the rule that this follows.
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
  const int32_t* skips;  // [rows], or null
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

// The tokens that may still be drawn, in order of id, padded with infinite gaps to whole vectors.
struct Candidates {
  int32_t* ids;
  float* gaps;     // How far each log-probability lies below the likeliest token's.
  float* weights;  // If it is null, each token weighs 1.
  int64_t size;

  float weigh(float limit) const {
    Floats total{};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats weight = weights ? load<Floats>(weights + i) : splat(1);
      total += load<Floats>(gaps + i) <= limit ? weight : Floats{};
    }
    return sum_lanes(total);
  }

  void keep_within(float limit) {
    int64_t kept = 0;
    for (int64_t first = 0; first < size; first += kLanes) {
      if (-max_lane(-load<Floats>(gaps + first)) > limit) continue;
      for (int64_t i = first; i < first + kLanes; ++i) {
        const bool keeps = gaps[i] <= limit;
        ids[kept] = ids[i], gaps[kept] = gaps[i];
        if (weights) weights[kept] = weights[i];
        kept += keeps;
      }
    }
    for (; kept % kLanes; ++kept) gaps[kept] = kInfinity;
    size = kept;
  }

  // Keeps the fewest likeliest tokens that weigh `wanted`, with their ties.
  void keep_likeliest(float wanted) {
    // A rough limit comes first: it usually leaves so few that the exact search costs nothing.
    float rough = 2;
    while (rough < 64 && weigh(rough) < wanted) rough *= 1.5f;
    if (rough < 64) keep_within(rough);
    // Positive floats are ordered as their bits are.
    uint32_t low = 0, high = reinterpret<uint32_t>(__FLT_MAX__);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if (weigh(reinterpret<float>(middle)) >= wanted) high = middle;
      else low = middle + 1;
    }
    keep_within(reinterpret<float>(low));
  }
};

// Where the highest score first is, or -1 if a score is NaN or the highest is not finite.
template <class Score>
KVBATON_INLINE int32_t first_best(int64_t size, Score score) {
  Floats best = splat(-kInfinity);
  Ints best_ids{}, broken{}, ids = lane_numbers();
  for (int64_t i = 0; i < size; i += kLanes, ids += kLanes) {
    const Floats value = score(i);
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
  const auto logits_at = [&](int64_t i) { return load_some(logits + i, size - i, -kInfinity); };
  const int32_t greedy = first_best(size, logits_at);
  const float temperature = args.temperatures[row];
  if (greedy < 0 || temperature == 0) return greedy;

  auto* gaps = static_cast<float*>(thread.scratch(3 * padded * sizeof(float)));
  Candidates left{reinterpret_cast<int32_t*>(gaps + padded), gaps, nullptr, padded};
  for (int64_t i = 0; i < size; i += kLanes) {
    store(gaps + i, (logits[greedy] - logits_at(i)) / temperature);
    const Ints ids = lane_numbers() + int32_t(i);
    __builtin_memcpy(left.ids + i, &ids, sizeof ids);
  }
  if (args.top_ks[row] > 0) left.keep_likeliest(args.top_ks[row]);
  if (args.top_ps[row] < 1) {
    left.weights = gaps + 2 * padded;
    for (int64_t i = 0; i < left.size; i += kLanes)
      store(left.weights + i, exponential(-load<Floats>(gaps + i)));
    left.keep_likeliest(args.top_ps[row] * left.weigh(__FLT_MAX__));
  }
  return left.ids[first_best(left.size, [&](int64_t i) {
    return gumbel_noise(load<Ints>(left.ids + i), args.noise_keys + 2 * row) - load<Floats>(gaps + i);
  })];
}

template <class>
void sample(const SampleArgs& args, const Thread& thread) {
  for (const int64_t row : row_turns(args.rows, thread))
    if (!args.skips || !args.skips[row]) args.out[row] = sample_row(args, row, thread);
}

}  // namespace
}  // namespace kvbaton
