// Causal attention over the paged cache, for prefill and decode alike.
//
// A block of queries that share a KV head passes over the context one span at a time, keeping a
// running softmax. Spans start at fixed positions and sums run in the order of positions, so
// neither the chunking nor the block size changes a result.
#pragma once

#include "cache.h"
#include "tile.h"

namespace kvbaton {
namespace {

constexpr int kSpan = 128;
constexpr int kSpanVectors = kSpan / kLanes;
constexpr int kQueryBlock = 8 * kTileRows;
// A query's top score starts here, since -inf would give NaN in a span that it sees nothing of.
constexpr float kLeastTop = -1e30f;

struct AttentionArgs {
  Cache cache;
  float* out;        // [tokens, query_heads * head_size]
  const float* qkv;  // as rotary_write left it
  const int32_t* query_starts;  // [rows + 1]
  const int32_t* lengths;       // [rows]
  const int32_t* block_tables;  // [rows, table_width]
  int64_t rows, table_width, query_heads;
  double scale;
  int64_t qkv_heads;
  int64_t window;      // With 0, a query sees every position before it.
  const float* sinks;  // [query_heads], or null
  double soft_cap;     // With 0, there is none.
};

// Where a span of one KV head lies, kLanes positions at a time. Past its end, the last repeats.
template <class Format>
struct Span {
  using Item = typename Format::Item;
  const Item* keys[kSpanVectors];
  const Item* values[kSpanVectors];
  // Prefetching reads the keys' pages as this many contiguous parts.
  const Item* key_parts[kSpanVectors];
  int64_t key_columns;

  void locate(const Cache& cache, const int32_t* table, int64_t head, int64_t start, int64_t end,
              Item* spare) {
    const int64_t size = cache.head_size, last = (lesser(end - start, kSpan) - 1) / kLanes;
    if (cache.block_size % kLanes) return gather(cache, table, head, start, end, spare);
    key_columns = cache.block_size;
    int64_t block = start / cache.block_size, offset = start % cache.block_size;
    for (int v = 0; v < kSpanVectors; ++v) {
      keys[v] = cache.key<Format>(table[block], offset, head);
      values[v] = cache.value<Format>(table[block], offset, head);
      key_parts[v] = cache.key<Format>(table[block], 0, head) + offset * size;
      if (v < last && (offset += kLanes) == cache.block_size) ++block, offset = 0;
    }
  }

