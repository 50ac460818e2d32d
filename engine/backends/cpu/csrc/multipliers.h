// The instructions that multiply quantised codes by x. Each takes a unit of depth in kSteps steps.
//
//   decode   gives one step's weights for a vector of columns
//   encode   writes x as one word for each step
//   add      adds the product of a broadcast word of x and the weights to a sum
//   finish   turns a sum into floats
//
// An integer multiplier takes x rounded to int8. Its sums are exact, and none can saturate.
#pragma once

#include "codes.h"

namespace kvbaton {
namespace {

struct FloatMultiplier {
  static constexpr int kSteps = 8;
  static constexpr bool kIsInteger = false, kHasShortSums = false;

  template <class Codes>
  static KVBATON_INLINE Bits decode(const char* unit, int vector, int step) {
    return reinterpret<Bits>(Codes::floats(unit, vector, step));
  }
  template <class Codes>
  static KVBATON_INLINE void encode(float* __restrict to, const float* x, int64_t count) {
    for (int64_t at = 0; at < count; at += kUnit) {
      KVBATON_UNROLL
      for (int d = 0; d < kUnit; ++d) to[at + d] = x[at + d] * (1 / Codes::magnitude(d));
    }
  }
  static KVBATON_INLINE void add(Floats& sum, Bits x, Bits weights) {
    accumulate(sum, reinterpret<Floats>(x), reinterpret<Floats>(weights));
  }
  static KVBATON_INLINE Floats finish(Floats sum) { return sum; }
};

#if defined(__AVX512BF16__)
// It takes x rounded to bfloat16. No code has more than eight significant bits, so they are exact.
struct Bfloat16Multiplier : FloatMultiplier {
  static constexpr int kSteps = 4;

  template <class Codes>
  static KVBATON_INLINE Bits decode(const char* unit, int vector, int step) {
    return FloatMultiplier::decode<Codes>(unit, vector, 2 * step) >> 16 |
           FloatMultiplier::decode<Codes>(unit, vector, 2 * step + 1);
  }
  template <class Codes>
  static KVBATON_INLINE void encode(float* to, const float* x, int64_t count) {
    for (int64_t at = 0; at < count; at += kUnit) {
      float scaled[kUnit];
      uint16_t halves[kUnit];
      FloatMultiplier::encode<Codes>(scaled, x + at, kUnit);
      for (int d = 0; d < kUnit; ++d) halves[d] = reinterpret<uint32_t>(scaled[d]) >> 16;
      __builtin_memcpy(to + at / 2, halves, sizeof halves);
    }
  }
  static KVBATON_INLINE void add(Floats& sum, Bits x, Bits weights) {
    sum = _mm512_dpbf16_ps(sum, reinterpret<__m512bh>(x), reinterpret<__m512bh>(weights));
  }
};
#else
using Bfloat16Multiplier = FloatMultiplier;
#endif

#if defined(__AVX2__)
// The sums are kept in float vectors, which only ever meet assembly. That is for the reason given
// in `accumulate`, and so that VNNI needs no build of its own.
struct ByteMultiplier {
  static constexpr int kSteps = 2;
  static constexpr bool kIsInteger = true, kHasShortSums = false;

  template <class Codes>
  static KVBATON_INLINE Bits decode(const char* unit, int vector, int step) {
    return Codes::bytes(unit, vector, step);
  }
  template <class Codes>
  static KVBATON_INLINE void encode(float* to, const int32_t* x, int64_t count) {
    for (int64_t at = 0; at < count; at += kUnit) {
      const __m128i bytes = _mm_packs_epi16(to_shorts(x + at), __m128i{});
      __builtin_memcpy(to + at / 4, &bytes, kUnit);
    }
  }
  static KVBATON_INLINE Floats finish(Floats sum) {
    return __builtin_convertvector(reinterpret<Ints>(sum), Floats);
  }
  static KVBATON_INLINE __m128i to_shorts(const int32_t* x) {
    return _mm_packs_epi32(load<__m128i>(x), load<__m128i>(x + 4));
  }
};

// Bytes are widened to 16 bits first, because `vpmaddubsw` saturates on int8.
struct Int8Multiplier : ByteMultiplier {
  static constexpr int kSteps = 4;

  template <class Codes>
  static KVBATON_INLINE Bits decode(const char* unit, int vector, int step) {
    const auto pairs = reinterpret<Shorts>(Codes::bytes(unit, vector, step / 2));
    return reinterpret<Bits>(step % 2 ? pairs >> 8 : pairs & 0xff);
  }
  template <class Codes>
  static KVBATON_INLINE void encode(float* to, const int32_t* x, int64_t count) {
    for (int64_t at = 0; at < count; at += kUnit) {  // A step has depths 0 and 2, or 1 and 3.
      const __m128i words = _mm_shufflehi_epi16(_mm_shufflelo_epi16(to_shorts(x + at), 0xd8), 0xd8);
      __builtin_memcpy(to + at / 2, &words, sizeof words);
    }
  }
  static KVBATON_INLINE void add(Floats& sum, Bits x, Bits weights) {
    Floats held = sum, product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(held), "=&v"(product)
        : "v"(x), "v"(weights));
    sum = held;
  }
};

// A lane has two 16-bit sums. Over 32 depths, each reaches at most 16 * 15 * 128.
struct Int4Multiplier : ByteMultiplier {
  static constexpr bool kHasShortSums = true;

  static KVBATON_INLINE void add(Floats& sum, Bits x, Bits weights) {
    Floats held = sum, product;
    asm("vpmaddubsw %2, %3, %1\n\tvpaddw %1, %0, %0"
        : "+v"(held), "=&v"(product)
        : "v"(x), "v"(weights));
    sum = held;
  }
  static KVBATON_INLINE Floats finish(Floats sum) {
#if defined(__AVX512F__)
    const auto both = _mm512_madd_epi16(reinterpret<__m512i>(sum), _mm512_set1_epi16(1));
#else
    const auto both = _mm256_madd_epi16(reinterpret<__m256i>(sum), _mm256_set1_epi16(1));
#endif
    return ByteMultiplier::finish(reinterpret<Floats>(both));
  }
};
#else
using Int8Multiplier = FloatMultiplier;
using Int4Multiplier = FloatMultiplier;
#endif

#if defined(__AVX512F__) || (defined(__AVX2__) && defined(KVBATON_HAS_AVX2_VNNI))
#define KVBATON_VNNI
struct VnniMultiplier : ByteMultiplier {
  static KVBATON_INLINE void add(Floats& sum, Bits x, Bits weights) {
    Floats held = sum;
#if defined(__AVX512F__)
    asm("vpdpbusd %1, %2, %0" : "+v"(held) : "v"(x), "v"(weights));
#else
    asm("%{vex%} vpdpbusd %1, %2, %0" : "+x"(held) : "x"(x), "x"(weights));
#endif
    sum = held;
  }
};
#endif

}  // namespace
}  // namespace kvbaton
