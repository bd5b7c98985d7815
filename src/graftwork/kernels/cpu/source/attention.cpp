// Causal attention for a tree of segments or a paged KV cache. The query heads of one KV head are the rows of one
// matmul.
//
// Keys are taken in chunks, which are fixed by their position in the sequence. Each chunk gets a softmax of its own,
// and these are merged from the first on. So a token's output has the same bits in training, in a prefill and in
// decoding, whether one thread takes all chunks or each has its own. What consecutive paths share of a chunk is packed
// only once.

#include <limits>

#include "attention_job.h"
#include "packing.h"
#include "softmax_state.h"

namespace {

constexpr Size CHUNK = 256;  // as in attention.py
constexpr Size PANEL = PIECE_COLUMNS, BLOCK_ROWS = 48, MAX_GROUP_SEQUENCES = 8;
constexpr Size SCORES_STRIDE = CHUNK + LANES;  // so that rows fall in different cache sets

// One query head of one token. It sees the positions from `start` up to `end`.
struct Query {
  Size token, head, start, end;

  INLINE Integers visible(Size position) const { return first_lanes(end - position) & ~first_lanes(start - position); }
};

// One head's keys or values in a chunk, packed as rows, as transposed panels of [width, PANEL], or as both.
struct PackedHead {
  Size width, padded;
  float *rows, *panels;
};

class AttentionWorker {
 public:
  AttentionWorker(const AttentionJob& job, Padding padding)
      : job_(job),
        padding_(padding),
        backward_(bool(job.d_out.values)),
        block_tokens_(std::max<Size>(1, BLOCK_ROWS / job.queries_per_kv)),
        keys_{job.key_width, round_up(job.key_width, 2 * LANES)},
        values_{job.value_width, round_up(job.value_width, 2 * LANES)} {
    static thread_local Scratch memory;
    const Size rows = block_tokens_ * job.queries_per_kv, both = keys_.padded + values_.padded;
    float* next = memory.floats(3 * CHUNK * both + rows * (2 * both + 2 * SCORES_STRIDE) + values_.padded + 2);
    const auto take = [&](Size count) { return (next += count) - count; };
    keys_.panels = take(CHUNK * keys_.padded), values_.rows = take(CHUNK * values_.padded);
    scaled_queries_ = take(rows * keys_.padded), result_ = take(rows * both), weights_ = take(rows * SCORES_STRIDE);
    if (backward_) {
      keys_.rows = take(CHUNK * keys_.padded), values_.panels = take(CHUNK * values_.padded);
      d_keys_ = take(CHUNK * keys_.padded), d_values_ = take(CHUNK * values_.padded);
      d_out_ = take(rows * values_.padded), d_scores_ = take(rows * SCORES_STRIDE);
    }
    own_state_ = next;
    queries_.reserve(rows);
  }

  // Takes these chunks of the runs' paths, for one KV head.
  void attend(Range runs, Size head, Size split, Range chunks) {
    head_ = head, split_ = split;
    for (Size chunk = chunks.first; chunk < chunks.last; chunk++) {
      from_ = chunk * CHUNK, packed_ = {from_, from_};
      bool reaches = false;
      for (Size index = runs.first; index < runs.last; index++) {
        const Run run = job_.run(index);
        reaches |= run.length > from_;
        const Range needed = seen_by(run.length - run.queries, run.length);
        if (needed.size() <= 0) continue;
        pack(run, needed);
        if (index + 1 < runs.last) prefetch_unshared(job_.run(index + 1));
        for (Size first = split * block_tokens_; first < run.queries; first += job_.splits * block_tokens_)
          attend_block(run, first, std::min(block_tokens_, run.queries - first));
      }
      flush_gradients(packed_.first);
      if (!reaches) break;
    }
  }

  // After every chunk has been a task of its own.
  void merge_chunks(const Run& run, Size head) const {
    const Query query = query_at(run, 0, head);
    const SoftmaxState state(own_state_, job_.value_width);
    state.start(job_.sinks ? job_.sinks + head : nullptr);
    for (Size chunk = query.start / CHUNK; chunk * CHUNK < query.end; chunk++) state.merge(stored_state(query, chunk));
    finish(query, state);
  }

 private:
  Query query_at(const Run& run, Size index, Size head) const {
    const Size end = run.length - run.queries + index + 1;
    return {run.first_query + index, head, std::max<Size>(0, end - job_.window), end};
  }

  // The positions in this chunk that the queries at [first, last) see, from the start of a panel on.
  Range seen_by(Size first, Size last) const {
    return {std::max(from_, std::max<Size>(0, first + 1 - job_.window) / PANEL * PANEL), std::min(last, from_ + CHUNK)};
  }

