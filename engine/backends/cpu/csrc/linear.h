// Kernels over packed weights, stored [outputs / kPanel][depth / kPack][kPanel][kPack] and
// zero-padded to whole stripes.
#pragma once

#include "tile.h"
#include "turns.h"

namespace kvbaton {
namespace {

// The columns that a thread takes at a time, and the most that a tile takes.
constexpr int kStripe = 64;
// A panel is as wide as the tallest tile, which therefore reads the weights in order. A tile of one
// or two rows reads several panels side by side, and several streams come faster than one.
constexpr int kPanel = tile_vectors(kTileRows, kStripe) * kLanes;
static_assert(tile_vectors(kTileRows / 2, kStripe) * kLanes == kPanel,
              "tiles that share the weights must be equally wide");
// The rows of x that pass over the weights together. They stay in the L2 cache meanwhile.
constexpr int64_t kBlockBytes = 192 << 10;
// 2 KB measured best with AVX2, and 4 KB with AVX-512. Panels read side by side divide it.
constexpr int kPrefetchBytes = 256 * greatest(kLanes, 8);

struct LinearArgs {
  float* out;      // [rows, outputs]
  const float* x;  // [rows, depth]
  const void* weight;
  const float* bias;  // [outputs], or null
  int64_t rows, outputs, depth;
  int64_t out_stride;  // The rows of `out` lie this far apart.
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
// It serves the matrices that lie end to end at `weights`. Quantised ones have their own version.
template <class Format>
struct Operand {
  static constexpr int step = kDotsPairs<Format> ? 1 : Format::kPack;
  const typename Format::Item* const weights;
  const int64_t outputs, depth, packs, stride;
  const int64_t block_tiles;  // The rows of so many tiles pass over the weights together.
  const float* words = nullptr;
  int64_t rows = 0;

  Operand(const void* weights, int64_t outputs, int64_t depth)
      : weights(static_cast<const typename Format::Item*>(weights)),
        outputs(outputs),
        depth(depth),
        packs(round_up(depth, Format::kPack) / Format::kPack),
        stride(packs * step),
        block_tiles(greatest(kBlockBytes / (kTileRows * depth * sizeof(float)), 4)) {}

  const void* weight(int64_t matrix) const {
    return weights + matrix * round_up(outputs, kStripe) * packs * Format::kPack;
  }
  bool reads_in_place() const { return !kDotsPairs<Format> && stride == depth; }

