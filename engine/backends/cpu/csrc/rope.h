// Rotary embeddings. Whatever a checkpoint's layout, a rotated head has its pairs in its halves.
#pragma once

#include "rowwise.h"

namespace kvbaton {
namespace {

constexpr int kMaxHeadSize = 512;

// Rotates `pairs` pairs. Unlike the loop in `rotate`, it takes fewer pairs than a vector holds.
__attribute__((noinline)) void rotate_halves(float* __restrict low, float* __restrict high,
                                             const float* cos_sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float cos = cos_sin[i], sin = cos_sin[pairs + i], a = low[i], b = high[i];
    low[i] = a * cos - b * sin;
    high[i] = b * cos + a * sin;
  }
}

// Moves the even elements to the first half, and the odd ones to the second.
__attribute__((noinline)) void deinterleave(float* x, int64_t size) {
  float odd[kMaxHeadSize / 2];
  for (int64_t i = 0; i < size / 2; ++i) odd[i] = x[2 * i + 1], x[i] = x[2 * i];
  __builtin_memcpy(x + size / 2, odd, size / 2 * sizeof(float));
}

// Reorders a head of (low, high, rest) so that `low` opens its first half and `high` its second.
__attribute__((noinline)) void spread_pairs(float* head, int64_t size, int64_t pairs) {
  float high[kMaxHeadSize / 2];
  __builtin_memcpy(high, head + pairs, pairs * sizeof(float));
  __builtin_memmove(head + pairs, head + 2 * pairs, (size / 2 - pairs) * sizeof(float));
  __builtin_memcpy(head + size / 2, high, pairs * sizeof(float));
}

__attribute__((noinline)) void rotate_partly(float* head, const float* norm_weight,
                                             const float* cos_sin, int64_t size, int64_t pairs,
                                             float epsilon) {
  spread_pairs(head, size, pairs);
  if (norm_weight) {
    float weight[kMaxHeadSize];
    __builtin_memcpy(weight, norm_weight, size * sizeof(float));
    spread_pairs(weight, size, pairs);
    rms_norm(head, head, weight, size, epsilon);
  }
  rotate_halves(head, head + size / 2, cos_sin, pairs);
}

// Norms a head, unless `norm_weight` is null, and rotates its first `rotary_size` elements.
inline void rotate(float* head, const float* norm_weight, const float* cos_sin, int64_t size,
                   int64_t rotary_size, float epsilon) {
  if (rotary_size < size || size / 2 % kLanes)
    return rotate_partly(head, norm_weight, cos_sin, size, rotary_size / 2, epsilon);
  if (norm_weight) rms_norm(head, head, norm_weight, size, epsilon);
  const int64_t half = size / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const Floats low = load<Floats>(head + i), high = load<Floats>(head + half + i);
    const Floats cos = load<Floats>(cos_sin + i), sin = load<Floats>(cos_sin + half + i);
    store(head + i, low * cos - high * sin);
    store(head + half + i, high * cos + low * sin);
  }
}

}  // namespace
}  // namespace kvbaton
