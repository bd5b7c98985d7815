// Kernels that work on one row at a time. Rows are contiguous, and all arithmetic is in fp32.

#include <cmath>

#include "team.h"
#include "values.h"

// out = x + scale * update. Either input may be left out, which gives a cast or zeros.
struct AddJob {
  Values out, x, update;
  double scale;
  Size rows, width;
};

KERNEL add(const AddJob& job, Team& team) {
  const Range rows = team.share(job.rows);
  for (Size at = rows.first * job.width, end = rows.last * job.width; at < end; at += LANES) {
    const Vector x = job.x ? job.x.load(at, end) : Vector{};
    job.out.store(at, end, job.update ? multiply_add(job.update.load(at, end), splat(job.scale), x) : x);
  }
}

// y = x * inverse_rms * (weight + weight_offset). In the backward pass, y is the gradient of that.
struct RmsNormJob {
  Values x, weight, y;
  float* inverse_rms;
  double eps, weight_offset;
  Size rows, width;
  Values dx;

  INLINE Vector scales(Size k) const { return weight.load(k, width) + float(weight_offset); }
};

KERNEL rms_norm(const RmsNormJob& job, Team& team) {
  const Size width = job.width;
  team.for_each_row(job.rows, [&](Size row) {
    const Values x = job.x + row * width, y = job.y + row * width;
    Vector squares{};
    for (Size k = 0; k < width; k += LANES) squares = multiply_add(x.load(k, width), x.load(k, width), squares);
    const float inverse = job.inverse_rms[row] = 1 / std::sqrt(sum(squares) / width + float(job.eps));
    for (Size k = 0; k < width; k += LANES) y.store(k, width, x.load(k, width) * inverse * job.scales(k));
  });
}

KERNEL rms_norm_backward(const RmsNormJob& job, Team& team) {
  const Size width = job.width;
  team.for_each_row(job.rows, [&](Size row) {
    const Values x = job.x + row * width, dy = job.y + row * width, dx = job.dx + row * width;
    Vector dot{};
    for (Size k = 0; k < width; k += LANES)
      dot = multiply_add(dy.load(k, width) * job.scales(k), x.load(k, width), dot);
    const float inverse = job.inverse_rms[row], along_x = sum(dot) * inverse * inverse / width;
    for (Size k = 0; k < width; k += LANES)
      dx.store(k, width, (dy.load(k, width) * job.scales(k) - x.load(k, width) * along_x) * inverse);
  });
}

struct CosAndSinJob {
  const float* angles;
  double magnitude;
  Values cos, sin;
  Size count;
};

KERNEL cos_and_sin(const CosAndSinJob& job, Team& team) {
  team.for_each_row(ceil_div(job.count, LANES), [&](Size vector) {
    const Size at = vector * LANES;
    Vector cos = load(job.angles + at, job.count - at), sin = cos;
    for (int lane = 0; lane < LANES; lane++) cos[lane] = std::cos(cos[lane]), sin[lane] = std::sin(sin[lane]);
    job.cos.store(at, job.count, cos * float(job.magnitude));
    job.sin.store(at, job.count, sin * float(job.magnitude));
  });
}

// x is [tokens, heads, 2 * half], and cos and sin are [tokens, half]. A `direction` of -1 gives the inverse rotation.
struct RotaryJob {
  Values x, cos, sin, y;
  Size tokens, heads, half, direction;
};

KERNEL apply_rotary(const RotaryJob& job, Team& team) {
  const Size half = job.half;
  team.for_each_row(job.tokens, [&](Size token) {
    for (Size k = 0; k < half; k += LANES) {
      const Vector cos = (job.cos + token * half).load(k, half);
      const Vector sin = (job.sin + token * half).load(k, half) * float(job.direction);
      for (Size head = token * job.heads; head < (token + 1) * job.heads; head++) {
        const Values x = job.x + head * 2 * half, y = job.y + head * 2 * half;
        const Vector first = x.load(k, half), second = (x + half).load(k, half);
        y.store(k, half, multiply_add(first, cos, -second * sin));
        (y + half).store(k, half, multiply_add(second, cos, first * sin));
      }
    }
  });
}
