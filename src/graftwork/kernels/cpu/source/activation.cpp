// Activations that are built on the sigmoid. All arithmetic is in fp32.

#include "team.h"
#include "values.h"

struct SigmoidJob {
  Values x, out;
  Size count;
};

KERNEL apply_sigmoid(const SigmoidJob& job, Team& team) {
  team.for_each_row(ceil_div(job.count, LANES), [&](Size vector) {
    job.out.store(vector * LANES, job.count, sigmoid(job.x.load(vector * LANES, job.count)));
  });
}

// out = g * sigmoid(linear * g + cubic * g^3) * (u + up_offset) * the row's scale, where g is `gate` clamped from above
// to `limit`, and u is `up` clamped from both sides. SwiGLU, GELU's tanh form and clamped SwiGLU are cases of it.
struct GatedJob {
  Values gate, up;
  Size stride;  // of their rows, and of their gradients'
  double linear, cubic, limit, up_offset;
  const float* scales;  // may be null
  const Size* order;    // which of `scales` each row takes
  Values out;           // in the backward pass, its gradient
  Size rows, width;
  Values d_gate, d_up;
  float* d_scales;

  INLINE float scale(Size row) const { return scales ? scales[order[row]] : 1; }
};

namespace {

struct Gating {
  const float linear, cubic, limit, up_offset;

  explicit Gating(const GatedJob& job)
      : linear(job.linear), cubic(job.cubic), limit(job.limit), up_offset(job.up_offset) {}

  INLINE Vector clamp_gate(Vector gate) const { return gate > limit ? splat(limit) : gate; }
  INLINE Vector shift_up(Vector up) const { return (up < -limit ? splat(-limit) : clamp_gate(up)) + up_offset; }
  INLINE Vector openness(Vector g) const { return sigmoid(g * multiply_add(g * cubic, g, splat(linear))); }
};

}  // namespace

KERNEL gated_activation(const GatedJob& job, Team& team) {
  const Gating gating(job);
  const Size width = job.width;
  team.for_each_row(job.rows, [&](Size row) {
    const Values gate = job.gate + row * job.stride, up = job.up + row * job.stride, out = job.out + row * width;
    const float scale = job.scale(row);
    for (Size k = 0; k < width; k += LANES) {
      const Vector g = gating.clamp_gate(gate.load(k, width));
      out.store(k, width, g * gating.openness(g) * gating.shift_up(up.load(k, width)) * scale);
    }
  });
}

KERNEL gated_activation_backward(const GatedJob& job, Team& team) {
  const Gating gating(job);
  const Size width = job.width;
  team.for_each_row(job.rows, [&](Size row) {
    const Values gate = job.gate + row * job.stride, up = job.up + row * job.stride, d_out = job.out + row * width;
    const Values d_gate = job.d_gate + row * job.stride, d_up = job.d_up + row * job.stride;
    const float scale = job.scale(row), limit = gating.limit;
    Vector d_scale{};
    for (Size k = 0; k < width; k += LANES) {
      const Vector raw_gate = gate.load(k, width), raw_up = up.load(k, width), d = d_out.load(k, width);
      const Vector g = gating.clamp_gate(raw_gate), u = gating.shift_up(raw_up);
      const Vector open = gating.openness(g), activated = g * open;
      const Vector steepness = multiply_add(g * (3 * gating.cubic), g, splat(gating.linear));
      const Vector slope = multiply_add(activated * (1.f - open), steepness, open);
      d_scale = multiply_add(d * activated, u, d_scale);
      d_up.store(k, width, (raw_up > limit) | (raw_up < -limit) ? Vector{} : d * scale * activated);
      d_gate.store(k, width, raw_gate > limit ? Vector{} : d * scale * u * slope);
    }
    if (job.d_scales) job.d_scales[job.order[row]] = sum(d_scale);
  });
}
