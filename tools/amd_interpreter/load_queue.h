// A wave's global loads in flight, kept only to count stalls: waits for a load that is too young to
// have arrived. A kernel that prefetches, or issues its loads together, has few.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>

namespace amd {

class LoadQueue {
 public:
  void reset() { ready_.clear(); }
  void pass(int slots) { now_ += slots; }
  void add_load() { ready_.push_back(now_ + kLatency); }
  // CDNA's stores take their place in the same queue.
  void add_store() { ready_.push_back(now_); }

  // Until at most `pending` remain. Returns whether that is a stall.
  bool wait(size_t pending) {
    const uint64_t before = now_;
    for (; ready_.size() > pending; ready_.pop_front()) now_ = std::max(now_, ready_.front());
    if (now_ == before) return false;
    now_ = before + kLatency;  // the younger loads arrive with it
    return true;
  }

 private:
  // In the wave's own slots. Memory takes longer, and other waves fill the rest.
  static constexpr int kLatency = 100;

  uint64_t now_ = 0;
  std::deque<uint64_t> ready_;
};

}  // namespace amd
