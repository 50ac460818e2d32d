// Products with a stack of packed matrices: one for each head, or one for each expert.
//
// The rows that meet one matrix are gathered, and then pass over it as they do in `linear`.
#pragma once

#include "elementwise.h"
#include "linear.h"

namespace kvbaton {
namespace {

struct Stack {
  const void* packed;
  int64_t matrices, outputs, depth;

  int64_t stripes() const { return round_up(outputs, kStripe) / kStripe; }

  // One stripe of the operand's product with one matrix.
  template <class Format>
  void multiply(float* out, int64_t out_stride, const Operand<Format>& operand, int64_t matrix,
                int64_t stripe) const {
    const void* weight = operand.weight(matrix);
    const LinearArgs args{out, nullptr, weight, nullptr, operand.rows, outputs, depth, out_stride};
    linear_stripe(args, operand, out, stripe * kStripe);
  }
};

struct HeadLinearArgs {
  Stack stack;
  float* out;      // [tokens, heads, outputs]
  const float* x;  // [tokens, heads, depth]
  int64_t tokens;
};

template <class Format>
void head_linear(const HeadLinearArgs& args, const Thread& thread) {
  const Stack& stack = args.stack;
  const int64_t tokens = lesser(args.tokens, thread.live_rows), heads = stack.matrices;
  Operand<Format> operand(stack.packed, stack.outputs, stack.depth);
  const int64_t most = operand.block_tiles * kTileRows, blocks = round_up(tokens, most) / most;
  const int64_t stripes = stack.stripes();
  float* words =
      static_cast<float*>(thread.scratch(lesser(tokens, most) * operand.stride * sizeof(float)));
  operand.words = words;
  int64_t loaded = -1;
  for (const int64_t item : Turns(heads * blocks * stripes, thread)) {
    const int64_t head = item / stripes / blocks, block = item / stripes % blocks;
    const int64_t first = tokens * block / blocks, at = first * heads + head;
    if (item / stripes != loaded) {
      loaded = item / stripes;
      operand.rows = tokens * (block + 1) / blocks - first;
      for (int64_t row = 0; row < operand.rows; ++row)
        operand.convert(words + row * operand.stride, args.x + (at + row * heads) * stack.depth,
                        head);
    }
    stack.multiply(args.out + at * stack.outputs, heads * stack.outputs, operand, head,
                   item % stripes);
  }
}

// A choice is one entry of `ids`. The experts' work has a row for each live choice, sorted by expert.
struct Choices {
  const int32_t* ids;  // [tokens, chosen]
  int64_t tokens, chosen, experts;

  int64_t live(const Thread& thread) const { return lesser(tokens, thread.live_rows) * chosen; }

  // Finds the row of each of the first `count` choices, and the row before which each expert ends.
  // Every thread of a call does so for itself, which costs less than waiting for one.
  __attribute__((noinline)) void sort(int32_t* rows, int32_t* ends, int64_t count) const {
    __builtin_memset(ends, 0, experts * sizeof *ends);
    for (int64_t choice = 0; choice < count; ++choice) ++ends[ids[choice]];
    for (int64_t expert = 0, start = 0; expert < experts; ++expert) {
      const int32_t size = ends[expert];
      ends[expert] = start;
      start += size;
    }
    for (int64_t choice = 0; choice < count; ++choice) rows[choice] = ends[ids[choice]]++;
  }
};

struct ExpertLinearArgs {
  Stack stack;
  Choices choices;
  float* out;      // [sorted choices, outputs]
  const float* x;  // [tokens, depth], or [sorted choices, activation.inputs() * depth]
  // The second product adds the first one's bias to its input, and applies the activation.
  int64_t is_second;
  Activation activation;
  const float* bias;  // [experts, activation.inputs() * depth], or null
};

// One thread's account of an `expert_linear`, in its scratch memory.
struct ExpertPlan {
  // Rows that pass over an expert together.
  struct Block {
    int32_t expert, first, rows;
  };

  float* words;  // This holds one block's operand.
  float* gated;  // This holds one operand row before it is converted.
  int32_t* tokens;  // Each sorted row has an entry.
  Block* blocks;
  int64_t block_count = 0;

