// The kernels that update a pool with a few tokens. common/kernel.h explains the members.
//
// A thread owns a few channels of one batch entry, and takes its tokens in turn. A block has
// neighbouring channels of one entry.
#pragma once

#include "../common/kernel.h"
#include "../fusion/plan.h"

namespace causal_conv1d::gpu {

// Which tensors are float32 with a 16-bit `x`. The others have the type of `x`.
enum Float32 { kNoFloat32 = 0, kFloat32Filter = 1, kFloat32Pool = 2, kFloat32Both = 3 };

// A thread's channels: 16 bytes of a channel-first pool. More would scatter a warp's accesses.
CONV_INLINE constexpr int fast_decode_channels(Pool pool, int columns, int element_bytes,
                                               Fusion fusion) {
  if (traits_of(fusion).lanes > 1) return traits_of(fusion).channels;
  return pool == Pool::kChannelLast || 2 * columns * element_bytes < kMaxVecBytes ? 4 : 2;
}

inline int64_t channels_per_sm(const Conv& conv, const Card& card) {
  return conv.batch_size * conv.channels / card.sm_count;
}

struct FastDecode : SequenceLaunch {
  static constexpr const char* kName = "fast_decode";
  static constexpr Options kSupports = kStates | kSlots | kRing | kFused | kKeepsPadding | kInPlace;
  // An instance for one token takes no ring.
  static constexpr const char* kKeyNames =
      "width columns pool float32 one_token fusion one_channel";
  template <int kWidth, int kColumns, Pool kPool>
  using OneOrMoreTokens =
      InstanceList<Instance<kAnyType, kWidth, kColumns, kPool, kNoFloat32, true>,
                   Instance<kAnyType, kWidth, kColumns, kPool, kNoFloat32, false>>;
  template <int kWidth, int kColumns, Pool kPool, Fusion kFusion>
  using Fusing =
      InstanceList<Instance<k16Bit, kWidth, kColumns, kPool, kNoFloat32, true, kFusion>,
                   Instance<k16Bit, kWidth, kColumns, kPool, kNoFloat32, false, kFusion>,
                   Instance<k16Bit, kWidth, kColumns, kPool, kFloat32Filter, false, kFusion>>;
  // The pools of transformers, SGLang and vLLM.
  template <int kWidth, Fusion kFusion>
  using EachPool = InstanceList<Fusing<kWidth, kWidth, Pool::kChannelFirst, kFusion>,
                                Fusing<kWidth, kWidth - 1, Pool::kChannelFirst, kFusion>,
                                Fusing<kWidth, kWidth - 1, Pool::kChannelLast, kFusion>>;
  using Compiled = InstanceList<
      // transformers, fla, Megatron, and Mamba in mamba_ssm
      OneOrMoreTokens<4, 4, Pool::kChannelFirst>, OneOrMoreTokens<3, 3, Pool::kChannelFirst>,
      // Mamba2 in mamba_ssm
      OneOrMoreTokens<4, 4, Pool::kChannelLast>,
      // SGLang
      OneOrMoreTokens<4, 3, Pool::kChannelFirst>, OneOrMoreTokens<3, 2, Pool::kChannelFirst>,
      // vLLM
      OneOrMoreTokens<4, 3, Pool::kChannelLast>, OneOrMoreTokens<3, 2, Pool::kChannelLast>,
      // vLLM at a small batch, where a step waits for one thread's instructions
      Instance<k16Bit, 4, 3, Pool::kChannelLast, kNoFloat32, true, Fusion::kNone, true>,
      // LFM3, in transformers and in vLLM
      Instance<k16Bit, 7, 7, Pool::kChannelFirst, kNoFloat32, true>,
      Instance<k16Bit, 7, 6, Pool::kChannelLast, kNoFloat32, true>,
      // Float32 weights: transformers under autocast, and Kimi and GLM in both engines
      Instance<k16Bit, 4, 4, Pool::kChannelFirst, kFloat32Filter, true>,
      Instance<k16Bit, 4, 3, Pool::kChannelLast, kFloat32Filter, true>,
      // vLLM with a float32 cache
      Instance<k16Bit, 4, 3, Pool::kChannelLast, kFloat32Pool, true>,
      Instance<k16Bit, 4, 3, Pool::kChannelLast, kFloat32Both, true>,
      // LFM2 and LFM3, Canon layers, and Qwen3-Next with its kin
      EachPool<3, Fusion::kGated>, Fusing<7, 7, Pool::kChannelFirst, Fusion::kGated>,
      Fusing<7, 6, Pool::kChannelLast, Fusion::kGated>, EachPool<4, Fusion::kResidual>,
      EachPool<4, Fusion::kSplit>>;

  static std::optional<FastDecode> plan(const Call&, const Card&);
};

// Whether a general thread's outputs may go through shared memory. The buffer for a pair of floats
// would leave too little L1 for the strided loads of the state.
CONV_INLINE constexpr bool can_stage_output(int token_bytes) { return token_bytes <= 4; }

// Any strides, any length of state, and rings, with a history of up to 7.
struct GeneralDecode : SequenceLaunch {
  static constexpr const char* kName = "general_decode";
  static constexpr Options kSupports =
      kDilation | kStates | kSlots | kRing | kKeepsPadding | kInPlace | kOtherActivation;
  static constexpr const char* kKeyNames = "taps channels float32_pool";
  using Compiled = InstanceList<Instance<kAnyType, 4, 2, false>, Instance<kAnyType, 4, 1, false>,
                                Instance<kAnyType, 8, 1, false>, Instance<k16Bit, 4, 1, true>,
                                Instance<k16Bit, 8, 1, true>>;

  // In these two cases a thread's own stores would be scattered, so the block coalesces them.
  bool stages_output = false;       // a channel-first `out`, through shared memory
  bool block_writes_state = false;  // a channel-first pool, as one run of memory

  static std::optional<GeneralDecode> plan(const Call&, const Card&);
};

}  // namespace causal_conv1d::gpu
