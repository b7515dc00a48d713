// One call of the backend, and the options that it uses.
#pragma once

#include "../problem.h"

namespace causal_conv1d::gpu {

enum class Op { kForward, kBackward, kUpdate, kDraft };

struct Call {
  Op op;
  Conv conv;
  View out;
  View final_states;  // in an update, the pool itself
  Gradients gradients;
  Outputs outputs;  // no parts unless it is fused. `out` or `dout` is then the first
  Drafts drafts;

  Fusion fusion() const { return outputs.fusion; }
  bool is_fused() const { return fusion() != Fusion::kNone; }

  // What the main kernel writes, with the shape of `x`. It is absent where `x` is empty.
  const View& result() const { return op == Op::kBackward ? gradients.dx : out; }
};

// Each kernel declares the options that it supports, and gets no call that uses any other.
using Options = uint32_t;
enum Option : Options {
  kDilation = 1 << 0,
  kSeqIdx = 1 << 1,
  kCuSeqlens = 1 << 2,
  kStates = 1 << 3,        // initial or final states, or their gradients
  kVarlenStates = 1 << 4,  // those together with `cu_seqlens`
  kSlots = 1 << 5,         // `conv_state_indices`
  kHasInitialState = 1 << 6,
  kRing = 1 << 7,  // `cache_seqlens`
  kFused = 1 << 8,
  kKeepsPadding = 1 << 9,      // `out=`, where there can be padding
  kInPlace = 1 << 10,          // `out` is `x`
  kOtherActivation = 1 << 11,  // any but the identity and SiLU, which the models use
};

// What a kernel supports by finding its sequences with sequence_at(), and asking skips_output().
constexpr Options kSequenceOptions =
    kCuSeqlens | kStates | kVarlenStates | kSlots | kHasInitialState | kRing | kKeepsPadding;

// What the generic and staged kernels support. A backward has no pool.
constexpr Options generic_options(bool is_backward) {
  return kDilation | kSeqIdx | kOtherActivation |
         (is_backward ? kCuSeqlens | kStates | kVarlenStates : kSequenceOptions);
}

inline Options options_of(const Call& call) {
  // These name every field, so a new one doesn't compile until someone has looked at it here.
  const auto& [op, conv, out, final_states, gradients, outputs, drafts] = call;
  const auto& [x, batch_size, channels, length, sequences, filter, seq_idx, cu_seqlens, states,
               keeps_padding, unpadded_lengths] = conv;
  const auto& [weight, bias, width, dilation, activation] = filter;
  const auto& [initial_states, slots, columns, slot_of, has_values, ring_position, pad_slot] =
      states;
  const auto& [dout, dfinal, dx, dweight, dbias, dinitial] = gradients;
  // Only the draft kernels get these, and both take them all.
  [[maybe_unused]] const auto& [history_at_front, counts, parents, first_child, next_sibling,
                                windows] = drafts;

  const bool has_states = initial_states || final_states || dfinal || dinitial;
  Options options = 0;
  if (dilation > 1) options |= kDilation;
  if (seq_idx) options |= kSeqIdx;
  if (cu_seqlens) options |= kCuSeqlens;
  if (has_states) options |= kStates;
  if (has_states && cu_seqlens) options |= kVarlenStates;
  if (slot_of) options |= kSlots;
  if (has_values) options |= kHasInitialState;
  if (ring_position) options |= kRing;
  if (call.is_fused()) options |= kFused;
  if (keeps_padding && (slot_of || cu_seqlens)) options |= kKeepsPadding;
  if (out && out.data == x.data) options |= kInPlace;
  if (activation != Activation::kIdentity && activation != Activation::kSilu)
    options |= kOtherActivation;
  return options;
}

inline bool is_varlen(const Conv& conv) { return conv.seq_idx || conv.cu_seqlens; }

inline int64_t token_count(const Conv& conv) { return conv.batch_size * conv.length; }

inline int64_t element_count(const Conv& conv) { return token_count(conv) * conv.channels; }

}  // namespace causal_conv1d::gpu
