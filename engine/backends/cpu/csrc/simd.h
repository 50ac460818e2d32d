// Vectors of the widest kind that this translation unit is compiled for, and maths on them.
//
// Everything in the kernels has internal linkage and uses no standard template. Otherwise the
// linker could pick one instruction set's copy of a function for all of them.
#pragma once

#include "call.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define KVBATON_INLINE inline __attribute__((always_inline))
#define KVBATON_UNROLL _Pragma("GCC unroll 16")

namespace kvbaton {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

template <class T>
KVBATON_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class To, class From>
KVBATON_INLINE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

KVBATON_INLINE Floats splat(float value) { return value - Floats{}; }

// Lanes from `count` on read as `fill`, and their memory is not touched.
KVBATON_INLINE Floats load_some(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value = splat(fill);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

KVBATON_INLINE void store(float* to, Floats value) { __builtin_memcpy(to, &value, sizeof value); }

KVBATON_INLINE void store_some(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

constexpr int kLineBytes = 64;

// Copies a cache line's worth of bytes. Where it can, it spares the processor reading the old line
// first. Other threads are sure to see the bytes only after `finish_streams`.
KVBATON_INLINE void stream_line(void* to, const void* from) {
#if defined(__AVX512F__)
  if (reinterpret_cast<uintptr_t>(to) % kLineBytes == 0)
    return _mm512_stream_si512(static_cast<__m512i*>(to), load<__m512i>(from));
#elif defined(__AVX2__)
  if (reinterpret_cast<uintptr_t>(to) % kLineBytes == 0) {
    for (int half = 0; half < 2; ++half)
      _mm256_stream_si256(static_cast<__m256i*>(to) + half,
                          load<__m256i>(static_cast<const char*>(from) + 32 * half));
    return;
  }
#endif
  __builtin_memcpy(to, from, kLineBytes);
}

KVBATON_INLINE void finish_streams() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

KVBATON_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

KVBATON_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

KVBATON_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }

// Takes lanes from `a` and `b` in turn, from lane `First` on. It lists the lanes by recursion.
template <int First, class Vector, int... Lane>
KVBATON_INLINE Vector zip(Vector a, Vector b) {
  if constexpr (sizeof...(Lane) < kLanes) return zip<First, Vector, Lane..., sizeof...(Lane)>(a, b);
#if defined(__clang__)
  else return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  else return __builtin_shuffle(a, b, Vector{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

// Combines the lanes pairwise, in halves.
template <int Half = kLanes / 2, class Combine>
KVBATON_INLINE float fold_lanes(Floats value, Combine combine) {
  Floats other;
  KVBATON_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) other[lane] = value[lane ^ Half];
  value = combine(value, other);
  if constexpr (Half > 1) return fold_lanes<Half / 2>(value, combine);
  return value[0];
}

KVBATON_INLINE float sum_lanes(Floats value) {
  return fold_lanes(value, [](Floats a, Floats b) { return a + b; });
}

KVBATON_INLINE float max_lane(Floats value) {
  return fold_lanes(value, [](Floats a, Floats b) { return greater(a, b); });
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127. Below 2^-86 it is exactly 0, which keeps slow denormal numbers out of
// later products. The polynomial is a minimax fit on [-1/2, 1/2], with a relative error of 1e-7.
KVBATON_INLINE Floats power_of_two(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, and 127 more makes that a float's exponent.
  const Floats rounder = splat(12582912.0f + 127);
  const Floats shifted = x + rounder, rest = x - (shifted - rounder);
  constexpr float kTerms[] = {0.00967151754f, 0.0555073377f, 0.24022242f, 0.693146978f, 1};
  Floats series = splat(0.00132647352f);
  KVBATON_UNROLL
  for (float term : kTerms) series = multiply_add(series, rest, splat(term));
  return x < -86.0f ? Floats{} : series * reinterpret<Floats>(reinterpret<Bits>(shifted) << 23);
}

KVBATON_INLINE Floats exponential(Floats x) {
  return power_of_two((x > 80.0f ? splat(80.0f) : x) * kLog2E);
}

KVBATON_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }
KVBATON_INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }
KVBATON_INLINE Floats tanh(Floats x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

// ln x for a positive normal x, from the series of 2 atanh((m - 1) / (m + 1)) on its mantissa.
KVBATON_INLINE Floats logarithm(Floats x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints offset = reinterpret<Ints>(x) - kRootHalf;
  const Floats mantissa = reinterpret<Floats>((offset & 0x7fffff) + kRootHalf);
  const Floats ratio = (mantissa - 1.0f) / (mantissa + 1.0f);
  constexpr float kTerms[] = {2 / 7.f, 2 / 5.f, 2 / 3.f, 2};
  Floats series = splat(2 / 9.f);
  KVBATON_UNROLL
  for (float term : kTerms) series = multiply_add(series, ratio * ratio, splat(term));
  const Floats power = __builtin_convertvector(offset >> 23, Floats);
  return multiply_add(power, splat(0.693147181f), series * ratio);
}

}  // namespace
}  // namespace kvbaton
