// Causal attention over the paged cache, for prefill and decode alike.
//
// A tile holds up to kTileRows queries that share a KV head. Sums run in the order of absolute
// positions, so the block size does not change a result either.
#pragma once

#include "cache.h"
#include "tile.h"

namespace kvbaton {
namespace {

constexpr int kKeySpan = 64;

struct AttentionArgs {
  Cache cache;
  float* out;        // [tokens, query_heads * head_size]
  const float* qkv;  // as rotary_write left it
  const int32_t* query_starts;  // [rows + 1]
  const int32_t* lengths;       // [rows]
  const int32_t* block_tables;  // [rows, table_width]
  int64_t rows, table_width, query_heads;
  double scale;
};

// One KV head of one sequence, up to the last position that the tile's queries see.
struct Context {
  const Cache& cache;
  const int32_t* table;
  int64_t head, length;
  bool cold;  // No earlier tile has brought it into the CPU's caches.

  template <class Format>
  const typename Format::Item* key(int64_t position) const {
    const uint32_t at = position, size = cache.block_size;
    return cache.key<Format>(table[at / size], at % size, head);
  }
};

// scores[row][position] = queries[row] . key[position]. Entries past the context are garbage.
template <class Format, int Rows>
__attribute__((noinline)) void score_keys(const Context& context, const float* queries,
                                          float* scores, int64_t stride,
                                          typename Format::Item* gathered) {
  using Item = typename Format::Item;
  constexpr int kVectors = tile_vectors(Rows, kKeySpan), kWidth = kVectors * kLanes;
  const int64_t size = context.cache.head_size, block_size = context.cache.block_size;
  const int64_t last_vector = (context.length - 1) / kLanes * kLanes;
  const bool in_place = block_size % kLanes == 0;
  const int64_t columns = in_place ? block_size : kWidth;
  for (int64_t first = 0; first < context.length; first += kWidth) {
    const Item* keys[kVectors];
    const Item* next_keys[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int64_t position = first + v * kLanes;
      keys[v] = in_place ? context.key<Format>(lesser(position, last_vector))
                         : gathered + v * kLanes * Format::kPack;
      next_keys[v] = context.key<Format>(lesser(position + kWidth, last_vector));
    }
    for (int64_t i = 0; !in_place && i < lesser(kWidth, context.length - first); ++i)
      copy_key<Format>(gathered + i * Format::kPack, kWidth, context.key<Format>(first + i),
                       block_size, size);
    Tile<Rows, kVectors> tile;
    for (int64_t d = 0; d < size; d += Format::kPack) {
      if (context.cold)
        for (int v = 0; v < kVectors; ++v) __builtin_prefetch(next_keys[v] + d * block_size, 0, 2);
      tile.template add_packed<Format>(queries + d, kMaxHeadSize,
                                       [&](int v) { return keys[v] + d * columns; });
    }
    tile.each([&](int row, int at, Floats sum) { store(scores + row * stride + first + at, sum); });
  }
}

// Turns the first `visible` scores into unnormalised weights, zeroes the rest, returns their sum.
inline float soften(float* scores, int64_t visible, int64_t length) {
  const Ints lanes = lane_numbers();
  const auto masked = [&](int64_t at) {
    return lanes < int32_t(visible - at) ? load<Floats>(scores + at) : splat(-kInfinity);
  };
  Floats most = splat(-kInfinity), total{};
  for (int64_t at = 0; at < visible; at += kLanes) most = greater(masked(at), most);
  const float top = max_lane(most);
  for (int64_t at = 0; at < length; at += kLanes) {
    const Floats weight = exponential(masked(at) - top);
    store(scores + at, weight);
    total += weight;
  }
  return sum_lanes(total);
}

// outs[row] = weights[row] . values / totals[row]
template <class Format, int Rows, int Span>
__attribute__((noinline)) void mix_values(const Context& context, const float* weights,
                                          int64_t stride, const float* totals, float* const* outs) {
  constexpr int kVectors = tile_vectors(Rows, Span);
  const Cache& cache = context.cache;
  const int64_t size = cache.head_size, block_size = cache.block_size;
  const int64_t last_block = (context.length - 1) / block_size;
  for (int64_t first = 0; first < size; first += kVectors * kLanes) {
    Tile<Rows, kVectors> tile;
    for (int64_t block = 0; block <= last_block; ++block) {
      const int64_t ahead = context.table[lesser(block + 2, last_block)];
      const auto* value = cache.value<Format>(context.table[block], 0, context.head) + first;
      const auto* next = cache.value<Format>(ahead, 0, context.head) + first;
      const int64_t end = lesser((block + 1) * block_size, context.length);
      for (int64_t at = block * block_size; at < end; ++at, value += size, next += size) {
        if (context.cold)
          for (size_t line = 0; line < kVectors * kLanes * sizeof *next; line += 64)
            __builtin_prefetch((const char*)next + line, 0, 2);
        tile.add(weights + at, stride, [&](int v) { return Format::widen(value + v * kLanes); });
      }
    }
    tile.each([&](int row, int at, Floats sum) { store(outs[row] + first + at, sum / totals[row]); });
  }
}

// Queries [first, first + Rows) of one row and KV head, counted token by token, then head by head.
template <class Format, int Rows>
void attend(const AttentionArgs& args, int64_t row, int64_t kv_head, int64_t first,
            const Thread& thread) {
  using Item = typename Format::Item;
  const int64_t size = args.cache.head_size, group = args.query_heads / args.cache.heads;
  const int64_t start = args.query_starts[row];
  const int64_t computed = args.lengths[row] - (args.query_starts[row + 1] - start);
  const Context context{args.cache, args.block_tables + row * args.table_width, kv_head,
                        computed + (first + Rows - 1) / group + 1, first == 0};
  // The extra cache line keeps the rows out of one cache set.
  const int64_t stride = round_up(context.length, kKeySpan) + 16;
  auto* scores = static_cast<float*>(
      thread.scratch(Rows * stride * sizeof(float) + kKeySpan * size * sizeof(Item)));

  float queries[Rows][kMaxHeadSize], totals[Rows];
  float* outs[Rows];
  for (int i = 0; i < Rows; ++i) {
    const int64_t token = start + (first + i) / group, head = kv_head * group + (first + i) % group;
    const float* query = args.qkv + (token * (args.query_heads + 2 * args.cache.heads) + head) * size;
    for (int64_t d = 0; d < size; ++d) queries[i][d] = query[d] * float(args.scale);
    outs[i] = args.out + (token * args.query_heads + head) * size;
  }
  score_keys<Format, Rows>(context, queries[0], scores, stride, (Item*)(scores + Rows * stride));
  for (int i = 0; i < Rows; ++i)
    totals[i] = soften(scores + i * stride, computed + (first + i) / group + 1, context.length);
  if (size == 32) return mix_values<Format, Rows, 32>(context, scores, stride, totals, outs);
  mix_values<Format, Rows, 64>(context, scores, stride, totals, outs);
}

template <class Format>
void attention(const AttentionArgs& args, const Thread& thread) {
  const int64_t group = args.query_heads / args.cache.heads;
  int64_t turn = 0;  // Later tiles cost more, so threads take turns instead of ranges.
  for (int64_t row = 0; row < args.rows; ++row) {
    const int64_t queries = (args.query_starts[row + 1] - args.query_starts[row]) * group;
    for (int64_t kv_head = 0; kv_head < args.cache.heads; ++kv_head) {
      for (int64_t first = 0; first < queries; first += kTileRows) {
        if (turn++ % thread.count != thread.index) continue;
        with_rows(lesser(kTileRows, queries - first), [&](auto count) {
          attend<Format, decltype(count)::value>(args, row, kv_head, first, thread);
        });
      }
    }
  }
}

}  // namespace
}  // namespace kvbaton
