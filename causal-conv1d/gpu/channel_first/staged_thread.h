// What the staged forward and backward share.
//
// A block stages a tile in shared memory as floats, where a tap is one load away however far back
// it reaches. Neighbouring threads then take neighbouring tokens, with the filter in registers.
#pragma once

#include "../common/launch.h"
#include "../common/stencil.h"
#include "staged_load.h"

namespace causal_conv1d::gpu {

struct StagedArgs {
  Conv conv;
  FilterLayout layout;
  TapMasks masks;
  StagedTiling tiling;

  StagedArgs(const StagedLaunch& plan, const Call& call, const Workspace& workspace)
      : conv(call.conv), layout(conv.filter, 1), masks(workspace.tap_masks), tiling(plan.tiling) {}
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
