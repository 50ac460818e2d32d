// Products with a quantised matrix, for `linear` and the stacks.
//
// Codes are multiplied as they are, one segment at a time, and the segment's sum is then scaled
// and added to the output's total. Every tile does so in the same order, so its shape never changes
// a result.
#pragma once

#include "quantized_operand.h"

namespace kvbaton {
namespace {

// A chunk is a run of segments that all the rows pass over before the next. It fits the L1 cache.
constexpr int kChunkSegments = 32, kChunkUnits = 1024 / kUnit;
constexpr int kDecodedUnits = kLongestSegment / kUnit;
// With more rows than this, codes become floats once for each chunk instead of in every tile.
constexpr int kRowsThatDecode = 4;

// One or two rows read several panels side by side. Decoding to floats leaves registers for fewer.
constexpr int quantized_vectors(int rows, bool is_integer) {
  return tile_vectors(rows, rows > 2 ? kPanel : is_integer ? kStripe : 4 * kLanes);
}

struct Chunk {
  const Segment *begin, *end;
  const char* codes;
  int64_t panel_bytes;
  bool has_zeros;
  // These are [segments][width].
  alignas(64) float scales[kChunkSegments * kStripe], zeros[kChunkSegments * kStripe];

  int64_t units() const { return end[-1].first_unit + end[-1].units - begin->first_unit; }

  // Moves on to the next run of segments, and widens its scales for `width` columns from `first`.
  __attribute__((noinline)) void advance(const QuantizedMatrix& matrix, int64_t most_units,
                                         int64_t first, int64_t width) {
    const Segment* last = matrix.segments + matrix.segment_count;
    for (begin = end; end < last && end - begin < kChunkSegments &&
                      end->first_unit + end->units - begin->first_unit <= most_units;)
      ++end;
    const int64_t count = end - begin, ahead = width * matrix.groups;
    for (int64_t column = 0; column < width; column += kPanel) {
      const int64_t panel = matrix.scales_at(first + column, 0);
      matrix.with_scale_format([&](auto format) {
        const auto* stored =
            static_cast<const typename decltype(format)::Item*>(matrix.scales) + panel;
        for (int64_t s = 0; s < count; ++s) {
          const auto* from = stored + begin[s].group * kPanel;
          KVBATON_UNROLL
          for (int at = 0; at < kPanel; at += kLanes) {
            if (at * sizeof *from % 64 == 0) __builtin_prefetch(from + at + ahead, 0, 2);
            store(scales + s * width + column + at, format.widen(from + at));
          }
        }
      });
      for (int64_t s = 0; has_zeros && s < count; ++s) {
        const int64_t from = panel + begin[s].group * kPanel;
        __builtin_prefetch(matrix.zeros + from + ahead, 0, 2);
        KVBATON_UNROLL
        for (int at = 0; at < kPanel; at += kLanes)
          store(zeros + s * width + column + at, matrix.zero(from + at));
      }
    }
  }
};

// The format of a chunk that has been decoded: [units][steps][kPanel] words.
template <class Multiplier>
struct Decoded {
  static constexpr int kUnitBytes = Multiplier::kSteps * 4 * kPanel, kOffset = 0;
};

template <class Multiplier, class Codes>
KVBATON_INLINE Bits weights_of(Codes, const char* unit, int vector, int step) {
  return Multiplier::template decode<Codes>(unit, vector, step);
}

template <class Multiplier>
KVBATON_INLINE Bits weights_of(Decoded<Multiplier>, const char* unit, int vector, int step) {
  return load<Bits>(unit + 4 * (step * kPanel + vector * kLanes));
}

template <class Codes, class Multiplier>
__attribute__((noinline)) void decode_chunk(Bits* __restrict to, const char* unit, int64_t units) {
  constexpr int kVectors = kPanel / kLanes;
  for (; units > 0; --units, unit += Codes::kUnitBytes, to += Multiplier::kSteps * kVectors) {
    KVBATON_UNROLL
    for (int step = 0; step < Multiplier::kSteps; ++step) {
      KVBATON_UNROLL
      for (int v = 0; v < kVectors; ++v)
        to[step * kVectors + v] = weights_of<Multiplier>(Codes{}, unit, v, step);
    }
  }
}

// Hides where an address came from. Otherwise the compiler keeps an offset for every row and step
// of a tile, and spills them.
KVBATON_INLINE const float* opaque(const float* address) {
  asm("" : "+r"(address));
  return address;
}

KVBATON_INLINE Bits broadcast(const float* word) { return load<uint32_t>(word) + Bits{}; }

// Where a tile prefetches, and how much further for each unit.
struct Lookahead {
  const char* at;
  int64_t step;
};

// Adds a chunk's products to `Rows` rows of totals, which are as wide as the tile.
template <class Codes, class Multiplier, int Rows>
__attribute__((noinline)) void quantized_tile(float* totals, const float* x, int64_t stride,
                                              const Chunk& chunk, Lookahead ahead) {
  constexpr int kVectors = quantized_vectors(Rows, Multiplier::kIsInteger);
  constexpr int kWidth = kVectors * kLanes, kPanelVectors = kPanel / kLanes;
  constexpr int kFetchedBytes = lesser(Codes::kUnitBytes, Int8Codes::kUnitBytes);
  const char* unit = chunk.codes;
  const int64_t panel_bytes = chunk.panel_bytes, count = chunk.end - chunk.begin;
  const bool subtracts_zeros = chunk.has_zeros || Multiplier::kHasShortSums;
  for (int64_t s = 0; s < count; ++s) {
    Floats sums[Rows][kVectors];
    KVBATON_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Bits start = subtracts_zeros ? Bits{} : broadcast(x + row * stride);
      KVBATON_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = reinterpret<Floats>(start);
    }
    ++x;
    const char* end = unit + chunk.begin[s].units * Codes::kUnitBytes;
    do {
      KVBATON_UNROLL
      for (int panel = 0; panel < kVectors / kPanelVectors; ++panel) {
        KVBATON_UNROLL
        for (int line = 0; line < kFetchedBytes; line += 64)
          __builtin_prefetch(ahead.at + panel * panel_bytes + line, 0, 2);
      }
      KVBATON_UNROLL
      for (int step = 0; step < Multiplier::kSteps; ++step) {
        const float* words = opaque(x + step);
        Bits weights[kVectors];
        KVBATON_UNROLL
        for (int v = 0; v < kVectors; ++v)
          weights[v] = weights_of<Multiplier>(Codes{}, unit + v / kPanelVectors * panel_bytes,
                                              v % kPanelVectors, step);
        KVBATON_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Bits word = broadcast(words + row * stride);
          KVBATON_UNROLL
          for (int v = 0; v < kVectors; ++v) Multiplier::add(sums[row][v], word, weights[v]);
        }
        if (Rows > 1) asm volatile("" ::: "memory");  // As in Tile::add_packed.
      }
      x += Multiplier::kSteps;
      ahead.at += ahead.step;
    } while ((unit += Codes::kUnitBytes) < end);

