// A packed quantised matrix, as quantized.py describes it to the kernels, and reading its rows.
//
// Its depth is reordered and cut into segments. Within a segment, a row of the matrix has one scale
// and one zero, and a row of x has one scale. A segment is padded to whole units.
#pragma once

#include "multipliers.h"

namespace kvbaton {
namespace {

// Over this many depths, an integer sum stays below 2^24, so a float32 holds it exactly.
constexpr int kLongestSegment = 256;

enum class CodeFormat : int64_t { kInt8, kFp8, kInt4, kFp4 };
// What x is rounded to. The last is int8 on a CPU with VNNI.
enum class Input : int64_t { kFloat32, kBfloat16, kInt8, kVnni };

struct Segment {
  int32_t first_unit, units;
  int32_t group;        // Its scales and zeros are this group's.
  int32_t input_group;  // Neighbours with the same one share the scale of x.
};

struct QuantizedMatrix {
  const char* codes;        // [panels][units][Codes::kUnitBytes]
  const void* scales;       // [panels][groups][kPanel]
  const uint8_t* zeros;     // They lie as the scales do, and include Codes::kOffset. Or null.
  const float* row_scales;  // [panels][kPanel], or null
  const Segment* segments;
  const int32_t* depths;  // [units * kUnit]: where each depth is in x, or -1. Null if none moved.
  int64_t segment_count, units, groups;
  CodeFormat format;
  Storage scale_storage;
  Input input;
  int64_t operand_words;  // An encoded row of x takes no more, for any matrix of this one's stack.

  // Where the scales of a group lie, for the vector that starts at `column`.
  int64_t scales_at(int64_t column, int64_t group) const {
    return (column / kPanel * groups + group) * kPanel + column % kPanel;
  }

  KVBATON_INLINE Floats zero(int64_t at) const {
    return __builtin_convertvector(reinterpret<Ints>(zero_extend(zeros + at)), Floats);
  }

  // Calls `body` with the scales' format.
  template <class Body>
  KVBATON_INLINE void with_scale_format(Body body) const {
    if (scale_storage == kBfloat16) return body(Bfloat16{});
    if (scale_storage == kFloat16) return body(Float16{});
    if (scale_storage == kFloat32) return body(Float32{});
    body(Float8{});
  }

  template <class Body>
  KVBATON_INLINE void with_codes(Body body) const {
    if (format == CodeFormat::kInt8) return body(Int8Codes{});
    if (format == CodeFormat::kInt4) return body(Int4Codes{});
    if (format == CodeFormat::kFp8) return body(Fp8Codes{});
    body(Fp4Codes{});
  }

  // Calls `body` with the codes' format and the multiplier.
  template <class Body>
  KVBATON_INLINE void with_multiplier(Body body) const {
    if (input == Input::kFloat32)
      return with_codes([&](auto codes) { body(codes, FloatMultiplier{}); });
    if (input == Input::kBfloat16)
      return with_codes([&](auto codes) { body(codes, Bfloat16Multiplier{}); });
    const bool is_int8 = format == CodeFormat::kInt8;
#if defined(KVBATON_VNNI)
    if (input == Input::kVnni)
      return is_int8 ? body(Int8Codes{}, VnniMultiplier{}) : body(Int4Codes{}, VnniMultiplier{});
#endif
    is_int8 ? body(Int8Codes{}, Int8Multiplier{}) : body(Int4Codes{}, Int4Multiplier{});
  }
};

template <class Codes>
void dequantize_row(float* out, const QuantizedMatrix& matrix, int64_t row) {
  const int lane = row % kLanes, vector = row % kPanel / kLanes;
  const char* panel = matrix.codes + row / kPanel * matrix.units * Codes::kUnitBytes;
  for (int64_t s = 0; s < matrix.segment_count; ++s) {
    const Segment& segment = matrix.segments[s];
    const int64_t at = matrix.scales_at(row - lane, segment.group);
    const float zero = matrix.zeros ? matrix.zeros[at + lane] : Codes::kOffset;
    float scale;
    matrix.with_scale_format([&](auto format) {
      scale = format.widen(static_cast<const typename decltype(format)::Item*>(matrix.scales) +
                           at)[lane];
    });
    if (matrix.row_scales) scale *= matrix.row_scales[row];
    for (int64_t unit = segment.first_unit; unit < segment.first_unit + segment.units; ++unit) {
      for (int d = 0; d < kUnit; ++d) {
        const int64_t depth = matrix.depths ? matrix.depths[unit * kUnit + d] : unit * kUnit + d;
        const float code = Codes::floats(panel + unit * Codes::kUnitBytes, vector, d)[lane];
        if (depth >= 0) out[depth] = (code / Codes::magnitude(d) - zero) * scale;
      }
    }
  }
}

template <>
void embed<Quantized>(const EmbedArgs& args, const Thread& thread) {
  const auto& matrix = *static_cast<const QuantizedMatrix*>(args.weight);
  for (const int64_t token : row_turns(args.tokens, thread))
    matrix.with_codes([&](auto codes) {
      dequantize_row<decltype(codes)>(args.out + token * args.depth, matrix, args.token_ids[token]);
    });
}

}  // namespace
}  // namespace kvbaton
