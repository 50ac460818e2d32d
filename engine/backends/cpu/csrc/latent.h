// The paged cache of latents, and attention over it.
//
// Latents lie token by token, so the queries take the vectors' lanes: a query is one head of one
// token. A span of the context is widened once for a block of queries, and then both products, the
// scores and the mix, broadcast from it. Lanes never meet, spans start at fixed positions and sums
// run in order, so nothing about the batch changes a result.
//
// Under sparse attention, a token's context is the list of slots that indexer.h chose for it.
#pragma once

#include "rope.h"
#include "rowwise.h"
#include "tile.h"

namespace kvbaton {
namespace {

constexpr int kMaxRank = 512, kMaxLatent = kMaxRank + 128;

struct LatentCache {
  void* latents;  // [blocks, block_size, rank + rotary_size]
  int64_t rank, rotary_size, block_size;

  int64_t width() const { return rank + rotary_size; }
};

struct LatentWriteArgs {
  LatentCache cache;
  float* rotary_queries;  // [tokens, heads, rotary_size]
  const float* latents;   // [tokens, rank + rotary_size]
  const float* cos_sin;   // [positions, 2, rotary_size / 2]
  const float* norm_weight;  // [rank]
  const int32_t* positions;
  const int32_t* slots;
  int64_t tokens, heads;
  double epsilon;
  int64_t interleaved;  // Rotary pairs arrive as neighbours. They are stored as halves.
};

inline void rotate_rotary_part(float* part, const float* cos_sin, int64_t size, bool interleaved) {
  if (interleaved) deinterleave(part, size);
  rotate_halves(part, part + size / 2, cos_sin, size / 2);
}

// Rotates a token's queries, and leaves what is to be stored in `latent`.
__attribute__((noinline)) void form_latent(const LatentWriteArgs& args, int64_t token, float* latent) {
  const int64_t rank = args.cache.rank, size = args.cache.rotary_size;
  const float* cos_sin = args.cos_sin + args.positions[token] * size;
  float* query = args.rotary_queries + token * args.heads * size;
  for (int64_t head = 0; head < args.heads; ++head, query += size)
    rotate_rotary_part(query, cos_sin, size, args.interleaved);
  __builtin_memcpy(latent, args.latents + token * (rank + size), (rank + size) * sizeof(float));
  rms_norm(latent, latent, args.norm_weight, rank, args.epsilon);
  rotate_rotary_part(latent + rank, cos_sin, size, args.interleaved);
}

template <class Format>
__attribute__((noinline)) void store_latent(const LatentCache& cache, int64_t slot, const float* latent) {
  const int64_t width = cache.width();
  auto* to = static_cast<typename Format::Item*>(cache.latents) + slot * width;
  for (int64_t d = 0; d < width; ++d) to[d] = Format::narrow(latent[d]);
}

template <class Format>
void latent_write(const LatentWriteArgs& args, const Thread& thread) {
  for (const int64_t token : row_turns(args.tokens, thread)) {
    float latent[kMaxLatent];
    form_latent(args, token, latent);
    store_latent<Format>(args.cache, args.slots[token], latent);
  }
}

struct LatentAttentionArgs {
  LatentCache cache;
  float* out;                   // [tokens, heads, rank]
  const float* queries;         // [tokens, heads, rank]
  const float* rotary_queries;  // [tokens, heads, rotary_size]
  const int32_t* query_starts;  // [rows + 1]
  const int32_t* lengths;       // [rows]
  const int32_t* block_tables;  // [rows, table_width]
  int64_t rows, table_width, heads;
  double scale;
  const int32_t* chosen;  // [tokens, top_k], or null
  int64_t top_k;          // Without `chosen`, no context is this long.
};

// A tile's rows are positions while it scores, and a latent's columns while it mixes. The last tile
// of either may run over, into numbers that are finite and whose results are never used.
constexpr int kLatentRows = kRegisters == 32 ? 12 : 6;
constexpr int kLatentSpan = 48;
static_assert(kLatentSpan % kLatentRows == 0);
// This is an odd number of cache lines, so that a column's entries fall into different sets.
constexpr int kLatentPitch = kMaxLatent + 16;
constexpr int kBundleQueries = 2 * kLanes;
// This many fit in the L2 cache beside a span.
constexpr int kLatentQueryBlock = 64;

// Up to two vectors of queries on their way through the context. Scores are in units of log 2.
struct Bundle {
  Floats scaled[kMaxLatent * 2];               // [rank + rotary_size, vectors]
  Floats mixed[(kMaxRank + kLatentRows) * 2];  // [rank, vectors]
  Floats totals[2], tops[2];
  Ints visible[2];
  int64_t count, vectors, end;
};

// One row's latents, in whatever format. Only `widen` is compiled once for each.
struct Context {
  const LatentCache& cache;
  int64_t item_bytes;
  void (*widen)(float* to, const void* from, int64_t width);
  const int32_t* table = nullptr;
  const int32_t* chosen = nullptr;  // Unless it is null, a position is an index into these slots.

