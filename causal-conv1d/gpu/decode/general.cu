// Decoding with any strides and any length of state. A thread owns one channel of one batch entry,
// or two that lie half the block's channels apart, and moves an element at a time. It reads only
// the columns that the filter needs or that shift, and writes only those that change.
#include "../common/element.h"
#include "../common/launch.h"
#include "../common/stencil.h"
#include "plan.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  FilterLayout layout;
  FastDivmod blocks_per_entry;
  uint32_t column_bytes;  // from one column of a state to the next
  bool stages_output, block_writes_state;
  FastDivmod columns;
};

// A thread's channels of one token, column or tap.
template <typename T, int kChannels>
struct Elements {
  Vec<T, 1> channels[kChannels] = {};

  CONV_DEVICE void load(const void* first, int64_t stride) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      channels[c] = Vec<T, 1>::load(static_cast<const T*>(first) + c * stride);
  }

  template <typename Stored = T>
  CONV_DEVICE void store(void* first, int64_t stride) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      channels[c].template as<Stored>().store(static_cast<Stored*>(first) + c * stride);
  }

  CONV_DEVICE float operator[](int c) const { return channels[c][0]; }
};

// A thread's channels of one slot.
template <typename T, int kChannels>
struct ThreadState {
  char* first;
  uint32_t column_bytes;
  int64_t pair_stride;  // from the thread's first channel to its second
  int columns;

  CONV_DEVICE char* operator[](uint32_t column) const {
    return first + uint64_t{column} * column_bytes;
  }

  // Moves the `count` columns from `distance` on to the start.
  CONV_DEVICE void shift(int distance, int count) const {
#pragma unroll 1
    for (int done = 0; done < count; done += kTokensInFlight) {
      Elements<T, kChannels> values[kTokensInFlight];
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        if (done + i < count) values[i].load((*this)[distance + done + i], pair_stride);
      }
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        if (done + i < count) values[i].store((*this)[done + i], pair_stride);
      }
    }
  }
};

CONV_DEVICE int64_t slot_of(const States& states, uint32_t batch) {
  return states.slot_of ? states.slot_of(batch) : batch;
}

// 0 unless the state is a ring.
CONV_DEVICE int64_t ring_position(const States& states, uint32_t batch) {
  return states.ring_position ? states.ring_position(batch) : 0;
}

CONV_DEVICE int oldest_column(const Args& args, int64_t position) {
  if (position >= 0 && position <= INT32_MAX)
    return args.columns.remainder(static_cast<uint32_t>(position));
  return static_cast<int>(floor_modulo(position, args.conv.states.columns));
}

// For a contiguous, undilated filter of the type of `x`.
template <typename T, int kTaps, int kChannels>
CONV_DEVICE void load_spaced_filter(FilterRegisters<kTaps, kChannels>& registers,
                                    const Filter& filter, uint32_t channel, int spacing) {
  Elements<T, kChannels> bias, weights[kTaps];
  if (filter.bias) bias.load(filter.bias.at<T>(0, channel, 0), spacing);
  const T* newest = filter.weight.at<T>(0, channel, 0) + filter.width - 1;
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    if (lag < filter.width) weights[lag].load(newest - lag, spacing * filter.width);
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    registers.biases[c] = bias[c];
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) registers.weights[lag][c] = weights[lag][c];
  }
}

// A thread's channels are `spacing` apart. Calls `put(outputs)` for each token, and advances the
// state unless the block does.
template <typename T, typename Stored, int kTaps, int kChannels, typename Put>
CONV_DEVICE void update_channels(const Args& args, uint32_t batch, uint32_t channel, int spacing,
                                 Put put) {
  const Conv& conv = args.conv;
  const States& states = conv.states;
  const int length = static_cast<int>(conv.length), history = conv.filter.history();
  const T* x = conv.x.at<T>(batch, channel, 0);
  Elements<T, kChannels> tokens[kTokensInFlight];
  const auto load_tokens = [&](int count) {
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i, x += conv.x.time_stride) {
      if (i == 0 || i < count) tokens[i].load(x, spacing * conv.x.channel_stride);
    }
  };
  load_tokens(length);

  const int64_t position = ring_position(states, batch);  // in flight together with the slot
  const int64_t slot = slot_of(states, batch);
  const Status status = slot_status(slot, states);
  if (status != Status::kLive) {
    if (!skips_output(status, conv.keeps_padding))
      put_skipped_outputs<kChannels>(status, length, put);
    return;
  }
  const int64_t stride = spacing * states.values.channel_stride;
  const ThreadState<Stored, kChannels> state = {
      opaque(reinterpret_cast<char*>(states.values.at<Stored>(slot, channel, 0))),
      args.column_bytes, stride, static_cast<int>(states.columns)};
  const bool is_ring = static_cast<bool>(states.ring_position);
  const int oldest = oldest_column(args, position);
  Elements<Stored, kChannels> by_lag[kTaps];
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    if (lag <= history)
      by_lag[lag].load(state[oldest - lag + (lag > oldest ? state.columns : 0)], stride);
  }
  Stencil<kTaps, kChannels> stencil = {};
  if constexpr (kChannels == 1) stencil.filter.template load<T>(conv.filter, args.layout, channel);
  if constexpr (kChannels > 1) load_spaced_filter<T>(stencil.filter, conv.filter, channel, spacing);

  // The column of the next token. A negative one is not stored: later tokens would shift it out of
  // the state again, or the block writes the state.
  int column = args.block_writes_state ? -length : is_ring ? oldest : state.columns - length;
  // The history is already in registers, so only the columns before it are loaded to be shifted.
  if (!is_ring) state.shift(length, column - history);
