// Decoding with any strides and any length of state. A thread owns one channel of one row. It reads
// only the columns that the filter needs or that shift, and writes only those that change.
#include "../common/element.h"
#include "../common/launch.h"
#include "../common/window.h"
#include "../kernels.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kBatch = 4;  // loads in flight

struct Args {
  Conv conv;
  View out;
  FilterLayout layout;
  FastDivmod blocks_across;
  uint32_t column_bytes;  // from one column of a state to the next
  // Threads would scatter a channel-first output, so the block gathers it in shared memory first.
  bool gathers_output;
  // They would also scatter the shift of a long state, so the block does that as one run of memory.
  bool shifts_together;
  FastDivmod columns;
};

// One channel of one slot.
template <typename T>
struct ChannelState {
  char* first;
  uint32_t column_bytes;
  int columns;

  CONV_DEVICE char* operator[](uint32_t column) const {
    return first + uint64_t{column} * column_bytes;
  }

  // Moves the `count` columns from `distance` on to the start.
  CONV_DEVICE void shift(int distance, int count) const {
#pragma unroll 1
    for (int done = 0; done < count; done += kBatch) {
      Vec<T, 1> values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (done + i < count) values[i] = Vec<T, 1>::load((*this)[distance + done + i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (done + i < count) values[i].store((*this)[done + i]);
      }
    }
  }
};

// `Stored` is T or float, so the state holds `x` exactly. Calls `put(output)` for each token.
template <typename T, typename Stored, int kTaps, typename Put>
CONV_DEVICE void update_channel(const Args& args, uint32_t row, uint32_t channel, Put put) {
  const Conv& conv = args.conv;
  const States& states = conv.states;
  const int length = static_cast<int>(conv.length), history = conv.filter.history();
  const T* x = conv.x.at<T>(row, channel, 0);
  Vec<T, 1> tokens[kBatch] = {};
  const auto load_tokens = [&](int count) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, x += conv.x.time_stride) {
      if (i == 0 || i < count) tokens[i] = Vec<T, 1>::load(x);
    }
  };
  load_tokens(length);

  const int64_t slot = states.slot_of ? states.slot_of(row) : row;
  if (const Status status = slot_status(states.slots, slot); status != Status::kLive)
    return put_skipped_outputs<1>(status, length, put);
  const ChannelState<Stored> state = {
      opaque(reinterpret_cast<char*>(states.values.at<Stored>(slot, channel, 0))),
      args.column_bytes, static_cast<int>(states.columns)};
  const bool is_ring = static_cast<bool>(states.ring_position);
  const int oldest =
      is_ring ? static_cast<int>(floor_modulo(states.ring_position(row), state.columns)) : 0;
  Vec<Stored, 1> earlier[kTaps] = {};  // by lag
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    if (lag <= history)
      earlier[lag] = earlier[lag].load(state[oldest - lag + (lag > oldest ? state.columns : 0)]);
  }
  Window<kTaps, 1> window = {};
  window.filter.template load<T>(conv.filter, args.layout, channel);

  // Where the next token goes. It is negative for one that shifts out again, and for all of them
  // where the block shifts together, so that the thread stores nothing.
  int column = is_ring ? oldest : (args.shifts_together ? 0 : state.columns) - length;
  if (!is_ring) state.shift(length, column - history);
#pragma unroll
  for (int lag = kTaps - 1; lag > 0; --lag) {
    window.push(earlier[lag]);
    if (!is_ring && lag <= history && lag <= column) earlier[lag].store(state[column - lag]);
  }
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll 1
    for (int left = length;; load_tokens(left -= kBatch)) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float output[1];
        window.push(tokens[i]);
        window.output(activation, args.layout.taps | 1, output);
        put(output);
        if (column >= 0) tokens[i].template as<Stored>().store(state[column]);
        if (left == i + 1) return;
        if (++column == state.columns) column = 0;
      }
    }
  });
}

// The whole block calls it, once every thread has read its channel's columns. Values only move
// down, so a turn overwrites nothing that a later one reads.
template <typename T>
CONV_DEVICE void shift_together(const Args& args, uint32_t row, uint32_t first_channel,
                                int channels) {
  constexpr int kShiftBatch = 8;
  const Conv& conv = args.conv;
  const int64_t slot = conv.states.slot_of ? conv.states.slot_of(row) : row;
  if (slot_status(conv.states.slots, slot) != Status::kLive) return;
  const int length = static_cast<int>(conv.length), count = channels * args.columns.value;
  const T* x = conv.x.at<T>(row, first_channel, 0);
  T* state = conv.states.values.at<T>(slot, first_channel, 0) + threadIdx.x;
#pragma unroll 1
  for (int done = 0; done < count; done += kShiftBatch * kThreads) {
    Vec<T, 1> values[kShiftBatch] = {};
#pragma unroll
    for (int i = 0; i < kShiftBatch; ++i) {
      const int offset = done + i * kThreads, index = offset + threadIdx.x;
      const int token = args.columns.remainder(index) + length - args.columns.value;
      const int in_x = args.columns.quotient(index) * static_cast<int>(conv.x.channel_stride) +
                       token * static_cast<int>(conv.x.time_stride);
      if (index < count) values[i] = values[i].load(token < 0 ? state + offset + length : x + in_x);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kShiftBatch; ++i) {
      const int offset = done + i * kThreads;
      if (offset + threadIdx.x < count) values[i].store(state + offset);
    }
  }
}

