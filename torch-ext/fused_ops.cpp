#include <numeric>

#include "backend.h"
#include "describe.h"
#include "torch_context.h"

namespace causal_conv1d::ops {
namespace {

Fusion fusion_of(int64_t code) {
  constexpr auto kCount = static_cast<int64_t>(Fusion::kCount);
  if (code < 1 || code >= kCount) fail("fusion must be 1 to ", kCount - 1, ", got ", code);
  return static_cast<Fusion>(code);
}

// Its parts have no views yet. There is none for a call that no kernel could serve, which saves
// allocating its outputs.
std::optional<Fused> describe_fusion(const Conv& conv, int64_t fusion, Sizes sizes,
                                     Sizes head_sizes, double eps) {
  Fused fused = {fusion_of(fusion), {{{}, conv.channels}}, 1, static_cast<float>(eps)};
  if (!conv.x || conv.x.channel_stride != 1 || conv.x.dtype == DType::kFloat32) return {};
  if (fused.fusion != Fusion::kSplit) return fused;
  const auto is_size = [&](int64_t size) { return size > 0 && size <= conv.channels; };
  if (sizes.size() != head_sizes.size() || !std::all_of(sizes.begin(), sizes.end(), is_size) ||
      std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) != conv.channels) {
    fail("sizes must add up to the ", conv.channels,
         " channels of x, and have a head size each, got ", Shape{sizes}, " and ",
         Shape{head_sizes});
  }
  if (sizes.size() > kMaxParts) return {};
  fused.part_count = static_cast<int>(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) fused.parts[i] = {{}, sizes[i], head_sizes[i]};
  return fused;
}

// Allocates each part, dense and channel-last, and returns them if `launch` serves the call.
template <typename Launch>
Tensors run(const Conv& conv, const Argument& x, std::optional<Fused> fused, Launch launch) {
  if (!fused) return {};
  TorchContext context(x);
  Tensors outs;
  outs.reserve(fused->part_count);
  for (int i = 0; i < fused->part_count; ++i) {
    Part& part = fused->parts[i];
    const int64_t shape[] = {conv.batch_size, part.channels, conv.length};
    const int64_t strides[] = {conv.length * part.channels, 1, part.channels};
    const size_t rank = x.sizes().size();
    outs.push_back(context.empty(Sizes(shape, rank), Sizes(strides, rank), x.torch_dtype()));
    part.view = Argument("out", outs.back()).view();
  }
  if (!launch(conv, *fused, context)) outs.clear();
  return outs;
}

}  // namespace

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
  return run(conv, x, describe_fusion(conv, fusion, sizes, head_sizes, eps),
             [&](const Conv&, const Fused& fused, Context& context) {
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
  for (int i = 0; i < fused->part_count; ++i) {
    Part& part = fused->parts[i];
    part.view = Argument("dout", douts[i])
                    .shaped({conv.batch_size, part.channels, conv.length})
                    .beside(x)
                    .typed_as(x)
                    .view();
  }
  TorchContext context(x);
  return causal_conv1d::fused_backward(conv, *fused, gradients, context);
}

Tensors fused_update(const Tensor& x_tensor, const Tensor& conv_state, const Tensor& weight,
                     const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
                     const OptionalTensor& conv_state_indices, int64_t activation, int64_t dilation,
                     int64_t fusion, Sizes sizes, Sizes head_sizes, double eps) {
  const Argument x("x", x_tensor);
  const Conv conv = describe_update(x, conv_state, weight, bias, cache_seqlens, conv_state_indices,
                                    activation, dilation, slices_of(fusion_of(fusion)));
  return run(conv, x, describe_fusion(conv, fusion, sizes, head_sizes, eps),
             causal_conv1d::fused_update);
}

Tensors fused_prefill(const Tensor& x_tensor, const Tensor& conv_state, const Tensor& weight,
                      const OptionalTensor& bias, const Tensor& cu_seqlens,
                      const OptionalTensor& conv_state_indices,
                      const OptionalTensor& has_initial_state, int64_t activation, int64_t dilation,
                      int64_t fusion, Sizes sizes, Sizes head_sizes, double eps) {
  const Argument x("x", x_tensor);
  const Conv conv =
      describe_prefill(x, conv_state, weight, bias, cu_seqlens, conv_state_indices,
                       has_initial_state, activation, dilation, slices_of(fusion_of(fusion)));
  return run(conv, x, describe_fusion(conv, fusion, sizes, head_sizes, eps),
             causal_conv1d::fused_update);
}

}  // namespace causal_conv1d::ops
