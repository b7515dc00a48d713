// The channel-last kernels. common/kernel.h explains the members.
//
// A thread owns a few neighbouring channels over a run of tokens, its tile, and slides a stencil
// along it. Neighbouring threads own neighbouring channels, so every access is coalesced.
#pragma once

#include "../common/kernel.h"
#include "../fusion/plan.h"

namespace causal_conv1d::gpu {

// How a fast kernel learns the boundaries of packed sequences.
enum class Varlen { kNone, kSeqIdx, kCuSeqlens };

// The most of `cu_seqlens` that a fast kernel's block copies to shared memory.
constexpr int kMaxSharedOffsets = 4 * kThreads;

// The forward of training, and of prefill with or without a pool.
struct ChannelLastFastForward : MainLaunch {
  static constexpr const char* kName = "channel_last_fast_forward";
  static constexpr Options kSupports = kSeqIdx | kCuSeqlens | kStates | kVarlenStates | kSlots |
                                       kHasInitialState | kFused | kKeepsPadding;
  static constexpr const char* kKeyNames = "taps channels tokens varlen stateless fusion";
  template <int kChannels, Varlen kVarlen>
  using StatelessOrNot = InstanceList<Instance<k16Bit, 4, kChannels, kTileTokens, kVarlen, true>,
                                      Instance<k16Bit, 4, kChannels, kTileTokens, kVarlen, false>>;
  template <CompiledFor kTypes, int kChannels, int kTokens, bool kStateless,
            Fusion kFusion = Fusion::kNone>
  using EachVarlen = InstanceList<
      Instance<kTypes, 4, kChannels, kTokens, Varlen::kNone, kStateless, kFusion>,
      Instance<kTypes, 4, kChannels, kTokens, Varlen::kSeqIdx, kStateless, kFusion>,
      Instance<kTypes, 4, kChannels, kTokens, Varlen::kCuSeqlens, kStateless, kFusion>>;
  using Compiled = InstanceList<
      // Large inputs.
      StatelessOrNot<2, Varlen::kNone>, StatelessOrNot<4, Varlen::kSeqIdx>,
      StatelessOrNot<4, Varlen::kCuSeqlens>, EachVarlen<kFloat, 2, kFloatTileTokens, true>,
      EachVarlen<kFloat, 2, kFloatTileTokens, false>,
      // Packed prompts of a few hundred tokens.
      Instance<k16Bit, 4, 2, kTileTokens, Varlen::kSeqIdx, false>,
      Instance<k16Bit, 4, 2, kTileTokens, Varlen::kCuSeqlens, false>,
      // Short prompts.
      EachVarlen<kAnyType, 2, kShortTileTokens, false>,
      // LFM3's 7 taps.
      Instance<k16Bit, 7, 4, kTileTokens, Varlen::kNone, true>,
      Instance<k16Bit, 8, 4, kTileTokens, Varlen::kNone, false>,
      Instance<kAnyType, 8, 2, kTileTokens, Varlen::kNone, false>,
      Instance<k16Bit, 8, 2, kTileTokens, Varlen::kCuSeqlens, false>,
      Instance<k16Bit, 8, 2, kTileTokens, Varlen::kNone, false, Fusion::kGated>,
      // LFM2, Canon layers, and Qwen3-Next with its kin.
      EachVarlen<k16Bit, 2, kTileTokens, false, Fusion::kGated>,
      EachVarlen<k16Bit, 2, kTileTokens, false, Fusion::kResidual>,
      EachVarlen<k16Bit, 4, kTileTokens, false, Fusion::kSplit>,
      EachVarlen<k16Bit, 4, kTileTokens, true, Fusion::kSplit>>;

  // Whether an instance needs an exact filter: vectorizable, with all of `taps`, in float32 or in
  // the type of `x`. The others serve any filter that fits their stencil, for more instructions.
  static CONV_INLINE constexpr bool has_exact_filter(int taps, bool stateless, Fusion fusion) {
    return stateless || fusion == Fusion::kSplit ||
           (taps != kSmallStencil && taps != kLargeStencil);
  }

  // LFM3 has no activation, and SiLU's registers would cost its instance a block on each SM.
  static CONV_INLINE constexpr bool has_silu(int taps) { return taps != 7; }

  struct Tiling {
    FastDivmod groups, tiles_per_sequence;
    uint32_t last_thread;
    uint32_t last_tile_start;
  } tiling;
  // The blocks for the states of a varlen batch. They come first, as they take longest.
  struct StateBlocks {
    uint32_t count = 0;
    ItemGrid grid;
    ColumnAccess access = ColumnAccess::kByElement;
  } state_blocks;
  int channels = 0;
  bool syncs_stores = false;

