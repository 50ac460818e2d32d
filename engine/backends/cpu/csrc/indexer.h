// The indexer of sparse attention: it caches a key for each token, scores the keys, and chooses.
//
// A token's heads take the vectors' lanes, and each score is summed alone and in one order. So
// nothing about the batch changes a choice. latent.h attends to the chosen tokens.
#pragma once

#include "latent.h"

namespace kvbaton {
namespace {

constexpr int kMaxIndexSize = 256;

struct IndexWriteArgs {
  LatentCache cache;     // Its rank is the size of a key.
  float* queries;        // [tokens, heads, size]
  const float* keys;     // [tokens, size]
  const float* cos_sin;  // [positions, 2, rotary_size / 2]
  const float* norm_weight;
  const float* norm_bias;
  const int32_t* positions;
  const int32_t* slots;
  int64_t tokens, heads, rotary_size;
  double epsilon;
  int64_t interleaved;
};

// Rotates a token's queries, and leaves what is to be stored in `key`.
__attribute__((noinline)) void form_index_key(const IndexWriteArgs& args, int64_t token, float* key) {
  const int64_t size = args.cache.rank;
  const float* cos_sin = args.cos_sin + args.positions[token] * args.rotary_size;
  for (int64_t head = token * args.heads; head < (token + 1) * args.heads; ++head)
    rotate_rotary_part(args.queries + head * size, cos_sin, args.rotary_size, args.interleaved);
  const float* given = args.keys + token * size;
  Floats sums{};
  for (int64_t d = 0; d < size; d += kLanes) sums += load<Floats>(given + d);
  const float mean = sum_lanes(sums) / size;
  for (int64_t d = 0; d < size; d += kLanes) store(key + d, load<Floats>(given + d) - mean);
  rms_norm(key, key, args.norm_weight, size, args.epsilon);
  for (int64_t d = 0; d < size; d += kLanes)
    store(key + d, load<Floats>(key + d) + load<Floats>(args.norm_bias + d));
  rotate_rotary_part(key, cos_sin, args.rotary_size, args.interleaved);
}

template <class Format>
void index_write(const IndexWriteArgs& args, const Thread& thread) {
  for (const int64_t token : row_turns(args.tokens, thread)) {
    float key[kMaxIndexSize];
    form_index_key(args, token, key);
    store_latent<Format>(args.cache, args.slots[token], key);
  }
}

struct ChooseArgs {
  LatentCache cache;
  int32_t* chosen;  // [tokens, top_k]
  // [tokens, table_width * block_size], from `score_keys`. If it is null, the thread that chooses
  // for a token also scores its keys.
  uint32_t* scores;
  const float* queries;  // [tokens, heads, size]
  const float* weights;  // [tokens, heads]
  const int32_t* query_starts;
  const int32_t* positions;
  const int32_t* block_tables;
  int64_t tokens, table_width, heads, top_k;

