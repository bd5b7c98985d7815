// What the attention kernels are given: runs of queries, each of which attends to a path, which is a list of key rows.
#pragma once

#include "team.h"
#include "values.h"

// [tokens or cache slots, heads, width]
struct Heads {
  Values values;
  Size token_stride, head_stride;

  INLINE Values at(Size token, Size head) const { return values + (token * token_stride + head * head_stride); }
};

// Consecutive queries, which are the last tokens of their path. The path is in two parts, such as prompt and
// completion.
struct Run {
  Size first_query, queries, length;
  const Size* head;
  Size head_length;
  const Size* tail;

  INLINE Size key(Size position) const {
    return position < head_length ? head[position] : tail[position - head_length];
  }
};

// The runs of `AttentionPaths`.
struct PathTable {
  const Size (*runs)[4];  // first query, queries, start in `key_rows`, path length
  const Size* key_rows;
  const Size* bounds;  // where each group of runs starts; runs in a group share keys, so one thread takes them all
  Size groups;
};

// The tensors of a `DecodeBlock`, whose sequences are the runs. They are read in place, so a recorded pass can be
// replayed.
struct DecodeTable {
  const Size *prompt_slots, *completion_slots, *distances, *cells;
  Size sequences, prompt_width, completion_width, cells_per_prompt;
};

struct AttentionJob {
  Heads q, k, v, out;
  Size kv_heads, queries_per_kv, key_width, value_width, window;
  double scale, soft_cap;  // a soft cap of 0 is none
  const float* sinks;      // may be null; [query heads]
  float* logsumexps;       // may be null; [tokens, query heads]
  // The softmax of each token and query head so far. With `split_chunks`, that of each chunk of keys on its own.
  float* states;
  Size split_chunks;  // if not 0, each of so many chunks is a task, so that threads can share one sequence
  Size splits;        // threads that divide a group's query blocks
  PathTable paths;    // one of these two is null
  DecodeTable decode;
  Heads d_out, d_q, d_k, d_v;  // for the backward pass. The last three are fp32
  Size d_k_copy, d_v_copy;     // each split has its own `d_k` and `d_v`, so many elements apart

  Size query_heads() const { return kv_heads * queries_per_kv; }

  Run run(Size index) const {
    if (paths.runs) {
      const auto& [first, queries, start, length] = paths.runs[index];
      return {first, queries, length, paths.key_rows + start, length, nullptr};
    }
    // A distance to the first slot of a part is one less than the number of keys from there on.
    const Size* distances = decode.distances + index * (decode.prompt_width + decode.completion_width);
    const Size completion = distances[decode.prompt_width] + 1, length = std::max(distances[0] + 1, completion);
    const Size* prompt = decode.prompt_slots + decode.cells[index] / decode.cells_per_prompt * decode.prompt_width;
    return {index, 1, length, prompt, length - completion, decode.completion_slots + index * decode.completion_width};
  }
};
