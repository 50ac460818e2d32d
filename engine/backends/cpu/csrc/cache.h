// The layout of one layer's paged cache, and the kernels that write it and copy it.
#pragma once

#include "formats.h"
#include "rope.h"

namespace kvbaton {
namespace {

// Keys are packed with a block's tokens as the columns, so that scoring them is a matrix product.
struct Cache {
  void* keys;    // [blocks, heads, head_size / kPack, block_size, kPack]
  void* values;  // [blocks, heads, block_size, head_size]
  int64_t heads, head_size, block_size;

  int64_t page(int64_t block, int64_t head) const {
    return (block * heads + head) * head_size * block_size;
  }
  // The token's first pack; the next is block_size packs further on.
  template <class Format>
  typename Format::Item* key(int64_t block, int64_t offset, int64_t head) const {
    return static_cast<typename Format::Item*>(keys) + page(block, head) + offset * Format::kPack;
  }
  template <class Format>
  typename Format::Item* value(int64_t block, int64_t offset, int64_t head) const {
    return static_cast<typename Format::Item*>(values) + page(block, head) + offset * head_size;
  }
};

// Copies one token's key between matrices of `to_columns` and `from_columns` columns.
template <class Format>
KVBATON_INLINE void copy_key(typename Format::Item* to, int64_t to_columns,
                             const typename Format::Item* from, int64_t from_columns,
                             int64_t head_size) {
  for (int64_t d = 0; d < head_size; d += Format::kPack)
    __builtin_memcpy(to + d * to_columns, from + d * from_columns, Format::kPack * sizeof *to);
}

struct RotaryWriteArgs {
  Cache cache;
  float* qkv;            // [tokens, (query_heads + 2 * kv_heads) * head_size]
  const float* cos_sin;  // [positions, 2, (head_size - unrotated) / 2]
  const int32_t* positions;
  const int32_t* slots;
  const float* query_norm;  // [head_size], or null
  const float* key_norm;
  int64_t tokens, query_heads;
  double epsilon;
  int64_t unrotated;  // How many elements at the end of each head are not rotated.
  int64_t kv_heads;   // It is the cache's count, or 0 if another layer writes the cache.
  int64_t norms_values;
  const float* query_scales;  // [positions], or null
};

template <class Format>
void rotary_write(const RotaryWriteArgs& args, const Thread& thread) {
  const Cache& cache = args.cache;
  const int64_t size = cache.head_size, rotary_size = size - args.unrotated;
  for (const int64_t token : row_turns(args.tokens, thread)) {
    float* query = args.qkv + token * (args.query_heads + 2 * args.kv_heads) * size;
    const float* cos_sin = args.cos_sin + args.positions[token] * rotary_size;
    for (int64_t head = 0; head < args.query_heads; ++head)
      rotate(query + head * size, args.query_norm, cos_sin, size, rotary_size, args.epsilon);
    for (int64_t d = 0; args.query_scales && d < args.query_heads * size; ++d)
      query[d] *= args.query_scales[args.positions[token]];
    const int64_t block = args.slots[token] / cache.block_size;
    const int64_t offset = args.slots[token] % cache.block_size;
    for (int64_t head = 0; head < args.kv_heads; ++head) {
      float* key = query + (args.query_heads + head) * size;
      float* value = key + args.kv_heads * size;
      if (args.norms_values) rms_norm(value, value, nullptr, size, args.epsilon);
      rotate(key, args.key_norm, cos_sin, size, rotary_size, args.epsilon);
      typename Format::Item narrowed[kMaxHeadSize];
      for (int64_t d = 0; d < size; ++d) narrowed[d] = Format::narrow(key[d]);
      copy_key<Format>(cache.key<Format>(block, offset, head), cache.block_size, narrowed, 1, size);
      auto* to = cache.value<Format>(block, offset, head);
      for (int64_t d = 0; d < size; ++d) to[d] = Format::narrow(value[d]);
    }
  }
}

struct CopyCacheArgs {
  Cache cache;
  void* flat;  // [2, tokens, heads, head_size]: keys, then values
  const int32_t* slots;
  int64_t tokens;
  int64_t into_cache;
};

template <int Bytes> struct PackOf;
template <> struct PackOf<1> { typedef uint8_t Lanes __attribute__((vector_size(kLanes))); };
template <> struct PackOf<2> { using Lanes = Halves; };
template <> struct PackOf<4> { using Lanes = Bits; };

// Transposes a square of kLanes packs a side. Strides count items.
template <class Format>
KVBATON_INLINE void transpose_packs(typename Format::Item* to, int64_t to_stride,
                                    const typename Format::Item* from, int64_t from_stride,
                                    bool bypasses_cache) {
  using Lanes = typename PackOf<Format::kPack * sizeof *to>::Lanes;
  constexpr int kHalf = kLanes / 2;
  Lanes rows[kLanes], zipped[kLanes];
  KVBATON_UNROLL
  for (int row = 0; row < kLanes; ++row) rows[row] = load<Lanes>(from + row * from_stride);
  KVBATON_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    KVBATON_UNROLL
    for (int row = 0; row < kHalf; ++row) {
      zipped[2 * row] = zip<0>(rows[row], rows[row + kHalf]);
      zipped[2 * row + 1] = zip<kHalf>(rows[row], rows[row + kHalf]);
    }
    KVBATON_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = zipped[row];
  }
  KVBATON_UNROLL
  for (int row = 0; row < kLanes; ++row)
    if (sizeof(Lanes) == kLineBytes && bypasses_cache) stream_line(to + row * to_stride, rows + row);
    else __builtin_memcpy(to + row * to_stride, rows + row, sizeof(Lanes));
}

// Copies one head's keys of `tokens` neighbours in a block. `flat` has a token every `width` items.
template <class Format>
KVBATON_INLINE void copy_keys(const CopyCacheArgs& args, typename Format::Item* key,
                              typename Format::Item* flat, int64_t width, int64_t tokens) {
  constexpr int64_t kPack = Format::kPack, kDepth = kLanes * kPack;
  const int64_t size = args.cache.head_size, columns = args.cache.block_size;
  int64_t token = 0;
  for (; size % kDepth == 0 && token + kLanes <= tokens; token += kLanes)
    for (int64_t d = 0; d < size; d += kDepth) {
      auto *cached = key + d * columns + token * kPack, *row = flat + token * width + d;
      if (args.into_cache) transpose_packs<Format>(cached, columns * kPack, row, width, true);
      else transpose_packs<Format>(row, width, cached, columns * kPack, false);
    }
  for (; token < tokens; ++token) {
    auto *cached = key + token * kPack, *row = flat + token * width;
    if (args.into_cache) copy_key<Format>(cached, columns, row, 1, size);
    else copy_key<Format>(row, 1, cached, columns, size);
  }
}

template <class Item>
KVBATON_INLINE void copy_value(Item* to, const Item* from, int64_t head_size, bool bypasses_cache) {
  constexpr int64_t kLine = kLineBytes / sizeof(Item), kLeast = 16;  // A head is a multiple of 16.
  int64_t d = 0;
  for (; bypasses_cache && d + kLine <= head_size; d += kLine) stream_line(to + d, from + d);
  for (; d < head_size; d += kLeast) __builtin_memcpy(to + d, from + d, kLeast * sizeof *to);
}

// A page of keys is read across its rows, which the processor's own prefetching does not follow.
template <class Item>
KVBATON_INLINE void prefetch_items(const Cache& cache, int64_t first, int64_t count) {
  for (int64_t at = first; at < first + count; at += kLineBytes / sizeof(Item)) {
    __builtin_prefetch(static_cast<Item*>(cache.keys) + at, 0, 2);
    __builtin_prefetch(static_cast<Item*>(cache.values) + at, 0, 2);
  }
}

// It runs on one thread, beside the steps.
template <class Format>
void copy_cache(const CopyCacheArgs& args, const Thread&) {
  using Item = typename Format::Item;
  const Cache cache = args.cache;
  const int64_t size = cache.head_size, width = cache.heads * size;
  for (int64_t first = 0, run; first < args.tokens; first += run) {
    const int64_t slot = args.slots[first];
    const int64_t block = slot / cache.block_size, offset = slot % cache.block_size;
    const int64_t longest = lesser(args.tokens - first, cache.block_size - offset);
    for (run = 1; run < longest && args.slots[first + run] == slot + run;) ++run;
    const int64_t next_block = args.slots[lesser(first + run, args.tokens - 1)] / cache.block_size;
    for (int64_t head = 0; head < cache.heads; ++head) {
      const bool is_last = head + 1 == cache.heads;
      const int64_t next_page = is_last ? cache.page(next_block, 0) : cache.page(block, head + 1);
      Item* flat_key = static_cast<Item*>(args.flat) + first * width + head * size;
      copy_keys<Format>(args, cache.key<Format>(block, offset, head), flat_key, width, run);
      for (int64_t token = 0; token < run; ++token) {
        Item* value = cache.value<Format>(block, offset + token, head);
        Item* flat_value = flat_key + (args.tokens + token) * width;
        if (args.into_cache) {
          copy_value(value, flat_value, size, true);
        } else {
          prefetch_items<Item>(cache, next_page + token * size, size);
          copy_value(flat_value, value, size, false);
        }
      }
    }
  }
  finish_streams();
}

}  // namespace
}  // namespace kvbaton
