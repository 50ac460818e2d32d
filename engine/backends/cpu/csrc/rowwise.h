// Kernels that treat each token's row alone. They read no weights, so they ignore the format.
#pragma once

#include "turns.h"

namespace kvbaton {
namespace {

// `out` may be `x`, and `weight` may be null.
inline void rms_norm(float* out, const float* x, const float* weight, int64_t width, float epsilon) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats value = load_some(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + epsilon);
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * (weight ? weight[i] : 1);
}

// out = silu(gate) * x. `out` may be `x`.
KVBATON_INLINE void silu_gate(float* out, const float* gate, const float* x, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes)
    store_some(out + i, silu(load_some(gate + i, width - i)) * load_some(x + i, width - i), width - i);
}

struct AddNormArgs {
  float* out;          // [rows, width]
  float* residual;     // [rows, width]
  const float* delta;  // [rows, width], or null
  const float* weight;  // [width]
  int64_t rows, width;
  double epsilon;
};

template <class>
void add_norm(const AddNormArgs& args, const Thread& thread) {
  const int64_t width = args.width;
  for (const int64_t row : row_turns(args.rows, thread)) {
    const int64_t at = row * width;
    if (args.delta)
      for (int64_t i = at; i < at + width; ++i) args.residual[i] += args.delta[i];
    rms_norm(args.out + at, args.residual + at, args.weight, width, args.epsilon);
  }
}

struct GatedActivationArgs {
  float* out;            // [rows, width]
  const float* gate_up;  // [rows, 2 * width]
  int64_t rows, width;
};

template <class>
void gated_activation(const GatedActivationArgs& args, const Thread& thread) {
  const int64_t width = args.width;
  for (const int64_t row : row_turns(args.rows, thread)) {
    const float* from = args.gate_up + 2 * row * width;
    silu_gate(args.out + row * width, from, from + width, width);
  }
}

struct SigmoidGateArgs {
  float* x;           // [rows, width]
  const float* gate;  // [rows, gate_width]
  int64_t rows, width;
  int64_t gate_width;  // `width`, or 1
};

template <class>
void sigmoid_gate(const SigmoidGateArgs& args, const Thread& thread) {
  for (const int64_t row : row_turns(args.rows, thread)) {
    float* x = args.x + row * args.width;
    const float* gate = args.gate + row * args.gate_width;
    Floats factor = sigmoid(splat(*gate));
    for (int64_t i = 0, left = args.width; left > 0; i += kLanes, left -= kLanes) {
      if (args.gate_width > 1) factor = sigmoid(load_some(gate + i, left));
      store_some(x + i, load_some(x + i, left) * factor, left);
    }
  }
}

struct GatedNormArgs {
  float* x;           // [rows, width]
  const float* gate;  // [rows, width]
  const float* weight;  // [width]
  int64_t rows, width, size, gates_first;
  double epsilon;
};

__attribute__((noinline)) void norm_and_gate(const GatedNormArgs& args, int64_t row) {
  float* x = args.x + row * args.width;
  const float* gate = args.gate + row * args.width;
  if (args.gates_first) silu_gate(x, gate, x, args.width);
  for (int64_t at = 0; at < args.width; at += args.size)
    rms_norm(x + at, x + at, args.weight + at, args.size, args.epsilon);
  if (!args.gates_first) silu_gate(x, gate, x, args.width);
}

template <class>
void gated_norm(const GatedNormArgs& args, const Thread& thread) {
  for (const int64_t row : row_turns(args.rows, thread)) norm_and_gate(args, row);
}

struct SelectRowsArgs {
  float* out;  // [rows, width]
  const float* x;
  const int32_t* indices;  // [rows]
  int64_t rows, width;
};

template <class>
void select_rows(const SelectRowsArgs& args, const Thread& thread) {
  for (const int64_t row : row_turns(args.rows, thread))
    __builtin_memcpy(args.out + row * args.width, args.x + args.indices[row] * args.width,
                     args.width * sizeof(float));
}

struct FeedTokensArgs {
  int32_t* token_ids;        // [tokens]
  const int32_t* feed_rows;  // [tokens]
  const int32_t* sampled;
  int64_t tokens;
};

template <class>
void feed_tokens(const FeedTokensArgs& args, const Thread& thread) {
  for (const int64_t token : row_turns(args.tokens, thread)) {
    if (args.feed_rows[token] < 0) continue;
    const int32_t id = args.sampled[args.feed_rows[token]];
    args.token_ids[token] = id < 0 ? 0 : id;
  }
}

}  // namespace
}  // namespace kvbaton
