#include "ops.h"

#include "backend.h"
#include "describe.h"
#include "torch_context.h"

namespace causal_conv1d::ops {
namespace {

constexpr Axes kTokenFirstAxis = {Axes::kNone, 1, 0};

Tensor run_update(const Conv& conv, const Argument& x) {
  TorchContext context(x);
  Tensor out = context.empty_like(x);
  causal_conv1d::update(conv, Argument("out", out).view(), context);
  return out;
}

}  // namespace

Tensor forward(const Tensor& x_tensor, const Tensor& weight, const OptionalTensor& bias,
               const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
               const OptionalTensor& initial_states, const OptionalTensor& final_states_out,
               int64_t activation, int64_t dilation) {
  const Argument x("x", x_tensor);
  const Conv conv =
      describe_conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, activation, dilation);
  const View final_states =
      states_view(conv, x, Argument("final_states_out", final_states_out).writable());

  TorchContext context(x);
  Tensor out = context.empty_like(x);
  causal_conv1d::forward(conv, Argument("out", out).view(), final_states, context);
  return out;
}

void backward(const Tensor& x_tensor, const Tensor& weight, const OptionalTensor& bias,
              const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
              const OptionalTensor& initial_states, const Tensor& dout,
              const OptionalTensor& dfinal_states, const Tensor& dx, const Tensor& dweight,
              const OptionalTensor& dbias, const OptionalTensor& dinitial_states,
              int64_t activation, int64_t dilation) {
  const Argument x("x", x_tensor);
  const Conv conv =
      describe_conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, activation, dilation);
  Gradients gradients =
      describe_gradients(conv, x, dfinal_states, dx, dweight, dbias, dinitial_states);
  gradients.dout = Argument("dout", dout).shaped(x.sizes()).beside(x).typed_as(x).view();

  TorchContext context(x);
  causal_conv1d::backward(conv, gradients, context);
}

Tensor update(const Tensor& x_tensor, const Tensor& conv_state, const Tensor& weight,
              const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
              const OptionalTensor& conv_state_indices, int64_t activation, int64_t dilation) {
  const Argument x("x", x_tensor);
  return run_update(describe_update(x, conv_state, weight, bias, cache_seqlens, conv_state_indices,
                                    activation, dilation),
                    x);
}

Tensor prefill(const Tensor& x_tensor, const Tensor& conv_state, const Tensor& weight,
               const OptionalTensor& bias, const Tensor& cu_seqlens,
               const OptionalTensor& conv_state_indices, const OptionalTensor& has_initial_state,
               int64_t activation, int64_t dilation) {
  const Argument x("x", x_tensor);
  return run_update(describe_prefill(x, conv_state, weight, bias, cu_seqlens, conv_state_indices,
                                     has_initial_state, activation, dilation),
                    x);
}

Tensor varlen_states(const Tensor& x_tensor, const Tensor& cu_seqlens, int64_t state_len) {
  const Argument x("x", x_tensor);
  Conv conv;
  conv.x = x.shaped({kAny, kAny}).view(kTokenFirstAxis);
  conv.batch_size = 1;
  conv.channels = x.size(1);
  conv.length = x.size(0);
  cut_into_sequences(conv, x, {"cu_seqlens", cu_seqlens});
  if (state_len < 0) fail("state_len must be at least 0, got ", state_len);
  conv.states.slots = conv.sequences;
  conv.states.columns = state_len;

  TorchContext context(x);
  const int64_t pitch = std::max<int64_t>(conv.channels, 1);
  Tensor states =
      context.empty({conv.sequences, conv.channels, state_len},
                    {std::max<int64_t>(state_len, 1) * pitch, 1, pitch}, x.torch_dtype());
  last_inputs(conv, Argument("states", states).view(), context);
  return states;
}

}  // namespace causal_conv1d::ops
