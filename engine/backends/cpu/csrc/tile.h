// The register tile under every matrix product: a few rows of x against a few vectors of columns.
//
// Each output has one accumulator and sums its depth in order. The tile's shape therefore never
// changes a result, and neither do the batch, the chunking or the thread count.
#pragma once

#include "formats.h"

namespace kvbaton {
namespace {

constexpr int kTileRows = 6;

// The most vectors per row that fit in registers beside the operands, up to `columns` columns.
constexpr int tile_vectors(int rows, int columns) {
  int vectors = columns / kLanes;
  while (rows * vectors + (rows > 1 ? vectors : 1) + 2 > kRegisters) vectors /= 2;
  return vectors;
}

KVBATON_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  // A tile needs nearly every register. Free to pick the instruction's form, compilers move the sums
  // between them and spill some, which can cost a third of the speed.
  Floats held = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
  sum = held;
#else
  sum = multiply_add(a, b, sum);
#endif
}

template <int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors] = {};

  // Adds one depth: x[row * stride] times columns(vector).
  template <class Columns>
  KVBATON_INLINE void add(const float* x, int64_t stride, Columns columns) {
    Floats loaded[Vectors];
    KVBATON_UNROLL
    for (int v = 0; v < Vectors; ++v) loaded[v] = columns(v);
    KVBATON_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats factor = splat(x[row * stride]);
      KVBATON_UNROLL
      for (int v = 0; v < Vectors; ++v) accumulate(sums[row][v], factor, loaded[v]);
    }
  }

  // Adds all the depths of one packed group. `at(vector)` gives that vector's address.
  template <class Format, class At>
  KVBATON_INLINE void add_packed(const float* x, int64_t stride, At at) {
    KVBATON_UNROLL
    for (int half = 0; half < Format::kPack; ++half) {
      add(x + half, stride, [&](int v) { return Format::unpack(at(v), half); });
      // Load the pairs again for the second half: keeping them would spill the sums.
      if (Rows > 1 && Format::kPack > 1) asm volatile("" ::: "memory");
    }
  }

  template <class Visit>
  KVBATON_INLINE void each(Visit visit) {
    KVBATON_UNROLL
    for (int row = 0; row < Rows; ++row) {
      KVBATON_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(row, v * kLanes, sums[row][v]);
    }
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with a row count of 1 to kTileRows as a compile-time constant.
template <int Rows = kTileRows, class Body>
KVBATON_INLINE void with_rows(int64_t rows, Body body) {
  if (rows == Rows) return body(Constant<Rows>{});
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

}  // namespace
}  // namespace kvbaton
