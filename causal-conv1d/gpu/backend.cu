// The GPU backend: it describes the card, asks plan.h what to launch, and launches that.
#include <map>
#include <mutex>
#include <stdexcept>

#include "../backend.h"
#include "common/launch.h"
#include "plan.h"

namespace causal_conv1d {
namespace gpu {
namespace {

// All kernels are compiled for the same architectures, so this one answers for the rest.
__global__ void do_nothing() {}

Device describe_device(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index));
    return value;
  };
  const int sm_count = attribute(cudaDevAttrMultiProcessorCount);
  // Of AMD's cards, only the Instinct line runs waves of 64 by default.
  if (attribute(cudaDevAttrWarpSize) == 64) return {Family::kCdna, sm_count, 0};
  if (kBuiltForAmd) return {Family::kRdna, sm_count, 0};
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                         attribute(cudaDevAttrComputeCapabilityMinor);
  const int code = compiled_capability(reinterpret_cast<const void*>(do_nothing));
  const int64_t bytes = int64_t{2} * attribute(cudaDevAttrMemoryClockRate) *
                        attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  const int64_t cycles = int64_t{sm_count} * attribute(cudaDevAttrClockRate);
  return {nvidia_family(code), sm_count, cycles > 0 ? static_cast<int>(bytes / cycles) : 0,
          capability, code};
}

// Asks once for each device.
const Card& card_at(int index) {
  static std::mutex mutex;
  static std::map<int, Card> cards;
  const std::lock_guard lock(mutex);
  const auto known = cards.find(index);
  return known != cards.end() ? known->second : cards[index] = with_tuning(describe_device(index));
}

// Returns false to decline the call, which has tokens but no kernel. Its plan is then empty.
bool run(Call&& call, Context& context) {
  // An unfused call's one part is Call's `out` or `dout`, so the plan gets no parts to check.
  if (call.op != Op::kBackward) call.out = call.outputs.parts[0].view;
  if (!call.is_fused()) call.outputs = {};
  const Card& card = card_at(context.device);
  const Plan plan = context.forced_route.empty()
                        ? make_plan(call, card)
                        : make_forced_plan(call, card, context.forced_route);
  if (context.record_route) context.record_route(describe(plan));

  // All scratch comes first, so that running out of memory leaves every tensor as it was.
  const auto scratch = [&](const auto& launch) {
    return launch && launch->scratch_bytes > 0 ? context.scratch(launch->scratch_bytes) : nullptr;
  };
  const auto masks = [&](const std::optional<MakeTapMasks>& launch) {
    return launch ? launch->masks_in(scratch(launch)) : TapMasks{};
  };
  const Workspace workspace = {card.family == Family::kHopper,
                               static_cast<cudaStream_t>(context.stream), masks(plan.tap_masks),
                               masks(plan.reach_masks),
                               static_cast<float*>(scratch(plan.filter_gradient))};
  call.conv.unpadded_lengths = static_cast<int64_t*>(scratch(plan.unpadded_lengths));
  if (plan.repair_offsets) RepairOffsets::redirect(call.conv, scratch(plan.repair_offsets));
  if (plan.copy_dout) {
    call.gradients.dout = plan.copy_dout->copy;
    call.gradients.dout.data = scratch(plan.copy_dout);
  }
  plan.for_each_launch([&](const auto& each) { launch(each, call, workspace); });
  return plan.main || !call.result();
}

}  // namespace

void check(cudaError_t error) {
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("causal_conv1d: ") + cudaGetErrorString(error));
}

void check_is_compiled(const void* kernel) {
  if (!kernel)
    throw std::logic_error("causal_conv1d: the plan names a kernel that is not compiled");
}

}  // namespace gpu

bool forward(const Conv& conv, const Outputs& outputs, const View& final_states, Context& context) {
  return gpu::run({gpu::Op::kForward, conv, {}, final_states, {}, outputs}, context);
}

bool backward(const Conv& conv, const Outputs& outputs, const Gradients& gradients,
              Context& context) {
  return gpu::run({gpu::Op::kBackward, conv, {}, {}, gradients, outputs}, context);
}

bool update(const Conv& conv, const Outputs& outputs, Context& context) {
  return gpu::run({gpu::Op::kUpdate, conv, {}, conv.states.values, {}, outputs}, context);
}

bool draft(const Conv& conv, const Drafts& drafts, const Outputs& outputs, Context& context) {
  return gpu::run({gpu::Op::kDraft, conv, {}, conv.states.values, {}, outputs, drafts}, context);
}

}  // namespace causal_conv1d
