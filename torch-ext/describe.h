// Checks an op's tensors, and describes them to a backend.
#pragma once

#include "argument.h"
#include "draft.h"
#include "ops.h"

namespace causal_conv1d::ops {

constexpr Axes kChannelFirstAxis = {Axes::kNone, 0, 1};  // weights and biases

inline Filter describe_filter(const Conv& conv, const Argument& x, const Argument& weight,
                              const Argument& bias, int64_t activation, int64_t dilation) {
  const int64_t channels = conv.channels;
  const int64_t width = weight.shaped({channels, kAny}).beside(x).size(1);
  if (width < 1 || width > kMaxWidth) {
    fail("weight must have a width of 1 to ", kMaxWidth, ", got ", width);
  }
  if (dilation < 1 || (width > 1 && dilation > kMaxHistory / (width - 1))) {
    fail("dilation must be at least 1, with (width - 1) * dilation at most ", kMaxHistory, ", got ",
         dilation, " with width ", width);
  }
  if (activation < 0 || activation >= static_cast<int64_t>(Activation::kCount)) {
    fail("activation must be 0 to ", static_cast<int64_t>(Activation::kCount) - 1, ", got ",
         activation);
  }
  return {weight.view(kChannelFirstAxis), bias.shaped({channels}).beside(x).view(kChannelFirstAxis),
          static_cast<int>(width), width == 1 ? 1 : static_cast<int>(dilation),
          static_cast<Activation>(activation)};
}

// One sequence in each batch entry. `x` has two or three axes.
inline Conv describe_batch(const Argument& x, int slices) {
  if (x.size(1) % slices != 0)
    fail("x must have a multiple of ", slices, " channels, got ", x.size(1));
  Conv conv;
  conv.x = x.view();
  conv.sequences = conv.batch_size = x.size(0);
  conv.channels = x.size(1) / slices;
  conv.length = x.sizes().size() == 3 ? x.size(2) : 1;
  return conv;
}

inline void cut_into_sequences(Conv& conv, const Argument& x, const Argument& cu_seqlens) {
  conv.cu_seqlens = cu_seqlens.shaped({kAny}).beside(x).indices();
  conv.sequences = cu_seqlens.size(0) - 1;
  if (conv.sequences < 0) fail("cu_seqlens must hold at least one offset, got none");
  if (conv.batch_size != 1)
    fail("x must have a batch size of 1 with cu_seqlens, got ", conv.batch_size);
}

// An argument with one state for each sequence.
inline View states_view(const Conv& conv, const Argument& x, const Argument& states) {
  return states.shaped({conv.sequences, conv.channels, conv.states.columns}).beside(x).view();
}

// The arguments that forward and backward share.
inline Conv describe_conv(const Argument& x, const Tensor& weight, const OptionalTensor& bias,
                          const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                          const OptionalTensor& initial_states, int64_t activation,
                          int64_t dilation, int slices = 1) {
  Conv conv = describe_batch(x.shaped({kAny, kAny, kAny}), slices);
  conv.filter = describe_filter(conv, x, {"weight", weight}, {"bias", bias}, activation, dilation);
  conv.seq_idx =
      Argument("seq_idx", seq_idx).shaped({conv.batch_size, conv.length}).beside(x).indices();
  if (cu_seqlens && !seq_idx) cut_into_sequences(conv, x, {"cu_seqlens", cu_seqlens});
  conv.states.slots = conv.sequences;
  conv.states.columns = conv.filter.history();
  conv.states.values = states_view(conv, x, {"initial_states", initial_states});
  return conv;
}

inline States describe_pool(const Conv& conv, const Argument& x, const Argument& pool,
                            const Argument& slots) {
  States states;
  states.values = pool.shaped({kAny, conv.channels, kAny}).beside(x).writable().view();
  states.slots = pool.size(0);
  states.columns = pool.size(2);
  states.slot_of = slots.shaped({conv.sequences}).beside(x).indices();
  if (states.columns < conv.filter.history()) {
    fail(pool.name(), " must have at least (width - 1) * dilation = ", conv.filter.history(),
         " columns, got ", states.columns);
  }
  if (!states.slot_of && states.slots < conv.sequences) {
    fail(pool.name(), " must have a slot for each of the ", conv.sequences, " sequences, got ",
         states.slots);
  }
  return states;
}

inline Conv describe_update(const Argument& x, const Tensor& conv_state, const Tensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
                            const OptionalTensor& conv_state_indices, int64_t activation,
                            int64_t dilation, int slices = 1) {
  Conv conv = describe_batch(x.sizes().size() == 2 ? x : x.shaped({kAny, kAny, kAny}), slices);
  conv.filter = describe_filter(conv, x, {"weight", weight}, {"bias", bias}, activation, dilation);
  conv.states = describe_pool(conv, x, {"conv_state", conv_state},
                              {"conv_state_indices", conv_state_indices});
  conv.states.ring_position =
      Argument("cache_seqlens", cache_seqlens).shaped({conv.batch_size}).beside(x).indices();
  return conv;
}

inline Conv describe_prefill(const Argument& x, const Tensor& conv_state, const Tensor& weight,
                             const OptionalTensor& bias, const Tensor& cu_seqlens,
                             const OptionalTensor& conv_state_indices,
                             const OptionalTensor& has_initial_state, int64_t activation,
                             int64_t dilation, int slices = 1) {
  Conv conv = describe_batch(x.shaped({kAny, kAny, kAny}), slices);
  conv.filter = describe_filter(conv, x, {"weight", weight}, {"bias", bias}, activation, dilation);
  cut_into_sequences(conv, x, {"cu_seqlens", cu_seqlens});
  conv.states = describe_pool(conv, x, {"conv_state", conv_state},
                              {"conv_state_indices", conv_state_indices});
  conv.states.has_values =
      Argument("has_initial_state", has_initial_state).shaped({conv.sequences}).beside(x).flags();
  return conv;
}

inline Conv describe_draft(const Argument& x, const Tensor& conv_state, const Tensor& weight,
                           const OptionalTensor& bias, const OptionalTensor& cu_seqlens,
                           const OptionalTensor& conv_state_indices, int64_t activation,
                           int64_t dilation, int slices = 1) {
  Conv conv = describe_batch(x.shaped({kAny, kAny, kAny}), slices);
  conv.filter = describe_filter(conv, x, {"weight", weight}, {"bias", bias}, activation, dilation);
  if (cu_seqlens) cut_into_sequences(conv, x, {"cu_seqlens", cu_seqlens});
  if (std::max(conv.length, conv.sequences) > kMaxDraftSize)
    fail("x must have at most ", kMaxDraftSize, " tokens and as many sequences");
  conv.states = describe_pool(conv, x, {"conv_state", conv_state},
                              {"conv_state_indices", conv_state_indices});
  return conv;
}

inline Windows describe_windows(const Conv& conv, const Argument& x, const Argument& values,
                                const Argument& row_of) {
  if (row_of && !values) fail("windows must be given with window_indices");
  if (!values) return {};
  values.shaped({kAny, kAny, conv.channels, conv.filter.history()}).beside(x).writable();
  const Windows windows = {
      true,           values.view({0, 2, 3}), values.stride(1),
      values.size(0), values.size(1),         row_of.shaped({conv.sequences}).beside(x).indices()};
  if (!row_of && windows.rows < conv.sequences)
    fail("windows must have a row for each of the ", conv.sequences, " sequences");
  if (!conv.cu_seqlens && windows.steps < conv.length)
    fail("windows must have a step for each of the ", conv.length, " tokens");
  return windows;
}

inline Drafts describe_draft_options(const Conv& conv, const Argument& x, bool history_at_front,
                                     const OptionalTensor& counts, const OptionalTensor& parents,
                                     const OptionalTensor& first_child,
                                     const OptionalTensor& next_sibling,
                                     const OptionalTensor& parents_out,
                                     const OptionalTensor& windows,
                                     const OptionalTensor& window_indices) {
  const auto of_tokens = [&](const Argument& argument) {
    return argument.shaped({conv.batch_size, conv.length}).beside(x).indices();
  };
  const int links = first_child.has_value() + next_sibling.has_value() + parents_out.has_value();
  if (links > 0 && (links < 3 || parents || conv.cu_seqlens))
    fail(
        "first_child must come with next_sibling and parents_out, and without parents and "
        "cu_seqlens");
  const Drafts drafts = {
      history_at_front,
      Argument("counts", counts).shaped({conv.sequences}).beside(x).indices(),
      links ? of_tokens(Argument("parents_out", parents_out).writable())
            : of_tokens({"parents", parents}),
      of_tokens({"first_child", first_child}),
      of_tokens({"next_sibling", next_sibling}),
      describe_windows(conv, x, {"windows", windows}, {"window_indices", window_indices})};
  if (!history_at_front && conv.states.columns > kMaxDraftSize)
    fail("conv_state must have at most ", kMaxDraftSize, " columns");
  if (keeps_every_token(drafts) && !conv.cu_seqlens && conv.length > spare_columns(conv) + 1)
    fail("conv_state must have room for ", conv.length, " tokens with counts");
  if (drafts.parents && drafts.windows.values &&
      windows_overlap(drafts.windows, conv.filter.history()))
    fail("windows must not overlap each other for a tree");
  return drafts;
}

// All but `dout`.
inline Gradients describe_gradients(const Conv& conv, const Argument& x,
                                    const OptionalTensor& dfinal_states, const Tensor& dx,
                                    const Tensor& dweight, const OptionalTensor& dbias,
                                    const OptionalTensor& dinitial_states) {
  const auto parameter = [&](const Argument& argument, Sizes shape) {
    return argument.shaped(shape).beside(x).writable().view(kChannelFirstAxis);
  };
  Gradients gradients;
  gradients.dfinal = states_view(conv, x, {"dfinal_states", dfinal_states});
  gradients.dx = Argument("dx", dx).writable().shaped(x.sizes()).beside(x).typed_as(x).view();
  gradients.dweight = parameter({"dweight", dweight}, {conv.channels, conv.filter.width});
  gradients.dbias = parameter({"dbias", dbias}, {conv.channels});
  gradients.dinitial =
      states_view(conv, x, Argument("dinitial_states", dinitial_states).writable());
  return gradients;
}

}  // namespace causal_conv1d::ops