    const float *scale = opaque(x), *negated_sum = opaque(x + 1);
    const auto add_to_totals = [&](auto correct) __attribute__((always_inline)) {
      KVBATON_UNROLL
      for (int row = 0; row < Rows; ++row) {
        KVBATON_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Floats sum = correct(Multiplier::finish(sums[row][v]), row, v);
          if (Multiplier::kIsInteger) sum *= scale[row * stride];
          float* total = totals + row * kWidth + v * kLanes;
          store(total, multiply_add(sum, load<Floats>(chunk.scales + s * kWidth + v * kLanes),
                                    load<Floats>(total)));
        }
      }
    };
    if (!subtracts_zeros) {
      add_to_totals([](Floats sum, int, int) { return sum; });
    } else {
      add_to_totals([&](Floats sum, int row, int v) {
        return multiply_add(load<Floats>(chunk.zeros + s * kWidth + v * kLanes),
                            splat(negated_sum[row * stride]), sum);
      });
    }
    x += 2;
  }
}

// Sums all of the operand's rows into `totals`, for `width` columns from `first`.
template <class Codes, class Multiplier>
void sum_columns(float* totals, const QuantizedMatrix& matrix, const Operand<Quantized>& operand,
                 int64_t first, int64_t width) {
  constexpr bool kMayDecode = !Multiplier::kIsInteger;
  const int64_t rows = operand.rows, tiles = round_up(rows, kTileRows) / kTileRows;
  const bool decodes_once = kMayDecode && rows > kRowsThatDecode;
  Bits decoded[kMayDecode ? kDecodedUnits * Multiplier::kSteps * kPanel / kLanes : 1];
  Chunk chunk;
  chunk.end = matrix.segments;
  chunk.panel_bytes = matrix.units * Codes::kUnitBytes;
  chunk.has_zeros = matrix.zeros;
  if (Multiplier::kHasShortSums && !matrix.zeros)
    for (int64_t at = 0; at < kChunkSegments * width; at += kLanes)
      store(chunk.zeros + at, splat(Codes::kOffset));

  const char* codes = matrix.codes + first / kPanel * chunk.panel_bytes;
  // The tiles share the prefetching of the columns that come next.
  const int64_t ahead = width / kPanel * chunk.panel_bytes;
  const int64_t step = (Codes::kUnitBytes + tiles - 1) / tiles;
  const int64_t least_rows = rows / tiles, taller_tiles = rows % tiles;
  for (const float* x = operand.words; chunk.end < matrix.segments + matrix.segment_count;) {
    chunk.advance(matrix, decodes_once ? kDecodedUnits : kChunkUnits, first, width);
    const int64_t units = chunk.units();
    chunk.codes = decodes_once ? reinterpret_cast<const char*>(decoded) : codes;
    if constexpr (kMayDecode)
      if (decodes_once) decode_chunk<Codes, Multiplier>(decoded, codes, units);
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t count = least_rows + (tile < taller_tiles);
      with_rows(count, [&](auto constant) {
        constexpr int kRows = decltype(constant)::value;
        auto *add = quantized_tile < Codes, Multiplier,
             kMayDecode ? lesser(kRows, kRowsThatDecode) : kRows > ;
        if constexpr (kMayDecode && kRows >= kTileRows / 2)
          if (decodes_once) add = quantized_tile<Decoded<Multiplier>, Multiplier, kRows>;
        add(totals + row * width, x + row * operand.stride, operand.stride, chunk,
            {codes + ahead + tile * step * units, step});
      });
      row += count;
    }
    codes += units * Codes::kUnitBytes;
    x += (chunk.end - chunk.begin) * kSegmentWords + units * Multiplier::kSteps;
  }
}

