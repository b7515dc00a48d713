// A block owns a band of tiles of a few channels. A thread takes vectors of one channel in turn
// with its neighbours, and holds the filter and each vector's window of inputs in registers. Each
// tensor moves once, plus a history around each tile.
#include "inputs.h"
#include "wide_thread.h"

namespace causal_conv1d::gpu {
namespace {

template <typename T, int kTaps>
CONV_DEVICE VecInputs<T, kTaps> window_at(const T* vec) {
  VecWithHistory<T, kTaps> loaded;
  loaded.load(INT32_MIN, [&](int back) { return vec - back * kVecSize<T>; });
  VecInputs<T, kTaps> inputs(loaded);
#pragma unroll  // Without `opaque`, nvcc unpacks them again after each test for a tap.
  for (float& value : inputs.values) value = __uint_as_float(opaque(__float_as_uint(value)));
  return inputs;
}

template <typename T, int kTaps, typename Thread>
CONV_DEVICE void read_filter(VecFilter<T, kTaps>& filter, const Thread& thread,
                             const float* weights) {
  const auto loaded = Vec<float, kTaps>::load(weights);
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) filter.weights[lag][0] = loaded[lag];
  filter.biases[0] = thread.bias;
  filter.taps = thread.plan.taps | sure_taps(kTaps);  // constant bits drop their tests
  filter.activation = thread.conv.filter.activation;
}

template <typename T, int kTaps>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kWindowForwardMinBlocks<kTaps>)
    channel_first_wide_forward_kernel(const WideArgs args) {
  using Thread = WideThread<T, kTaps, kMinChannelLanes, kThreads * kWideForwardVecs, 0>;
  __shared__ typename Thread::Staged x;
  alignas(kMaxVecBytes) __shared__ float all_weights[Thread::kMaxChannels][kTaps];
  Thread thread = {args};
  T* inputs = thread.part_of(x);
  float* weights = all_weights[thread.channel_in_block];
  const auto convolve = [&](const WideTile<T>& tile) {
    VecFilter<T, kTaps> filter;
    read_filter(filter, thread, weights);
    const int count = tile.end - tile.first;
#pragma unroll 1
    for (int i = thread.lane * kVecSize<T>; i < count; i += thread.lanes * kVecSize<T>) {
      filter.forward(window_at<T, kTaps>(inputs + i), VecMasks<false>(),
                     {-tile.first - i, count - i}, tile.result + i);
    }
  };
  pdl_wait();
  thread.template run<false>(weights, inputs, nullptr, convolve, [](const WideTile<T>&) {});
}

// A tile's `dout` first becomes the dsums, the gradients before the activation. Those give `dx`.
template <typename T, int kTaps>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kWindowBackwardMinBlocks<kTaps>)
    channel_first_wide_backward_kernel(const WideArgs args) {
  constexpr int kSize = kVecSize<T>, kHalo = kHaloVecs<T, kTaps>, kReach = kSize + kTaps - 1;
  using Thread = WideThread<T, kTaps, kMinChannelLanes, kThreads * kWideBackwardVecs, kHalo>;
  using Quad = Vec<float, kQuad>;
  __shared__ union {
    struct {
      typename Thread::Staged x, dout;
      float dsums[Thread::kSlots * kSize];
    } tile;
    ReduceSpace<kTaps + 1, 1> reduce_space;
  } shared;
  alignas(kMaxVecBytes) __shared__ float all_weights[Thread::kMaxChannels][kTaps];
  Thread thread = {args};
  T *inputs = thread.part_of(shared.tile.x), *douts = thread.part_of(shared.tile.dout);
  float* weights = all_weights[thread.channel_in_block];
  float* own_dsums = opaque_shared(shared.tile.dsums + thread.first_slot * kQuad);
  // A vector's quads lie far apart, so that neighbouring threads use neighbouring banks.
  const auto quad_at = [&](int vec, unsigned i) {
    return own_dsums + (i % kSize / kQuad * Thread::kSlots + i / kSize + vec) * kQuad;
  };
  VecGradients<T, kTaps> gradients;
  const auto find_dsums = [&](const WideTile<T>& tile) {
    read_filter(gradients, thread, weights);
#pragma unroll 1
    for (int vec = thread.lane; vec < args.plan.vecs + kHalo; vec += thread.lanes) {
      const int i = vec * kSize, first = tile.first + i;
      float dsums[kReach] = {};
      if (first < thread.length) {
        gradients.find_dsums(window_at<T, kTaps>(inputs + i), Vec<T, kSize>::load(douts + i),
                             VecMasks<false>(), {-first, thread.length - first},
                             vec < args.plan.vecs, dsums);
      }
#pragma unroll
      for (int j = 0; j < kSize; j += kQuad)
        Quad::round_each([&](int k) { return dsums[j + k]; }).store(quad_at(vec, j));
    }
  };
  const auto store_dx = [&](const WideTile<T>& tile) {
    read_filter(gradients, thread, weights);
    const int count = thread.vector_end(tile) - tile.first;
#pragma unroll 1
    for (int vec = thread.lane; vec * kSize < count; vec += thread.lanes) {
      float dsums[kReach], dinputs[kSize] = {};
#pragma unroll
      for (int j = 0; j < kReach; ++j) dsums[j] = Quad::load(quad_at(vec, j))[j % kQuad];
      gradients.add_to_inputs(dsums, VecMasks<false>(), dinputs);
      const int i = vec * kSize;
      store_vec(tile.result + i, {-tile.first - i, count - i}, Vec<T, kSize>::round(dinputs));
    }
    thread.store_state_gradients(tile, weights,
                                 [&](unsigned i) { return quad_at(0, i)[i % kQuad]; });
  };
  pdl_wait();
  pdl_launch_dependents();
  thread.template run<true>(weights, inputs, douts, find_dsums, store_dx);
  const auto store_term = [&](int lag, const float (&total)[1]) {
    const TapMask older = lag < kTaps ? args.plan.taps >> lag : 1;
    const int term = lag < kTaps ? __popc(older) - 1 : args.conv.filter.width;
    if (older & 1)
      args.filter_gradient.store_band(band_in(args.plan.grid), thread.channel, term, total);
  };
  block_reduce(shared.reduce_space, {0, args.plan.grid.lane_bits}, gradients.dfilter, store_term);
}

}  // namespace

template <>
void launch(const ChannelFirstWide<false>& plan, const Call& call, const Workspace& workspace) {
  launch_wide(plan, call, workspace, CONV_INSTANCES(channel_first_wide_forward_kernel));
}

template <>
void launch(const ChannelFirstWide<true>& plan, const Call& call, const Workspace& workspace) {
  launch_wide(plan, call, workspace, CONV_INSTANCES(channel_first_wide_backward_kernel));
}

}  // namespace causal_conv1d::gpu
