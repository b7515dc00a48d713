// A block owns one band of a few channels, and goes through it from its last tokens to its first.
// In each round a thread takes one vector, which pipeline.h has prefetched. Reads `x` and `dout`
// once and writes `dx` once.
//
// A round has two phases. First a thread works out its vector's dsums, the gradients before the
// activation, and shares the first few. After a barrier it turns its own and those of the later
// tokens into `dx`. Rounds run backward, so the later tokens' dsums are already shared.
#include "../common/filter_gradient.h"
#include "pipeline.h"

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
  using Pipeline = VecPipeline<T, kTaps, kAligned>;
  constexpr int kSize = kVecSize<T>, kHalo = kHaloVecs<T, kTaps>, kDepth = Pipeline::kDepth;
  constexpr int kSharedDsums = kTaps < kSize ? kTaps : kSize;  // a whole number of accesses
  using SharedDsums = Vec<float, kSharedDsums>;
  alignas(kMaxVecBytes) __shared__ SharedDsums all_dsums[kDepth * kThreads];
  const Conv& conv = args.conv;
  const int64_t channel = channel_in(args.tiling.grid);
  const ChannelPointer<T> x(conv.x, channel), dout(args.dout, channel), dx(args.dx, channel);
  pdl_wait();
  pdl_launch_dependents();

  const ChannelBand<T, kTaps, kAligned> band(conv, args.tiling);
  Pipeline pipeline(band, x, dout);
  SharedDsums* own_dsums = band.template own_part_of<kDepth>(all_dsums);
  const auto shared_dsums = [&](int index) {
    return own_dsums + band.template slot<kDepth>(index);
  };
  VecGradients<T, kTaps> gradients;
  load_filter<kPath>(gradients, conv, args.layout, channel);
  float dsums[VecGradients<T, kTaps>::kReach];
  VecMasks<kPath == Path::kMasked> masks;

  const auto find_dsums = [&](int index, VecPlace place, const auto& x_vec, const auto& dout_vec) {
    const auto [batch, first] = place;
    masks = {args.masks, batch, first};
    const auto inputs = inputs_of<kPath>(x_vec, conv, batch, channel, first, first < kTaps - 1);
    gradients.find_dsums(inputs, dout_vec, masks, band.bounds(place), band.owns(index), dsums);
    SharedDsums shared;
    copy_bytes<sizeof(shared)>(&shared, dsums);
    shared.store(shared_dsums(index));
  };
  const auto store_dx = [&](int index, VecPlace place) {
    if (!band.owns(index)) return;
    const VecBounds bounds = band.bounds(place);
    SharedDsums later[kHalo] = {};
#pragma unroll
    for (int n = 0; n < kHalo; ++n) {
      if (bounds.end > (n + 1) * kSize) later[n] = SharedDsums::load(shared_dsums(index + n + 1));
    }
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i)
      dsums[kSize + i] = later[i / kSharedDsums][i % kSharedDsums];
    float dinputs[kSize] = {};
    gradients.add_to_inputs(dsums, masks, dinputs);
    store_vec(dx[place], bounds, Vec<T, kSize>::round(dinputs));
  };
  const auto run = [&](Activation activation) {
    gradients.activation = activation;
    pipeline.run(find_dsums, store_dx);
  };
  // Only the fast path is worth a copy of the loop for each activation.
  if constexpr (kPath == Path::kFast) with_silu_or_identity(conv.filter.activation, run);
  if constexpr (kPath != Path::kFast) run(conv.filter.activation);
  args.filter_gradient.reduce_and_store(args.tiling.grid, args.layout.taps, gradients.dfilter);
}

}  // namespace

template <>
void launch(const ChannelFirstBackward& plan, const Call& call, const Workspace& workspace) {
  const Filter& filter = call.conv.filter;
  const Args args = {
      call.conv,           {filter, filter.dilation}, workspace.tap_masks,          plan.tiling,
      call.gradients.dout, call.gradients.dx,         {call, plan.bands, workspace}};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_first_backward_kernel));
}

}  // namespace causal_conv1d::gpu
