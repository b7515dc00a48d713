// The outputs of an op that may decline: one tensor, or one for each part of a fusion.
#pragma once

#include <numeric>

#include "ops.h"
#include "torch_context.h"

namespace causal_conv1d::ops {

inline Fusion fusion_of(int64_t code) {
  constexpr auto kCount = static_cast<int64_t>(Fusion::kCount);
  if (code < 0 || code >= kCount) fail("fusion must be 0 to ", kCount - 1, ", got ", code);
  return static_cast<Fusion>(code);
}

// Its parts have no views yet. There is none for a call that no fused kernel could serve, which
// saves allocating its outputs.
inline std::optional<Fused> describe_fusion(const Conv& conv, int64_t fusion, Sizes sizes,
                                            Sizes head_sizes, double eps) {
  Fused fused = {fusion_of(fusion), {{{}, conv.channels}}, 1, static_cast<float>(eps)};
  if (fused.fusion == Fusion::kNone) return fused;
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

// Of a tensor that holds the part, or its gradient.
inline View part_view(const Conv& conv, const Argument& x, const Part& part,
                      const Argument& given) {
  const int64_t shape[] = {conv.batch_size, part.channels, conv.length};
  return given.shaped(Sizes(shape, x.sizes().size())).beside(x).typed_as(x).view();
}

// A fused call's is dense and channel-last.
inline Tensor new_part(const Conv& conv, const Argument& x, Fusion fusion, const Part& part,
                       TorchContext& context) {
  if (fusion == Fusion::kNone) return context.empty_like(x);
  const int64_t shape[] = {conv.batch_size, part.channels, conv.length};
  const int64_t strides[] = {conv.length * part.channels, 1, part.channels};
  const size_t rank = x.sizes().size();
  return context.empty(Sizes(shape, rank), Sizes(strides, rank), x.torch_dtype());
}

// Returns the outputs if `launch(fused, context)` serves the call. They are `outs`, or new where
// that is empty.
template <typename Launch>
Tensors run_into(const Conv& conv, const Argument& x, std::optional<Fused> fused, Tensors outs,
                 Launch launch) {
  if (!fused) return {};
  const bool allocates = outs.empty();
  if (!allocates && static_cast<int>(outs.size()) != fused->part_count)
    fail("out must hold ", fused->part_count, " tensors, got ", outs.size());
  TorchContext context(x);
  outs.reserve(fused->part_count);
  for (int i = 0; i < fused->part_count; ++i) {
    Part& part = fused->parts[i];
    if (allocates) outs.push_back(new_part(conv, x, fused->fusion, part, context));
    part.view = part_view(conv, x, part, Argument("out", outs[i]).writable());
  }
  if (!launch(*fused, context)) outs.clear();
  return outs;
}

}  // namespace causal_conv1d::ops