  // The first position from `first` on at which a run's keys are not those that are packed.
  Size shared_until(const Run& run, Size first) const {
    if (first < packed_.first) return first;
    while (first < std::min(packed_.last, run.length) && slots_[first - from_] == run.key(first)) first++;
    return first;
  }

  void pack(const Run& run, Range needed) {
    const Size shared = shared_until(run, needed.first);
    const bool starts_anew = shared == needed.first;
    flush_gradients(starts_anew ? packed_.first : shared);
    packed_ = {starts_anew ? needed.first : packed_.first, needed.last};
    const Range fresh{shared - from_, needed.last - from_};
    for (Size step = fresh.first; step < fresh.last; step++) slots_[step] = run.key(from_ + step);
    for (Size step = fresh.first; step < std::min(fresh.first + LANES, fresh.last); step++) prefetch_slot(slots_[step]);
    for (Size step = fresh.first / LANES * LANES; step < fresh.last; step += LANES) {
      for (Size ahead = step + LANES; ahead < std::min(step + 2 * LANES, fresh.last); ahead++)
        prefetch_slot(slots_[ahead]);
      pack_vector(keys_, job_.k, step, fresh);
      pack_vector(values_, job_.v, step, fresh);
    }
    if (!backward_) return;
    std::fill(d_keys_ + fresh.first * keys_.padded, d_keys_ + fresh.last * keys_.padded, 0.f);
    std::fill(d_values_ + fresh.first * values_.padded, d_values_ + fresh.last * values_.padded, 0.f);
  }

  // Packs the LANES keys or values from `step` on.
  void pack_vector(const PackedHead& packed, const Heads& from, Size step, Range fresh) const {
    const char* rows[LANES];
    for (Size lane = 0; lane < LANES; lane++)
      rows[lane] = from.at(slots_[std::min(step + lane, fresh.last - 1)], head_).data;
    const Size item_bytes = from.values.item_bytes;
    if (packed.panels) {
      PackedWriter writer{packed.panels + step / PANEL * PANEL * packed.padded + step % PANEL};
      read_transposed<FLOAT32>(
          writer, [&](int lane, Size offset) { return rows[lane] + offset; }, item_bytes, packed.width, [] {});
    }
    for (Size at = std::max(step, fresh.first); packed.rows && at < std::min(step + LANES, fresh.last); at++)
      write_padded(packed.rows + at * packed.padded, {(char*)rows[at - step], item_bytes}, packed.width);
  }

  INLINE void prefetch_slot(Size slot) const {
    prefetch(job_.k.at(slot, head_).data, job_.key_width * job_.k.values.item_bytes);
    prefetch(job_.v.at(slot, head_).data, job_.value_width * job_.v.values.item_bytes);
  }

  // So that the next run need not wait for its first keys.
  void prefetch_unshared(const Run& run) const {
    const Range needed = seen_by(run.length - run.queries, run.length);
    const Size first = shared_until(run, needed.first);
    for (Size position = first; position < std::min(first + LANES, needed.last); position++)
      prefetch_slot(run.key(position));
  }

  // Adds to `d_k` and `d_v` the gradients of the packed keys from this position on.
  void flush_gradients(Size first) const {
    const auto add = [&](const Heads& to, Size copy, const float* sums, Size step, Size width) {
      const Values row = to.at(slots_[step], head_) + split_ * copy;
      for (Size k = 0; k < width; k += LANES) row.store(k, width, row.load(k, width) + load(sums + k));
    };
    for (Size step = first - from_; backward_ && step < packed_.last - from_; step++) {
      add(job_.d_k, job_.d_k_copy, d_keys_ + step * keys_.padded, step, keys_.width);
      add(job_.d_v, job_.d_v_copy, d_values_ + step * values_.padded, step, values_.width);
    }
  }

  void attend_block(const Run& run, Size first, Size tokens) {
    const Size position = run.length - run.queries + first;
    const Range seen = seen_by(position, position + tokens);
    if (seen.size() <= 0) return;
    seen_ = {seen.first - from_, seen.last - from_};
    queries_.clear();
    for (Size index = first; index < first + tokens; index++)
      for (Size head = head_ * job_.queries_per_kv; head < (head_ + 1) * job_.queries_per_kv; head++) {
        const Values query = job_.q.at(run.first_query + index, head);
        write_padded(scaled_queries_ + rows() * keys_.padded, query, keys_.width, job_.scale);
        queries_.push_back(query_at(run, index, head));
      }
    score(weights_, scaled_queries_, keys_);
    if (const float cap = job_.soft_cap)  // cap * tanh(score / cap)
      for (Size row = 0; row < rows(); row++)
        for (float* at = weights_ + row * SCORES_STRIDE + seen_.first; at < weights_ + row * SCORES_STRIDE + seen_.last;
             at += LANES)
          store(at, multiply_add(sigmoid(load(at) * (2 / cap)), splat(2 * cap), splat(-cap)));
    backward_ ? backward() : forward();
  }