  static std::optional<ChannelLastFastForward> plan(const Call&, const Card&);
};

// The backward of the same calls, where they have no states.
struct ChannelLastFastBackward : MainLaunch {
  static constexpr const char* kName = "channel_last_fast_backward";
  static constexpr Options kSupports = kSeqIdx | kCuSeqlens | kFused;
  // transformers sends a channel-first `dout` whenever it trains with `use_cache`.
  static constexpr const char* kKeyNames =
      "width channels varlen transposed_dout fusion lacks_bias";
  template <CompiledFor kTypes, int kChannels, bool kTransposed>
  using EachFilter = InstanceList<Instance<kTypes, 4, kChannels, Varlen::kNone, kTransposed>,
                                  Instance<kTypes, 3, kChannels, Varlen::kNone, kTransposed>,
                                  Instance<kTypes, 4, kChannels, Varlen::kSeqIdx, kTransposed>,
                                  Instance<kTypes, 4, kChannels, Varlen::kCuSeqlens, kTransposed>>;
  template <int kWidth, int kChannels, Fusion kFusion, bool kLacksBias = false>
  using Fusing = InstanceList<
      Instance<k16Bit, kWidth, kChannels, Varlen::kNone, false, kFusion, kLacksBias>,
      Instance<k16Bit, kWidth, kChannels, Varlen::kSeqIdx, false, kFusion, kLacksBias>,
      Instance<k16Bit, kWidth, kChannels, Varlen::kCuSeqlens, false, kFusion, kLacksBias>>;
  using Compiled = InstanceList<EachFilter<kNvidia16Bit, 4, false>, EachFilter<kAnyType, 2, false>,
                                EachFilter<k16Bit, 2, true>,
                                // LFM3
                                Instance<kNvidia16Bit, 7, 4, Varlen::kNone, false>,
                                Instance<kNvidia16Bit, 7, 2, Varlen::kNone, false>,
                                Instance<kNvidia16Bit, 7, 2, Varlen::kNone, true>,
                                Instance<kNvidia16Bit, 7, 2, Varlen::kNone, false, Fusion::kGated>,
                                // LFM2, Canon layers, and Qwen3-Next with its kin
                                Fusing<3, 2, Fusion::kGated>, Fusing<4, 2, Fusion::kResidual>,
                                Fusing<4, 4, Fusion::kSplit, true>,
                                // Mamba2, which has a bias
                                Fusing<4, 4, Fusion::kSplit>>;

  // A sequence here is a whole batch entry, packed or not. It is cut into tiles from its end, so
  // that only its first is short. A tile's `steps` are its own tokens and a halo of later ones,
  // whose outputs read its last inputs.
  //
  // A group of channels has `threads`, which take tiles in rounds. Against the tail effect, each
  // round has `taper` fewer threads: blocks that start late get fewer tiles, so all end together.
  struct Tiling {
    // A shorter tile would let the pipeline run two tiles ahead, and a thread tracks only one.
    static constexpr int kMinSteps = kPipelineStages * kChunkTokens;

    ItemGrid grid;
    int steps, tokens;  // of a tile. A sequence's last has no halo, and owns all its steps.
    FastDivmod tiles_per_sequence;
    int first_shortfall, first_steps;  // of a sequence's first tile
    uint32_t tiles, threads, taper;
  } tiling;

  static std::optional<ChannelLastFastBackward> plan(const Call&, const Card&);
};

// A thread's tile is a range of the scheduler, and may cross sequences. With dilation, that many
// threads share a range, each taking every dilation-th token.
struct ThreadTiling {
  static constexpr int64_t kMaxTiles = INT32_MAX;

  ItemGrid grid;
  TileScheduler scheduler;
  FastDivmod dilation;

  int64_t tiles(const Conv& conv) const { return scheduler.ranges(conv) * dilation.value; }
};

// The fused instances of the next two kernels, by taps and channels.
template <int kLargeFusedChannels>
using EachFusion =
    InstanceList<Instance<k16Bit, 4, 2, Fusion::kGated>,
                 Instance<k16Bit, 8, kLargeFusedChannels, Fusion::kGated>,
                 Instance<k16Bit, 4, 2, Fusion::kResidual>, Instance<k16Bit, 4, 4, Fusion::kSplit>>;

// Every option but kOtherActivation, at up to 8 taps: dilation, LFM3's packed sequences, and a
// prefill of very many. It is right for nearly any strides.
struct ChannelLastForward : MainLaunch {
  static constexpr const char* kName = "channel_last_forward";
  static constexpr Options kSupports = kDilation | kSeqIdx | kSequenceOptions | kFused;
  static constexpr const char* kKeyNames = "taps channels fusion";
  using Compiled =
      InstanceList<Instance<k16Bit, 4, 4>, Instance<kAnyType, 4, 2>, Instance<kAnyType, 4, 1>,
                   Instance<kAnyType, 8, 2>, Instance<kAnyType, 8, 1>, EachFusion<2>>;

