// The record of one kernel call, shared by the replay loop and every instruction set's kernels.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace kvbaton {

// In the order of every kernel table. Python looks a kernel's number up by its name.
#define KVBATON_KERNELS(X)                                                                      \
  X(feed_tokens) X(embed) X(add_norm) X(linear) X(rotary_write) X(attention) X(gated_activation) \
  X(select_rows) X(sample) X(copy_cache)

// How weights and the KV cache are stored. Activations are always float32.
enum Storage : int64_t { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2 };

// `words` holds a kernel's argument struct, all of whose fields are eight bytes wide.
constexpr int kCallWords = 18;
struct Call {
  int64_t kernel;
  int64_t storage;
  int64_t words[kCallWords];
};

// Every thread of a team runs each call, and takes its own share of the work.
struct Thread {
  int64_t index;
  int64_t count;
  // This thread's 64-byte aligned working memory, valid until it asks again.
  void* (*scratch)(size_t size_bytes);
};

using Kernel = void (*)(const Call&, const Thread&);

extern const Kernel kernels_portable[];
extern const Kernel kernels_avx2[];
extern const Kernel kernels_avx512[];
extern const Kernel kernels_avx512_bf16[];

}  // namespace kvbaton
