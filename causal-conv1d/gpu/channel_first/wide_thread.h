// What the kernels of wide.cu and tensor_cores.cu share: a block's loop over its tiles, and all
// that happens at the ends of a sequence.
//
// A tile's vectors are aligned as those of the result (`out` or `dx`) are. The inputs are copied
// into shared memory in that alignment, whatever their own, with the state or zeros around the
// sequence. So the arithmetic has no edges.
#pragma once

#include "../common/filter_gradient.h"
#include "plan.h"
#include "vec_math.h"

namespace causal_conv1d::gpu {

struct WideArgs {
  Conv conv;
  View result, final_states;
  Gradients gradients;
  FilterGradient filter_gradient;
  WideLaunch plan;
};

template <typename Kernel, typename KernelFor>
void launch_wide(const Kernel& plan, const Call& call, const Workspace& space, KernelFor kernel) {
  const WideArgs args = {
      call.conv, call.result(), call.final_states, call.gradients, {call, plan.bands, space}, plan};
  launch_instance(plan, args, space, kernel);
}

// A part of one channel of one sequence.
template <typename T>
struct WideTile {
  int index, batch;
  int first, end;  // tokens. The first vectors may lie before the sequence
  T* result;       // at `first`
};

// One of kMinLanes or more threads that share a channel. A block's tiles have up to kVecs vectors
// together. Each is staged with the filter's history before it, and kAfter more vectors.
template <typename T, int kTaps, int kMinLanes, int kVecs, int kAfter>
struct WideThread {
  using Tile = WideTile<T>;
  static constexpr int kSize = kVecSize<T>, kBefore = ceil_div(kTaps - 1, kSize);
  static constexpr int kMaxChannels = kThreads / kMinLanes;
  static constexpr int kSlots = kVecs + kMaxChannels * (kBefore + kAfter);
  struct alignas(kMaxVecBytes) Staged {
    T elements[kSlots * kSize];
  };

  const WideArgs& args;
  const Conv& conv = args.conv;
  const WideLaunch& plan = args.plan;
  // Spare threads repeat the last channel's work.
  const int channel = opaque(static_cast<int>(min(channel_in(plan.grid), conv.channels - 1)));
  const int lane = lane_in(plan.grid), lanes = 1 << plan.grid.lane_bits;
  const int channel_in_block = threadIdx.x >> plan.grid.lane_bits;
  const int first_slot = channel_in_block * (kBefore + plan.vecs + kAfter) + kBefore;
  const int length = static_cast<int>(conv.length);
  const int band_begin = band_in(plan.grid) * plan.band_tiles;
  const int band_end = min(band_begin + plan.band_tiles, plan.tiles);
  float bias = 0.0f;  // `run` loads it

  CONV_DEVICE T* part_of(Staged& all) const {
    return opaque_shared(all.elements + first_slot * kSize);
  }

  CONV_DEVICE Tile tile(int index) const {
    const int batch = plan.sequence_tiles.quotient(index),
              nth = plan.sequence_tiles.remainder(index);
    T* row = args.result.at<T>(batch, channel, 0);
    const int misalignment = (reinterpret_cast<uintptr_t>(row) & (plan.alignment - 1)) / sizeof(T);
    const int first = nth * plan.vecs * kSize - misalignment;
    return {index, batch, first, min(first + plan.vecs * kSize, length), opaque(row + first)};
  }

  // Stages the weights by lag, and then each tile of the band. It calls `consume(tile)`, and after
  // a barrier `produce(tile)`, while the next tile is on its way. It ends on a barrier.
  template <bool kBackward, typename Consume, typename Produce>
  CONV_DEVICE void run(float* weights, T* inputs, T* douts, Consume consume, Produce produce) {
    Tile last = {}, next = {};
#pragma unroll 1
    for (int index = band_begin;; ++index, last = next) {
      Edges x_edges, dout_edges;
      Newest state = {};
      if (index < band_end) {
        next = tile(index);
        x_edges = start_copy(inputs, conv.x, next, -kBefore * kSize);
        if (kBackward) dout_edges = start_copy(douts, args.gradients.dout, next, 0);
        if (conv.states.values && next.first <= 0)
          state = load_newest(conv.states.values, kDTypeOf<T>, next.batch, conv.states.columns);
      }
      if (index == band_begin) {
        stage_filter(weights);
      } else {
        produce(last);
      }
      __syncthreads();  // the rest goes where other threads have put zeros
      if (index == band_end) return;
      x_edges.store(inputs);
      if (kBackward) dout_edges.store(douts);
      for_each_age(state.count, [&](int n, int age) {
        Vec<T, 1>{{state.elements[n].bits}}.store(inputs - next.first - 1 - age);
      });
      AsyncCopy::commit_group();
      AsyncCopy::wait<0>();
      __syncthreads();
      if (!kBackward && plan.handles_states && args.final_states) save_state(inputs, next);
      consume(next);
      __syncthreads();
    }
  }

  // Where a tile's vectors of the result end. store_state_gradients writes the rest of `dx`.
  CONV_DEVICE int vector_end(const Tile& tile) const {
    return args.gradients.dfinal ? min(tile.end, length - conv.filter.history()) : tile.end;
  }

