// The small launches before and after a main kernel. common/kernel.h explains the members.
#pragma once

#include "../common/kernel.h"

namespace causal_conv1d::gpu {

// Copies `dout` into scratch, in the layout of `dx`.
struct CopyDout : Launch {
  static constexpr const char* kName = "copy_dout";

  View source;
  View copy;  // its data is a dummy with the scratch's alignment, until the scratch exists
  int64_t scratch_bytes = 0;

  static CopyDout plan(const Call& call);
  static int64_t tiles_in(int64_t extent) { return ceil_div(extent, kCopyTileSize); }
};

// A byte for each token: its TapMask. Comparing the ids once, rather than once for each channel,
// makes packed sequences nearly free.
struct TapMasks {
  // A reader may start up to 8 masks before a batch entry's, and look this many bytes past them.
  static constexpr int kMargin = 40;

  uint8_t* bytes = nullptr;  // optional
  // Tokens `spacing` apart are neighbours here, as a dilated thread tile takes them in that order.
  int64_t phase_size = 0;
  int spacing = 1;

  CONV_INLINE uint8_t* at(int64_t batch, int64_t token) const {
    if (spacing == 1) return bytes + batch * phase_size + token;
    return bytes + (batch * spacing + token % spacing) * phase_size + token / spacing;
  }
};

// From `seq_idx` or `cu_seqlens`, for up to 8 taps. A reach mask is for the backward: bit `lag`
// tells whether the output `lag` taps later reads this token.
struct MakeTapMasks : Launch {
  static constexpr const char* kName = "tap_masks";
  static constexpr const char* kKeyNames = "reach";
  using Compiled = InstanceList<Instance<kAnyType, false>, Instance<kAnyType, true>>;

  TapMasks masks;
  int64_t scratch_bytes = 0;

  static MakeTapMasks plan(const Conv& conv, int spacing, bool is_reach) {
    const TapMasks masks = {nullptr, ceil_div(conv.length, spacing), spacing};
    const int64_t bytes = conv.batch_size * spacing * masks.phase_size + 2 * TapMasks::kMargin;
    return {{{conv.x.dtype, is_reach}, ceil_div(token_count(conv), kThreads)}, masks, bytes};
  }

  TapMasks masks_in(void* scratch) const {
    return {static_cast<uint8_t*>(scratch) + TapMasks::kMargin, masks.phase_size, masks.spacing};
  }
};

// Gives a prefill offsets that are in order, and slots to go with them, in scratch. Stale offsets
// in the padding become empty sequences. If any other is wrong, all the tokens get a bad slot.
struct RepairOffsets : Launch {
  static constexpr const char* kName = "repair_offsets";

  IndexView given_offsets;
  States given_states;
  int64_t scratch_bytes = 0;

  static RepairOffsets plan(const Conv& conv) {
    const int64_t bytes = (2 * conv.sequences + 1) * sizeof(int64_t);
    return {{conv.x.dtype, /*blocks=*/1}, conv.cu_seqlens, conv.states, bytes};
  }

  // Makes the later launches read the repaired indices.
  static void redirect(Conv& conv, void* scratch) {
    int64_t* offsets = static_cast<int64_t*>(scratch);
    conv.cu_seqlens = {offsets, 1, 0, IndexType::kInt64};
    conv.states.slot_of = {offsets + conv.sequences + 1, 1, 0, IndexType::kInt64};
    conv.states.pad_slot = -1;
  }
};

// Overwrites the results with NaN where `cu_seqlens` is wrong.
struct CheckOffsets : Launch {
  static constexpr const char* kName = "check_offsets";

  static CheckOffsets plan(const Conv& conv) {
    return {{conv.x.dtype, ceil_div(conv.sequences + 1, kThreads)}};
  }
};

// Fills Conv::unpadded_lengths, with a block for each batch entry.
struct FindUnpaddedLengths : Launch {
  static constexpr const char* kName = "unpadded_lengths";

  int64_t scratch_bytes = 0;

  static FindUnpaddedLengths plan(const Conv& conv) {
    const int64_t bytes = conv.batch_size * sizeof(int64_t);
    return {{conv.x.dtype, /*blocks=*/conv.batch_size}, bytes};
  }
};

// Adds up the partial sums that a backward's bands leave in scratch.
struct ReduceFilterGradient : Launch {
  static constexpr const char* kName = "filter_gradient";

  int64_t bands = 0;
  int column_bits = 0;  // a block has 2^column_bits sums, and its other threads share the bands
  int64_t scratch_bytes = 0;

  static ReduceFilterGradient plan(const Conv& conv, int64_t bands, const Card& card);
};

// Fills `dinitial`, and adds `dfinal` to `dx`.
struct StateGradients : Launch {
  static constexpr const char* kName = "state_gradients";
  static constexpr const char* kKeyNames = "taps";
  using Compiled =
      InstanceList<Instance<kAnyType, kSmallStencil>, Instance<kAnyType, kLargeStencil>>;

  Filter filter;
  ItemGrid grid;

  static StateGradients plan(const Conv& conv);
};

// Writes each sequence's last inputs to the final states, which may be the initial ones.
struct SaveStates : Launch {
  static constexpr const char* kName = "save_states";
  static constexpr const char* kKeyNames = "fusion";
  using Compiled = InstanceList<Instance<kAnyType>, Instance<k16Bit, Fusion::kGated>>;

  ItemGrid grid;

  static SaveStates plan(const Conv& conv, Fusion fusion) {
    const Keys keys = {conv.x.dtype, traits_of(fusion).has_prologue ? fusion : Fusion::kNone};
    const ItemGrid grid(conv.channels, kThreads);
    return {{keys, grid.blocks(conv.sequences)}, grid};
  }
};

}  // namespace causal_conv1d::gpu
