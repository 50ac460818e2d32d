// How the four quantised formats are packed, and how a vector of their codes is read back.
//
// A panel's codes lie in units of eight depths. Integer codes are unsigned: a value plus kOffset.
//
//   int8        [2][kPanel][4] bytes
//   int4, fp4   [kPanel][4] bytes, with depths 0 to 3 in the low nibbles and 4 to 7 in the high
//   fp8         [8][kPanel] bytes
//
// `floats` gives one depth of a vector of columns, times `magnitude(depth)`. That is a power of two
// by which x is divided beforehand, so a code needs no shift to leave its word.
// `bytes` gives four depths of each column.
#pragma once

#include "linear.h"

namespace kvbaton {
namespace {

constexpr int kUnit = 8;

// The top field is shifted down, because in place its highest bit would be a sign.
KVBATON_INLINE Floats field(Bits word, int place, int bits) {
  word = place + bits == 32 ? word >> place : word & ((1u << bits) - 1) << place;
  return __builtin_convertvector(reinterpret<Ints>(word), Floats);
}

constexpr float field_magnitude(int place, int bits) { return place + bits == 32 ? 1 : 1 << place; }

struct Int8Codes {
  static constexpr int kUnitBytes = 8 * kPanel, kOffset = 128;
  static constexpr float magnitude(int depth) { return field_magnitude(depth % 4 * 8, 8); }
  static KVBATON_INLINE Bits bytes(const char* unit, int vector, int half) {
    return load<Bits>(unit + 4 * (half * kPanel + vector * kLanes));
  }
  static KVBATON_INLINE Floats floats(const char* unit, int vector, int depth) {
    return field(bytes(unit, vector, depth / 4), depth % 4 * 8, 8);
  }
};

struct Int4Codes {
  static constexpr int kUnitBytes = 4 * kPanel, kOffset = 8;
  static constexpr int place(int depth) { return depth % 4 * 8 + depth / 4 * 4; }
  static constexpr float magnitude(int depth) { return field_magnitude(place(depth), 4); }
  static KVBATON_INLINE Bits bytes(const char* unit, int vector, int half) {
    return load<Bits>(unit + 4 * vector * kLanes) >> 4 * half & 0x0f0f0f0f;
  }
  static KVBATON_INLINE Floats floats(const char* unit, int vector, int depth) {
    return field(load<Bits>(unit + 4 * vector * kLanes), place(depth), 4);
  }
};

// A table turns each code into a byte, which is twice the sum of its value and kOffset.
struct Fp4Codes {
  static constexpr int kUnitBytes = 4 * kPanel, kOffset = 6;
  static constexpr float magnitude(int depth) { return 2 * Int8Codes::magnitude(depth); }
  static KVBATON_INLINE Floats floats(const char* unit, int vector, int depth) {
    static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
    const Bits codes = Int4Codes::bytes(unit, vector, depth / 4);
#if defined(__AVX512F__)
    const __m512i table = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(kTable));
    const Bits word = reinterpret<Bits>(_mm512_shuffle_epi8(table, reinterpret<__m512i>(codes)));
#elif defined(__AVX2__)
    const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kTable));
    const Bits word = reinterpret<Bits>(_mm256_shuffle_epi8(table, reinterpret<__m256i>(codes)));
#else
    Bits word;
    for (int lane = 0; lane < kLanes; ++lane)
      word[lane] = kTable[codes[lane] >> depth % 4 * 8 & 15] << depth % 4 * 8;
#endif
    return field(word, depth % 4 * 8, 8);
  }
};

// As in Float8, but for two vectors at once. No code is NaN: packing moves that into the scale.
struct Fp8Codes {
  static constexpr int kUnitBytes = 8 * kPanel, kOffset = 0;
  static constexpr float magnitude(int) { return 1 / Float8::kUnpackedUnit; }
  static KVBATON_INLINE Floats floats(const char* unit, int vector, int depth) {
    const char* pair = unit + depth * kPanel + vector / 2 * 2 * kLanes;
#if defined(__AVX512F__)
    const auto wide = reinterpret<Shorts>(_mm512_cvtepi8_epi16(load<__m256i>(pair)));
    const auto halves = reinterpret<__m512i>(wide << 7 & 0xbfff);
    return _mm512_maskz_cvtph_ps(0xffff, vector % 2
                                             ? _mm512_maskz_extracti64x4_epi64(0xf, halves, 1)
                                             : load<__m256i>(&halves));
#elif defined(__AVX2__)
    const auto wide = reinterpret<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(pair)));
    const auto halves = reinterpret<__m256i>(wide << 7 & 0xbfff);
    return _mm256_cvtph_ps(vector % 2 ? _mm256_extracti128_si256(halves, 1)
                                      : _mm256_castsi256_si128(halves));
#else
    return Float8::unpack(reinterpret_cast<const uint8_t*>(pair) + vector % 2 * kLanes, 0);
#endif
  }
};

}  // namespace
}  // namespace kvbaton
