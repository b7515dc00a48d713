// The channel-first kernels. common/kernel.h explains the members.
//
// A thread owns aligned 16-byte vectors of one channel, and neighbouring threads own neighbouring
// vectors. So the first and last vectors of a sequence may stick out of it.
#pragma once

#include "../common/kernel.h"
#include "../common/layout.h"

namespace causal_conv1d::gpu {

// These kernels have few issue slots to spare, so a call pays only for the options that it has.
enum class Path {
  kFast,      // 4 taps, no dilation and no states
  kUnmasked,  // any filter with a history of up to 7, and states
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
                   Instance<kAnyType, 8, Path::kUnmasked>, Instance<kAnyType, 4, Path::kMasked>,
                   Instance<kAnyType, 8, Path::kMasked>>;

  // A few neighbouring lanes share each (batch, channel) pair. The pairs follow the order of
  // memory, in which either index may be the inner one.
  struct Tiling {
    FastDivmod lanes;
    bool channels_are_inner;
    FastDivmod inner_size;
    uint32_t threads;
  } tiling;

  static std::optional<ChannelFirstForward> plan(const Call&, const Card&);
};

struct ChannelFirstBackward : MainLaunch {
  static constexpr const char* kName = "channel_first_backward";
  static constexpr Options kSupports = kDilation | kSeqIdx | kCuSeqlens | kStates;
  // With `aligned`, every sequence starts and ends on a vector's boundary.
  static constexpr const char* kKeyNames = "taps path aligned";
  using Compiled = InstanceList<
      Instance<kAnyType, 4, Path::kFast, true>, Instance<kAnyType, 4, Path::kFast, false>,
      Instance<kAnyType, 4, Path::kUnmasked, false>, Instance<kAnyType, 8, Path::kUnmasked, false>,
      Instance<kAnyType, 4, Path::kMasked, false>, Instance<kAnyType, 8, Path::kMasked, false>>;

  // A channel's vectors are numbered through the whole batch, and cut into bands. In a round, each
  // of the channel's lanes takes one.
  struct Tiling {
    ChannelGrid grid;
    int length;
    FastDivmod sequence_vecs;
    int channel_vecs;
    int band_rounds;
  } tiling;

  static std::optional<ChannelFirstBackward> plan(const Call&, const Card&);
};

// The staged kernels take the other channel-first calls of up to 8 taps: a long dilation, ReLU, and
// packed sequences with states or unlike alignments. A block owns a few channels over a range of
// the scheduler, and goes through it tile by tile.
//
// A channel has whole groups of lanes. A thread's accesses are a group apart, so their offsets are
// constants. A group need not be a warp.
constexpr int kLaneGroup = 32;
constexpr int kQuad = 4;  // elements in one load
constexpr int kLaneElements = kLaneQuads * kQuad;

struct StagedTiling {
  int distances[kLargeStencil];  // in tokens, by lag. Lags past the filter repeat the oldest
  ChannelGrid grid;
  TileScheduler scheduler;
  int tile_tokens;
};

template <bool kBackward>
struct Staged : MainLaunch {
  static constexpr const char* kName = kBackward ? "staged_backward" : "staged_forward";
  static constexpr Options kSupports = generic_options(kBackward);
  // The scheduler keeps the sequences of `cu_seqlens` apart, so only `seq_idx` needs masks.
  static constexpr const char* kKeyNames = "taps masked";
  using Compiled = InstanceList<Instance<kAnyType, 4, false>, Instance<kAnyType, 4, true>,
                                Instance<kAnyType, 8, false>, Instance<kAnyType, 8, true>>;

  StagedTiling tiling;

  static std::optional<Staged> plan(const Call&, const Card&);
};

// The wide kernels take speech encoders' filters, and on tensor cores Hyena's. They stage vectors
// in shared memory, so each tensor may have any alignment. A channel's tiles are numbered through
// the whole batch, and cut into bands.
struct WideLaunch : MainLaunch {
  ChannelGrid grid;
  int vecs;  // of a tile
  FastDivmod sequence_tiles;
  int tiles, band_tiles;
  int alignment;  // of a tile of the result, in bytes
  TapMask taps;   // of a window in registers
};

// The taps of the window that a thread holds for each vector.
constexpr int kMinVecWindow = 10, kMaxVecWindow = 32;

// The taps that every filter in a window has. Only the smallest window takes the holes of dilation.
CONV_INLINE constexpr TapMask sure_taps(int window) {
  return window == kMinVecWindow ? 1 : (TapMask{2} << (window - 8)) - 1;
}

template <bool kBackward>
struct ChannelFirstWide : WideLaunch {
  static constexpr const char* kName =
      kBackward ? "channel_first_wide_backward" : "channel_first_wide_forward";
  static constexpr Options kSupports = kDilation | kStates;
  static constexpr const char* kKeyNames = "taps";
  using Compiled = InstanceList<Instance<kAnyType, kMinVecWindow>, Instance<kAnyType, 16>,
                                Instance<kAnyType, 24>, Instance<kAnyType, kMaxVecWindow>>;

  static std::optional<ChannelFirstWide> plan(const Call&, const Card&);
};

// A warp's matrix has 16 rows. With an odd number of vectors each, they start in different banks.
constexpr int kRowVecs = 9, kMatrixVecs = 16 * kRowVecs;

template <bool kBackward>
struct TensorCore : WideLaunch {
  static constexpr const char* kName = kBackward ? "tensor_core_backward" : "tensor_core_forward";
  static constexpr Options kSupports = kStates;
  static constexpr const char* kKeyNames = "reach";  // the most taps, in blocks of 16
  // They add in another order, and a forward of up to 32 taps must stream bit for bit.
  using Compiled =
      InstanceList<Instance<kBackward ? kNvidia16Bit : CompiledFor{}, 2>, Instance<kNvidia16Bit, 4>,
                   Instance<kNvidia16Bit, 8>, Instance<kNvidia16Bit, 16>>;

  static std::optional<TensorCore> plan(const Call&, const Card&);
};

}  // namespace causal_conv1d::gpu
