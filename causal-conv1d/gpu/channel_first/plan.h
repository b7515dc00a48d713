// The channel-first kernels. common/kernel.h explains the members.
//
// A thread owns aligned 16-byte vectors of one channel, and neighbouring threads own neighbouring
// vectors. So the first and last vectors of a sequence may stick out of it.
#pragma once

#include "../common/kernel.h"
#include "../common/layout.h"
#include "../common/tiling.h"

namespace causal_conv1d::gpu {

// These kernels have few issue slots to spare, so a call pays only for the options that it has.
enum class Path {
  kFast,      // 4 taps, no dilation and no states
  kUnmasked,  // any filter with a history of up to 11, and states
  kMasked,    // packed sequences too, with no dilation
};

// The vectors that a forward thread takes. A wider filter takes more to amortise its load.
CONV_INLINE constexpr int max_thread_vecs(int taps, Path path) {
  return path == Path::kFast ? kFastThreadVecs : taps;
}

// Mamba in mamba_ssm, and transformers where it has joined a cache to the input.
struct ChannelFirstForward : MainLaunch {
  static constexpr const char* kName = "channel_first_forward";
  static constexpr Options kSupports = kDilation | kSeqIdx | kCuSeqlens | kStates | kRing;
  // Here a stencil has a tap for every lag, and dilation leaves holes in it.
  static constexpr const char* kKeyNames = "taps path";
  using Compiled =
      InstanceList<Instance<kAnyType, 4, Path::kFast>, Instance<kAnyType, 4, Path::kUnmasked>,
                   Instance<kAnyType, 8, Path::kUnmasked>, Instance<kAnyType, 12, Path::kUnmasked>,
                   Instance<kAnyType, 4, Path::kMasked>, Instance<kAnyType, 8, Path::kMasked>>;

  // A few neighbouring lanes share each (batch, channel) pair. The pairs follow the order of
  // memory, in which either index may be the inner one.
  struct Tiling {
    FastDivmod lanes;
    bool channels_are_inner;
    FastDivmod inner_size;
    uint32_t threads;
  } tiling;

  static std::optional<ChannelFirstForward> plan(const Call&, const Device&, const Tuning&);
};

struct ChannelFirstBackward : MainLaunch {
  static constexpr const char* kName = "channel_first_backward";
  static constexpr Options kSupports = kDilation | kSeqIdx | kCuSeqlens | kStates;
  // With `aligned`, every sequence starts and ends on a vector's boundary.
  static constexpr const char* kKeyNames = "taps path aligned";
  using Compiled = InstanceList<
      Instance<kAnyType, 4, Path::kFast, true>, Instance<kAnyType, 4, Path::kFast, false>,
      Instance<kAnyType, 4, Path::kUnmasked, false>, Instance<kAnyType, 8, Path::kUnmasked, false>,
      Instance<kAnyType, 12, Path::kUnmasked, false>, Instance<kAnyType, 4, Path::kMasked, false>,
      Instance<kAnyType, 8, Path::kMasked, false>>;

  // A channel's vectors are numbered through the whole batch, and cut into bands. In a round, each
  // of the channel's lanes takes one.
  struct Tiling {
    ChannelGrid grid;
    int length;
    FastDivmod sequence_vecs;
    int channel_vecs;
    int band_rounds;
  } tiling;

  static std::optional<ChannelFirstBackward> plan(const Call&, const Device&, const Tuning&);
};

// The staged kernels take the other channel-first calls: up to 8 taps at any dilation, tensors that
// are aligned unlike each other, ReLU, and varlen batches with states. A block owns a few channels
// over a range of the scheduler, and goes through it tile by tile.
//
// A channel has whole groups of lanes. A thread's accesses are a group apart, so their offsets are
// constants. A group need not be a warp.
constexpr int kLaneGroup = 32;
constexpr int kQuad = 4;  // elements in one load
constexpr int kLaneElements = kLaneQuads * kQuad;

struct StagedTiling {
  int distances[kWideStencil];  // in tokens, by lag. Lags past the filter repeat the oldest
  ChannelGrid grid;
  TileScheduler scheduler;
  int tile_tokens;
};

struct StagedLaunch : MainLaunch {
  // The scheduler keeps the sequences of `cu_seqlens` apart, so only `seq_idx` needs masks.
  static constexpr const char* kKeyNames = "taps masked";
  using Compiled = InstanceList<Instance<kAnyType, 4, false>, Instance<kAnyType, 4, true>,
                                Instance<kAnyType, 8, false>, Instance<kAnyType, 8, true>>;

  StagedTiling tiling;
};

struct StagedForward : StagedLaunch {
  static constexpr const char* kName = "staged_forward";
  static constexpr Options kSupports = kDilation | kSeqIdx | kSequenceOptions | kOtherActivation;

  static std::optional<StagedForward> plan(const Call&, const Device&, const Tuning&);
};

struct StagedBackward : StagedLaunch {
  static constexpr const char* kName = "staged_backward";
  static constexpr Options kSupports =
      kDilation | kSeqIdx | kCuSeqlens | kStates | kVarlenStates | kOtherActivation;

  static std::optional<StagedBackward> plan(const Call&, const Device&, const Tuning&);
};

}  // namespace causal_conv1d::gpu
