// Kernels that treat each token's row alone. They read no weights, so they ignore the format.
#pragma once

#include "turns.h"

namespace kvbaton {
namespace {

// `out` may be `x`.
inline void rms_norm(float* out, const float* x, const float* gain, int64_t width, float epsilon) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats value = load_some(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + epsilon);
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * gain[i];
}

struct AddNormArgs {
  float* out;          // [rows, width]
  float* residual;     // [rows, width]
  const float* delta;  // [rows, width], or null
  const float* gain;   // [width]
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
    rms_norm(args.out + at, args.residual + at, args.gain, width, args.epsilon);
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
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats gate = load_some(from + i, width - i), up = load_some(from + width + i, width - i);
      store_some(args.out + row * width + i, gate / (1.0f + exponential(-gate)) * up, width - i);
    }
  }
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
