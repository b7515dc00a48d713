// Moves one channel of a channel-first tensor into a float32 tile, in aligned accesses.
//
// It loads quads of four elements. Widened to floats, a quad is one 16-byte store to shared memory,
// so neighbouring threads have no bank conflict. With wider pieces they would.
#pragma once

#include "../common/element.h"
#include "../common/indexing.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// A channel has kLaneElements slots for each of its lanes.
struct alignas(kMaxVecBytes) StagedTile {
  float slots[kLaneElements * kThreads];
};

// One of the `lanes` threads that share a channel of a tile.
struct StagedLane {
  int64_t channel;
  bool has_channel;
  int lane, lanes;

  CONV_DEVICE StagedLane(const Conv& conv, const ChannelGrid& grid)
      : channel(channel_in(grid)),
        has_channel(channel < conv.channels),
        lane(lane_in(grid)),
        lanes(1 << grid.lane_bits) {}

  // This thread's first item, where each thread of a lane group takes `each` of them.
  CONV_DEVICE int first_of(int each) const {
    return (lane & -kLaneGroup) * each + lane % kLaneGroup;
  }

  template <typename T>
  CONV_DEVICE T* at(const View& view, const Sequence& sequence, int64_t position) const {
    return view.at<T>(sequence.batch, channel, 0) + (sequence.begin + position);
  }
};

// Those of `count` tokens from `first` that lie in the sequence, held in registers until they are
// stored to the tile. Slots count from the aligned address at or before `first`.
template <typename T>
class StagedLoad {
 public:
  CONV_DEVICE StagedLoad(const StagedLane& thread, const View& view, const Sequence& sequence,
                         int64_t first, int count)
      : lane_(thread.lane), first_quad_(thread.first_of(kLaneQuads) * kQuad) {
    const T* source = thread.at<T>(view, sequence, first);
    misalignment_ = reinterpret_cast<uintptr_t>(source) / sizeof(T) % kQuad;
    const int64_t rest = sequence.length - first;
    begin_ = misalignment_ + (first < 0 ? static_cast<int>(-first) : 0);
    end_ = thread.has_channel ? misalignment_ + (rest < count ? static_cast<int>(rest) : count)
                              : begin_;
    for_each_access(source - misalignment_,
                    [](auto& held, const T* from) { held = held.load(from); });
  }

  // Returns where `first` is in the tile.
  CONV_DEVICE float* store_to(StagedTile& tile) {
    float* slots = tile.slots + (threadIdx.x - lane_) * kLaneElements;
    for_each_access(slots, [](const auto& held, float* to) { widened(held).store(to); });
    return slots + misalignment_;
  }

 private:
  // Calls `visit(held, slot)` for this thread's whole quads, and its odd element at either end.
  template <typename Slot, typename Visit>
  CONV_DEVICE void for_each_access(Slot* slots, Visit visit) {
    const int low = min((begin_ + kQuad - 1) & -kQuad, end_), high = max(end_ & -kQuad, low);
    const int own_low = opaque(low - first_quad_), own_high = opaque(high - first_quad_);
    Slot* own = slots + first_quad_;
#pragma unroll
    for (int n = 0; n < kLaneQuads; ++n) {
      const int offset = n * kLaneGroup * kQuad;
      if (offset >= own_low && offset < own_high) visit(quads_[n], own + offset);
    }
    if (begin_ + lane_ < low) visit(leading_, slots + (begin_ + lane_));
    if (high + lane_ < end_) visit(trailing_, slots + (high + lane_));
  }

  template <int kCount>
  static CONV_DEVICE Vec<float, kCount> widened(const Vec<T, kCount>& packed) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = packed[i];
    return Vec<float, kCount>::round(values);
  }

  const int lane_, first_quad_;
  int misalignment_, begin_, end_;  // the slots of `first`, and of the part that is held
  Vec<T, kQuad> quads_[kLaneQuads] = {};
  Vec<T, 1> leading_ = {}, trailing_ = {};
};

}  // namespace causal_conv1d::gpu
