// The ops on a pool that take `pad_slot_id`, given outputs and a fusion, and the draft without
// them.
#include "describe.h"
#include "outputs.h"

namespace causal_conv1d::ops {
namespace {

// Only the start is compared, as slices of one buffer may interleave and share no element.
void check_overlap(const Conv& conv, const Fused& fused, bool may_be_x) {
  const View& x = conv.x;
  may_be_x &= fused.fusion == Fusion::kNone || fused.fusion == Fusion::kResidual;
  for (int i = 0; x && i < fused.part_count; ++i) {
    const View& out = fused.parts[i].view;
    const bool has_steps_of_x = out.batch_stride == x.batch_stride &&
                                out.channel_stride == x.channel_stride &&
                                out.time_stride == x.time_stride;
    if (out.data == x.data && !(may_be_x && has_steps_of_x)) fail("out must not overlap x");
    if (out.data == conv.states.values.data) fail("out must not overlap conv_state");
  }
}

// `launch(conv, fused, context)` is the backend's.
template <typename Launch>
Tensors try_on_pool(Conv conv, const Argument& x, int64_t pad_slot_id, Tensors outs,
                    const std::optional<Fused>& described, bool may_be_x, Launch launch) {
  // The kernels look for padding only among given slots.
  if (pad_slot_id >= 0 && !conv.states.slot_of) return {};
  conv.states.pad_slot = pad_slot_id;
  conv.keeps_padding = !outs.empty();
  return run_into(conv, x, described, std::move(outs), [&](const Fused& fused, Context& context) {
    check_overlap(conv, fused, may_be_x);
    return launch(conv, fused, context);
  });
}

}  // namespace

Tensors try_update(const Tensor& x_tensor, const Tensor& conv_state, const Tensor& weight,
                   const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
                   const OptionalTensor& conv_state_indices, int64_t activation, int64_t dilation,
                   int64_t pad_slot_id, Tensors outs, int64_t fusion, Sizes sizes, Sizes head_sizes,
                   double eps) {
  const Argument x("x", x_tensor);
  const Conv conv = describe_update(x, conv_state, weight, bias, cache_seqlens, conv_state_indices,
                                    activation, dilation, slices_of(fusion_of(fusion)));
  return try_on_pool(conv, x, pad_slot_id, std::move(outs),
                     describe_fusion(conv, fusion, sizes, head_sizes, eps), /*may_be_x=*/true,
                     causal_conv1d::try_update);
}

Tensors try_prefill(const Tensor& x_tensor, const Tensor& conv_state, const Tensor& weight,
                    const OptionalTensor& bias, const Tensor& cu_seqlens,
                    const OptionalTensor& conv_state_indices,
                    const OptionalTensor& has_initial_state, int64_t activation, int64_t dilation,
                    int64_t pad_slot_id, Tensors outs, int64_t fusion, Sizes sizes,
                    Sizes head_sizes, double eps) {
  const Argument x("x", x_tensor);
  const Conv conv =
      describe_prefill(x, conv_state, weight, bias, cu_seqlens, conv_state_indices,
                       has_initial_state, activation, dilation, slices_of(fusion_of(fusion)));
  return try_on_pool(conv, x, pad_slot_id, std::move(outs),
                     describe_fusion(conv, fusion, sizes, head_sizes, eps), /*may_be_x=*/false,
                     causal_conv1d::try_update);
}

Tensors try_draft(const Tensor& x_tensor, const Tensor& conv_state, const Tensor& weight,
                  const OptionalTensor& bias, const OptionalTensor& cu_seqlens,
                  const OptionalTensor& conv_state_indices, const OptionalTensor& counts,
                  const OptionalTensor& parents, const OptionalTensor& first_child,
                  const OptionalTensor& next_sibling, const OptionalTensor& parents_out,
                  const OptionalTensor& windows, const OptionalTensor& window_indices,
                  int64_t activation, int64_t dilation, bool history_at_front, int64_t pad_slot_id,
                  Tensors outs, int64_t fusion, Sizes sizes, Sizes head_sizes, double eps) {
  const Argument x("x", x_tensor);
  const Conv conv = describe_draft(x, conv_state, weight, bias, cu_seqlens, conv_state_indices,
                                   activation, dilation, slices_of(fusion_of(fusion)));
  const Drafts drafts =
      describe_draft_options(conv, x, history_at_front, counts, parents, first_child, next_sibling,
                             parents_out, windows, window_indices);
  return try_on_pool(conv, x, pad_slot_id, std::move(outs),
                     describe_fusion(conv, fusion, sizes, head_sizes, eps), /*may_be_x=*/true,
                     [&](const Conv& padded, const Fused& fused, Context& context) {
                       return causal_conv1d::try_draft(padded, drafts, fused, context);
                     });
}

Tensor draft(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
             const OptionalTensor& bias, const OptionalTensor& cu_seqlens,
             const OptionalTensor& conv_state_indices, const OptionalTensor& counts,
             const OptionalTensor& parents, const OptionalTensor& first_child,
             const OptionalTensor& next_sibling, const OptionalTensor& parents_out,
             const OptionalTensor& windows, const OptionalTensor& window_indices,
             int64_t activation, int64_t dilation, bool history_at_front) {
  const Tensors outs = try_draft(
      x, conv_state, weight, bias, cu_seqlens, conv_state_indices, counts, parents, first_child,
      next_sibling, parents_out, windows, window_indices, activation, dilation, history_at_front,
      /*pad_slot_id=*/-1, {}, static_cast<int64_t>(Fusion::kNone), {}, {}, 0);
  if (!outs.empty()) return outs[0];
  if (x.numel() > 0) fail("no kernel serves this draft");
  return torch::stable::empty_like(x);
}

}  // namespace causal_conv1d::ops
