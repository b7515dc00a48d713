// Decoding. A thread owns two channels of one row and holds their whole state in registers, so the
// state moves once each way in wide accesses, and `x` and `out` once.
#include "dispatch.h"
#include "element.h"
#include "kernels.h"
#include "launch.h"
#include "window.h"

#ifndef UPD_CH
#define UPD_CH 2
#endif
#ifndef UPD_BLOCKS
#define UPD_BLOCKS 1
#endif

namespace causal_conv1d::gpu {
namespace {

constexpr int kChannels = UPD_CH;

struct Args {
  Conv conv;
  View out;
  uint32_t blocks_across;
  bool packs_tokens;
};

// Both channels' columns in the state's own type, so that those which stay keep their bits.
template <typename T, int kColumns>
struct State {
  Packed<T, 1> columns[kColumns][kChannels];

  using Column = Packed<T, kChannels>;
  using Whole = Packed<T, kColumns * kChannels>;

  // Either the channels or the columns are neighbours in memory.
  CONV_DEVICE void load(const T* source, const View& view) {
    if (view.channel_stride == 1) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const Column column = Column::load(source + j * view.time_stride);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) columns[j][c] = column.element(c);
      }
    } else {
      const Whole whole = Whole::load(source);
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        columns[i % kColumns][i / kColumns] = whole.element(i);
    }
  }

  CONV_DEVICE void store(T* target, const View& view) const {
    if (view.channel_stride == 1) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        Column column = {};
#pragma unroll
        for (int c = 0; c < kChannels; ++c) column.set(c, columns[j][c]);
        column.store(target + j * view.time_stride);
      }
    } else {
      Whole whole = {};
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        whole.set(i, columns[i % kColumns][i / kColumns]);
      whole.store(target);
    }
  }

  // Moves each column `count` places toward the first, around the end. It goes by powers of two,
  // as an index known only at run time would move the columns out of registers.
  CONV_DEVICE void rotate(int count) {
#pragma unroll
    for (int places = 1; places < kColumns; places *= 2) {
      const State old = *this;
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i) {
        const int j = i / kChannels, c = i % kChannels;
        const uint32_t moved = old.columns[(j + places) % kColumns][c].words[0],
                       kept = old.columns[j][c].words[0];
        columns[j][c].words[0] = count & places ? moved : kept;
      }
    }
  }

  template <typename Values>
  CONV_DEVICE void push(const Values& values) {
    rotate(1);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) columns[kColumns - 1][c] = Packed<T, 1>::round({values[c]});
  }
};

template <typename T>
CONV_DEVICE Packed<T, kChannels> load_token(const T* source, const Args& args) {
  if (args.packs_tokens) return Packed<T, kChannels>::load(source);
  Packed<T, kChannels> token = {};
#pragma unroll
  for (int c = 0; c < kChannels; ++c)
    token.set(c, Packed<T, 1>::load(source + c * args.conv.x.channel_stride));
  return token;
}

template <typename T>
CONV_DEVICE void store_token(T* target, const Args& args, const float (&values)[kChannels]) {
  const auto token = Packed<T, kChannels>::round(values);
  if (args.packs_tokens) return token.store(target);
#pragma unroll
  for (int c = 0; c < kChannels; ++c) token.element(c).store(target + c * args.out.channel_stride);
}

template <typename T, typename Stored, int kColumns>
__global__ void __launch_bounds__(kThreads, UPD_BLOCKS) packed_update_kernel(const Args args) {
  constexpr int kTaps = kColumns < kMaxWindow ? kColumns + 1 : kMaxWindow;
  const Conv& conv = args.conv;
  const States& states = conv.states;
  const uint32_t row = blockIdx.x / args.blocks_across;
  const uint32_t channel = (blockIdx.x % args.blocks_across * kThreads + threadIdx.x) * kChannels;
  if (channel >= conv.channels) return;
  const int length = static_cast<int>(conv.length);
  const T* x = conv.x.at<T>(row, channel, 0);
  T* out = args.out.at<T>(row, channel, 0);
  wait_for_earlier_kernels();

  Packed<T, kChannels> token = load_token(x, args);
  const int64_t slot = states.slot_of ? states.slot_of(row) : row;
  if (const Status status = slot_status(states, slot); status != Status::kLive) {
#pragma unroll 1
    for (int i = 0; i < length * kChannels; ++i)
      store(args.out, row, channel + i % kChannels, i / kChannels, filler(status));
    return;
  }
  Stored* stored = states.values.at<Stored>(slot, channel, 0);
  State<Stored, kColumns> state;
  Window<kTaps, kChannels> window = {};
  state.load(stored, states.values);
  window.template load_filter<T>(conv.filter, channel);

  // A ring is turned into a shifting state, and turned back after.
  int oldest = 0;
  if (states.ring_position) {
    oldest = static_cast<int>(floor_modulo(states.ring_position(row), kColumns));
    state.rotate(oldest);
  }
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    float column[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) column[c] = state.columns[j][c][0];
    window.push(column);
  }
#pragma unroll 1
  for (int left = length; left > 0; --left, out += args.out.time_stride) {
    window.push(token);
    state.push(token);
    if (left > 1) token = load_token(x += conv.x.time_stride, args);
    float outputs[kChannels];
    window.output(conv.filter.activation, taps_of(conv.filter), outputs);
    store_token(out, args, outputs);
  }
  if (states.ring_position) state.rotate((kColumns - (oldest + length) % kColumns) % kColumns);
  state.store(stored, states.values);
}

}  // namespace

bool suits_packed_update(const Conv& conv) {
  const View& state = conv.states.values;
  const int64_t columns = conv.states.columns;
  if (!state || columns > kMaxWindow || conv.filter.width > kMaxWindow || conv.filter.dilation > 1)
    return false;
  if (conv.channels % kChannels != 0 || conv.channels > std::numeric_limits<int32_t>::max())
    return false;
  if (state.dtype != conv.x.dtype && state.dtype != DType::kFloat32) return false;
  if (state.channel_stride == 1) return packs_channels(state, kChannels);
  const int alignment = access_bytes(static_cast<int>(columns) * kChannels * size_of(state.dtype));
  return state.time_stride == 1 && state.channel_stride == columns &&
         is_aligned(state.data, alignment) &&
         state.row_stride * size_of(state.dtype) % alignment == 0;
}

void packed_update(const Conv& conv, const View& out, Context& context) {
  const Args args = {conv, out,
                     static_cast<uint32_t>(ceil_div(conv.channels, kChannels * kThreads)),
                     packs_channels(conv.x, kChannels) && packs_channels(out, kChannels)};
  const int64_t blocks = conv.rows * args.blocks_across;
  with_type(conv.x.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
#ifdef BF16_ONLY
    with_at_least<3, 4>(conv.states.columns, [&](auto columns) {
      launch<packed_update_kernel<T, T, columns>>(blocks, args, context);
#else
    with_at_least<1, 2, 3, 4, 5, 6, 7, 8>(conv.states.columns, [&](auto columns) {
      if (conv.states.values.dtype == conv.x.dtype) {
        launch<packed_update_kernel<T, T, columns>>(blocks, args, context);
      } else {
        launch<packed_update_kernel<T, float, columns>>(blocks, args, context);
      }
#endif
    });
  });
}

}  // namespace causal_conv1d::gpu
