// The kernels of the feature "elementwise": activations, scales, caps, and a norm across ranks.
#pragma once

#include "turns.h"

namespace kvbaton {
namespace {

// See engine/models/spec/activation.py, which lists the functions in this order.
struct Activation {
  enum Function : int64_t { kSilu, kGeluTanh, kRelu2, kClampedSilu } function;
  int64_t is_gated;
  double alpha, limit;

  int64_t inputs() const { return is_gated ? 2 : 1; }

  // Every comparison is written so that a NaN stays one.
  KVBATON_INLINE Floats of(Floats gate, Floats up) const {
    switch (function) {
      case kGeluTanh:
        return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
      case kRelu2:
        return (gate < 0.0f ? Floats{} : gate * gate) * up;
      case kClampedSilu: {
        const Floats most = splat(limit);
        gate = gate > most ? most : gate;
        up = up > most ? most : up < -most ? -most : up;
        return gate * sigmoid(float(alpha) * gate) * (up + 1.0f);
      }
      default:
        return silu(gate) * up;
    }
  }

  // `x` is one row of `inputs() * width` values, and so is `bias` unless it is null.
  __attribute__((noinline)) void apply(float* out, const float* x, const float* bias,
                                       int64_t width) const {
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      const auto input = [&](int64_t at) {
        return bias ? load_some(x + at, left) + load_some(bias + at, left) : load_some(x + at, left);
      };
      store_some(out + i, of(input(i), is_gated ? input(width + i) : splat(1)), left);
    }
  }
};

struct ActivateArgs {
  Activation activation;
  float* out;      // [rows, width]
  const float* x;  // [rows, activation.inputs() * width]
  int64_t rows, width;
};

template <class>
void activate(const ActivateArgs& args, const Thread& thread) {
  const int64_t width = args.width, stride = args.activation.inputs() * width;
  for (const int64_t row : row_turns(args.rows, thread))
    args.activation.apply(args.out + row * width, args.x + row * stride, nullptr, width);
}

struct InPlaceArgs {
  float* x;        // [rows, width]
  const float* y;  // [rows, width], or null
  int64_t rows, width;
  double scalar;

  // Replaces each vector of x by `update` of it and of y's, which is 0 if there is no y.
  template <class Update>
  KVBATON_INLINE void each(const Thread& thread, Update update) const {
    for (const int64_t row : row_turns(rows, thread))
      for (int64_t at = row * width, left = width; left > 0; at += kLanes, left -= kLanes)
        store_some(x + at, update(load_some(x + at, left), y ? load_some(y + at, left) : Floats{}),
                   left);
  }
};

template <class>
void scale_add(const InPlaceArgs& args, const Thread& thread) {
  args.each(thread, [scale = float(args.scalar)](Floats x, Floats y) { return scale * (x + y); });
}

template <class>
void multiply(const InPlaceArgs& args, const Thread& thread) {
  args.each(thread, [](Floats x, Floats y) { return x * y; });
}

template <class>
void soft_cap(const InPlaceArgs& args, const Thread& thread) {
  args.each(thread, [cap = float(args.scalar)](Floats x, Floats) { return cap * tanh(x / cap); });
}

struct SquaresArgs {
  float* x;        // [rows, stride], of which the columns from `first` to `end` count
  float* squares;  // [rows]
  int64_t rows, stride, first, end;
  // Only `norm_by_squares` has these.
  const float* weight;  // [end - first]
  int64_t count;
  double epsilon;
};

template <class>
void sum_squares(const SquaresArgs& args, const Thread& thread) {
  for (const int64_t row : row_turns(args.rows, thread)) {
    Floats sums{};
    for (int64_t i = args.first; i < args.end; i += kLanes) {
      const Floats value = load_some(args.x + row * args.stride + i, args.end - i);
      sums = multiply_add(value, value, sums);
    }
    args.squares[row] = sum_lanes(sums);
  }
}

template <class>
void norm_by_squares(const SquaresArgs& args, const Thread& thread) {
  for (const int64_t row : row_turns(args.rows, thread)) {
    const float scale = 1 / __builtin_sqrtf(args.squares[row] / args.count + float(args.epsilon));
    float* x = args.x + row * args.stride + args.first;
    for (int64_t i = 0; i < args.end - args.first; ++i) x[i] = x[i] * scale * args.weight[i];
  }
}

}  // namespace
}  // namespace kvbaton