  // Who writes the final states.
  struct StateWork {
    bool by_tiles;  // in place: the tile that has just read a sequence's initial state
    // Otherwise the blocks from here on, which saves a small input a launch.
    uint32_t first_block;
    ItemGrid grid;
    bool moves_tokens;  // a thread's channels of a column together, and otherwise by elements
  };

  ThreadTiling tiling;
  StateWork state_work;
  int channels = 0;

  static std::optional<ChannelLastForward> plan(const Call&, const Card&);
};

// Its backward: training with states or dilation, and what the fast backward isn't compiled for.
struct ChannelLastBackward : MainLaunch {
  static constexpr const char* kName = "channel_last_backward";
  static constexpr Options kSupports =
      kDilation | kSeqIdx | kCuSeqlens | kStates | kVarlenStates | kFused;
  static constexpr const char* kKeyNames = "taps channels fusion";
  // Without cp.async, two gated channels of 8 taps would spill on a Radeon.
  static constexpr int kLargeFusedChannels = kBuiltForAmd ? 1 : 2;
  using Compiled = InstanceList<Instance<kNvidia16Bit, 4, 4>, Instance<kAnyType, 4, 2>,
                                Instance<kAnyType, 4, 1>, Instance<kNvidiaAnyType, 8, 2>,
                                Instance<kAnyType, 8, 1>, EachFusion<kLargeFusedChannels>>;

  ThreadTiling tiling;
  int channels = 0;

  static std::optional<ChannelLastBackward> plan(const Call&, const Card&);
};

// The taps of the window that a wide filter's thread holds for each chunk.
constexpr int kSmallChunkWindow = 16, kLargeChunkWindow = 32;
constexpr int kWideLaneBits = 5, kWideLanes = 1 << kWideLaneBits;
constexpr int kWideBandTiles = kThreads / kWideLanes;

// A block is kWideLanes threads across the channels, and a band of kWideBandTiles tiles deep.
struct WideTiling {
  FastDivmod blocks_per_band, tiles_per_sequence;
  int tokens;  // of a tile: whole chunks, unless it is the whole sequence
  int lead;    // the positions before a sequence that its first tile has

  int64_t bands(const Conv& conv) const {
    return ceil_div(conv.batch_size * tiles_per_sequence.value, kWideBandTiles);
  }
  int64_t blocks(const Conv& conv) const { return bands(conv) * blocks_per_band.value; }
};

// The speech encoders' 9 to 32 taps, whole or streamed in chunks. Single channels take any strides.
struct ChannelLastWideForward : MainLaunch {
  static constexpr const char* kName = "channel_last_wide_forward";
  static constexpr Options kSupports = kStates;
  static constexpr const char* kKeyNames = "taps channels";
  using Compiled = InstanceList<Instance<k16Bit, 9, 2>,  // Parakeet and Nemotron ASR
                                Instance<kAnyType, kSmallChunkWindow, 2>,
                                Instance<kAnyType, kLargeChunkWindow, 2>,
                                Instance<kAnyType, kLargeChunkWindow, 1>>;

  WideTiling tiling;

  static std::optional<ChannelLastWideForward> plan(const Call&, const Card&);
};

struct ChannelLastWideBackward : MainLaunch {
  static constexpr const char* kName = "channel_last_wide_backward";
  static constexpr Options kSupports = kStates;
  static constexpr const char* kKeyNames = "taps channels activation";
  // Two channels only just fit in a thread's registers with SiLU or in the large window.
  using Compiled = InstanceList<Instance<kAnyType, kSmallChunkWindow, 2, Activation::kIdentity>,
                                Instance<kNvidiaAnyType, kSmallChunkWindow, 2, Activation::kSilu>,
                                Instance<kNvidia16Bit, kLargeChunkWindow, 2, Activation::kIdentity>,
                                Instance<kAnyType, kLargeChunkWindow, 1, Activation::kIdentity>,
                                Instance<kAnyType, kLargeChunkWindow, 1, Activation::kSilu>>;

  WideTiling tiling;

  static std::optional<ChannelLastWideBackward> plan(const Call&, const Card&);
};

}  // namespace causal_conv1d::gpu
