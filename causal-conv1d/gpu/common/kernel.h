// How a kernel describes itself to the plan. Each has a struct in its folder's plan.h, with:
//
//   kName        its name in a route, and with "_kernel" in a profiler
//   kSupports    the options that it implements
//   kKeyNames    its template parameters after the type of `x`
//   Compiled     the instantiations that exist
//   plan()       its launch for a call, or nothing where it can't serve that shape or layout
#pragma once

#include <optional>

#include "tiling.h"

namespace causal_conv1d::gpu {

// A kernel's template arguments, as run-time values. They are packed a byte each, so that testing
// an instantiation is one comparison.
struct Keys {
  DType dtype = DType::kFloat32;
  uint64_t bytes = 0;

  Keys() = default;
  template <typename... Values>
  constexpr Keys(DType dtype, Values... keys) : dtype(dtype) {
    [[maybe_unused]] int index = 0;
    ((bytes |= std::min<uint64_t>(static_cast<uint64_t>(keys), 255) << 8 * index++), ...);
  }

  int operator[](int index) const { return static_cast<uint8_t>(bytes >> 8 * index); }
};

// Which builds compile an instantiation, and for which types of `x`.
enum CompiledFor : unsigned {
  kFloat = 1 << static_cast<int>(DType::kFloat32),
  k16Bit = 1 << static_cast<int>(DType::kFloat16) | 1 << static_cast<int>(DType::kBFloat16),
  kAnyType = kFloat | k16Bit,
  kNvidia16Bit = kBuiltForAmd ? 0 : k16Bit,
  kNvidiaAnyType = kBuiltForAmd ? 0 : kAnyType,
};

constexpr bool includes(CompiledFor types, DType dtype) {
  return types >> static_cast<int>(dtype) & 1;
}

template <CompiledFor kTypes, auto... kKeys>
struct Instance {
  static bool has(const Keys& keys) {
    constexpr uint64_t kBytes = Keys(DType{}, kKeys...).bytes;
    return keys.bytes == kBytes && includes(kTypes, keys.dtype);
  }
};

// Its entries are instances, or lists of them.
template <typename... Instances>
struct InstanceList {
  static bool has(const Keys& keys) { return (Instances::has(keys) || ...); }
};

struct Launch {
  // Unless a kernel has keys, it has one instantiation for each type.
  static constexpr const char* kKeyNames = "";
  using Compiled = Instance<kAnyType>;

  Keys keys;
  int64_t blocks = 0;
};

// The launch that writes `out` or `dx`, and what it needs of the launches around it.
struct MainLaunch : Launch {
  int mask_spacing = 0;  // it reads tap masks with this spacing, or with 0 none
  bool reads_reach_masks = false;
  int64_t bands = 1;            // in a backward: partial sums for each weight's gradient
  bool handles_states = false;  // it writes the final states, or the gradients of the states
  bool checks_offsets = false;  // it does the work of RepairOffsets and CheckOffsets
};

// That of a kernel whose thread takes a whole sequence, and advances its state.
struct SequenceLaunch : MainLaunch {
  FastDivmod blocks_per_sequence;

  void set_grid(const Conv& conv, int thread_channels) {
    blocks_per_sequence = FastDivmod(ceil_div(conv.channels, thread_channels * kThreads));
    blocks = sequences_with_padding(conv) * blocks_per_sequence.value;
    handles_states = true;
  }
};

// The sizes of a Stencil. Each serves any filter of up to that many taps.
constexpr int kSmallStencil = 4, kLargeStencil = 8;
constexpr int kNoStencil = 12;  // for a wider filter: no instantiation has it

constexpr int stencil_for(int taps) {
  return taps <= kSmallStencil ? kSmallStencil : taps <= kLargeStencil ? kLargeStencil : kNoStencil;
}

}  // namespace causal_conv1d::gpu
