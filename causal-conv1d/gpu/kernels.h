// The kernels' host entry points. backend.cu chooses among them.
#pragma once

#include <initializer_list>

#include "../backend.h"

namespace causal_conv1d::gpu {

constexpr int kMaxWindow = 8;  // taps of a walk, and bits of a mask
constexpr int kMaxLags = 12;   // inputs that one channel-first output spans

// The longest channel-first output that a strided update stores in whole cache lines.
constexpr int kMostGatheredTokens = 24;

inline bool is_varlen(const Conv& conv) { return conv.seq_idx || conv.cu_seqlens; }

inline bool has_varlen_states(const Conv& conv) {
  return conv.cu_seqlens && (conv.states.values || conv.states.slot_of);
}

inline bool overlaps_states(const Conv& conv, const View& view) {
  const States& states = conv.states;
  const auto begin = [](const View& of) { return reinterpret_cast<intptr_t>(of.data); };
  const auto end = [&](const View& of) {
    return begin(of) + (of.offset(states.slots - 1, conv.channels - 1, states.columns - 1) + 1) *
                           size_of(of.dtype);
  };
  return states.values && begin(view) < end(states.values) && begin(states.values) < end(view);
}

inline bool is_the_states(const Conv& conv, const View& view) {
  const View& states = conv.states.values;
  return view && view.data == states.data && view.batch_stride == states.batch_stride &&
         view.channel_stride == states.channel_stride && view.time_stride == states.time_stride;
}

// Each `views` are the call's tensors with the shape of `x`, where they are given. Each
// `final_states` is optional, and apart from the initial ones unless stated.

// Right for nearly any strides, and fast where channels are neighbours.
bool suits_channel_last(const Conv& conv, std::initializer_list<View> views);
// `final_states` may overlap the initial ones.
void channel_last_forward(const Conv& conv, const View& out, const View& final_states,
                          Context& context);
// Includes the gradients of the states.
void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context);

// The same for the commonest of those calls, and faster.
bool suits_dense_forward(const Conv& conv, const View& final_states, const Context& context);
void dense_forward(const Conv& conv, const View& out, const View& final_states, Context& context);
bool suits_dense_backward(const Conv& conv, const Gradients& gradients, const Context& context);
void dense_backward(const Conv& conv, const Gradients& gradients, Context& context);

bool suits_channel_first(const Conv& conv, std::initializer_list<View> views);
// Neither serves has_varlen_states. The backward includes the gradients of the states.
void channel_first_forward(const Conv& conv, const View& out, Context& context);
void channel_first_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Channel-first with a few taps, at any dilation and alignment.
bool suits_staged(const Conv& conv, std::initializer_list<View> views);
void staged_forward(const Conv& conv, const View& out, Context& context);
void staged_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Completes a backward: fills `dinitial`, and adds `dfinal` to `dx`.
void state_gradients(const Conv& conv, const Gradients& gradients, Context& context);

// Any call. The backward includes the gradients of the states.
void tiled_forward(const Conv& conv, const View& out, Context& context);
void tiled_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Writes each sequence's last inputs to `target`, which may be the states that it reads. Given
// `out` it is a whole update: right without `cu_seqlens`, and fast for a few taps and tokens.
void save_states(const Conv& conv, const View& target, Context& context, const View& out = {});

// A whole update of a few tokens. Each serves more layouts than the one before, and slower.
bool suits_plain_update(const Conv& conv, const View& out);
void plain_update(const Conv& conv, const View& out, Context& context);
bool suits_packed_update(const Conv& conv);
void packed_update(const Conv& conv, const View& out, Context& context);
bool suits_strided_update(const Conv& conv);
void strided_update(const Conv& conv, const View& out, Context& context);

}  // namespace causal_conv1d::gpu
