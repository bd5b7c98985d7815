// The gated delta rule, token by token, and the short convolution before it. All arithmetic is in fp32.
// A token takes the same steps in training, in a prefill and in decoding, so it gets the same bits.

#include "team.h"
#include "values.h"

// For each token and head: S = decay * S; S += beta * k (v - S'k)'; out = S'q. All sequences have `length` tokens.
struct DeltaRuleJob {
  Values q, k;                    // [tokens, heads, key_dim]
  Values v, out;                  // [tokens, heads, value_dim]
  const float *log_decay, *beta;  // [tokens, heads, decays] and [tokens, heads]
  const float* initial_states;    // [sequences, heads, key_dim, value_dim]
  float* final_states;            // may be the same memory
  Size sequences, length, heads, key_dim, value_dim;
  Size decays;  // key_dim, or 1 for one decay per head
  double min_log_decay;
};

namespace {

// The columns of a state are independent. A task takes this many vectors of them, which then stay in the L1 cache.
constexpr int BLOCK_VECTORS = 4;

thread_local Scratch scratch;

// Writes the decay of each key channel of one token and head.
INLINE void write_decays(const DeltaRuleJob& job, Size row, float* decays) {
  const auto decay_of = [&](Vector log_decay) { return vector_exp(maximum(splat(job.min_log_decay), log_decay)); };
  const float* log_decay = job.log_decay + row * job.decays;
  const Vector of_head = decay_of(splat(log_decay[0]));
  for (Size i = 0; i < job.key_dim; i += LANES)
    store(decays + i, job.decays == 1 ? of_head : decay_of(load(log_decay + i, job.key_dim - i)));
}

template <int Vectors>
void advance_block(const DeltaRuleJob& job, Size sequence, Size head, Size first_column) {
  const Size keys = job.key_dim, padded = round_up(keys, LANES), columns = job.value_dim - first_column;
  float* const q = scratch.floats(3 * padded + keys * Vectors * LANES);
  float *const k = q + padded, *const decays = k + padded, *const state = decays + padded;
  const auto in_block = [&](Size i, int j) { return state + (i * Vectors + j) * LANES; };
  const auto in_states = [&](Size i, int j) {
    return ((sequence * job.heads + head) * keys + i) * job.value_dim + first_column + j * LANES;
  };

  for (Size i = 0; i < keys; i++)
    for (int j = 0; j < Vectors; j++)
      store(in_block(i, j), load(job.initial_states + in_states(i, j), columns - j * LANES));

  for (Size token = sequence * job.length; token < (sequence + 1) * job.length; token++) {
    const Size row = token * job.heads + head;
    const Values v = job.v + (row * job.value_dim + first_column), out = job.out + (row * job.value_dim + first_column);
    write_padded(q, job.q + row * keys, keys);
    write_padded(k, job.k + row * keys, keys);
    write_decays(job, row, decays);

    Vector predicted[Vectors] = {}, correction[Vectors], output[Vectors] = {};
    for (Size i = 0; i < keys; i++) {
      const Vector decayed_key = splat(k[i] * decays[i]);
      UNROLLED for (int j = 0; j < Vectors; j++) predicted[j] =
          multiply_add(decayed_key, load(in_block(i, j)), predicted[j]);
    }
    UNROLLED for (int j = 0; j < Vectors; j++) correction[j] =
        (v.load(j * LANES, columns) - predicted[j]) * job.beta[row];
    for (Size i = 0; i < keys; i++) {
      const Vector query = splat(q[i]), key = splat(k[i]), decay = splat(decays[i]);
      UNROLLED for (int j = 0; j < Vectors; j++) {
        const Vector updated = multiply_add(key, correction[j], load(in_block(i, j)) * decay);
        store(in_block(i, j), updated);
        output[j] = multiply_add(query, updated, output[j]);
      }
    }
    UNROLLED for (int j = 0; j < Vectors; j++) out.store(j * LANES, columns, output[j]);
  }

  for (Size i = 0; i < keys; i++)
    for (int j = 0; j < Vectors; j++)
      store(job.final_states + in_states(i, j), load(in_block(i, j)), columns - j * LANES);
}

}  // namespace

KERNEL delta_rule(const DeltaRuleJob& job, Team& team) {
  const Size vectors = ceil_div(job.value_dim, LANES), blocks = ceil_div(vectors, BLOCK_VECTORS);
  team.for_each_row(job.sequences * job.heads * blocks, [&](Size task) {
    const Size state = task / blocks, first = task % blocks * BLOCK_VECTORS;
    with_constant<BLOCK_VECTORS>(vectors - first, [&](auto count) {
      advance_block<decltype(count)::value>(job, state / job.heads, state % job.heads, first * LANES);
    });
  });
}

// A depthwise convolution: out[t] is the sum over s of windows[t + s] * taps[s].
struct ConvolveJob {
  Values windows;     // [sequences, length + kernel_size - 1, channels]
  const float* taps;  // [kernel_size, channels]
  float* out;         // [sequences, length, channels]
  Size sequences, length, kernel_size, channels;
};

KERNEL convolve(const ConvolveJob& job, Team& team) {
  const Size channels = job.channels;
  team.for_each_row(job.sequences * job.length, [&](Size row) {
    const Values window = job.windows + (row + row / job.length * (job.kernel_size - 1)) * channels;
    for (Size c = 0; c < channels; c += LANES) {
      Vector total{};
      for (Size shift = 0; shift < job.kernel_size; shift++) {
        const Vector tap = load(job.taps + shift * channels + c, channels - c);
        total = multiply_add((window + shift * channels).load(c, channels), tap, total);
      }
      store(job.out + row * channels + c, total, channels - c);
    }
  });
}