template <typename T, typename Stored, int kTaps>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kTaps == 4 ? 12 : 8)
    general_decode_kernel(const Args args) {
  __shared__ T gathered[kThreads * kMostGatheredTokens];
  const Conv& conv = args.conv;
  const uint32_t row = args.blocks_across.quotient(blockIdx.x);
  const uint32_t first_channel = args.blocks_across.remainder(blockIdx.x) * kThreads,
                 channel = first_channel + threadIdx.x;
  const int length = static_cast<int>(conv.length);
  T* out = args.gathers_output ? gathered + threadIdx.x * length : args.out.at<T>(row, channel, 0);
  pdl_wait();
  pdl_launch_dependents();

  if (channel < conv.channels) {
    update_channel<T, Stored, kTaps>(args, row, channel, [&](const float (&output)[1]) {
      Vec<T, 1>::round(output).store(out);
      out += args.out.time_stride;
    });
  }
  const int channels = min(static_cast<int>(conv.channels - first_channel), kThreads);
  if (std::is_same_v<T, Stored> && args.shifts_together)
    shift_together<T>(args, row, first_channel, channels);
  if (!args.gathers_output) return;
  __syncthreads();
  T* block_out = args.out.at<T>(row, first_channel, 0);
#pragma unroll 2
  for (int i = threadIdx.x; i < channels * length; i += kThreads)
    Vec<T, 1>::load(gathered + i).store(block_out + i);
}

// A block's barrier pays only where a compute unit has some work. The limits here and below were
// measured on an H100 and an H200.
bool gathers_output(const Conv& conv, const View& out, const Context& context) {
  constexpr int kTokensThatAlwaysGain = 9, kElementsThatFill = 1024;
  return conv.length > 1 && has_contiguous_channels(out, conv.length) &&
         conv.length <= kMostGatheredTokens &&
         (conv.length >= kTokensThatAlwaysGain ||
          lines_of_unit(conv, context) * conv.length >= kElementsThatFill);
}

bool shifts_together(const Conv& conv, const Context& context) {
  constexpr int kColumnsThatAlwaysGain = 17, kElementsThatFill = 2048, kMostOffset = 1 << 27;
  const States& states = conv.states;
  const View &state = states.values, &x = conv.x;
  if (states.ring_position || state.dtype != x.dtype ||
      !has_contiguous_channels(state, states.columns))
    return false;
  // Offsets within a block are 32-bit, even those past its end.
  if (std::max<int64_t>(states.columns * kThreads,
                        x.offset(0, kThreads, conv.length + states.columns)) > kMostOffset)
    return false;
  const int fewest = x.dtype == DType::kFloat32 ? 4 : 6;
  return states.columns >= kColumnsThatAlwaysGain ||
         (states.columns >= fewest &&
          lines_of_unit(conv, context) * states.columns >= kElementsThatFill);
}

}  // namespace

bool suits_strided_update(const Conv& conv) {
  const View& state = conv.states.values;
  return state && (state.dtype == conv.x.dtype || state.dtype == DType::kFloat32) &&
         conv.filter.history() < kMaxWindow &&
         std::max<int64_t>({conv.channels, conv.states.columns, state.time_stride}) < 1 << 30;
}

void strided_update(const Conv& conv, const View& out, Context& context) {
  const View& state = conv.states.values;
  const Args args = {conv,
                     out,
                     {conv.filter, conv.filter.dilation},
                     FastDivmod(ceil_div(conv.channels, kThreads)),
                     static_cast<uint32_t>(state.time_stride * size_of(state.dtype)),
                     gathers_output(conv, out, context),
                     shifts_together(conv, context),
                     FastDivmod(std::max<int64_t>(conv.states.columns, 1))};
  const int64_t blocks = conv.batch_size * args.blocks_across.value;
  with_type(conv.x.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    with_at_least<4, kMaxWindow>(conv.filter.history() + 1, [&](auto taps) {
      if (state.dtype == conv.x.dtype)
        return launch<general_decode_kernel<T, T, taps>>(blocks, args, context);
      launch<general_decode_kernel<T, float, taps>>(blocks, args, context);
    });
  });
}

}  // namespace causal_conv1d::gpu
