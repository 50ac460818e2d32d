// Adds each token's LoRA adapter to a product. `LoraWeights` in arguments.py gives the layout.
//
// A sum has one order, however many tokens share its tile. The first product has one vector of
// partial sums for each result, and the second adds its terms onto the output rank by rank.
#pragma once

#include "tile.h"
#include "turns.h"

namespace kvbaton {
namespace {

// A tile has up to so many tokens, which have one adapter, and so many of that adapter's ranks.
constexpr int kLoraTokens = kRegisters / 8, kLoraRanks = 4;

struct LoraArgs {
  float* out;            // [tokens, outputs]
  const float* x;        // [tokens, depth]
  const int32_t* slots;  // [tokens]
  const void* a;         // [slots, parts, max_rank, depth]
  const void* b;         // [slots, max_rank, outputs]
  const int32_t* ranks;  // [slots, parts]
  int64_t tokens, outputs, depth, max_rank, parts;
  int64_t part_ends[3];
};

// Lanes from `count` on read as 0, and their memory is not touched.
template <class Format>
KVBATON_INLINE Floats widen_some(const typename Format::Item* from, int64_t count) {
  if (count >= kLanes) return Format::widen(from);
  typename Format::Item items[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) items[lane] = from[lane];
  return Format::widen(items);
}

// Some rows of a matrix. They are too short for the processor to see the next ones coming.
template <class Format>
struct LoraRows {
  const typename Format::Item* first;
  int64_t stride, width;

  LoraRows from(int64_t row) const { return {first + row * stride, stride, width}; }
  KVBATON_INLINE Floats at(int row, int64_t column, int64_t count) const {
    return widen_some<Format>(first + row * stride + column, count);
  }
  KVBATON_INLINE void prefetch(int row, int64_t column) const {
    __builtin_prefetch(first + row * stride + column, 0, 2);
  }
};

// Calls `body` with each vector's first column and its count of columns.
template <class Body>
KVBATON_INLINE void each_vector(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, width - column);
}

// Sets low[rank][token] to the product of a token's x with each of `Ranks` rows of A.
template <class Format, int Tokens, int Ranks>
void lora_shrink(float* low, const float* x, LoraRows<Format> a, LoraRows<Format> next) {
  Floats sums[Ranks][Tokens] = {};
  each_vector(a.width, [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    Floats inputs[Tokens];
    KVBATON_UNROLL
    for (int token = 0; token < Tokens; ++token)
      inputs[token] = load_some(x + token * a.width + column, count);
    KVBATON_UNROLL
    for (int rank = 0; rank < Ranks; ++rank) {
      next.prefetch(rank, column);
      const Floats weights = a.at(rank, column, count);
      KVBATON_UNROLL
      for (int token = 0; token < Tokens; ++token)
        sums[rank][token] = multiply_add(inputs[token], weights, sums[rank][token]);
    }
  });
  KVBATON_UNROLL
  for (int rank = 0; rank < Ranks; ++rank) {
    KVBATON_UNROLL
    for (int token = 0; token < Tokens; ++token)
      low[rank * Tokens + token] = sum_lanes(sums[rank][token]);
  }
}

// Adds `Ranks` rows of B onto each token's output, each times low[rank][token].
template <class Format, int Tokens, int Ranks>
void lora_expand(float* out, const float* low, LoraRows<Format> b, LoraRows<Format> next) {
  Floats factors[Ranks * Tokens];
  KVBATON_UNROLL
  for (int at = 0; at < Ranks * Tokens; ++at) factors[at] = splat(low[at]);
  each_vector(b.width, [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    Floats weights[Ranks];
    KVBATON_UNROLL
    for (int rank = 0; rank < Ranks; ++rank) {
      next.prefetch(rank, column);
      weights[rank] = b.at(rank, column, count);
    }
    KVBATON_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      float* to = out + token * b.stride + column;
      Floats sum = load_some(to, count);
      KVBATON_UNROLL
      for (int rank = 0; rank < Ranks; ++rank)
        sum = multiply_add(factors[rank * Tokens + token], weights[rank], sum);
      store_some(to, sum, count);
    }
  });
}

// One slot's matrices for one part of the output.
template <class Format>
struct LoraPair {
  LoraRows<Format> a, b;
  int64_t ranks, first_column;

  LoraPair(const LoraArgs& args, int64_t slot, int64_t part) {
    using Item = typename Format::Item;
    const int64_t matrix = slot * args.parts + part;
    ranks = args.ranks[matrix], first_column = part ? args.part_ends[part - 1] : 0;
    a = {static_cast<const Item*>(args.a) + matrix * args.max_rank * args.depth, args.depth,
         args.depth};
    b = {static_cast<const Item*>(args.b) + slot * args.max_rank * args.outputs + first_column,
         args.outputs, args.part_ends[part] - first_column};
  }
};

// Takes the ranks a tile at a time, and fetches the next tile meanwhile. The last fetches `after`.
template <class Format, int Tokens>
void lora_tokens(float* out, const float* x, const LoraPair<Format>& own,
                 const LoraPair<Format>& after) {
  float low[kLoraRanks * Tokens];
  int64_t rank = 0;
  for (; rank + kLoraRanks <= own.ranks; rank += kLoraRanks) {
    const bool is_last = rank + kLoraRanks == own.ranks;
    const LoraPair<Format>& next = is_last ? after : own;
    const int64_t next_rank = is_last ? 0 : rank + kLoraRanks;
    lora_shrink<Format, Tokens, kLoraRanks>(low, x, own.a.from(rank), next.a.from(next_rank));
    lora_expand<Format, Tokens, kLoraRanks>(out, low, own.b.from(rank), next.b.from(next_rank));
  }
  for (; rank < own.ranks; ++rank) {
    lora_shrink<Format, Tokens, 1>(low, x, own.a.from(rank), own.a.from(rank));
    lora_expand<Format, Tokens, 1>(out, low, own.b.from(rank), own.b.from(rank));
  }
}

template <class Format>
void add_lora(const LoraArgs& args, const Thread& thread) {
  const int64_t tokens = lesser(args.tokens, thread.live_rows);
  for (const int64_t item : Turns(args.parts * tokens, thread)) {
    const int64_t part = item / tokens, token = item % tokens, slot = args.slots[token];
    // The first token of a tile does the work of the others.
    if (slot < 0 || (token % kLoraTokens && args.slots[token - 1] == slot)) continue;
    int64_t end = token + 1;
    while (end < tokens && end % kLoraTokens && args.slots[end] == slot) ++end;
    const int64_t next_slot = end < tokens && args.slots[end] >= 0 ? args.slots[end] : slot;
    const LoraPair<Format> own(args, slot, part), after(args, next_slot, part);
    float* out = args.out + token * args.outputs + own.first_column;
    with_rows<kLoraTokens>(end - token, [&](auto count) {
      lora_tokens<Format, decltype(count)::value>(out, args.x + token * args.depth, own, after);
    });
  }
}

}  // namespace
}  // namespace kvbaton
