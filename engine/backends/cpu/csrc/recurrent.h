// Kernels that carry a state through each row's tokens: the short convolution, and the scan.
//
// Both take one token at a time, and keep nothing between tokens but the float32 state itself. So
// the chunking of a prompt never changes a result.
#pragma once

#include "tile.h"
#include "turns.h"

namespace kvbaton {
namespace {

struct StateRows {
  const int32_t* query_starts;  // [count + 1]
  const int32_t* lengths;       // [count]
  const int32_t* states;        // [count]
  const int32_t* first_states;  // [count], or null
  const int32_t* saved_states;  // [tokens], or null
  int64_t count;

  int64_t live(const Thread& thread) const { return lesser(count, thread.live_rows); }
  int64_t tokens(int64_t row) const { return query_starts[row + 1] - query_starts[row]; }
  bool is_fresh(int64_t row) const { return lengths[row] == tokens(row); }
  int64_t saved(int64_t token) const { return saved_states ? saved_states[token] : 0; }

  // Gives a part of the row's own state what the row starts from. A state has `pitch` floats.
  void start(int64_t row, float* part, int64_t floats, int64_t pitch) const {
    if (is_fresh(row)) __builtin_memset(part, 0, floats * sizeof(float));
    else if (first_states && first_states[row] != states[row])
      __builtin_memcpy(part, part + (first_states[row] - states[row]) * pitch, floats * sizeof(float));
  }

