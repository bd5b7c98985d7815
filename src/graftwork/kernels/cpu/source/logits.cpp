// The softmax over a vocabulary: the trainer's log-probabilities, and the sampler's draw. Both take the same sum, so
// they agree bit for bit. A row of logits is read from memory once, and all further work on it stays in cache.

#include <cmath>
#include <vector>

#include "team.h"
#include "values.h"

namespace {

class Softmax {
 public:
  // Reads a row, and finds its largest logit.
  void read(Values logits, Size width) {
    width_ = width;
    const Size blocks = ceil_div(width, BLOCK);
    logits_ = memory_.floats(2 * blocks * (BLOCK + 1));
    weights_ = logits_ + blocks * BLOCK, block_maxima_ = weights_ + blocks * BLOCK,
    block_sums_ = block_maxima_ + blocks;
    max_ = -INFINITY;
    for (Size block = 0; block < blocks; block++) {
      Vector maxima = splat(-INFINITY);
      for (Size k = block * BLOCK; k < (block + 1) * BLOCK; k += LANES) {
        Vector values = k < width ? logits.load(k, width) : Vector{};
        if (k + LANES > width) values = first_lanes(width - k) ? values : splat(-INFINITY);
        store(logits_ + k, values);
        maxima = values == values ? maximum(values, maxima) : splat(INFINITY);  // a NaN must spoil any filtered sum too
      }
      max_ = std::max(max_, block_maxima_[block] = horizontal_max(maxima));
    }
  }

  // Sums exp(logit - max) over the logits that are not below `threshold`.
  void weigh(float threshold = -INFINITY) {
    total_ = weighted_logits_ = 0;
    for (Size block = 0; block < blocks(); block++) {
      block_sums_[block] = 0;
      if (block_maxima_[block] < threshold) continue;
      Vector part{}, weighted{};
      for (Size k = block * BLOCK; k < (block + 1) * BLOCK; k += LANES) {
        const Vector logits = load(logits_ + k), shifted = logits - max_;
        const Vector weights = logits < threshold ? Vector{} : vector_exp(shifted);
        store(weights_ + k, weights);
        part += weights;
        weighted = weights > 0 ? multiply_add(weights, shifted, weighted) : weighted;
      }
      total_ += block_sums_[block] = sum(part);
      weighted_logits_ += sum(weighted);
    }
  }

  // The smallest logit that top-k and then top-p keep.
  float threshold(Size top_k, double top_p) {
    const bool limits_count = 0 < top_k && top_k < width_;
    if (max_ == INFINITY) return max_;
    if (limits_count) {
      collect(lower_bound_of_top(top_k));
      std::nth_element(candidates_.begin(), candidates_.begin() + top_k - 1, candidates_.end(), is_better);
      candidates_.resize(top_k);
      if (top_p >= 1) return candidates_.back().logit;
      return nucleus_threshold(top_p * mass(candidates_.begin(), candidates_.end()));
    }
    weigh();
    // All tokens below this logit together have less than half of the mass that top-p leaves out.
    collect(std::min<float>(max_, max_ + std::log((1 - top_p) * total_ / (2 * width_))));
    return nucleus_threshold(top_p * total_);
  }

  Size most_likely() const {
    const Size block = std::find(block_maxima_, block_maxima_ + blocks() - 1, max_) - block_maxima_;
    return std::find(logits_ + block * BLOCK, logits_ + width_ - 1, max_) - logits_;
  }

  // Inverts the distribution function. Rounding may leave the target past the end, which gives the last likely token.
  Size draw(double uniform) const {
    double target = uniform * total_;
    const Size first = search(block_sums_, blocks(), target) * BLOCK;
    return first + search(weights_ + first, std::min(BLOCK, width_ - first), target);
  }

  float max() const { return max_; }
  float log_total() const { return std::log(total_); }
  float logprob(Size token) const { return logits_[token] - max_ - log_total(); }
  float negative_entropy() const { return weighted_logits_ / total_ - std::log(total_); }

  void write_probabilities(Values out) const {
    const float inverse = 1 / total_;
    for (Size k = 0; k < width_; k += LANES) out.store(k, width_, load(weights_ + k) * inverse);
  }

 private:
  static constexpr Size BLOCK = 256;

  struct Candidate {
    float logit, weight;
  };
  using Position = std::vector<Candidate>::iterator;
  static constexpr auto is_better = [](Candidate a, Candidate b) { return a.logit > b.logit; };

