// Writes new keys and values to the paged KV cache.

#include "attention_job.h"

// Copies each token's heads to its slot of a cache of the same type.
struct CacheWriteJob {
  Heads from, cache;
  const Size* slots;
  Size tokens, heads, width;
};

struct KVCacheWriteJob {
  CacheWriteJob keys, values;
};

KERNEL write_kv_cache(const KVCacheWriteJob& job, Team& team) {
  for (const auto& [from, cache, slots, tokens, heads, width] : {job.keys, job.values})
    for (auto [row, last] = team.share(team.padding.distinct(tokens) * heads); row < last; row++)
      memcpy(cache.at(slots[row / heads], row % heads).data, from.at(row / heads, row % heads).data,
             width * cache.values.item_bytes);
}