  // Writes one row's `stride` words, for a product with the given matrix.
  void convert(float* to, const float* x, int64_t /* matrix */) const {
    __builtin_memset(to + stride - 1, 0, sizeof(float));
    if constexpr (kDotsPairs<Format>) {
      uint16_t* halves = reinterpret_cast<uint16_t*>(to);
      for (int64_t k = 0; k < depth; ++k) halves[k] = Bfloat16::narrow(x[k]);
    } else {
      __builtin_memcpy(to, x, depth * sizeof(float));
    }
  }
};

// `Rows` rows of the output, for the columns from `first` on that fit in registers.
//
// Meanwhile it prefetches from `ahead`, `step` bytes further for each pack.
template <class Format, int Rows>
__attribute__((noinline)) void linear_tile(const LinearArgs& args, const Operand<Format>& operand,
                                           const float* x, float* out, int64_t first,
                                           const char* ahead, int64_t step) {
  using Item = typename Format::Item;
  constexpr int kVectors = tile_vectors(Rows, kStripe), kWidth = kVectors * kLanes;
  constexpr int kPack = Format::kPack, kPanelVectors = kPanel / kLanes;
  const int64_t packs = operand.packs, stride = operand.stride;
  const int64_t panel_items = packs * kPack * kPanel;
  // A tile's output rows lie too far apart for the CPU to see them coming.
  for (int row = 0; row < Rows; ++row)
    for (int column = 0; column < kWidth; column += 16)
      __builtin_prefetch(out + row * args.out_stride + first + column, 1, 2);
  Tile<Rows, kVectors> tile;
  const Item* weights = static_cast<const Item*>(args.weight) + first * packs * kPack;
  for (const Item* end = weights + panel_items; weights < end;
       weights += kPanel * kPack, x += operand.step, ahead += step) {
    KVBATON_UNROLL
    for (int panel = 0; panel < kWidth / kPanel; ++panel) {
      KVBATON_UNROLL
      for (size_t line = 0; line < kPanel * kPack * sizeof(Item); line += 64)
        __builtin_prefetch(ahead + panel * panel_items * sizeof(Item) + line, 0, 2);
    }
#if defined(__AVX512BF16__)
    if constexpr (kDotsPairs<Format>) {
      dot_pairs(tile, x, stride, weights);
      continue;
    }
#endif
    tile.template add_packed<Format>(x, stride, [&](int v) {
      return weights + v / kPanelVectors * panel_items + v % kPanelVectors * kLanes * kPack;
    });
  }
  if (!args.bias && first + kWidth <= args.outputs)
    return tile.each([&](int row, int column, Floats sum) {
      store(out + row * args.out_stride + first + column, sum);
    });
  float sums[Rows][kWidth];
  tile.each([&](int row, int column, Floats sum) { store(&sums[row][column], sum); });
  for (int column = 0; column < kWidth; column += kLanes) {
    const int64_t at = first + column, left = args.outputs - at;
    const Floats bias = args.bias ? load_some(args.bias + at, left) : Floats{};
    for (int row = 0; row < Rows; ++row)
      store_some(out + row * args.out_stride + at, load<Floats>(&sums[row][column]) + bias, left);
  }
}

// All of the operand's rows, for the stripe that starts at column `start`.
template <class Format>
void linear_stripe(const LinearArgs& args, const Operand<Format>& operand, float* out,
                   int64_t start) {
  constexpr int64_t kPackBytes = Format::kPack * sizeof(typename Format::Item);
  const int64_t rows = operand.rows, tiles = round_up(rows, kTileRows) / kTileRows;
  const int64_t width = tile_vectors(rows / tiles, kStripe) * kLanes;
  const int64_t column_bytes = operand.packs * kPackBytes;
  for (int64_t first = start; first < lesser(start + kStripe, args.outputs); first += width) {
    const char* weights = static_cast<const char*>(args.weight) + first * column_bytes;
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t count = rows / tiles + (tile < rows % tiles);
      // One tile waits for memory, and looks a little ahead. Several share the fetching of the
      // next panel, so that memory stays busy while each of them computes.
      const int64_t step = (kPanel * kPackBytes + tiles - 1) / tiles;
      const int64_t ahead = tiles == 1 ? kPrefetchBytes * kPanel / width
                                       : width * column_bytes + tile * step * operand.packs;
      with_rows(count, [&](auto constant) {
        linear_tile<Format, decltype(constant)::value>(
            args, operand, operand.words + row * operand.stride, out + row * args.out_stride,
            first, weights + ahead, step);
      });
      row += count;
    }
  }
}

template <class Format>
void load_rows(Operand<Format>& operand, const float* x, int64_t rows, int64_t depth,
               const Thread& thread) {
  operand.words = x;
  operand.rows = rows;
  if (operand.reads_in_place()) return;
  float* copy = static_cast<float*>(thread.scratch(rows * operand.stride * sizeof(float)));
  for (int64_t row = 0; row < rows; ++row)
    operand.convert(copy + row * operand.stride, x + row * depth, 0);
  operand.words = copy;
}

template <class Format>
void linear(const LinearArgs& args, const Thread& thread) {
  const int64_t rows = lesser(args.rows, thread.live_rows);
  const int64_t stripes = round_up(args.outputs, kStripe) / kStripe;
  const int64_t tiles = round_up(rows, kTileRows) / kTileRows;
  Operand<Format> operand(args.weight, args.outputs, args.depth);
  const int64_t blocks = round_up(tiles, operand.block_tiles) / operand.block_tiles;
  const auto first_row = [&](int64_t block) { return lesser(tiles * block / blocks * kTileRows, rows); };
  int64_t loaded = -1;
  for (const int64_t item : Turns(blocks * stripes, thread)) {
    const int64_t block = item / stripes, row = first_row(block);
    if (block != loaded)
      load_rows(operand, args.x + row * args.depth, first_row(block + 1) - row, args.depth, thread);
    loaded = block;
    linear_stripe(args, operand, args.out + row * args.out_stride, item % stripes * kStripe);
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
  for (const int64_t token : row_turns(args.tokens, thread)) {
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