  // Stores the gradients of the inputs that are in a state. `dsum(i)` counts from the tile's start.
  template <typename Dsum>
  CONV_DEVICE void store_state_gradients(const Tile& tile, const float* weights, Dsum dsum) const {
    const Gradients& gradients = args.gradients;
    const int history = conv.filter.history(), begin = max(vector_end(tile), max(tile.first, 0));
    const int initial = gradients.dinitial && tile.first <= 0 ? history : 0;
#pragma unroll 1
    for (int i = lane - initial; i < max(tile.end - begin, 0); i += lanes) {
      const int position = i < 0 ? i : begin + i, column = position - length + history;
      float sum = gradients.dfinal && column >= 0
                      ? load(gradients.dfinal, tile.batch, channel, column)
                      : 0.0f;
#pragma unroll 4
      for (int tap = 0, lag = 0; tap < conv.filter.width; ++tap, lag += conv.filter.dilation) {
        const float with_tap = fmaf(weights[lag], dsum(max(position + lag, 0) - tile.first), sum);
        sum = position + lag >= 0 ? with_tap : sum;
      }
      Vec<T, 1>::round({sum}).store(
          i < 0 ? gradients.dinitial.at<T>(tile.batch, channel, column + length)
                : tile.result + (position - tile.first));
    }
  }

  // This thread's element of the two vectors that stick out of the sequence, and their places.
  struct Edges {
    static constexpr int kNowhere = INT32_MIN;
    int places[2];
    Vec<T, 1> elements[2];

    CONV_DEVICE void store(T* target) const {
      if (places[0] != kNowhere) elements[0].store(target + places[0]);
      if (places[1] != kNowhere) elements[1].store(target + places[1]);
    }
  };

  // Starts to copy from `low` tokens into the tile, and clears the vectors that aren't wholly in
  // the sequence. Their elements come in registers, so that all loads are in flight together.
  CONV_DEVICE Edges start_copy(T* target, const View& view, const Tile& tile, int low) const {
    const T* source = opaque(view.at<T>(tile.batch, channel, 0) + tile.first);
    const int high = (plan.vecs + kAfter) * kSize;
    const int first = max(low, -tile.first), end = min(high, length - tile.first);
    const int whole = (first + kSize - 1) & -kSize, whole_end = max(end & -kSize, whole);
    const int misalignment = reinterpret_cast<uintptr_t>(source) % kMaxVecBytes;
    if (misalignment == 0)
      copy<kSize>(target, source, whole, whole_end);
    else if (sizeof(T) == 4 || misalignment % 4 == 0)
      copy<4 / sizeof(T)>(target, source, whole, whole_end);
    else
      copy<1>(target, source, whole, whole_end);
    Edges edges = {{Edges::kNowhere, Edges::kNowhere}};
    if (first + lane < min(whole, end))
      edges.elements[0] = Vec<T, 1>::load(source + (edges.places[0] = first + lane));
    if (whole_end + lane < end)
      edges.elements[1] = Vec<T, 1>::load(source + (edges.places[1] = whole_end + lane));
#pragma unroll 1
    for (int i = low + lane * kSize; i < high - (whole_end - whole); i += lanes * kSize)
      Vec<T, kSize>{}.store(target + (i < whole ? i : i + whole_end - whole));
    return edges;
  }

  // In pieces of kCount elements.
  template <int kCount>
  CONV_DEVICE void copy(T* target, const T* source, int begin, int end) const {
    constexpr int kBytes = kCount * sizeof(T);
    constexpr bool kIsAsync = AsyncCopy::kAvailable && kBytes >= 4;
    constexpr int kBatch = kIsAsync || kCount == kSize ? kVecsInFlight : kPiecesInFlight;
    const int step = opaque(lanes * kCount);
#pragma unroll 1
    for (int first = begin + lane * kCount; first < end; first += kBatch * step) {
      Vec<T, kCount> pieces[kBatch] = {};
#pragma unroll
      for (int n = 0, i = first; n < kBatch; ++n, i += step) {
        if (!kIsAsync && i < end) pieces[n] = pieces[n].load(source + i);
      }
#pragma unroll
      for (int n = 0, i = first; n < kBatch; ++n, i += step) {
        if (i >= end) continue;
        if constexpr (kIsAsync) AsyncCopy::start<kBytes>(target + i, source + i);
        if constexpr (!kIsAsync) pieces[n].store(target + i);
      }
    }
  }

  // This thread's share of the last `count` columns of a filter or a state, from the newest.
  struct Newest {
    int count;
    DynamicElement elements[ceil_div(kTaps, kMinLanes)];
  };

  template <typename Visit>
  CONV_DEVICE void for_each_age(int count, Visit visit) const {
#pragma unroll
    for (int n = 0; n * kMinLanes < kTaps && n * lanes < count; ++n) {
      if (lane + n * lanes < count) visit(n, lane + n * lanes);
    }
  }

  CONV_DEVICE Newest load_newest(const View& view, DType dtype, int batch, int64_t columns) const {
    Newest newest = {static_cast<int>(min(columns, int64_t{kTaps}))};
    const int64_t offset = view.offset(batch, channel, columns - 1 - lane);
    for_each_age(newest.count, [&](int n, int) {
      newest.elements[n] =
          DynamicElement::load(view.data, dtype, offset - n * lanes * view.time_stride);
    });
    return newest;
  }

  CONV_DEVICE void stage_filter(float* weights) {
    const Filter& filter = conv.filter;
    const Newest taps = load_newest(filter.weight, filter.weight.dtype, 0, filter.width);
    bias = load(filter.bias, 0, channel, 0, static_cast<bool>(filter.bias));
    for_each_age(filter.width, [&](int n, int age) {
      weights[age * filter.dilation] = taps.elements[n].value(filter.weight.dtype);
    });
  }

  // From a tile that has the whole sequence.
  CONV_DEVICE void save_state(const T* inputs, const Tile& tile) const {
    const int columns = static_cast<int>(conv.states.columns);
    const T* oldest = inputs + (length - columns - tile.first);
#pragma unroll 1
    for (int i = lane; i < columns; i += lanes)
      store(args.final_states, tile.batch, channel, i, Vec<T, 1>::load(oldest + i)[0]);
  }
};

}  // namespace causal_conv1d::gpu