  Size rows() const { return queries_.size(); }

  void score(float* scores, const float* left, const PackedHead& packed) const {
    for (Size at = seen_.first; at < seen_.last; at += PANEL)
      tile_matmul(scores + at, SCORES_STRIDE, OVERWRITE, {left, packed.padded},
                  {packed.panels + at * packed.padded, PANEL}, rows(), std::min(PANEL, seen_.last - at), packed.width);
  }

  // A key that a row does not see has a weight of 0, which changes no bit of the row's sum.
  void weighted_sum(const float* weights, const PackedHead& packed) const {
    for (Size at = seen_.first; at < seen_.last; at += 2 * PANEL)
      tile_matmul(result_, packed.padded, at > seen_.first ? CONTINUE : OVERWRITE, {weights + at, SCORES_STRIDE},
                  {packed.rows + at * packed.padded, packed.padded}, rows(), packed.width,
                  std::min(2 * PANEL, seen_.last - at));
  }

  // Replaces the scores of the keys that a query does not see, which lie only at the two ends.
  void mask(float* scores, const Query& query, float filler) const {
    const auto hide = [&](Size at) {
      store(scores + at, query.visible(from_ + at) ? load(scores + at) : splat(filler));
    };
    for (Size at = seen_.first; at < std::min(query.start - from_, seen_.last); at += LANES) hide(at);
    for (Size at = std::max(seen_.first, (query.end - from_) / LANES * LANES); at < seen_.last; at += LANES) hide(at);
  }

  void forward() {
    maxima_.resize(rows()), totals_.resize(rows());
    for (Size row = 0; row < rows(); row++) {
      float* const scores = weights_ + row * SCORES_STRIDE;
      mask(scores, queries_[row], -INFINITY);
      Vector maxima = splat(std::numeric_limits<float>::lowest());
      for (Size at = seen_.first; at < seen_.last; at += LANES) maxima = maximum(load(scores + at), maxima);
      maxima_[row] = horizontal_max(maxima);
    }
    for (Size row = 0; row < rows(); row++) {
      float* const scores = weights_ + row * SCORES_STRIDE;
      const float largest = maxima_[row];
      Vector total{};
      for (Size at = seen_.first; at < seen_.last; at += LANES) {
        const Vector weights = vector_exp(load(scores + at) - largest);
        store(scores + at, weights);
        total += weights;
      }
      totals_[row] = sum(total);
    }
    weighted_sum(weights_, values_);
    for (Size row = 0; row < rows(); row++)
      accumulate(queries_[row], result_ + row * values_.padded, maxima_[row], totals_[row]);
  }

  void accumulate(const Query& query, const float* sums, float largest, float total) const {
    if (query.end <= from_ || query.start >= from_ + CHUNK) return;
    if (job_.split_chunks) return stored_state(query, from_ / CHUNK).assign(sums, largest, total);
    const bool is_first = query.start >= from_, is_last = query.end <= from_ + CHUNK;
    const SoftmaxState state =
        is_first && is_last ? SoftmaxState(own_state_, job_.value_width) : stored_state(query, 0);
    if (is_first) state.start(job_.sinks ? job_.sinks + query.head : nullptr);
    state.merge(sums, largest, total);
    if (is_last) finish(query, state);
  }

  SoftmaxState stored_state(const Query& query, Size chunk) const {
    const Size index = (query.token * job_.query_heads() + query.head) * std::max<Size>(1, job_.split_chunks) + chunk;
    return {job_.states + index * SoftmaxState::floats(job_.value_width), job_.value_width};
  }

  void finish(const Query& query, const SoftmaxState& state) const {
    state.write(job_.out.at(query.token, query.head));
    if (job_.logsumexps) job_.logsumexps[query.token * job_.query_heads() + query.head] = state.logsumexp();
    const Size sequences = job_.decode.sequences;
    for (Size row = padding_.distinct(sequences); !query.token && row < sequences; row++)
      state.write(job_.out.at(row, query.head));
  }