  int64_t slot(uint32_t position) const {
    const uint32_t size = cache.block_size;
    return chosen ? chosen[position] : int64_t{table[position / size]} * size + position % size;
  }

  const char* at(uint32_t position) const {
    return static_cast<const char*>(cache.latents) + slot(position) * cache.width() * item_bytes;
  }

  KVBATON_INLINE void prefetch(int64_t position) const {
    const char* latent = at(position);
    for (int64_t line = 0; line < cache.width() * item_bytes; line += 64)
      __builtin_prefetch(latent + line, 0, 2);
  }
};

template <class Format>
void widen_latent(float* to, const void* from, int64_t width) {
  for (int64_t d = 0; d < width; d += kLanes)
    store(to + d, Format::widen(static_cast<const typename Format::Item*>(from) + d));
}

template <class Format>
Context context_of(const LatentCache& cache) {
  return {cache, sizeof(typename Format::Item), widen_latent<Format>};
}

// Takes a bundle through the span at `start`. Meanwhile it prefetches the next, up to `fetch_end`.
template <int Vectors>
__attribute__((noinline)) void attend_span(Bundle& bundle, const float* span, int64_t start,
                                           const Context& context, int64_t fetch_end) {
  const int64_t length = lesser(bundle.end - start, kLatentSpan);
  const int64_t rank = context.cache.rank, width = context.cache.width();
  Floats weights[kLatentSpan][Vectors], decays[Vectors];
  for (int64_t first = 0; first < length; first += kLatentRows) {
    Tile<kLatentRows, Vectors> tile;
    const float* latents = span + first * kLatentPitch;
    for (int64_t d = 0; d < width; ++d)
      tile.add(latents + d, kLatentPitch, [&](int v) { return bundle.scaled[d * Vectors + v]; });
    tile.each([&](int row, int at, Floats sum) { weights[first + row][at / kLanes] = sum; });
  }

  for (int v = 0; v < Vectors; ++v) {
    Floats top = bundle.tops[v], total{};
    for (int64_t i = 0; i < length; ++i) {
      weights[i][v] = bundle.visible[v] > int32_t(start + i) ? weights[i][v] : splat(-kInfinity);
      top = greater(weights[i][v], top);
    }
    for (int64_t i = 0; i < length; ++i) total += weights[i][v] = power_of_two(weights[i][v] - top);
    decays[v] = power_of_two(bundle.tops[v] - top);
    bundle.totals[v] = bundle.totals[v] * decays[v] + total;
    bundle.tops[v] = top;
  }

  for (int64_t first = 0, fetched = start + kLatentSpan; first < rank; first += kLatentRows) {
    for (int i = 0; i < kLatentRows / 6 && fetched < fetch_end; ++i) context.prefetch(fetched++);
    Floats* mixed = bundle.mixed + first * Vectors;
    Tile<kLatentRows, Vectors> tile;
    for (int64_t i = 0; i < length; ++i)
      tile.add(span + i * kLatentPitch + first, 1, [&](int v) { return weights[i][v]; });
    tile.each([&](int row, int at, Floats sum) {
      Floats& kept = mixed[row * Vectors + at / kLanes];
      kept = multiply_add(kept, decays[at / kLanes], sum);
    });
  }
}

// Spare lanes repeat the last query. `computed` turns a token's index into its position.
inline void open_bundle(Bundle& bundle, const LatentAttentionArgs& args, int64_t first, int64_t count,
                        int64_t computed) {
  const int64_t rank = args.cache.rank, size = args.cache.rotary_size;
  const int64_t vectors = round_up(count, kLanes) / kLanes, lanes = vectors * kLanes;
  const float scale = args.scale * kLog2E;
  bundle.count = count;
  bundle.vectors = vectors;
  float* scaled = reinterpret_cast<float*>(bundle.scaled);
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const int64_t query = first + lesser(lane, count - 1);
    for (int64_t d = 0; d < rank; ++d) scaled[d * lanes + lane] = args.queries[query * rank + d] * scale;
    for (int64_t d = 0; d < size; ++d)
      scaled[(rank + d) * lanes + lane] = args.rotary_queries[query * size + d] * scale;
    bundle.end = lesser(computed + query / args.heads + 1, args.top_k);
    bundle.visible[lane / kLanes][lane % kLanes] = bundle.end;
  }
  __builtin_memset(bundle.mixed, 0, (rank + kLatentRows) * vectors * sizeof(Floats));
  bundle.totals[0] = bundle.totals[1] = Floats{};
  bundle.tops[0] = bundle.tops[1] = splat(-kInfinity);
}

inline void close_bundle(const Bundle& bundle, float* out, int64_t rank) {
  const float* mixed = reinterpret_cast<const float*>(bundle.mixed);
  const int64_t lanes = bundle.vectors * kLanes;
  for (int64_t lane = 0; lane < bundle.count; ++lane) {
    const float share = 1 / bundle.totals[lane / kLanes][lane % kLanes];
    for (int64_t d = 0; d < rank; ++d) out[lane * rank + d] = mixed[d * lanes + lane] * share;
  }
}

// Queries [first, first + count) of the step, all of one row.
__attribute__((noinline)) void attend_latents(const LatentAttentionArgs& args, const Context& context,
                                              int64_t row, int64_t first, int64_t count,
                                              const Thread& thread) {
  const int64_t rank = args.cache.rank, width = args.cache.width();
  const int64_t bundle_count = round_up(count, kBundleQueries) / kBundleQueries;
  constexpr int64_t kSpanFloats = kLatentSpan * kLatentPitch;
  auto* span = static_cast<float*>(
      thread.scratch(kSpanFloats * sizeof(float) + bundle_count * sizeof(Bundle)));
  auto* bundles = reinterpret_cast<Bundle*>(span + kSpanFloats);
  for (int64_t b = 0, at = 0; b < bundle_count; ++b, at += kBundleQueries)
    open_bundle(bundles[b], args, first + at, lesser(kBundleQueries, count - at),
                args.lengths[row] - args.query_starts[row + 1]);

  const int64_t end = bundles[bundle_count - 1].end;
  for (int64_t start = 0; start < end; start += kLatentSpan) {
    for (int64_t i = 0; i < round_up(lesser(end - start, kLatentSpan), kLatentRows); ++i)
      context.widen(span + i * kLatentPitch, context.at(lesser(start + i, end - 1)), width);
    for (int64_t b = 0; b < bundle_count; ++b) {
      if (bundles[b].end <= start) continue;
      const int64_t fetch_end = b + 1 == bundle_count ? lesser(start + 2 * kLatentSpan, end) : 0;
      (bundles[b].vectors == 2 ? attend_span<2> : attend_span<1>)(bundles[b], span, start, context,
                                                                  fetch_end);
    }
  }
  for (int64_t b = 0; b < bundle_count; ++b)
    close_bundle(bundles[b], args.out + (first + b * kBundleQueries) * rank, rank);
}

__attribute__((noinline)) void attend_in_turns(const LatentAttentionArgs& args, Context context,
                                               const Thread& thread) {
  const int64_t rows = lesser(args.rows, thread.live_rows);
  // A small step reads its latents more often, rather than leave threads idle.
  int64_t block = kLatentQueryBlock;
  while (block > kLanes && args.query_starts[rows] * args.heads <= block * (thread.count - 1))
    block /= 2;
  Turns turns(INT64_MAX, thread, 1);  // As in `attention`, the items are not counted first.
  for (int64_t row = 0, item = 0; row < rows; ++row) {
    context.table = args.block_tables + row * args.table_width;
    // Nothing was chosen for a replay's padding.
    const int64_t end = lesser(args.query_starts[row + 1], thread.live_rows) * args.heads;
    // The tokens before this one see their whole context, so they can share its latents.
    const int64_t first_sparse = args.query_starts[row + 1] - args.lengths[row] + args.top_k;
    for (int64_t first = args.query_starts[row] * args.heads, count; first < end; first += count) {
      const int64_t token = first / args.heads;
      count = lesser(block, lesser(end, greatest(first_sparse, token + 1) * args.heads) - first);
      if (item++ != *turns) continue;
      context.chosen = token < first_sparse ? nullptr : args.chosen + token * args.top_k;
      attend_latents(args, context, row, first, count, thread);
      ++turns;
    }
  }
}

template <class Format>
void latent_attention(const LatentAttentionArgs& args, const Thread& thread) {
  attend_in_turns(args, context_of<Format>(args.cache), thread);
}

}  // namespace
}  // namespace kvbaton