#pragma unroll
  for (int lag = kTaps - 1; lag > 0; --lag) {
    stencil.push(by_lag[lag]);
    if (!is_ring && lag <= history && lag <= column) by_lag[lag].store(state[column - lag], stride);
  }
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll 1
    for (int left = length;; load_tokens(left -= kTokensInFlight)) {
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        float outputs[kChannels];
        stencil.push(tokens[i]);
        // Bit 0 is always set, and saying so drops the test for padding.
        stencil.output(activation, args.layout.taps | 1, outputs);
        put(outputs);
        if (column >= 0) tokens[i].template store<Stored>(state[column], stride);
        if (left == i + 1) return;
        if (++column == state.columns) column = 0;
      }
    }
  });
}

// Advances the block's states, which are one run of memory, in coalesced accesses. The whole block
// calls it, and its first barrier comes after every thread has read its history. Values only move
// to lower addresses, so a turn overwrites nothing that a later one reads.
template <typename T>
CONV_DEVICE void write_states_as_block(const Args& args, uint32_t batch, uint32_t first_channel,
                                       int channels) {
  constexpr int kInFlight = 2 * kTokensInFlight;
  const Conv& conv = args.conv;
  const int64_t slot = slot_of(conv.states, batch);
  if (slot_status(slot, conv.states) != Status::kLive) return;
  const int length = static_cast<int>(conv.length), count = channels * args.columns.value;
  const T* x = conv.x.at<T>(batch, first_channel, 0);
  T* state = conv.states.values.at<T>(slot, first_channel, 0) + threadIdx.x;
  const bool is_ring = static_cast<bool>(conv.states.ring_position);
  const int columns = args.columns.value;
  const int new_oldest =
      is_ring
          ? args.columns.remainder(oldest_column(args, ring_position(conv.states, batch)) + length)
          : 0;
#pragma unroll 1
  for (int done = 0; done < count; done += kInFlight * kThreads) {
    Vec<T, 1> values[kInFlight] = {};
    bool changes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int offset = done + i * kThreads, index = offset + threadIdx.x;
      const int after_oldest = args.columns.remainder(index) - new_oldest;
      // The new token that belongs in this column. If there is none, a ring keeps the column, and a
      // shifting state moves a later one here.
      const int token = after_oldest + length - (after_oldest < 0 ? 0 : columns);
      const int in_x = args.columns.quotient(index) * static_cast<int>(conv.x.channel_stride) +
                       token * static_cast<int>(conv.x.time_stride);
      changes[i] = index < count && (token >= 0 || !is_ring);
      if (changes[i]) values[i] = values[i].load(token < 0 ? state + offset + length : x + in_x);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (changes[i]) values[i].store(state + done + i * kThreads);
    }
  }
}

template <typename T, int kTaps, int kChannels, bool kFloatPool>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kGeneralDecodeMinBlocks<kTaps * kChannels>)
    general_decode_kernel(const Args args) {
  using Stored = std::conditional_t<kFloatPool, float, T>;
  constexpr int kBlockChannels = kThreads * kChannels;
  __shared__ T
      staged[can_stage_output(kChannels * sizeof(T)) ? kBlockChannels * kMaxStagedOutputs : 1];
  const Conv& conv = args.conv;
  const uint32_t batch = args.blocks_per_entry.quotient(blockIdx.x);
  const uint32_t first_channel = args.blocks_per_entry.remainder(blockIdx.x) * kBlockChannels;
  const int channels = min(static_cast<int>(conv.channels - first_channel), kBlockChannels);
  const int spacing = channels / kChannels;
  const uint32_t channel = first_channel + threadIdx.x;
  const int length = static_cast<int>(conv.length);
  // A staged output has the same strides in shared memory as in `out`.
  T* out = args.stages_output ? staged + threadIdx.x * length : args.out.at<T>(batch, channel, 0);
  const auto store_output = [&](const float (&outputs)[kChannels]) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      Vec<T, 1>::round({outputs[c]}).store(out + c * spacing * args.out.channel_stride);
    out += args.out.time_stride;
  };
  pdl_wait();
  pdl_launch_dependents();

  if (threadIdx.x < spacing)
    update_channels<T, Stored, kTaps, kChannels>(args, batch, channel, spacing, store_output);
  if (!kFloatPool && args.block_writes_state)
    write_states_as_block<T>(args, batch, first_channel, channels);
  if (!args.stages_output) return;
  if (skips_output(slot_status(slot_of(conv.states, batch), conv.states), conv.keeps_padding))
    return;
  __syncthreads();
  T* block_out = args.out.at<T>(batch, first_channel, 0);
#pragma unroll 2
  for (int i = threadIdx.x; i < channels * length; i += kThreads)
    Vec<T, 1>::load(staged + i).store(block_out + i);
}

}  // namespace

template <>
void launch(const GeneralDecode& plan, const Call& call, const Workspace& workspace) {
  const Conv& conv = call.conv;
  const View& pool = conv.states.values;
  const Args args = {conv,
                     call.out,
                     {conv.filter, conv.filter.dilation},
                     plan.blocks_per_sequence,
                     static_cast<uint32_t>(pool.time_stride * size_of(pool.dtype)),
                     plan.stages_output,
                     plan.block_writes_state,
                     FastDivmod(conv.states.columns)};
  launch_instance(plan, args, workspace, CONV_INSTANCES(general_decode_kernel));
}

}  // namespace causal_conv1d::gpu