  void backward() {
    const Size width = values_.width;
    for (Size row = 0; row < rows(); row++)
      write_padded(d_out_ + row * values_.padded, job_.d_out.at(queries_[row].token, queries_[row].head), width);
    score(d_scores_, d_out_, values_);
    const float inverse_cap = job_.soft_cap ? 1 / job_.soft_cap : 0;
    for (Size row = 0; row < rows(); row++) {
      const Query& query = queries_[row];
      const Values out = job_.out.at(query.token, query.head);
      Vector dot{};
      for (Size k = 0; k < width; k += LANES)
        dot = multiply_add(load(d_out_ + row * values_.padded + k), out.load(k, width), dot);
      const float mean = sum(dot), logsumexp = job_.logsumexps[query.token * job_.query_heads() + query.head];
      float *const weights = weights_ + row * SCORES_STRIDE, *const d_scores = d_scores_ + row * SCORES_STRIDE;
      for (Size at = seen_.first; at < seen_.last; at += LANES) {
        const Vector scores = load(weights + at), tanh = scores * inverse_cap,
                     probabilities = vector_exp(scores - logsumexp);
        store(weights + at, probabilities);
        store(d_scores + at, probabilities * (load(d_scores + at) - mean) * multiply_add(-tanh, tanh, splat(1)));
      }
      mask(weights, query, 0), mask(d_scores, query, 0);
    }
    weighted_sum(d_scores_, keys_);
    for (Size row = 0; row < rows(); row++) {
      const Query& query = queries_[row];
      if (query.end <= from_ || query.start >= from_ + CHUNK) continue;
      const Values d_query = job_.d_q.at(query.token, query.head);
      for (Size k = 0; k < keys_.width; k += LANES) {
        const Vector earlier = query.start < from_ ? d_query.load(k, keys_.width) : Vector{};
        d_query.store(k, keys_.width, multiply_add(load(result_ + row * keys_.padded + k), splat(job_.scale), earlier));
      }
    }
    tile_matmul(d_keys_ + seen_.first * keys_.padded, keys_.padded, ADD, {d_scores_ + seen_.first, 1, SCORES_STRIDE},
                {scaled_queries_, keys_.padded}, seen_.size(), keys_.width, rows());
    tile_matmul(d_values_ + seen_.first * values_.padded, values_.padded, ADD,
                {weights_ + seen_.first, 1, SCORES_STRIDE}, {d_out_, values_.padded}, seen_.size(), width, rows());
  }

  const AttentionJob& job_;
  const Padding padding_;
  const bool backward_;
  const Size block_tokens_;
  PackedHead keys_, values_;
  float *scaled_queries_, *result_, *weights_, *d_keys_, *d_values_, *d_out_, *d_scores_, *own_state_;
  Size head_, split_, from_;  // `from_` is the chunk's first position
  Range packed_;              // the positions whose keys are packed
  Size slots_[CHUNK];         // and their rows in k and v
  Range seen_;                // of the chunk, what the current block of queries sees
  std::vector<Query> queries_;
  std::vector<float> maxima_, totals_;
};

}  // namespace

// Runs the forward pass, or, if `d_out` is set, the backward pass, which adds to `d_k` and `d_v`.
KERNEL attention(const AttentionJob& job, Team& team) {
  AttentionWorker worker(job, team.padding);
  // Neighbouring sequences often share a prompt, so they form a group, as long as that leaves each thread several
  // tasks.
  const Size sequences = team.padding.distinct(job.decode.sequences);
  const Size size = std::clamp<Size>(sequences * job.kv_heads / (4 * team.size), 1, MAX_GROUP_SEQUENCES);
  const Size groups = job.paths.runs ? job.paths.groups : ceil_div(sequences, size);
  const Size parts = job.split_chunks ? job.split_chunks : job.splits;
  team.for_each_task(groups * job.kv_heads * parts, [&](Size task) {
    const Size part = task % parts, head = task / parts % job.kv_heads, group = task / parts / job.kv_heads;
    const Range runs = job.paths.runs ? Range{job.paths.bounds[group], job.paths.bounds[group + 1]}
                                      : Range{group * size, std::min((group + 1) * size, sequences)};
    job.split_chunks ? worker.attend(runs, head, 0, {part, part + 1}) : worker.attend(runs, head, part, {0, INT32_MAX});
  });
  if (!job.split_chunks) return;
  team.barrier();
  team.for_each_row(sequences * job.query_heads(),
                    [&](Size row) { worker.merge_chunks(job.run(row / job.query_heads()), row % job.query_heads()); });
}
