// Prefetches the next tile a little at a time, during the arithmetic on this one. A tile is loaded
// in one burst, which the hardware prefetcher would not see coming.
#pragma once

#include "plan.h"

namespace causal_conv1d::cpu {

constexpr int kCacheLineBytes = 64;

// Any address will do. Unless inlined early, GCC drops the call as having no effect.
[[gnu::always_inline]] inline void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

class Prefetcher {
 public:
  // Aims at `count` tokens of `channels` channels, to be fetched over `steps` calls of `step`.
  void aim(const View& view, int64_t batch, int64_t first_channel, int64_t token, int channels,
           int count, int steps) {
    const bool along_time = view.time_stride == 1;
    runs_ = 0;
    if (!view || count == 0 || (!along_time && view.channel_stride != 1)) return;
    const int size = size_of(view.dtype);
    run_ = reinterpret_cast<uintptr_t>(view.data) + view.offset(batch, first_channel, token) * size;
    runs_ = along_time ? channels : count;
    run_bytes_ = (along_time ? count : channels) * size;
    pitch_ = (along_time ? view.channel_stride : view.time_stride) * size;
    if (pitch_ < run_bytes_ + kCacheLineBytes) {
      run_bytes_ += (runs_ - 1) * static_cast<int>(pitch_);
      runs_ = 1;
    }
    done_ = 0;
    step_bytes_ = (runs_ * run_bytes_ / steps / kCacheLineBytes + 1) * kCacheLineBytes;
  }

  void step() {
    for (int budget = step_bytes_; budget > 0 && runs_ > 0;) {
      const int end = std::min(done_ + budget, run_bytes_);
      for (int byte = done_; byte < end; byte += kCacheLineBytes) fetch(run_ + byte);
      budget -= end - done_;
      done_ = end;
      if (done_ < run_bytes_) return;
      fetch(run_ + run_bytes_ - 1);
      done_ = 0;
      run_ += pitch_;
      --runs_;
    }
  }

 private:
  uintptr_t run_ = 0;  // the contiguous run of bytes being fetched
  int64_t pitch_ = 0;
  int runs_ = 0;
  int run_bytes_ = 0;
  int done_ = 0;
  int step_bytes_ = 0;
};

}  // namespace causal_conv1d::cpu