  Size blocks() const { return ceil_div(width_, BLOCK); }

  static double mass(Position first, Position last) {
    double total = 0;
    for (; first < last; ++first) total += first->weight;
    return total;
  }

  // Returns the index at which the running sum passes `target`, and leaves in `target` how far into that entry it lies.
  static Size search(const float* weights, Size count, double& target) {
    Size found = 0;
    for (Size index = 0; index < count; index++) {
      if (!(weights[index] > 0)) continue;
      found = index;
      if (target < weights[index]) return found;
      target -= weights[index];
    }
    target = INFINITY;
    return found;
  }

  // At least `count` logits reach the value that so many blocks' maxima reach.
  float lower_bound_of_top(Size count) {
    if (count > blocks()) return -INFINITY;
    sorted_maxima_.assign(block_maxima_, block_maxima_ + blocks());
    std::nth_element(sorted_maxima_.begin(), sorted_maxima_.end() - count, sorted_maxima_.end());
    return sorted_maxima_.end()[-count];
  }

  void collect(float lowest) {
    candidates_.clear();
    for (Size block = 0; block < blocks(); block++)
      for (Size k = block * BLOCK; block_maxima_[block] >= lowest && k < std::min((block + 1) * BLOCK, width_);
           k += LANES) {
        if (horizontal_max(load(logits_ + k)) < lowest) continue;
        const Vector weights = vector_exp(load(logits_ + k) - max_);
        for (Size lane = 0; lane < std::min<Size>(LANES, width_ - k); lane++)
          if (logits_[k + lane] >= lowest) candidates_.push_back({logits_[k + lane], weights[lane]});
      }
  }

  // The logit at which the candidates, from the best on, reach `needed`. Halving their range takes linear time.
  float nucleus_threshold(double needed) {
    Position first = candidates_.begin(), last = candidates_.end();
    while (last - first > 1) {
      const Position middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, is_better);
      const double better = mass(first, middle);
      if (better >= needed)
        last = middle;
      else
        first = middle, needed -= better;
    }
    return first->logit;
  }

  Scratch memory_;
  float *logits_, *weights_, *block_maxima_, *block_sums_, max_;
  Size width_;
  double total_, weighted_logits_;
  std::vector<Candidate> candidates_;
  std::vector<float> sorted_maxima_;
};

thread_local Softmax reused_softmax;

}  // namespace

// With `with_gradient`, the logits are replaced by softmax(logits) - one_hot(target).
struct TargetLogprobsJob {
  Values logits;
  const Size* targets;
  float* logprobs;
  Size rows, width, with_gradient;
};

KERNEL target_logprobs(const TargetLogprobsJob& job, Team& team) {
  Softmax& softmax = reused_softmax;
  team.for_each_row(job.rows, [&](Size row) {
    const Values logits = job.logits + row * job.width;
    const Size target = job.targets[row];
    softmax.read(logits, job.width);
    softmax.weigh();
    job.logprobs[row] = softmax.logprob(target);
    if (!job.with_gradient) return;
    softmax.write_probabilities(logits);
    logits.store(target, target + 1, splat(std::expm1(job.logprobs[row])));  // accurate when the probability is near 1
  });
}

struct DrawJob {
  Values logits;
  Size stride, rows, width, top_k;
  double top_p;
  const double* uniform;  // null takes the most likely token
  Size has_tokens;        // they are given, and only scored
  Size* tokens;
  float* results;  // [5, rows]: the logprob, the negative entropy, the threshold, the largest logit and the sum's log
};

KERNEL draw_tokens(const DrawJob& job, Team& team) {
  Softmax& softmax = reused_softmax;
  const bool filters = job.top_p < 1 || (0 < job.top_k && job.top_k < job.width);
  team.for_each_row(job.rows, [&](Size row) {
    softmax.read(job.logits + row * job.stride, job.width);
    const float threshold = filters ? softmax.threshold(job.top_k, job.top_p) : -INFINITY;
    softmax.weigh(threshold);
    if (!job.has_tokens) job.tokens[row] = job.uniform ? softmax.draw(job.uniform[row]) : softmax.most_likely();
    const float results[] = {softmax.logprob(job.tokens[row]), softmax.negative_entropy(), threshold, softmax.max(),
                             softmax.log_total()};
    for (Size index = 0; index < 5; index++) job.results[index * job.rows + row] = results[index];
  });
}
