// The kernel that chooses each token's experts.
#pragma once

#include "turns.h"

namespace kvbaton {
namespace {

struct RouteArgs {
  int32_t* ids;         // [tokens, chosen]
  float* weights;       // [tokens, chosen]
  const float* logits;  // [tokens, experts]
  const float* bias;    // [experts], or null
  int64_t tokens, experts, chosen, groups, kept_groups, normalises;
  double scale;
};

// The lowest rank of anything that can still be taken. Below it is only what was taken already.
constexpr float kLowestRank = -__FLT_MAX__;

// NaN ranks first, as in torch, so that it reaches the weights and is noticed.
KVBATON_INLINE Floats as_rank(Floats value) {
  return value != value ? splat(kInfinity) : greater(value, splat(kLowestRank));
}

// Removes the first of the highest ranks, and returns its index.
__attribute__((noinline)) int32_t take_best(float* ranks, int64_t count) {
  Floats best = splat(-kInfinity);
  Ints places{};
  for (int32_t i = 0; i < count; i += kLanes) {
    const Floats rank = load_some(ranks + i, count - i, -kInfinity);
    places = rank > best ? lane_numbers() + i : places;
    best = greater(rank, best);
  }
  const Floats earliness = -__builtin_convertvector(places, Floats);
  const int32_t place = -max_lane(best == max_lane(best) ? earliness : splat(-kInfinity));
  ranks[place] = -kInfinity;
  return place;
}

// `scores` and `ranks` have room for whole vectors.
inline void score_experts(const RouteArgs& args, const float* logits, float* scores, float* ranks) {
  const int64_t experts = args.experts;
  if (args.bias) {
    for (int64_t i = 0; i < experts; i += kLanes) {
      const Floats score = sigmoid(load_some(logits + i, experts - i));
      store(scores + i, score);
      store(ranks + i, as_rank(score + load_some(args.bias + i, experts - i)));
    }
    return;
  }
  Floats tops = splat(-kInfinity), totals{};
  for (int64_t i = 0; i < experts; i += kLanes) {
    const Floats logit = load_some(logits + i, experts - i, -kInfinity);
    store(scores + i, logit);
    tops = greater(logit, tops);
  }
  const float top = max_lane(tops);
  for (int64_t i = 0; i < experts; i += kLanes) {
    const Floats weight = exponential(load<Floats>(scores + i) - top);
    store(scores + i, weight);
    totals += weight;
  }
  const float total = sum_lanes(totals);
  for (int64_t i = 0; i < experts; i += kLanes) {
    const Floats score = load<Floats>(scores + i) / total;
    store(scores + i, score);
    store(ranks + i, as_rank(score));
  }
}

inline void drop_groups(const RouteArgs& args, float* ranks, float* group_ranks) {
  const int64_t size = args.experts / args.groups;
  for (int64_t group = 0; group < args.groups; ++group) {
    float best = kLowestRank, second = kLowestRank;
    for (int64_t i = group * size; i < (group + 1) * size; ++i) {
      const float loser = ranks[i] < best ? ranks[i] : best;
      best = ranks[i] > best ? ranks[i] : best;
      second = loser > second ? loser : second;
    }
    group_ranks[group] = as_rank(splat(best + second))[0];
  }
  for (int64_t kept = 0; kept < args.kept_groups; ++kept) take_best(group_ranks, args.groups);
  for (int64_t group = 0; group < args.groups; ++group)
    if (group_ranks[group] != -kInfinity)
      for (int64_t i = group * size; i < (group + 1) * size; ++i) ranks[i] = kLowestRank;
}

__attribute__((noinline)) void route_token(const RouteArgs& args, int64_t token,
                                           const Thread& thread) {
  const int64_t room = round_up(args.experts, kLanes);
  float* scores = static_cast<float*>(thread.scratch((2 * room + args.groups) * sizeof(float)));
  float* ranks = scores + room;
  score_experts(args, args.logits + token * args.experts, scores, ranks);
  if (args.kept_groups < args.groups) drop_groups(args, ranks, ranks + room);
  int32_t* ids = args.ids + token * args.chosen;
  float total = 0;
  for (int64_t i = 0; i < args.chosen; ++i) {
    ids[i] = take_best(ranks, args.experts);
    total += scores[ids[i]];
  }
  const float divisor = args.normalises ? total + 1e-20f : 1;
  for (int64_t i = 0; i < args.chosen; ++i)
    args.weights[token * args.chosen + i] = scores[ids[i]] / divisor * float(args.scale);
}

template <class>
void route(const RouteArgs& args, const Thread& thread) {
  for (const int64_t token : row_turns(args.tokens, thread)) route_token(args, token, thread);
}

}  // namespace
}  // namespace kvbaton
