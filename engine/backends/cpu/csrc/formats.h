// The storage formats of weights and cached K and V, and how each widens to float32.
//
// A matrix that is summed over its depth is stored [depth / kPack][column][kPack]. For bfloat16
// kPack is 2: one 32-bit lane then holds two depths, and a shift or a mask widens either.
#pragma once

#include "simd.h"

namespace kvbaton {
namespace {

KVBATON_INLINE Bits zero_extend(const uint16_t* from) {
#if defined(__AVX512F__)
  return reinterpret<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
#elif defined(__AVX2__)
  return reinterpret<Bits>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Halves>(from), Bits);
#endif
}

KVBATON_INLINE Bits zero_extend(const uint8_t* from) {
#if defined(__AVX512F__)
  return reinterpret<Bits>(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)));
#elif defined(__AVX2__)
  return reinterpret<Bits>(_mm256_cvtepu8_epi32(__m128i{load<int64_t>(from)}));
#else
  return Bits{from[0], from[1], from[2], from[3]};
#endif
}

struct Unscaled {
  static constexpr float kUnpackedUnit = 1;  // `unpack` gives values in units of this.
};

struct Float32 : Unscaled {
  using Item = float;
  static constexpr int kPack = 1;
  static KVBATON_INLINE Floats widen(const Item* from) { return load<Floats>(from); }
  static KVBATON_INLINE Floats unpack(const Item* from, int) { return widen(from); }
  static KVBATON_INLINE Item narrow(float value) { return value; }
};

struct Bfloat16 : Unscaled {
  using Item = uint16_t;
  static constexpr int kPack = 2;
  static KVBATON_INLINE Floats widen(const Item* from) {
    return reinterpret<Floats>(zero_extend(from) << 16);
  }
  static KVBATON_INLINE Floats unpack(const Item* from, int half) {
    const Bits pairs = load<Bits>(from);
    return reinterpret<Floats>(half ? pairs & 0xffff0000u : pairs << 16);
  }
  static KVBATON_INLINE Item narrow(float value) {
    const uint32_t bits = reinterpret<uint32_t>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 : Unscaled {
  using Item = uint16_t;
  static constexpr int kPack = 1;
  static KVBATON_INLINE Floats widen(const Item* from) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    const Bits half = zero_extend(from), size = half & 0x7fff;
    const Floats tiny = __builtin_convertvector(reinterpret<Ints>(size), Floats) * 0x1p-24f;
    Bits wide = (size << 13) + (112u << 23);
    wide = size >= 0x7c00 ? wide + (112u << 23) : wide;
    wide = size < 0x400 ? reinterpret<Bits>(tiny) : wide;
    return reinterpret<Floats>(wide | (half & 0x8000) << 16);
#endif
  }
  static KVBATON_INLINE Floats unpack(const Item* from, int) { return widen(from); }
  static KVBATON_INLINE Item narrow(float value) {
    const uint32_t bits = reinterpret<uint32_t>(value);
    const uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size >= 143u << 23) return sign | (value != value ? 0x7e00 : 0x7c00);
    // Beside 0.5, a float32's last place is 2^-24: the addition rounds as a denormal half does.
    if (size < 113u << 23) return sign | (reinterpret<uint32_t>(__builtin_fabsf(value) + 0.5f) & 0x7ff);
    return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  }
};

// E4M3. Moved into the bits of a float16, a code is that of a value 256 times smaller.
struct Float8 {
  using Item = uint8_t;
  static constexpr int kPack = 1;
  static constexpr float kUnpackedUnit = 256;
  static KVBATON_INLINE Floats unpack(const Item* from, int) {
#if defined(__AVX512F__)
    auto halves = reinterpret<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#elif defined(__AVX2__)
    auto halves = reinterpret<Halves>(_mm_cvtepi8_epi16(__m128i{load<int64_t>(from)}));
#else
    Halves halves;
    for (int lane = 0; lane < kLanes; ++lane) halves[lane] = int8_t(from[lane]);
#endif
    // Bit 14 has a copy of the sign. This clears it, unless a NaN's carry arrives there.
    halves <<= 7;
    halves ^= (halves + 0x80) & 0x4000;
    return Float16::widen(reinterpret_cast<const uint16_t*>(&halves));
  }
  static KVBATON_INLINE Floats widen(const Item* from) { return unpack(from, 0) * kUnpackedUnit; }
  // Values beyond the largest, 448, become it.
  static KVBATON_INLINE Item narrow(float value) {
    const uint32_t bits = reinterpret<uint32_t>(value);
    const uint32_t sign = bits >> 24 & 0x80, size = bits & 0x7fffffff;
    // Beside 2^14, a float32's last place is 2^-9: the addition rounds as a denormal code does.
    const uint32_t denormal = reinterpret<uint32_t>(__builtin_fabsf(value) + 0x1p14f) & 0xf;
    const uint32_t normal = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    const uint32_t code = size < 121u << 23 ? denormal : normal < 0x7e ? normal : 0x7e;
    return sign | (size > 0x7f800000 ? 0x7f : code);
  }
};

// The format of weights that a QuantizedMatrix describes. See quantized.h.
struct Quantized;

// Where (depth, column) lies in a packed matrix of `columns` columns.
template <class Format>
constexpr int64_t packed_at(int64_t depth, int64_t column, int64_t columns) {
  return (depth / Format::kPack * columns + column) * Format::kPack + depth % Format::kPack;
}

}  // namespace
}  // namespace kvbaton
