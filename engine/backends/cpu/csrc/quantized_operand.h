// Rounds rows of x and lays them out for a quantised matrix. Each segment has, in this order:
//
//   the bits that a sum without zeros starts with, which cancel Codes::kOffset
//   a word for each step
//   the scale that an integer multiplier's x is in units of
//   minus the sum of x, which times a zero corrects the segment's product
//
// A row's encoding depends on that row alone, so the batch never changes a result.
#pragma once

#include "quantized_matrix.h"

namespace kvbaton {
namespace {

constexpr int kSegmentWords = 3;  // Each segment has so many words beside those of its steps.

// Returns a segment's part of x, gathered into `spare` if need be.
KVBATON_INLINE const float* segment_of(const float* x, const QuantizedMatrix& matrix,
                                       const Segment& segment, float* spare) {
  if (!matrix.depths) return x + segment.first_unit * kUnit;
  const int32_t* depths = matrix.depths + segment.first_unit * kUnit;
  for (int i = 0; i < segment.units * kUnit; ++i) spare[i] = depths[i] < 0 ? 0 : x[depths[i]];
  return spare;
}

// The scale of the input group that starts with `segment`. It is NaN if any of its values is.
__attribute__((noinline)) float input_scale(const float* x, const QuantizedMatrix& matrix,
                                            const Segment* segment, float* spare) {
  int32_t largest = 0;  // Sizes order as their bits do, and a NaN's are the greatest.
  const Segment* end = matrix.segments + matrix.segment_count;
  for (const int32_t group = segment->input_group; segment < end && segment->input_group == group;
       ++segment) {
    const float* values = segment_of(x, matrix, *segment, spare);
    for (int i = 0; i < segment->units * kUnit; ++i) {
      const int32_t size = load<int32_t>(values + i) & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
  }
  return reinterpret<float>(largest) / 127.5f;
}

// Returns the sum of the rounded values.
__attribute__((noinline)) int32_t round_to_int8(int32_t* __restrict to, const float* x, int count,
                                                float scale) {
  constexpr float kRounder = 12582912.0f;  // Adding it leaves the nearest integer in the low bits.
  const float divisor = scale == 0 ? 1 : scale;
  int32_t sum = 0;
  for (int i = 0; i < count; ++i) {
    const int32_t rounded =
        reinterpret<uint32_t>(x[i] / divisor + kRounder) - reinterpret<uint32_t>(kRounder);
    const int32_t low = rounded < 127 ? rounded : 127;
    sum += to[i] = low > -128 ? low : -128;
  }
  return sum;
}

KVBATON_INLINE float sum_units(const float* x, int count) {
  float sums[kUnit] = {};
  for (int at = 0; at < count; at += kUnit)
    for (int d = 0; d < kUnit; ++d) sums[d] += x[at + d];
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

template <class Codes, class Multiplier>
__attribute__((noinline)) void encode_row(float* to, const float* x,
                                          const QuantizedMatrix& matrix) {
  const bool is_int8 = matrix.input >= Input::kInt8;
  float spare[kLongestSegment], scale = 1;
  int32_t rounded[kLongestSegment];
  for (int64_t s = 0; s < matrix.segment_count; ++s) {
    const Segment* segment = matrix.segments + s;
    const int count = segment->units * kUnit;
    if (is_int8 && (s == 0 || segment[-1].input_group != segment->input_group))
      scale = input_scale(x, matrix, segment, spare);
    const float* values = segment_of(x, matrix, *segment, spare);
    float* after = to + 1 + segment->units * Multiplier::kSteps;
    if constexpr (Multiplier::kIsInteger) {
      const int32_t sum = round_to_int8(rounded, values, count, scale);
      *to = reinterpret<float>(-sum * Codes::kOffset), after[0] = scale, after[1] = -sum;
      Multiplier::template encode<Codes>(to + 1, rounded, count);
    } else {
      if (is_int8) {  // This instruction set has no integer multiplier.
        round_to_int8(rounded, values, count, scale);
        for (int i = 0; i < count; ++i) spare[i] = rounded[i] * scale;
        values = spare;
      } else if (Multiplier::kSteps < kUnit) {
        for (int i = 0; i < count; ++i)
          spare[i] = reinterpret<float>(uint32_t{Bfloat16::narrow(values[i])} << 16);
        values = spare;
      }
      const float sum = sum_units(values, count);
      *to = -sum * Codes::kOffset, after[1] = -sum;
      Multiplier::template encode<Codes>(to + 1, values, count);
    }
    to = after + 2;
  }
}

// So many rows share the decoding of a panel.
constexpr int kQuantizedBlockTiles = 16;

template <>
struct Operand<Quantized> {
  const QuantizedMatrix* const matrices;
  const int64_t stride, block_tiles = kQuantizedBlockTiles;
  const float* words = nullptr;
  int64_t rows = 0;

  Operand(const void* weights, int64_t, int64_t)
      : matrices(static_cast<const QuantizedMatrix*>(weights)), stride(matrices->operand_words) {}

  const void* weight(int64_t matrix) const { return matrices + matrix; }
  bool reads_in_place() const { return false; }

  void convert(float* to, const float* x, int64_t matrix) const {
    matrices[matrix].with_multiplier([&](auto codes, auto multiplier) {
      encode_row<decltype(codes), decltype(multiplier)>(to, x, matrices[matrix]);
    });
  }
};

}  // namespace
}  // namespace kvbaton
