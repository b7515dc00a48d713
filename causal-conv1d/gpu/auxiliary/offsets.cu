// Turns wrong offsets into NaN, for main kernels that only binary-search `cu_seqlens`.
//
// One block repairs a prefill's offsets beforehand, as wrong ones must not change its pool and
// stale ones are allowed. Other calls may have very many, which a few blocks check afterwards.
#include "../common/element.h"
#include "../common/launch.h"
#include "../common/padding.h"

namespace causal_conv1d::gpu {
namespace {

CONV_DEVICE bool is_wrong_offset(const Conv& conv, int64_t entry) {
  const int64_t offset = conv.cu_seqlens(entry),
                before = conv.cu_seqlens(entry > 0 ? entry - 1 : 0);
  return (offset < before) | (offset > conv.length) | (entry == 0 && offset != 0);
}

struct RepairArgs {
  Conv conv;
  int64_t *offsets, *slots;
};

__global__ void __launch_bounds__(kThreads) repair_offsets_kernel(const RepairArgs args) {
  pdl_wait();
  pdl_launch_dependents();
  const Conv& conv = args.conv;
  const States& states = conv.states;
  int64_t first_wrong = threadIdx.x, counted = conv.sequences;
  while (first_wrong <= conv.sequences && !is_wrong_offset(conv, first_wrong))
    first_wrong += kThreads;
  const bool is_wrong = offsets_are_wrong(first_wrong, counted, [&](int64_t i) {
    return sequence_status(states, i) != Status::kPadding;
  });

  if (threadIdx.x == 0) args.offsets[0] = 0;
  for (int64_t i = threadIdx.x; i < conv.sequences; i += kThreads) {
    const int64_t slot = states.slot_of ? states.slot_of(i) : i;
    args.offsets[i + 1] = is_wrong ? conv.length : conv.cu_seqlens(i < counted ? i + 1 : counted);
    args.slots[i] = is_wrong ? INT64_MAX : slot == states.pad_slot ? -1 : slot;
  }
}

struct CheckArgs {
  Conv conv;
  Outputs outputs;
  View final_states;
};

CONV_DEVICE void fill_with_nan(const View& view, int64_t batches, int64_t channels, int64_t times) {
#pragma unroll 1
  for (int64_t i = threadIdx.x; view && i < batches * channels * times; i += kThreads)
    store(view, i / channels / times, i % channels, i / channels % times, not_a_number());
}

__global__ void __launch_bounds__(kThreads) check_offsets_kernel(const CheckArgs args) {
  const Conv& conv = args.conv;
  const int64_t entry = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  pdl_launch_dependents();  // This kernel is too short to hide the next one's launch any later.
  pdl_wait();
  if (!__syncthreads_or(entry <= conv.sequences && is_wrong_offset(conv, entry))) return;
#pragma unroll
  for (const Part& part : args.outputs.parts)
    fill_with_nan(part.view, 1, part.channels, conv.length);
  fill_with_nan(args.final_states, conv.sequences, conv.channels, conv.states.columns);
}

}  // namespace

template <>
void launch(const RepairOffsets& plan, const Call& call, const Workspace& workspace) {
  const Conv& conv = call.conv;
  RepairArgs args = {conv, static_cast<int64_t*>(conv.cu_seqlens.data),
                     static_cast<int64_t*>(conv.states.slot_of.data)};
  args.conv.cu_seqlens = plan.given_offsets;
  args.conv.states = plan.given_states;
  launch_instance(plan, args, workspace, [](auto) { return repair_offsets_kernel; });
}

template <>
void launch(const CheckOffsets& plan, const Call& call, const Workspace& workspace) {
  CheckArgs args = {call.conv, call.outputs, call.final_states};
  if (!call.is_fused()) args.outputs.parts[0] = {call.out, call.conv.channels};
  launch_instance(plan, args, workspace, [](auto) { return check_offsets_kernel; });
}

}  // namespace causal_conv1d::gpu