  __attribute__((noinline)) ExpertPlan(const ExpertLinearArgs& args, int64_t stride, int64_t most,
                                       const Thread& thread) {
    const Choices& choices = args.choices;
    const int64_t count = choices.live(thread);
    const int64_t floats = lesser(count, most) * stride + args.stack.depth;
    words = static_cast<float*>(
        thread.scratch(4 * (floats + 2 * count + choices.experts) + count * sizeof(Block)));
    gated = words + floats - args.stack.depth;
    tokens = reinterpret_cast<int32_t*>(words + floats);
    int32_t *rows = tokens + count, *ends = rows + count;
    blocks = reinterpret_cast<Block*>(ends + choices.experts);

    choices.sort(rows, ends, count);
    for (int64_t choice = 0; choice < count; ++choice) tokens[rows[choice]] = choice / choices.chosen;
    for (int32_t expert = 0, first = 0; first < count; ++expert) {
      if (first == ends[expert]) continue;
      for (int32_t parts = round_up(ends[expert] - first, most) / most; parts > 0; --parts) {
        const int32_t size = (ends[expert] - first) / parts;
        blocks[block_count++] = {expert, first, size};
        first += size;
      }
    }
  }

  __attribute__((noinline)) const float* input(const ExpertLinearArgs& args, int64_t row,
                                               int64_t expert) const {
    const int64_t depth = args.stack.depth, width = args.activation.inputs() * depth;
    if (!args.is_second) return args.x + tokens[row] * depth;
    const float* bias = args.bias ? args.bias + expert * width : nullptr;
    args.activation.apply(gated, args.x + row * width, bias, depth);
    return gated;
  }
};

template <class Format>
void expert_linear(const ExpertLinearArgs& args, const Thread& thread) {
  const Stack& stack = args.stack;
  const int64_t stripes = stack.stripes();
  Operand<Format> operand(stack.packed, stack.outputs, stack.depth);
  const ExpertPlan plan(args, operand.stride, operand.block_tiles * kTileRows, thread);
  operand.words = plan.words;
  int64_t loaded = -1;
  for (const int64_t item : Turns(plan.block_count * stripes, thread)) {
    const ExpertPlan::Block& block = plan.blocks[item / stripes];
    if (item / stripes != loaded) {
      loaded = item / stripes;
      operand.rows = block.rows;
      for (int64_t row = 0; row < block.rows; ++row)
        operand.convert(plan.words + row * operand.stride,
                        plan.input(args, block.first + row, block.expert), block.expert);
    }
    stack.multiply(args.out + block.first * stack.outputs, stack.outputs, operand, block.expert,
                   item % stripes);
  }
}

struct SumExpertsArgs {
  Choices choices;
  float* out;            // [tokens, width]
  const float* outputs;  // [sorted choices, width]
  const float* weights;  // [tokens, chosen]
  int64_t width, adds;
  const float* bias;    // [experts, width], or null
  const float* scales;  // [experts], or null
};

__attribute__((noinline)) void sum_choices(const SumExpertsArgs& args, const int32_t* rows,
                                           int64_t token) {
  const int64_t chosen = args.choices.chosen, width = args.width;
  float* out = args.out + token * width;
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    Floats sum{};
    for (int64_t choice = token * chosen; choice < (token + 1) * chosen; ++choice) {
      const int64_t expert = args.choices.ids[choice];
      Floats output = load_some(args.outputs + rows[choice] * width + i, left);
      if (args.bias) output += load_some(args.bias + expert * width + i, left);
      const float weight = args.weights[choice] * (args.scales ? args.scales[expert] : 1);
      sum = multiply_add(splat(weight), output, sum);
    }
    store_some(out + i, args.adds ? load_some(out + i, left) + sum : sum, left);
  }
}

template <class>
void sum_experts(const SumExpertsArgs& args, const Thread& thread) {
  const int64_t count = args.choices.live(thread);
  auto* rows = static_cast<int32_t*>(thread.scratch(4 * (count + args.choices.experts)));
  args.choices.sort(rows, rows + count, count);
  for (const int64_t token : row_turns(args.choices.tokens, thread)) sum_choices(args, rows, token);
}

}  // namespace
}  // namespace kvbaton
