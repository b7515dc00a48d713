// The operator one element at a time, for any strides, dtypes and options. The kernels use it for
// the few elements at the ends of a sequence.
#pragma once

#include "../../sequence.h"
#include "../tuning.h"
#include "vec.h"

namespace causal_conv1d::gpu {

CONV_DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }

// The output of a sequence that is skipped: NaN for a slot past the pool, and 0 for padding.
CONV_DEVICE float skipped_output(Status status) {
  return status == Status::kBadSlot ? not_a_number() : 0.0f;
}

// Calls `put(values)` with that output in a few channels, for each of `length` tokens.
template <int kChannels, typename Put>
CONV_DEVICE void put_skipped_outputs(Status status, int length, Put put) {
  float outputs[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) outputs[c] = skipped_output(status);
#pragma unroll 1
  for (int i = 0; i < length; ++i) put(outputs);
}

// One channel of a sequence that has a state.
struct StateReader {
  const States& states;
  const Sequence& sequence;
  const int64_t channel;
  const int64_t offset = states.values.offset(sequence.slot, channel, 0);

  // `position` is from -columns to -1.
  CONV_DEVICE DynamicElement load(int64_t position) const {
    const int64_t column = sequence.state_column(position, states.columns);
    return DynamicElement::load(states.values, offset + column * states.values.time_stride);
  }
};

// The input at a position of a sequence: a token of `x`, or where negative a column of its state.
// It is 0, and nothing is read, where it isn't `wanted`.
CONV_DEVICE float input_at(const Conv& conv, const Sequence& sequence, int64_t channel,
                           int64_t position, bool wanted = true) {
  const States& states = conv.states;
  const bool in_x = position >= 0;
  const int64_t offset =
      in_x ? conv.x.offset(sequence.batch, channel, sequence.begin + position)
           : states.values.offset(sequence.slot, channel,
                                  sequence.state_column(position, states.columns));
  const DType dtype = in_x ? conv.x.dtype : states.values.dtype;
  return DynamicElement::load(in_x ? conv.x.data : states.values.data, dtype, offset,
                              wanted && (in_x || sequence.has_state))
      .value(dtype);
}

// Stores the gradient of the input at `position`, in `x` or in the initial state, given the part
// that comes through the outputs. The sequence is unpadded.
CONV_DEVICE void store_input_gradient(const Conv& conv, const Gradients& gradients,
                                      const Sequence& sequence, int64_t channel, int64_t position,
                                      float gradient) {
  const int history = conv.filter.history();
  const int64_t column = position - sequence.length + history;
  if (gradients.dfinal && column >= 0 && column < history &&
      reaches_final_state(conv, sequence, position)) {
    gradient += load(gradients.dfinal, sequence.slot, channel, column);
  }
  if (position >= 0) {
    store(gradients.dx, sequence.batch, channel, sequence.begin + position, gradient);
  } else {
    store(gradients.dinitial, sequence.slot, channel, position + history, gradient);
  }
}

}  // namespace causal_conv1d::gpu
