// An MoE's router after its logits: each token's experts and gates, and the permutation that sorts rows by expert.

#include <cmath>
#include <vector>

#include "team.h"
#include "values.h"

// The fields are those of `RoutingRule` and `SigmoidRoutingSpec` in routing.py.
struct RouteJob {
  Values logits;  // [tokens, experts]
  Size tokens, experts, top_k, renormalize;
  const float* score_bias;  // null routes by softmax, and otherwise by sigmoid
  double gate_scale;
  Size groups, top_groups;
  const Size* replayed;  // may be null; [tokens, top_k], which overrides the choice where it is not negative
  Size* topk_ids;
  float* gates;
};

struct SortRoutesJob {
  const Size* topk_ids;
  Size rows, top_k, experts;
  Size *order, *sorted_experts, *tokens;  // [rows]
  int32_t *ends, *counts;                 // [experts]
};

namespace {

// Writes the indices of the `count` highest scores, from the best on. In a tie the lower index wins.
void find_best(const float* scores, Size size, Size count, Size* best) {
  for (Size index = 0; index < size; index++) {
    Size place = std::min(index, count);
    for (; place > 0 && scores[index] > scores[best[place - 1]]; place--)
      if (place < count) best[place] = best[place - 1];
    if (place < count) best[place] = index;
  }
}

// A group's score is the sum of its two best experts'.
void drop_other_groups(const RouteJob& job, float* scores, float* group_scores, std::vector<Size>& kept) {
  const Size size = job.experts / job.groups;
  for (Size group = 0; group < job.groups; group++) {
    Size best[2] = {};
    find_best(scores + group * size, size, 2, best);
    group_scores[group] = scores[group * size + best[0]] + scores[group * size + best[1]];
  }
  kept.resize(job.top_groups);
  find_best(group_scores, job.groups, job.top_groups, kept.data());
  for (Size group = 0; group < job.groups; group++)
    if (std::find(kept.begin(), kept.end(), group) == kept.end()) std::fill_n(scores + group * size, size, -INFINITY);
}

}  // namespace

KERNEL route(const RouteJob& job, Team& team) {
  static thread_local Scratch memory;
  const Size experts = job.experts, padded = round_up(experts, LANES);
  float *const scores = memory.floats(3 * padded), *const weights = scores + padded;  // to choose by, and to gate by
  std::vector<Size> kept_groups;
  team.for_each_row(job.tokens, [&](Size token) {
    Size* const ids = job.topk_ids + token * job.top_k;
    float* const gates = job.gates + token * job.top_k;
    write_padded(scores, job.logits + token * experts, experts);
    for (Size k = 0; job.score_bias && k < experts; k += LANES) {
      store(weights + k, sigmoid(load(scores + k)));
      store(scores + k, load(weights + k) + load(job.score_bias + k, experts - k));
    }
    if (job.top_groups < job.groups) drop_other_groups(job, scores, weights + padded, kept_groups);
    find_best(scores, experts, job.top_k, ids);
    float reference = scores[ids[0]];  // a softmax is taken relative to the largest logit that it covers
    for (Size k = 0; job.replayed && k < job.top_k; k++)
      if (job.replayed[token * job.top_k + k] >= 0) ids[k] = job.replayed[token * job.top_k + k];
    if (job.renormalize)
      reference =
          scores[*std::max_element(ids, ids + job.top_k, [&](Size a, Size b) { return scores[a] < scores[b]; })];
    for (Size k = 0; !job.score_bias && k < experts; k += LANES)
      store(weights + k, vector_exp(load(scores + k) - reference));

    float total = 0;
    if (job.renormalize)
      for (Size k = 0; k < job.top_k; k++) total += weights[ids[k]];
    else
      for (Size expert = 0; expert < experts; expert++) total += weights[expert];
    if (job.score_bias) total = job.renormalize ? total + 1e-20f : 1;
    for (Size k = 0; k < job.top_k; k++) gates[k] = weights[ids[k]] / total * float(job.gate_scale);
  });
}

// A stable counting sort, on one thread.
KERNEL sort_routes(const SortRoutesJob& job, Team& team) {
  if (team.rank) return;
  std::fill_n(job.counts, job.experts, 0);
  for (Size row = 0; row < job.rows; row++) job.counts[job.topk_ids[row]]++;
  for (Size expert = 0, start = 0; expert < job.experts; start += job.counts[expert++]) job.ends[expert] = start;
  for (Size row = 0; row < job.rows; row++) {
    const Size expert = job.topk_ids[row], place = job.ends[expert]++;
    job.order[place] = row, job.sorted_experts[place] = expert, job.tokens[place] = row / job.top_k;
  }
}