// Applies the outputs' own scales and the bias to `width` columns of totals, from `first`.
__attribute__((noinline)) void write_totals(float* out, const float* totals, const LinearArgs& args,
                                            int64_t rows, int64_t first, int64_t width) {
  const float* row_scales = static_cast<const QuantizedMatrix*>(args.weight)->row_scales;
  const int64_t left = args.outputs - first, vectors = width / kLanes, stride = args.out_stride;
  Floats biases[kStripe / kLanes], scales[kStripe / kLanes];
  for (int64_t v = 0, at = first; v < vectors; ++v, at += kLanes) {
    biases[v] = args.bias ? load_some(args.bias + at, args.outputs - at) : Floats{};
    scales[v] = row_scales ? load<Floats>(row_scales + at) : splat(1);
  }
  for (out += first; rows > 0; --rows, out += stride, totals += width)
    for (int64_t v = 0, at = 0; v < vectors; ++v, at += kLanes)
      store_some(out + at, load<Floats>(totals + at) * scales[v] + biases[v], left - at);
}

template <>
void linear_stripe(const LinearArgs& args, const Operand<Quantized>& operand, float* out,
                   int64_t start) {
  const auto& matrix = *static_cast<const QuantizedMatrix*>(args.weight);
  const int64_t rows = operand.rows;
  alignas(64) float totals[kQuantizedBlockTiles * kTileRows * kPanel];
  matrix.with_multiplier([&](auto codes, auto multiplier) {
    const int64_t width =
        quantized_vectors(lesser(rows, kTileRows), multiplier.kIsInteger) * kLanes;
    for (int64_t first = start; first < lesser(start + kStripe, args.outputs); first += width) {
      __builtin_memset(totals, 0, rows * width * sizeof(float));
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t column = 0; column < width; column += 16)
          __builtin_prefetch(out + row * args.out_stride + first + column, 1, 2);
      sum_columns<decltype(codes), decltype(multiplier)>(totals, matrix, operand, first, width);
      write_totals(out, totals, args, rows, first, width);
    }
  });
}

}  // namespace
}  // namespace kvbaton
