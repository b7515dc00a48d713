// A call's outputs, or their gradients: one tensor for each part of its fusion.
#pragma once

#include "describe.h"
#include "torch_context.h"

namespace causal_conv1d::ops {

using Tensors = std::vector<Tensor>;

// False where no kernel could serve the call, which saves allocating its results.
inline bool may_have_kernel(const Conv& conv, const Outputs& outputs) {
  return outputs.fusion == Fusion::kNone ||
         (conv.x && conv.x.channel_stride == 1 && conv.x.dtype != DType::kFloat32);
}

// Gives each part the view of its tensor. `take(tensor, shape)` reads or writes that.
template <typename Take>
void describe_parts(const Conv& conv, Outputs& outputs, const Argument& x, const Tensors& tensors,
                    Take take) {
  require(static_cast<int>(tensors.size()) == outputs.part_count);
  for (int i = 0; i < outputs.part_count; ++i) {
    const int64_t shape[] = {conv.batch_size, outputs.parts[i].channels, conv.length};
    const Argument& argument = take(tensors[i], Sizes(shape, x.rank()));
    require(argument.dtype == x.dtype);
    outputs.parts[i].view = argument.view();
  }
}

// A fused call's are dense and channel-last.
inline Tensors new_parts(const Conv& conv, Outputs& outputs, const Argument& x,
                         TorchContext& context) {
  Tensors parts;
  for (int i = 0; i < outputs.part_count; ++i) {
    const int64_t channels = outputs.parts[i].channels;
    const int64_t shape[] = {conv.batch_size, channels, conv.length};
    const int64_t strides[] = {conv.length * channels, 1, channels};
    parts.push_back(outputs.fusion == Fusion::kNone
                        ? context.empty_like(x)
                        : context.empty(Sizes(shape, x.rank()), Sizes(strides, x.rank()), x.dtype));
    outputs.parts[i].view = Argument(parts.back()).view();
  }
  return parts;
}

// With channel stride 1.
inline Tensor new_states(const Conv& conv, int32_t dtype, TorchContext& context) {
  const int64_t pitch = std::max<int64_t>(conv.channels, 1);
  const int64_t columns = std::max<int64_t>(conv.states.columns, 1);
  return context.empty(states_shape(conv), {columns * pitch, 1, pitch}, dtype);
}

// Returns the outputs, given or new, or nothing if `launch(context)` declines the call.
template <typename Launch>
Tensors run_into(std::optional<Tensors> outs, bool may_be_x, Arguments& arguments, const Conv& conv,
                 Outputs& outputs, Launch launch) {
  const Argument& x = arguments.x;
  may_be_x &= traits_of(outputs.fusion).out_may_be_x();
  if (outs) {
    describe_parts(conv, outputs, x, *outs, [&](const Tensor& out, Sizes shape) -> const Argument& {
      return arguments.written(out, shape, {may_be_x ? &x : nullptr});
    });
  }
  if (!may_have_kernel(conv, outputs)) return {};
  TorchContext context(x);
  if (!outs) outs = new_parts(conv, outputs, x, context);
  return launch(context) ? std::move(*outs) : Tensors{};
}

// The same for a call on a pool.
template <typename Launch>
Tensors run_on_pool(int64_t pad_slot_id, std::optional<Tensors> outs, bool may_be_x,
                    Arguments& arguments, Conv& conv, Outputs& outputs, Launch launch) {
  conv.states.pad_slot = pad_slot_id;
  conv.keeps_padding = outs.has_value();
  // The kernels look for padding only among given slots.
  const bool has_kernel = pad_slot_id < 0 || conv.states.slot_of;
  return run_into(std::move(outs), may_be_x, arguments, conv, outputs,
                  [&](Context& context) { return has_kernel && launch(context); });
}

}  // namespace causal_conv1d::ops
