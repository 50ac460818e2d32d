// Kernels over packed weights, stored [outputs / 64][depth / kPack][64][kPack] and zero-padded.
#pragma once

#include "tile.h"

namespace kvbaton {
namespace {

constexpr int kPanel = 64;
// Rows that pass over the weights together. They stay in the L2 cache meanwhile.
constexpr int64_t kRowBlock = 16 * kTileRows;
constexpr int kPrefetchBytes = 4096;

struct LinearArgs {
  float* out;      // [rows, outputs]
  const float* x;  // [rows, depth]
  const void* weight;
  const float* bias;  // [outputs], or null
  int64_t rows, outputs, depth;
};

#if defined(__AVX512BF16__)
template <class Format>
constexpr bool kDotsPairs = Format::kPack == 2;

// Like Tile::add_packed, but each word of x holds two depths as bfloat16.
template <int Rows, int Vectors>
KVBATON_INLINE void dot_pairs(Tile<Rows, Vectors>& tile, const float* x, int64_t stride,
                              const void* weights) {
  __m512bh loaded[Vectors];
  KVBATON_UNROLL
  for (int v = 0; v < Vectors; ++v) loaded[v] = load<__m512bh>((const char*)weights + 64 * v);
  KVBATON_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const auto pair = reinterpret<__m512bh>(_mm512_set1_epi32(load<int32_t>(x + row * stride)));
    KVBATON_UNROLL
    for (int v = 0; v < Vectors; ++v)
      tile.sums[row][v] = _mm512_dpbf16_ps(tile.sums[row][v], pair, loaded[v]);
  }
}
#else
template <class Format>
constexpr bool kDotsPairs = false;
#endif

// Rows of x in the form that the tile reads: zero-padded to whole packs, one pack per `step` words.
template <class Format>
struct Operand {
  static constexpr int step = kDotsPairs<Format> ? 1 : Format::kPack;
  const float* words;
  int64_t packs, stride;

  Operand(const float* x, int64_t rows, int64_t depth, const Thread& thread)
      : words(x), packs(round_up(depth, Format::kPack) / Format::kPack), stride(packs * step) {
    if (!kDotsPairs<Format> && stride == depth) return;
    void* copy = thread.scratch(rows * stride * sizeof(float));
    for (int64_t row = 0; row < rows; ++row) {
      float* to = static_cast<float*>(copy) + row * stride;
      __builtin_memset(to + stride - 1, 0, sizeof(float));
      if constexpr (kDotsPairs<Format>) {
        uint16_t* halves = static_cast<uint16_t*>(copy) + 2 * row * stride;
        for (int64_t k = 0; k < depth; ++k) halves[k] = Bfloat16::narrow(x[row * depth + k]);
      } else {
        __builtin_memcpy(to, x + row * depth, depth * sizeof(float));
      }
    }
    words = static_cast<float*>(copy);
  }
};

// `Rows` rows of the output, for the panel that starts at column `first`.
template <class Format, int Rows>
__attribute__((noinline)) void linear_panel(const LinearArgs& args, const Operand<Format>& operand,
                                            const float* x, float* out, int64_t first) {
  using Item = typename Format::Item;
  constexpr int kVectors = tile_vectors(Rows, kPanel), kWidth = kVectors * kLanes;
  constexpr int kPack = Format::kPack;
  const int64_t packs = operand.packs, stride = operand.stride;
  const Item* panel = static_cast<const Item*>(args.weight) + first * packs * kPack;
  for (int offset = 0; offset < kPanel && first + offset < args.outputs; offset += kWidth) {
    // A tile's output rows lie too far apart for the CPU to see them coming.
    for (int row = 0; row < Rows; ++row)
      for (int column = offset; column < offset + kWidth; column += 16)
        __builtin_prefetch(out + row * args.outputs + first + column, 1, 2);
    Tile<Rows, kVectors> tile;
    const Item* weights = panel + offset * kPack;
    for (int64_t pack = 0; pack < packs; ++pack, weights += kPanel * kPack) {
      KVBATON_UNROLL
      for (size_t line = 0; line < kWidth * kPack * sizeof(Item); line += 64)
        __builtin_prefetch((const char*)weights + kPrefetchBytes + line, 0, 2);
#if defined(__AVX512BF16__)
      if constexpr (kDotsPairs<Format>) {
        dot_pairs(tile, x + pack, stride, weights);
        continue;
      }
#endif
      tile.template add_packed<Format>(x + pack * kPack, stride,
                                       [&](int v) { return weights + v * kLanes * kPack; });
    }
    float sums[Rows][kWidth];
    tile.each([&](int row, int column, Floats sum) { store(&sums[row][column], sum); });
    for (int column = 0; column < kWidth; column += kLanes) {
      const int64_t at = first + offset + column, left = args.outputs - at;
      const Floats bias = args.bias ? load_some(args.bias + at, left) : Floats{};
      for (int row = 0; row < Rows; ++row)
        store_some(out + row * args.outputs + at, load<Floats>(&sums[row][column]) + bias, left);
    }
  }
}

template <class Format>
void linear(const LinearArgs& args, const Thread& thread) {
  const Share panels(round_up(args.outputs, kPanel) / kPanel, thread);
  for (int64_t block = 0; block < args.rows; block += kRowBlock) {
    const int64_t rows = lesser(kRowBlock, args.rows - block);
    const int64_t tiles = round_up(rows, kTileRows) / kTileRows;
    const Operand<Format> operand(args.x + block * args.depth, rows, args.depth, thread);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t row = rows * tile / tiles;
        with_rows(rows * (tile + 1) / tiles - row, [&](auto count) {
          linear_panel<Format, decltype(count)::value>(
              args, operand, operand.words + row * operand.stride,
              args.out + (block + row) * args.outputs, panel * kPanel);
        });
      }
    }
  }
}

struct EmbedArgs {
  float* out;  // [tokens, depth]
  const int32_t* token_ids;
  const void* weight;
  int64_t tokens, depth;
};

// Reads rows back out of a packed weight, so that a tied embedding is stored once.
template <class Format>
void embed(const EmbedArgs& args, const Thread& thread) {
  using Item = typename Format::Item;
  const Share tokens(args.tokens, thread);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const int64_t id = args.token_ids[token], column = id % kPanel;
    const Item* panel =
        static_cast<const Item*>(args.weight) + (id - column) * round_up(args.depth, Format::kPack);
    for (int64_t k = 0; k < args.depth; k += kLanes) {
      Item items[kLanes] = {};
      for (int lane = 0; lane < lesser(kLanes, args.depth - k); ++lane)
        items[lane] = panel[packed_at<Format>(k + lane, column, kPanel)];
      store_some(args.out + token * args.depth + k, Format::widen(items), args.depth - k);
    }
  }
}

}  // namespace
}  // namespace kvbaton