  int64_t padded_heads() const { return round_up(heads, kBundleQueries); }
  uint32_t* scores_of(int64_t token) const { return scores + token * table_width * cache.block_size; }
  // `score_run` needs this much: a token's queries and weights, and then one tile of keys.
  int64_t work_floats() const {
    return (cache.rank + 1) * padded_heads() + kLatentRows * kMaxIndexSize;
  }
};

// These integers are ordered as the floats are. A sum that starts at 0 is never -0.
KVBATON_INLINE uint32_t ordered(float score) {
  const int32_t bits = reinterpret<int32_t>(score);
  return bits ^ (bits >> 31 | INT32_MIN);
}

// Scores positions [start, end) for one token.
__attribute__((noinline)) void score_run(const ChooseArgs& args, const Context& context, int64_t token,
                                         int64_t start, int64_t end, uint32_t* scores, float* work) {
  const int64_t size = args.cache.rank, lanes = args.padded_heads();
  float *queries = work, *weights = queries + size * lanes, *keys = weights + lanes;
  if (lanes > args.heads) __builtin_memset(work, 0, (size + 1) * lanes * sizeof(float));
  for (int64_t head = 0; head < args.heads; ++head) {
    const float* query = args.queries + (token * args.heads + head) * size;
    float* to = queries + head / kBundleQueries * size * kBundleQueries + head % kBundleQueries;
    for (int64_t d = 0; d < size; ++d) to[d * kBundleQueries] = query[d];
    weights[head] = args.weights[token * args.heads + head];
  }
  for (int64_t first = start; first < end; first += kLatentRows) {
    for (int64_t i = first; i < first + kLatentRows; ++i) {
      context.widen(keys + (i - first) * kMaxIndexSize, context.at(lesser(i, end - 1)), size);
      if (i + kLatentRows < end) context.prefetch(i + kLatentRows);
    }
    Floats totals[kLatentRows] = {};
    for (int64_t head = 0; head < lanes; head += kBundleQueries) {
      Tile<kLatentRows, 2> tile;
      const float* column = queries + head * size;
      for (int64_t d = 0; d < size; ++d, column += kBundleQueries)
        tile.add(keys + d, kMaxIndexSize, [&](int v) { return load<Floats>(column + v * kLanes); });
      tile.each([&](int row, int at, Floats sum) {
        totals[row] = multiply_add(greater(sum, Floats{}), load<Floats>(weights + head + at), totals[row]);
      });
    }
    for (int64_t i = first; i < lesser(first + kLatentRows, end); ++i)
      scores[i] = ordered(sum_lanes(totals[i - first]));
  }
}

// A thread scores this many keys at a time, which outweighs the transposing of the queries.
constexpr int64_t kScoreRun = 80 * kLatentRows;

__attribute__((noinline)) void score_in_runs(const ChooseArgs& args, Context context,
                                             const Thread& thread) {
  auto* work = static_cast<float*>(thread.scratch(args.work_floats() * sizeof(float)));
  Turns turns(INT64_MAX, thread, 1);
  for (int64_t token = 0, row = 0, item = 0; token < lesser(args.tokens, thread.live_rows); ++token) {
    while (args.query_starts[row + 1] <= token) ++row;
    context.table = args.block_tables + row * args.table_width;
    const int64_t seen = args.positions[token] + 1;
    for (int64_t start = 0; seen > args.top_k && start < seen; start += kScoreRun) {
      if (item++ != *turns) continue;
      const int64_t end = lesser(start + kScoreRun, seen);
      score_run(args, context, token, start, end, args.scores_of(token), work);
      ++turns;
    }
  }
}

// In a step of few tokens, this lets all the threads share each token's context.
template <class Format>
void score_keys(const ChooseArgs& args, const Thread& thread) {
  score_in_runs(args, context_of<Format>(args.cache), thread);
}

// Finds the least score that is kept, a byte at a time, and then lists the slots in order.
inline void keep_best(int32_t* chosen, int64_t wanted, const uint32_t* scores, int64_t seen,
                      const Context& context) {
  uint32_t least = 0, known = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    int32_t counts[256] = {};
    for (int64_t i = 0; i < seen; ++i)
      if ((scores[i] & known) == least) ++counts[scores[i] >> shift & 255];
    uint32_t digit = 255;
    for (; counts[digit] < wanted; --digit) wanted -= counts[digit];
    least |= digit << shift;
    known |= 255u << shift;
  }
  // What is still wanted comes from the scores that equal the least.
  for (int64_t i = 0; i < seen; ++i)
    if (scores[i] > least || (scores[i] == least && wanted-- > 0)) *chosen++ = context.slot(i);
}

__attribute__((noinline)) void choose_in_turns(const ChooseArgs& args, Context context,
                                               const Thread& thread) {
  int64_t row = 0;
  for (const int64_t token : Turns(lesser(args.tokens, thread.live_rows), thread, 1)) {
    while (args.query_starts[row + 1] <= token) ++row;
    context.table = args.block_tables + row * args.table_width;
    const int64_t seen = args.positions[token] + 1;
    int32_t* chosen = args.chosen + token * args.top_k;
    if (seen <= args.top_k) {
      for (int64_t i = 0; i < seen; ++i) chosen[i] = context.slot(i);
    } else if (args.scores) {
      keep_best(chosen, args.top_k, args.scores_of(token), seen, context);
    } else {
      auto* work = static_cast<float*>(thread.scratch((args.work_floats() + seen) * sizeof(float)));
      auto* scores = reinterpret_cast<uint32_t*>(work + args.work_floats());
      score_run(args, context, token, 0, seen, scores, work);
      keep_best(chosen, args.top_k, scores, seen, context);
    }
  }
}

template <class Format>
void choose_tokens(const ChooseArgs& args, const Thread& thread) {
  choose_in_turns(args, context_of<Format>(args.cache), thread);
}

}  // namespace
}  // namespace kvbaton
