// The generic kernels, which serve any call. common/kernel.h explains the members.
//
// A block owns a few channels over a range of the scheduler, and goes through it tile by tile. It
// copies a tile into shared memory as floats, where any tap of any filter is one load away.
#pragma once

#include "../common/kernel.h"

namespace causal_conv1d::gpu {

// The floats after an array that `slide` may read, for sums that it then drops. It is 0 for a
// dilation that would need too many, and there the sums go one at a time.
CONV_INLINE int slide_slack(const Filter& filter) {
  return filter.dilation <= kMaxSlidDilation ? (kSlide - 1) * filter.dilation : 0;
}

// A thread keeps to one channel, which it shares with its other lanes. Neighbouring threads own
// neighbours in memory: channels, or tokens.
struct GenericTiling {
  TileScheduler scheduler;
  bool channel_last;
  int channel_bits;  // a block has 2^channel_bits channels
  FastDivmod blocks_per_range;
  int tile_tokens;
  int pitch;  // floats of shared memory for each channel

  CONV_INLINE int lanes() const { return kThreads >> channel_bits; }
};

struct GenericForward : MainLaunch {
  static constexpr const char* kName = "generic_forward";
  static constexpr Options kSupports = generic_options(/*is_backward=*/false);

  GenericTiling tiling;

  static std::optional<GenericForward> plan(const Call&, const Card&);
};

struct GenericBackward : MainLaunch {
  static constexpr const char* kName = "generic_backward";
  static constexpr Options kSupports = generic_options(/*is_backward=*/true);

  GenericTiling tiling;

  static std::optional<GenericBackward> plan(const Call&, const Card&);
};

}  // namespace causal_conv1d::gpu
