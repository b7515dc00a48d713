// The convolution and its backward with a fusion.
#include "describe.h"
#include "outputs.h"

namespace causal_conv1d::ops {

Tensors fused_forward(const Tensor& x_tensor, const Tensor& weight, const OptionalTensor& bias,
                      const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                      const OptionalTensor& initial_states, const OptionalTensor& final_states_out,
                      int64_t activation, int64_t dilation, int64_t fusion, Sizes sizes,
                      Sizes head_sizes, double eps) {
  const Argument x("x", x_tensor);
  const Conv conv = describe_conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, activation,
                                  dilation, slices_of(fusion_of(fusion)));
  const View final_states =
      states_view(conv, x, Argument("final_states_out", final_states_out).writable());
  return run_into(conv, x, describe_fusion(conv, fusion, sizes, head_sizes, eps), {},
                  [&](const Fused& fused, Context& context) {
                    return causal_conv1d::fused_forward(conv, fused, final_states, context);
                  });
}

bool fused_backward(const Tensor& x_tensor, const Tensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                    const OptionalTensor& initial_states, const Tensors& douts,
                    const OptionalTensor& dfinal_states, const Tensor& dx, const Tensor& dweight,
                    const OptionalTensor& dbias, const OptionalTensor& dinitial_states,
                    int64_t activation, int64_t dilation, int64_t fusion, Sizes sizes,
                    Sizes head_sizes, double eps) {
  const Argument x("x", x_tensor);
  const Conv conv = describe_conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, activation,
                                  dilation, slices_of(fusion_of(fusion)));
  const Gradients gradients =
      describe_gradients(conv, x, dfinal_states, dx, dweight, dbias, dinitial_states);
  std::optional<Fused> fused = describe_fusion(conv, fusion, sizes, head_sizes, eps);
  if (!fused) return false;
  if (static_cast<int>(douts.size()) != fused->part_count)
    fail("douts must hold ", fused->part_count, " tensors, got ", douts.size());
  for (int i = 0; i < fused->part_count; ++i)
    fused->parts[i].view = part_view(conv, x, fused->parts[i], {"dout", douts[i]});
  TorchContext context(x);
  return causal_conv1d::fused_backward(conv, *fused, gradients, context);
}

}  // namespace causal_conv1d::ops
