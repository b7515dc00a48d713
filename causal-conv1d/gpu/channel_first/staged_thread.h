// What the staged forward and backward share.
//
// A block stages a tile in shared memory as floats, where a tap is one load away however far back
// it reaches. Neighbouring threads then take neighbouring tokens, with the filter in registers.
#pragma once

#include "../common/element.h"
#include "../common/indexing.h"
#include "../common/launch.h"
#include "../common/stencil.h"
#include "plan.h"

namespace causal_conv1d::gpu {

struct StagedArgs {
  Conv conv;
  FilterLayout layout;
  TapMasks masks;
  StagedTiling tiling;

  StagedArgs(const StagedTiling& tiling, const Call& call, const Workspace& workspace)
      : conv(call.conv), layout(conv.filter, 1), masks(workspace.tap_masks), tiling(tiling) {}
};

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
//
// It loads quads of four elements. Widened to floats, a quad is one 16-byte store to shared memory,
// so neighbouring threads have no bank conflict. With wider pieces they would.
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
    return Vec<float, kCount>::round_each([&](int i) { return packed[i]; });
  }

  const int lane_, first_quad_;
  int misalignment_, begin_, end_;  // the slots of `first`, and of the part that is held
  Vec<T, kQuad> quads_[kLaneQuads] = {};
  Vec<T, 1> leading_ = {}, trailing_ = {};
};

// A thread's share of the work on a tile.
template <typename T, int kTaps, bool kMasked>
class StagedThread : public StagedLane {
 public:
  CONV_DEVICE explicit StagedThread(const StagedArgs& args)
      : StagedLane(args.conv, args.tiling.grid), args_(args) {
    if (has_channel) filter.template load<T>(args.conv.filter, args.layout, channel);
  }

  FilterRegisters<kTaps, 1> filter;

  // Calls `visit(sequence, first, count)` for each tile of the block's range.
  template <typename Visit>
  CONV_DEVICE void for_each_own_tile(Visit visit) const {
    const StagedTiling& tiling = args_.tiling;
    for_each_tile(tiling.scheduler, args_.conv, band_in(tiling.grid), tiling.tile_tokens, visit);
  }

  // Copies the inputs from `first` that lie before the sequence: its state, or zeros.
  CONV_DEVICE void stage_state(float* target, const Sequence& sequence, int64_t first) const {
    if (first >= 0) return;
    const int64_t own_channel = opaque(channel);
    generate_singly(target, 0, static_cast<int>(-first),
                    [&](int i) { return input_at(args_.conv, sequence, own_channel, first + i); });
  }

  // A function that gives the mask of each token from `first`.
  CONV_DEVICE auto masks_from(const TapMasks& masks, const Sequence& sequence,
                              int64_t first) const {
    const uint8_t* bytes = kMasked ? masks.at(sequence.batch, first) : nullptr;
    return [=, taps = unmasked_taps<kTaps>(args_.layout)](int64_t i) -> TapMask {
      return kMasked ? bytes[i] : taps;
    };
  }

  // A stencil over the values before `newest` where `direction` is -1, and after it where 1.
  CONV_DEVICE Stencil<kTaps, 1> stencil_at(const float* newest, int direction) const {
    Stencil<kTaps, 1> stencil;
    stencil.filter = filter;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag)
      stencil.inputs[lag] = {newest[lag == 0 ? 0 : direction * args_.tiling.distances[lag]]};
    return stencil;
  }

  // Sets this thread's share of the first `count` elements to `compute(index)`. It computes a few
  // before it stores any, since the compiler won't move a load past a store.
  template <typename Element, typename Compute>
  CONV_DEVICE void generate(Element* target, int count, Compute compute) const {
    const int step = kLaneBatch * lanes, stepped = has_channel ? count & -step : 0;
#pragma unroll 1
    for (int index = first_of(kLaneBatch); index < stepped; index += step) {
      float values[kLaneBatch];
#pragma unroll
      for (int n = 0; n < kLaneBatch; ++n) values[n] = compute(index + n * kLaneGroup);
#pragma unroll
      for (int n = 0; n < kLaneBatch; ++n)
        Vec<Element, 1>::round({values[n]}).store(target + index + n * kLaneGroup);
    }
    generate_singly(target, stepped, count, compute);
  }

  // The same for any range, in less code.
  template <typename Element, typename Compute>
  CONV_DEVICE void generate_singly(Element* target, int begin, int end, Compute compute) const {
#pragma unroll 1
    for (int index = begin + lane; has_channel && index < end; index += lanes)
      Vec<Element, 1>::round({compute(index)}).store(target + index);
  }

  CONV_DEVICE void fill(T* target, int count, float value) const {
    generate_singly(target, 0, count, [=](int) { return value; });
  }

 private:
  const StagedArgs& args_;
};

}  // namespace causal_conv1d::gpu
