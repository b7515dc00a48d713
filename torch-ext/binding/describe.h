// Checks the parts of a call, and describes them to a backend.
#pragma once

#include <array>

#include "argument.h"
#include "draft.h"

namespace causal_conv1d::ops {

constexpr ViewAxes kFilterAxes = {ViewAxes::kNone, 0, 1};

// `x` and the filter, with one sequence in each batch entry.
inline Conv describe_conv(Arguments& arguments, const Tensor& weight, const OptionalTensor& bias,
                          int64_t activation, int64_t dilation, Fusion fusion) {
  const Argument& x = arguments.x;
  Conv conv;
  conv.x = x.view();
  conv.sequences = conv.batch_size = x.sizes[0];
  conv.channels = x.sizes[1] / traits_of(fusion).slices;
  conv.length = x.rank() == 3 ? x.sizes[2] : 1;
  require(conv.channels * traits_of(fusion).slices == x.sizes[1]);

  const Argument& taps = arguments.read(weight, {conv.channels, kAny});
  const int64_t width = taps.sizes[1];
  require(width >= 1 && width <= kMaxWidth);
  require(dilation >= 1 && (width == 1 || dilation <= kMaxHistory / (width - 1)));
  require(activation >= 0 && activation < static_cast<int64_t>(Activation::kCount));
  conv.filter = {taps.view(kFilterAxes), arguments.read(bias, {conv.channels}).view(kFilterAxes),
                 static_cast<int>(width), width == 1 ? 1 : static_cast<int>(dilation),
                 static_cast<Activation>(activation)};
  return conv;
}

inline void cut_into_sequences(Conv& conv, Arguments& arguments, const Tensor& cu_seqlens) {
  const Argument& offsets = arguments.read(cu_seqlens, {kAny});
  conv.cu_seqlens = offsets.indices();
  conv.sequences = offsets.sizes[0] - 1;
  require(conv.sequences >= 0 && conv.batch_size == 1);
}

inline std::array<int64_t, 3> states_shape(const Conv& conv) {
  return {conv.sequences, conv.channels, conv.states.columns};
}

// What a forward and a backward add. Returns the initial states.
inline const Argument& describe_sequences(Conv& conv, Arguments& arguments,
                                          const OptionalTensor& seq_idx,
                                          const OptionalTensor& cu_seqlens,
                                          const OptionalTensor& initial_states) {
  require(arguments.x.rank() == 3);
  conv.seq_idx = arguments.read(seq_idx, {conv.batch_size, conv.length}).indices();
  if (cu_seqlens && !seq_idx) cut_into_sequences(conv, arguments, *cu_seqlens);
  conv.states.slots = conv.sequences;
  conv.states.columns = conv.filter.history();
  const Argument& states = arguments.read(initial_states, states_shape(conv));
  conv.states.values = states.view();
  return states;
}

// The pool is written, so it comes after all that a call only reads.
inline void describe_pool(Conv& conv, Arguments& arguments, const Tensor& conv_state,
                          const OptionalTensor& slots) {
  States& states = conv.states;
  states.slot_of = arguments.read(slots, {conv.sequences}).indices();
  const Argument& pool = arguments.written(conv_state, {kAny, conv.channels, kAny});
  states.values = pool.view();
  states.slots = pool.sizes[0];
  states.columns = pool.sizes[2];
  require(states.columns >= conv.filter.history() && (slots || states.slots >= conv.sequences));
}

inline Windows describe_windows(const Conv& conv, Arguments& arguments, const Tensor& tensor,
                                const IndexView& row_of, bool is_chain) {
  const Argument& windows = arguments.written(
      tensor, {kAny, kAny, conv.channels, conv.filter.history()}, {nullptr, is_chain});
  const int64_t rows = windows.sizes[0], steps = windows.sizes[1];
  require((row_of || rows >= conv.sequences) && (conv.cu_seqlens || steps >= conv.length));
  return {true, windows.view({0, 2, 3}), windows.stride(1), rows, steps, row_of};
}

inline Fusion fusion_of(int64_t code) {
  require(code >= 0 && code < static_cast<int64_t>(Fusion::kCount));
  return static_cast<Fusion>(code);
}

// Without `sizes` it has one part. The parts have no views yet.
inline Outputs describe_outputs(const Conv& conv, Fusion fusion, const std::optional<Sizes>& sizes,
                                const std::optional<Sizes>& head_sizes, double eps) {
  Outputs outputs = {fusion, {{{}, conv.channels}}, 1, static_cast<float>(eps)};
  if (!sizes || sizes->empty()) return outputs;
  require(traits_of(fusion).has_parts && sizes->size() <= kMaxParts);
  require(head_sizes && head_sizes->size() == sizes->size());
  outputs.part_count = static_cast<int>(sizes->size());
  int64_t channels_left = conv.channels;
  for (int i = 0; i < outputs.part_count; ++i) {
    outputs.parts[i] = {{}, (*sizes)[i], (*head_sizes)[i]};
    require(outputs.parts[i].channels > 0 && outputs.parts[i].channels <= channels_left);
    channels_left -= outputs.parts[i].channels;
  }
  require(channels_left == 0);
  return outputs;
}

}  // namespace causal_conv1d::ops
