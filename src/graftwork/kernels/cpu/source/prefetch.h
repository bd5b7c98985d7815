// Fetches weights from memory ahead of their use, a few cache lines at a time, so that reading and arithmetic overlap.
// A matmul reads many rows of a weight side by side, which the processor's own prefetcher does not follow.
#pragma once

#include <vector>

#include "simd.h"

constexpr Size LINE_BYTES = 64;

INLINE void prefetch(const void* from, Size bytes) {
  for (Size offset = 0; offset < bytes; offset += LINE_BYTES) __builtin_prefetch((const char*)from + offset);
}

// Consecutive cache lines.
struct Lines {
  const char* first = nullptr;
  Size count = 0;
};

// A queue of the memory that a thread is going to read. It counts in cache lines.
class Prefetcher {
 public:
  void clear() {
    regions_.clear();
    rest_ = {};
    next_region_ = next_row_ = queued_ = taken_ = 0;
  }

  // Queues `rows` runs of `bytes` each, which start `stride` bytes apart.
  void add(const char* data, Size rows, Size bytes, Size stride) {
    if (stride == bytes) bytes *= rows, rows = 1;
    regions_.push_back({data, rows, ceil_div(bytes, LINE_BYTES), stride});
    queued_ += rows * regions_.back().lines_per_row;
  }

  Size queued() const { return queued_; }
  Size taken() const { return taken_; }

  // Up to `count` of the next lines, which the caller prefetches itself.
  INLINE Lines take(Size count) {
    if (!rest_.count && next_region_ < Size(regions_.size())) {
      const Region& region = regions_[next_region_];
      rest_ = {region.data + next_row_ * region.stride, region.lines_per_row};
      if (++next_row_ == region.rows) next_region_++, next_row_ = 0;
    }
    const Lines lines{rest_.first, std::clamp<Size>(count, 0, rest_.count)};
    rest_ = {rest_.first + lines.count * LINE_BYTES, rest_.count - lines.count};
    taken_ += lines.count;
    return lines;
  }

  // Catches up with real loads, since a processor drops prefetches that come faster than it can serve them.
  void read_up_to(Size end) {
    for (Lines lines; (lines = take(end - taken_)).count;)
      for (Size line = 0; line < lines.count; line++) (void)*(const volatile char*)(lines.first + line * LINE_BYTES);
  }

  INLINE void issue(Size count) {
    for (Lines lines; count > 0 && (lines = take(count)).count; count -= lines.count)
      prefetch(lines.first, lines.count * LINE_BYTES);
  }

 private:
  struct Region {
    const char* data;
    Size rows, lines_per_row, stride;
  };

  std::vector<Region> regions_;
  Lines rest_;  // of the current row
  Size next_region_ = 0, next_row_ = 0, queued_ = 0, taken_ = 0;
};
