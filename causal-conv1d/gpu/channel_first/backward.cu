// Channel-first, where rows start at the same place in a span in every tensor. Each tensor moves
// once. span_ring.h says which thread owns what.
#include "../auxiliary/filter_gradient.h"
#include "../kernels.h"
#include "ring.h"

namespace causal_conv1d::gpu {
namespace {

// A long part spreads the cost of beginning it, and a short one keeps the last wave brief (H100,
// H200).
template <int kTaps>
constexpr int kMostRounds = kTaps <= 8 ? 16 : 32;

struct Args {
  RingPlan plan;
  View dout;
  View dx;
  FilterGradient filter_gradient;
};

// The plain form gets as many blocks as shared memory holds (H200). 0 leaves it to the compiler.
template <typename T, int kTaps, Form kForm, bool kAligned>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kForm == Form::kPlain ? 8 : 0)
    channel_first_backward_kernel(const Args args) {
  constexpr int kHalo = kHaloVecs<T, kTaps>, kShared = kTaps < kVecSize<T> ? kTaps : kVecSize<T>;
  using Shared = Vec<float, kShared>;
  // The first of each span's dsums, for the threads whose inputs reach those outputs.
  alignas(kWidestAccess) __shared__ Shared all_dsums[kRingSlots];
  const RingPlan& plan = args.plan;
  const int64_t channel = plan.blocks.channel();
  const ChannelPointer<T> sources[] = {{plan.conv.x, channel}, {args.dout, channel}},
                          dx(args.dx, channel);
  pdl_wait();
  pdl_launch_dependents();

  VecRing<T, kHalo, kAligned> ring(plan, sources);
  Shared* shared_dsums = ring.part_of(all_dsums);
  VecGradients<T, kTaps> gradients;
  load_filter<kForm>(gradients, plan.conv, plan.layout, channel);
  float dsums[VecGradients<T, kTaps>::kReach];
  VecMasks<kForm == Form::kMasked> masks;
  const auto run = [&](Activation activation) {
    gradients.activation = activation;
    ring.run(
        [&](int index, VecPlace place) {
          masks = {plan.masks, place.row, place.first};
          VecWithHistory<T, kTaps> x = {};
          x.load(-place.first, [&](int back) { return ring.at(0, index - back); });
          const auto dout = Vec<T, kVecSize<T>>::load(ring.at(1, index));
          const bool is_early = place.first < kTaps - 1;
          auto inputs = inputs_of<kForm>(x, plan.conv, place.row, channel, place.first, is_early);
          gradients.gather(
              inputs, [&](int i) { return dout[i]; }, masks, ring.bounds(place), ring.owns(index),
              dsums);
          Shared shared;
          memcpy(&shared, dsums, sizeof(shared));
          shared.store(&shared_dsums[ring.slot(index)]);
        },
        [&](int index, VecPlace place) {
          if (!ring.owns(index)) return;
          const VecBounds bounds = ring.bounds(place);
          Shared later[kHalo] = {};
#pragma unroll
          for (int n = 0; n < kHalo; ++n) {
            if (bounds.end > (n + 1) * kVecSize<T>)
              later[n] = Shared::load(&shared_dsums[ring.slot(index + n + 1)]);
          }
#pragma unroll
          for (int i = 0; i < kTaps - 1; ++i)
            dsums[kVecSize<T> + i] = later[i / kShared][i % kShared];
          float dinputs[kVecSize<T>] = {};
          gradients.add_to_inputs(dsums, masks, dinputs);
          store_vec(dx[place], bounds, dinputs);
        });
  };
  // Only the plain form is worth a copy of the loop for each activation.
  if constexpr (kForm == Form::kPlain) with_activation(plan.conv.filter.activation, run);
  if constexpr (kForm != Form::kPlain) run(plan.conv.filter.activation);
  args.filter_gradient.put_channel(plan.blocks, plan.layout.taps, gradients.dfilter);
}

template <typename T, int kTaps, Form kForm, bool kAligned>
void launch_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  constexpr auto kKernel = channel_first_backward_kernel<T, kTaps, kForm, kAligned>;
  const RingPlan plan(conv, kHaloVecs<T, kTaps>, kMostRounds<kTaps>,
                      resident_blocks<kKernel>(context), context);
  const FilterGradient filter_gradient(conv, gradients, plan.splits(), context);
  const Args args = {plan, gradients.dout, gradients.dx, filter_gradient};
  launch<kKernel>(plan.blocks.across.value * plan.splits(), args, context);
  filter_gradient.finish(context);
  state_gradients(conv, gradients, context);
}

}  // namespace

void channel_first_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_span_shape(conv, [&](auto type, auto taps, auto form) {
    using T = typename decltype(type)::Type;
    if constexpr (form == Form::kPlain) {
      if (vectorizes_time(conv.x, kVecSize<T>) && conv.length % kVecSize<T> == 0)
        return launch_backward<T, taps, form, true>(conv, gradients, context);
    }
    launch_backward<T, taps, form, false>(conv, gradients, context);
  });
}

}  // namespace causal_conv1d::gpu
