// Attention takes the softmax of each chunk of keys on its own, and merges the results.
#pragma once

#include <cmath>

#include "values.h"

// A softmax over some keys: the sum of weight * value, the largest score, and the sum of the weights.
class SoftmaxState {
 public:
  SoftmaxState(float* data, Size width) : data_(data), width_(width) {}
  static Size floats(Size width) { return width + 2; }

  void start(const float* sink) const {
    std::fill_n(data_, width_, 0.f);
    max() = sink ? *sink : -INFINITY, total() = sink ? 1 : 0;
  }

  void assign(const float* sums, float other_max, float other_total) const {
    std::copy_n(sums, width_, data_);
    max() = other_max, total() = other_total;
  }

  void merge(const float* sums, float other_max, float other_total) const {
    const float largest = std::max(max(), other_max);
    const Vector factors = vector_exp(Vector{max() - largest, other_max - largest});
    for (Size k = 0; k < width_; k += LANES) {
      const Vector earlier = load(data_ + k, width_ - k) * factors[0];
      store(data_ + k, multiply_add(load(sums + k, width_ - k), splat(factors[1]), earlier), width_ - k);
    }
    max() = largest, total() = total() * factors[0] + other_total * factors[1];
  }

  void merge(const SoftmaxState& other) const { merge(other.data_, other.max(), other.total()); }

  void write(Values out) const {
    const float inverse = 1 / total();
    for (Size k = 0; k < width_; k += LANES) out.store(k, width_, load(data_ + k, width_ - k) * inverse);
  }

  float logsumexp() const { return max() + std::log(total()); }

 private:
  float& max() const { return data_[width_]; }
  float& total() const { return data_[width_ + 1]; }

  float* data_;
  Size width_;
};
