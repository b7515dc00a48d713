// The kernels' host entry points. backend.cu chooses among them.
#pragma once

#include <initializer_list>

#include "../backend.h"

namespace causal_conv1d::gpu {

constexpr int kMaxWindow = 8;
constexpr int kMaxLags = 12;

// Up to kMaxWindow taps. Right for any strides and dilation, fast where channels are neighbours.
void channel_last_forward(const Conv& conv, const View& out, Context& context);
void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context);

// A time stride of 1 in the result, and a history below kMaxLags. With `seq_idx`, up to kMaxWindow
// taps and no dilation.
void channel_first_forward(const Conv& conv, const View& out, Context& context);
void channel_first_backward(const Conv& conv, const Gradients& gradients, Context& context);

// The same, faster, where they suit the call and its tensors with the shape of `x`.
bool suits_plain(const Conv& conv, std::initializer_list<View> views);
void plain_forward(const Conv& conv, const View& out, Context& context);
void plain_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Completes any backward above: fills `dinitial`, and adds `dfinal` to `dx`.
void state_gradients(const Conv& conv, const Gradients& gradients, Context& context);

// Any filter and strides. The backward includes the gradients of the states.
void tiled_forward(const Conv& conv, const View& out, Context& context);
void tiled_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Writes each sequence's last inputs to `target`, which may be the states that it reads. Given
// `out`, it is a whole update: right for any call with no `cu_seqlens`, and fast for a few taps and
// tokens.
void save_states(const Conv& conv, const View& target, Context& context, const View& out = {});

// An update of a few tokens, where it suits the state.
bool suits_packed_update(const Conv& conv);
void packed_update(const Conv& conv, const View& out, Context& context);

}  // namespace causal_conv1d::gpu
