// The kernels' host entry points. backend.cu chooses among them.
#pragma once

#include "../backend.h"

namespace causal_conv1d::gpu {

// Up to kMaxWindow taps. Right for any strides and dilation, fast where channels are neighbours.
void channel_last_forward(const Conv& conv, const View& out, Context& context);
void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Up to kMaxWindow taps, no dilation, and a time stride of 1 in `x` and in the result.
void channel_first_forward(const Conv& conv, const View& out, Context& context);
void channel_first_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Completes either backward above: fills `dinitial`, and adds `dfinal` to `dx`.
void state_gradients(const Conv& conv, const Gradients& gradients, Context& context);

// Any filter and strides. The backward includes the gradients of the states.
void tiled_forward(const Conv& conv, const View& out, Context& context);
void tiled_backward(const Conv& conv, const Gradients& gradients, Context& context);

// Writes each sequence's last inputs to `target`, which may be the states that it reads.
void save_states(const Conv& conv, const View& target, Context& context);

// A whole update in one launch, for a few tokens: with any states, or with those that pack.
void general_update(const Conv& conv, const View& out, Context& context);
bool suits_packed_update(const Conv& conv);
void packed_update(const Conv& conv, const View& out, Context& context);

}  // namespace causal_conv1d::gpu
