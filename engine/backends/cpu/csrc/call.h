// The record of one kernel call, shared by the replay loop and every instruction set's kernels.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace kvbaton {

// Every kernel table has this order. Python looks a kernel's number up by its name.
#define KVBATON_WEIGHT_KERNELS(X) X(embed) X(linear) X(head_linear) X(expert_linear)
#define KVBATON_OTHER_KERNELS(X)                                                             \
  X(feed_tokens) X(add_norm) X(rotary_write) X(attention) X(gated_activation) X(select_rows) \
  X(sample) X(copy_cache) X(route) X(sum_experts) X(sigmoid_gate) X(latent_write)            \
  X(latent_attention) X(convolve) X(scan) X(gated_norm) X(penalize) X(activate) X(scale_add)  \
  X(multiply) X(soft_cap) X(sum_squares) X(norm_by_squares) X(index_write) X(score_keys)    \
  X(choose_tokens) X(add_lora)
#define KVBATON_KERNELS(X) KVBATON_WEIGHT_KERNELS(X) KVBATON_OTHER_KERNELS(X)

// How weights and the KV cache are stored. Activations are always float32.
// A quantised cache or scale is FP8, and a quantised weight is a QuantizedMatrix.
enum Storage : int64_t { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2, kQuantized = 3 };

// `words` holds a kernel's argument struct, all of whose fields are eight bytes wide.
constexpr int kCallWords = 22;
struct Call {
  int64_t kernel;
  int64_t storage;
  int64_t words[kCallWords];
};

// Any of a team's threads may join a call. They divide its items among them: see Turns.
struct Thread {
  int64_t count;
  int64_t* claimed;  // The threads share this atomic count of the items taken.
  // Once this word differs from the ticket, another worker needs the thread's core.
  const int64_t* core_holder;
  int64_t ticket;
  // A call works on no more rows than this: the others are a replayed graph's padding.
  int64_t live_rows;
  // This thread's 64-byte aligned working memory, valid until it asks again.
  void* (*scratch)(size_t size_bytes);
};

using Kernel = void (*)(const Call&, const Thread&);

#define KVBATON_ONE(name) +1
struct KernelSet {
  int64_t panel_columns;  // This describes its packed weights: see linear.h.
  Kernel kernels[KVBATON_KERNELS(KVBATON_ONE)];
};

extern const KernelSet kernels_portable, kernels_avx2, kernels_avx512, kernels_avx512_bf16;

}  // namespace kvbaton