  // Rows of a prefill differ in length, so a long run of their items could hold most of the work.
  Turns turns(int64_t items_per_row, const Thread& thread) const {
    const int64_t rows = live(thread);
    return Turns(rows * items_per_row, thread, query_starts[rows] > rows ? 1 : INT64_MAX);
  }
};

struct ConvolveArgs {
  StateRows rows;
  float* out;         // [tokens, channels]
  const float* x;     // [tokens, channels]
  const float* taps;  // [tap_count, channels]
  const float* bias;  // [channels], or null
  float* inputs;      // [states, tap_count - 1, channels]
  int64_t tap_count, channels, has_silu;
};

// The channels that a thread takes at a time. Their taps and inputs stay in the L1 cache.
constexpr int64_t kChannelRun = 512;

__attribute__((noinline)) void convolve_channels(const ConvolveArgs args, int64_t row, int64_t first) {
  const int64_t channels = args.channels, kept = args.tap_count - 1;
  const int64_t end = lesser(first + kChannelRun, channels);
  float* inputs = args.inputs + args.rows.states[row] * kept * channels;
  for (int64_t tap = 0; tap < kept; ++tap)
    args.rows.start(row, inputs + tap * channels + first, end - first, kept * channels);
  for (int64_t token = args.rows.query_starts[row]; token < args.rows.query_starts[row + 1]; ++token) {
    for (int64_t at = first; at < end; at += kLanes) {
      Floats input = load<Floats>(args.x + token * channels + at);
      Floats sum = args.bias ? load<Floats>(args.bias + at) : Floats{};
      for (int64_t tap = kept; tap > 0; --tap) {
        sum = multiply_add(input, load<Floats>(args.taps + tap * channels + at), sum);
        float* slot = inputs + (tap - 1) * channels + at;
        const Floats older = load<Floats>(slot);
        store(slot, input);
        input = older;
      }
      sum = multiply_add(input, load<Floats>(args.taps + at), sum);
      store(args.out + token * channels + at, args.has_silu ? silu(sum) : sum);
    }
    if (const int64_t saved = args.rows.saved(token))
      for (int64_t tap = 0; tap < kept; ++tap)
        __builtin_memcpy(args.inputs + (saved * kept + tap) * channels + first,
                         inputs + tap * channels + first, (end - first) * sizeof(float));
  }
}

template <class>
void convolve(const ConvolveArgs& args, const Thread& thread) {
  const int64_t runs = round_up(args.channels, kChannelRun) / kChannelRun;
  for (const int64_t item : args.rows.turns(runs, thread))
    convolve_channels(args, item / runs, item % runs * kChannelRun);
}

struct ScanArgs {
  StateRows rows;
  float* out;          // [tokens, heads, value_size]
  const float* x;      // [tokens, groups, 2 * key_size + heads / groups * value_size]
  const float* gates;  // [tokens, gate_width]
  const float* rates;  // [heads]
  const float* step_biases;
  const float* skips;  // It is null under the delta rule.
  float* memories;     // [states, heads, key_size, value_size]
  int64_t groups, heads, key_size, value_size, gate_width;
  double least_step, greatest_step;
};

// What one token does to one head, with the norms of its query q and key k folded in:
//
//   M = decay * M + outer(k, write * (v - recall * k @ M));  out = read * q @ M + skip * v
struct Factors {
  float decay, write, recall, read;
  float* saved = nullptr;  // Unless it is null, it gets a copy of M.
};

inline float inverse_length(const float* x, int64_t size) {
  Floats squares{};
  for (int64_t i = 0; i < size; i += kLanes)
    squares = multiply_add(load<Floats>(x + i), load<Floats>(x + i), squares);
  return 1 / __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
}

inline Factors token_factors(const ScanArgs& args, int64_t token, int64_t head, const float* query) {
  const float* gates = args.gates + token * args.gate_width;
  // Steps are often tiny, and `logarithm` of 1 plus one would lose their digits.
  float step = gates[head] + args.step_biases[head];
  if (step < 20) step = __builtin_log1pf(__builtin_expf(step));
  if (step < args.least_step) step = args.least_step;
  if (step > args.greatest_step) step = args.greatest_step;
  const float decay = exponential(splat(-args.rates[head] * step))[0];
  if (args.skips) return {decay, step, 0, 1};
  const int64_t size = args.key_size;
  const float key_scale = inverse_length(query + size, size);
  return {decay, sigmoid(splat(gates[args.heads + head]))[0] * key_scale, decay * key_scale,
          inverse_length(query, size) / __builtin_sqrtf(size)};
}

// One row's tokens for one head. The pointers are to the first token's.
struct HeadScan {
  const float *query, *value, *skip;
  const Factors* factors;
  float *out, *memory;
  float* spare;  // It can hold one strip.
  int64_t tokens, x_stride, out_stride, key_size, value_size;
};

// A memory's columns never meet, so a strip of them goes through all the tokens by itself. Between
// the first and the last it lies in `spare`, where it is contiguous and so fits the L1 cache.
template <int Vectors>
__attribute__((noinline)) void scan_strip(const HeadScan scan, int64_t column) {
  constexpr int kWidth = Vectors * kLanes;
  const int64_t size = scan.key_size;
  const float* from = scan.memory + column;
  int64_t from_pitch = scan.value_size;
  // A decode step waits for memory: the strips of a head share the fetching of the next head.
  const float* ahead = scan.memory + size * (scan.value_size + column);
  for (int64_t token = 0; token < scan.tokens; ++token) {
    const bool is_last = token + 1 == scan.tokens;
    float* to = is_last ? scan.memory + column : scan.spare;
    const int64_t to_pitch = is_last ? scan.value_size : kWidth;
    const float *query = scan.query + token * scan.x_stride, *key = query + size;
    const float* value = scan.value + token * scan.x_stride + column;
    const Factors factors = scan.factors[token];
    if (!is_last) {  // Tokens lie too far apart for the CPU to see them coming.
      for (int64_t k = 0; k < 2 * size; k += 16) __builtin_prefetch(query + scan.x_stride + k);
      for (int at = 0; at < kWidth; at += 16) __builtin_prefetch(value + scan.x_stride + at);
    }

    Tile<1, Vectors> even, odd, seen;  // There are two sums, so that neither waits for itself.
    for (int64_t k = 0; !scan.skip && k < size; k += 2) {
      const float* row = from + k * from_pitch;
      even.add(key + k, 0, [&](int v) { return load<Floats>(row + v * kLanes); });
      odd.add(key + k + 1, 0, [&](int v) { return load<Floats>(row + from_pitch + v * kLanes); });
    }
    Floats changes[Vectors];
    even.each([&](int, int at, Floats sum) {
      const Floats recalled = (sum + odd.sums[0][at / kLanes]) * factors.recall;
      changes[at / kLanes] = (load<Floats>(value + at) - recalled) * factors.write;
    });

    for (int64_t k = 0; k < size; ++k) {
      if (is_last)
        for (int at = 0; at < kWidth; at += 16) __builtin_prefetch(ahead + k * kWidth + at, 0, 2);
      const Floats factor = splat(key[k]);
      seen.add(query + k, 0, [&](int v) {
        const Floats kept = load<Floats>(from + k * from_pitch + v * kLanes) * factors.decay;
        const Floats updated = multiply_add(factor, changes[v], kept);
        store(to + k * to_pitch + v * kLanes, updated);
        return updated;
      });
    }
    seen.each([&](int, int at, Floats sum) {
      store(scan.out + token * scan.out_stride + column + at,
            scan.skip ? sum + load<Floats>(value + at) * *scan.skip : sum * factors.read);
    });
    for (int64_t k = 0; factors.saved && k < size; ++k)
      __builtin_memcpy(factors.saved + k * scan.value_size + column, to + k * to_pitch,
                       kWidth * sizeof(float));
    from = to;
    from_pitch = to_pitch;
  }
}

__attribute__((noinline)) void scan_head(const ScanArgs& args, int64_t row, int64_t head,
                                         const Thread& thread) {
  constexpr int kStrip = 4 * kLanes;
  const int64_t keys = args.key_size, values = args.value_size, shared = args.heads / args.groups;
  const int64_t first = args.rows.query_starts[row], tokens = args.rows.tokens(row);
  const int64_t group_width = 2 * keys + shared * values, x_stride = args.groups * group_width;
  const float* query = args.x + first * x_stride + head / shared * group_width;
  auto* spare = static_cast<float*>(
      thread.scratch(keys * kStrip * sizeof(float) + tokens * sizeof(Factors)));
  auto* factors = reinterpret_cast<Factors*>(spare + keys * kStrip);
  const auto memory_in = [&](int64_t state) {
    return args.memories + (state * args.heads + head) * keys * values;
  };
  for (int64_t token = 0; token < tokens; ++token) {
    factors[token] = token_factors(args, first + token, head, query + token * x_stride);
    if (const int64_t saved = args.rows.saved(first + token)) factors[token].saved = memory_in(saved);
  }

  float* memory = memory_in(args.rows.states[row]);
  args.rows.start(row, memory, keys * values, args.heads * keys * values);
  const float* value = query + 2 * keys + head % shared * values;
  const float* skip = args.skips ? args.skips + head : nullptr;
  float* out = args.out + (first * args.heads + head) * values;
  const HeadScan scan{query, value,  skip,     factors,             out,  memory,
                      spare, tokens, x_stride, args.heads * values, keys, values};
  int64_t column = 0;
  for (; column + kStrip <= values; column += kStrip) scan_strip<kStrip / kLanes>(scan, column);
  for (; column < values; column += 16) scan_strip<16 / kLanes>(scan, column);
}

template <class>
void scan(const ScanArgs& args, const Thread& thread) {
  for (const int64_t item : args.rows.turns(args.heads, thread))
    scan_head(args, item / args.heads, item % args.heads, thread);
}

}  // namespace
}  // namespace kvbaton
