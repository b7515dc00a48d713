// A block owns one split of a few channels, and goes through it from its end to its start. In each
// round a thread takes one vector, which ring.h has prefetched. Reads `x` and `dout` once and
// writes `dx` once.
//
// A round has two phases. First a thread works out its vector's dsums, the gradients before the
// activation, and shares the first few. After a barrier it turns its own and those of the next
// vector into `dx`. Going backward means that the next vector's are always there by then.
#include "../common/filter_gradient.h"
#include "ring.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  FilterLayout layout;
  TapMasks masks;
  ChannelFirstBackward::Tiling tiling;
  View dout;
  View dx;
  FilterGradient filter_gradient;
};

// A bound of 0 leaves the registers to the compiler.
template <typename T, int kTaps, Path kPath, bool kAligned>
__global__ void CONV_LAUNCH_BOUNDS(kThreads,
                                   kPath == Path::kFast ? kChannelFirstBackwardMinBlocks : 0)
    channel_first_backward_kernel(const Args args) {
  constexpr int kSize = kVecSize<T>, kHalo = kHaloVecs<T, kTaps>;
  constexpr int kShared = kTaps < kSize ? kTaps : kSize;
  using SharedDsums = Vec<float, kShared>;
  alignas(kMaxVecBytes) __shared__ SharedDsums all_dsums[kRingSlots];
  const Conv& conv = args.conv;
  const int64_t channel = channel_in(args.tiling.grid);
  const ChannelPointer<T> sources[] = {{conv.x, channel}, {args.dout, channel}};
  const ChannelPointer<T> dx(args.dx, channel);
  pdl_wait();
  pdl_launch_dependents();

  VecRing<T, kTaps, kAligned> ring(conv, args.tiling, sources);
  SharedDsums* shared_dsums = ring.own_part_of(all_dsums);
  VecGradients<T, kTaps> gradients;
  load_filter<kPath>(gradients, conv, args.layout, channel);
  float dsums[VecGradients<T, kTaps>::kReach];
  VecMasks<kPath == Path::kMasked> masks;

  const auto find_dsums = [&](int index, VecPlace place) {
    masks = {args.masks, place.batch, place.first};
    const auto x = ring.x(index, place);
    const auto dout = ring.dout(index);
    const bool is_early = place.first < kTaps - 1;
    const auto inputs = inputs_of<kPath>(x, conv, place.batch, channel, place.first, is_early);
    gradients.find_dsums(inputs, dout, masks, ring.bounds(place), ring.owns(index), dsums);
    SharedDsums shared;
    copy_bytes<sizeof(shared)>(&shared, dsums);
    shared.store(&shared_dsums[ring.slot(index)]);
  };
  const auto store_dx = [&](int index, VecPlace place) {
    if (!ring.owns(index)) return;
    const VecBounds bounds = ring.bounds(place);
    SharedDsums later[kHalo] = {};
#pragma unroll
    for (int n = 0; n < kHalo; ++n) {
      if (bounds.end > (n + 1) * kSize)
        later[n] = SharedDsums::load(&shared_dsums[ring.slot(index + n + 1)]);
    }
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) dsums[kSize + i] = later[i / kShared][i % kShared];
    float dinputs[kSize] = {};
    gradients.add_to_inputs(dsums, masks, dinputs);
    store_vec(dx[place], bounds, dinputs);
  };
  const auto run = [&](Activation activation) {
    gradients.activation = activation;
    ring.run(find_dsums, store_dx);
  };
  // Only the fast path is worth a copy of the loop for each activation.
  if constexpr (kPath == Path::kFast) with_activation(conv.filter.activation, run);
  if constexpr (kPath != Path::kFast) run(conv.filter.activation);
  args.filter_gradient.reduce_and_store(args.tiling.grid, args.layout.taps, gradients.dfilter);
}

}  // namespace

template <>
void launch(const ChannelFirstBackward& plan, const Call& call, const Workspace& workspace) {
  const Filter& filter = call.conv.filter;
  const Args args = {
      call.conv,           {filter, filter.dilation}, workspace.tap_masks,           plan.tiling,
      call.gradients.dout, call.gradients.dx,         {call, plan.splits, workspace}};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return channel_first_backward_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