  // If the block size would split a vector, the span is copied to `spare`.
  void gather(const Cache& cache, const int32_t* table, int64_t head, int64_t start, int64_t end,
              Item* spare) {
    const int64_t size = cache.head_size;
    key_columns = kSpan;
    Item* spare_values = spare + kSpan * size;
    for (int64_t i = 0; i < lesser(end - start, kSpan); ++i) {
      const int64_t block = table[(start + i) / cache.block_size];
      const int64_t offset = (start + i) % cache.block_size;
      copy_key<Format>(spare + i * Format::kPack, kSpan, cache.key<Format>(block, offset, head),
                       cache.block_size, size);
      __builtin_memcpy(spare_values + i * size, cache.value<Format>(block, offset, head),
                       size * sizeof(Item));
    }
    for (int v = 0; v < kSpanVectors; ++v) {
      keys[v] = key_parts[v] = spare + v * kLanes * Format::kPack;
      values[v] = spare_values + v * kLanes * size;
    }
  }
};

// One query on its way through the context. Scores are in units of log 2.
struct Query {
  float scaled[kMaxHeadSize];
  float mixed[kMaxHeadSize];  // Weighted values, in the order that `Format::unpack` gives them.
  float weights[kSpan];       // These start as the current span's scores.
  Floats totals;              // Each lane sums its weights so far.
  float top;                  // The score that has weight 1.
  float decay;                // A new top scales the older weights by this.
  int64_t hidden, visible;    // It sees the positions from the first of these up to the second.
  float* out;
};
constexpr int64_t kQueryStride = sizeof(Query) / sizeof(float);

template <class Item>
KVBATON_INLINE void prefetch(const Item* from, int items) {
  KVBATON_UNROLL
  for (size_t line = 0; line < items * sizeof(Item); line += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(from) + line, 0, 2);
}

// Scores the span's first `length` keys. Entries past them are garbage. Prefetches its values.
template <class Format, int Rows>
__attribute__((noinline)) void score_keys(Query* queries, const Span<Format>& span, int64_t length,
                                          int64_t size, bool cold) {
  constexpr int kVectors = tile_vectors(Rows, 64);
  const int64_t columns = span.key_columns;
  for (int64_t first = 0; first * kLanes < length; first += kVectors) {
    const typename Format::Item* keys[kVectors];
    for (int v = 0; v < kVectors; ++v) keys[v] = span.keys[first + v];
    Tile<Rows, kVectors> tile;
    for (int64_t d = 0; d < size; d += Format::kPack) {
      if (cold)
        for (int v = 0; v < kVectors; ++v)
          prefetch(span.values[first + v] + d * kLanes, kLanes * Format::kPack);
      tile.template add_packed<Format>(queries->scaled + d, kQueryStride,
                                       [&](int v) { return keys[v] + d * columns; });
    }
    tile.each([&](int row, int at, Floats sum) {
      store(queries[row].weights + first * kLanes + at, sum);
    });
  }
}

__attribute__((noinline)) void cap_scores(Query& query, int64_t length, float cap) {
  for (int64_t at = 0; at < length; at += kLanes)
    store(query.weights + at, cap * tanh(load<Floats>(query.weights + at) / cap));
}

// Turns the scores of the span at `start` into weights, which are 0 where the query does not see.
KVBATON_INLINE void soften(Query& query, int64_t start, int64_t length) {
  float* scores = query.weights;
  const int64_t end = round_up(length, 2 * kLanes), visible = query.visible - start;
  for (int64_t at = 0; at < lesser(query.hidden - start, end); ++at) scores[at] = -kInfinity;
  for (int64_t at = greatest(visible, 0) / kLanes * kLanes; visible < end && at < end; at += kLanes)
    store(scores + at,
          lane_numbers() < int32_t(visible - at) ? load<Floats>(scores + at) : splat(-kInfinity));
  Floats even = splat(query.top), odd = even;
  for (int64_t at = 0; at < end; at += 2 * kLanes) {
    even = greater(load<Floats>(scores + at), even);
    odd = greater(load<Floats>(scores + at + kLanes), odd);
  }
  const float top = max_lane(greater(even, odd));
  query.decay = power_of_two(splat(query.top - top))[0];
  query.top = top;
  Floats totals = query.totals * query.decay;
  for (int64_t at = 0; at < end; at += kLanes) {
    const Floats weight = power_of_two(load<Floats>(scores + at) - top);
    store(scores + at, weight);
    totals += weight;
  }
  query.totals = totals;
}

struct Range {
  int64_t first, end;
};

// Adds some columns of the span's `seen` values to the queries' sums. Prefetches the keys of `next`.
template <class Format, int Rows, int Columns>
__attribute__((noinline)) void mix_values(Query* queries, const Span<Format>& span, Range seen,
                                          Range columns, int64_t size, const Span<Format>* next) {
  constexpr int kVectors = tile_vectors(Rows, Columns), kWidth = kVectors * kLanes;
  constexpr int kPack = Format::kPack;
  for (int64_t first = columns.first; first < columns.end; first += kWidth) {
    Tile<Rows, kVectors> tile;
    tile.each([&](int row, int at, Floats& sum) {
      sum = load<Floats>(queries[row].mixed + first + at) * queries[row].decay;
    });
    for (int64_t start = seen.first; start < seen.end; start = round_up(start + 1, kLanes)) {
      const auto* value = span.values[start / kLanes] + start % kLanes * size + first;
      const auto* ahead = next ? next->key_parts[start / kLanes] + first * kLanes : value;
      const float* weight = queries->weights + start;
      for (const float* end = queries->weights + lesser(round_up(start + 1, kLanes), seen.end);
           weight < end; ++weight, value += size, ahead += kWidth) {
        prefetch(ahead, kWidth);
        tile.add(weight, kQueryStride, [&](int v) {
          if constexpr (kVectors < kPack) return Format::widen(value);
          else return Format::unpack(value + v / kPack * kPack * kLanes, v % kPack);
        });
      }
    }
    tile.each([&](int row, int at, Floats sum) { store(queries[row].mixed + first + at, sum); });
  }
}

// A head size is a multiple of 16, so tiles of these three widths cover it.
template <class Format, int Rows>
KVBATON_INLINE void mix_head(Query* queries, const Span<Format>& span, Range seen, int64_t size,
                             const Span<Format>* next) {
  const int64_t wide = size / 64 * 64, half = size / 32 * 32;
  if (wide) mix_values<Format, Rows, 64>(queries, span, seen, {0, wide}, size, next);
  if (wide < half) mix_values<Format, Rows, 32>(queries, span, seen, {wide, half}, size, next);
  if (half < size) mix_values<Format, Rows, 16>(queries, span, seen, {half, size}, size, next);
}

template <class Format>
void finish(const Query& query, int64_t size) {
  constexpr int kPack = Format::kPack;
  const float share = Format::kUnpackedUnit / sum_lanes(query.totals);
  float* __restrict out = query.out;
  const int64_t packed = size - size % (kPack * kLanes);
  for (int64_t d = packed; d < size; ++d) out[d] = query.mixed[d] * share;
  for (int64_t first = 0; first < packed; first += kPack * kLanes)
    for (int lane = 0; lane < kLanes; ++lane)
      for (int half = 0; half < kPack; ++half)
        out[first + lane * kPack + half] = query.mixed[first + half * kLanes + lane] * share;
}

// Queries [first, first + count) of one row and KV head, counted token by token, then head by head.
template <class Format>
void attend(const AttentionArgs& args, int64_t row, int64_t kv_head, int64_t first, int64_t count,
            const Thread& thread) {
  using Item = typename Format::Item;
  const Cache& cache = args.cache;
  const int64_t size = cache.head_size, group = args.query_heads / cache.heads;
  const int64_t computed = args.lengths[row] - args.query_starts[row + 1];
  auto* queries = static_cast<Query*>(
      thread.scratch(kQueryBlock * sizeof(Query) + 2 * kSpan * size * sizeof(Item)));
  auto* spare = reinterpret_cast<Item*>(queries + kQueryBlock);
  const float scale = args.scale * kLog2E * Format::kUnpackedUnit;

  for (int64_t i = 0; i < count; ++i) {
    const int64_t token = args.query_starts[row] + (first + i) / group;
    const int64_t head = kv_head * group + (first + i) % group;
    const float* from = args.qkv + (token * args.qkv_heads + head) * size;
    Query& query = queries[i];
    for (int64_t d = 0; d < size; d += kLanes) {
      store(query.scaled + d, load<Floats>(from + d) * scale);
      store(query.mixed + d, Floats{});
    }
    query.totals = Floats{};
    query.totals[0] = args.sinks ? 1 : 0;
    query.top = args.sinks ? args.sinks[head] * kLog2E : kLeastTop;
    query.visible = computed + token + 1;
    query.hidden = args.window ? greatest(query.visible - args.window, 0) : 0;
    query.out = args.out + (token * args.query_heads + head) * size;
  }

  const int32_t* table = args.block_tables + row * args.table_width;
  const int64_t end = queries[count - 1].visible;
  const int64_t begin = queries->hidden / kSpan * kSpan;
  for (int64_t start = begin; start < end; start += kSpan) {
    Span<Format> span, next;
    span.locate(cache, table, kv_head, start, end, spare);
    // What this thread will probably read next: more of this head, or else the next head.
    const bool goes_on = start + kSpan < end;
    const bool looks_ahead =
        cache.block_size % kLanes == 0 && (goes_on || kv_head + 1 < cache.heads);
    if (looks_ahead)
      next.locate(cache, table, kv_head + !goes_on, goes_on ? start + kSpan : begin, end, spare);
    for (int64_t i = 0; i < count; i += kTileRows) {
      with_rows(lesser(kTileRows, count - i), [&](auto constant) {
        constexpr int kRows = decltype(constant)::value;
        Query* tile = queries + i;
        const int64_t length = lesser(tile[kRows - 1].visible - start, kSpan);
        // Values that no query of the tile sees may be NaN, which no weight of 0 would cancel.
        const Range seen{greatest(tile->hidden - start, 0), length};
        if (seen.end <= seen.first) return;
        score_keys<Format, kRows>(tile, span, length, size, i == 0);
        for (int r = 0; r < kRows; ++r) {
          if (args.soft_cap) cap_scores(tile[r], length, args.soft_cap * kLog2E);
          soften(tile[r], start, length);
        }
        mix_head<Format, kRows>(tile, span, seen, size, looks_ahead && i == 0 ? &next : nullptr);
      });
    }
  }
  for (int64_t i = 0; i < count; ++i) finish<Format>(queries[i], size);
}

template <class Format>
void attention(const AttentionArgs& args, const Thread& thread) {
  const int64_t group = args.query_heads / args.cache.heads;
  // The number of items is not worth counting first: a turn past the last one finds no work.
  Turns turns(INT64_MAX, thread, 1);
  int64_t item = 0;
  for (int64_t row = 0; row < lesser(args.rows, thread.live_rows); ++row) {
    const int64_t queries = (args.query_starts[row + 1] - args.query_starts[row]) * group;
    for (int64_t kv_head = 0; kv_head < args.cache.heads; ++kv_head) {
      for (int64_t first = 0; first < queries; first += kQueryBlock) {
        if (item++ != *turns) continue;
        attend<Format>(args, row, kv_head, first, lesser(kQueryBlock, queries - first), thread);
        ++turns;
      }
    }
  }
}

}  // namespace
}  // namespace kvbaton
