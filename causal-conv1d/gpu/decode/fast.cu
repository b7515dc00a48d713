// The commonest decoding: a state of up to 4 neighbouring columns, and one dtype. A thread
// owns a few channels of one row, as in packed_update.cu. It moves so few bytes that its
// instructions set the speed, so the width is a constant and the arguments are few.
#include "../common/dispatch.h"
#include "../common/element.h"
#include "../common/filter.h"
#include "../common/launch.h"
#include "../kernels.h"
#include "register_state.h"

namespace causal_conv1d::gpu {
namespace {

// Enough for 16 bytes of state.
CONV_INLINE constexpr int channels_each(int64_t columns, int element_bytes) {
  return kPair * columns * element_bytes < kWidestAccess ? 2 * kPair : kPair;
}

// A tensor whose channels follow each other.
template <typename T>
struct Rows {
  T* data;
  int64_t batch_stride, time_stride;

  explicit Rows(const View& view)
      : data(static_cast<T*>(view.data)),
        batch_stride(view.batch_stride),
        time_stride(view.time_stride) {}
  CONV_DEVICE T* operator[](int64_t row) const { return data + row * batch_stride; }
};

template <typename T>
struct Args {
  FastDivmod blocks_across;
  uint32_t channels;
  int length;
  Activation activation;
  Rows<T> x, out, states;
  const T *weight, *bias;
  IndexView slot_of;
  int64_t slots;
  IndexView ring_position;
};

// kOneToken is for a shifting state only.
template <typename T, int kWidth, int kColumns, bool kOneToken>
__global__ void __launch_bounds__(kThreads) fast_decode_kernel(const Args<T> args) {
  constexpr int kChannels = channels_each(kColumns, sizeof(T)),
                kBatch = kOneToken ? 1 : kTokenBatch;
  using Token = Vec<T, kChannels>;
  using State = RegisterState<T, kColumns, kChannels>;
  const uint32_t row = args.blocks_across.quotient(blockIdx.x);
  const uint32_t channel =
      (args.blocks_across.remainder(blockIdx.x) * kThreads + threadIdx.x) * kChannels;
  if (channel >= args.channels) return;
  const int length = kOneToken ? 1 : args.length;
  const T* x = args.x[row] + channel;
  T* out = args.out[row] + channel;
  const auto store_output = [&](const float (&values)[kChannels]) {
    Token::round(values).store(out);
    out += args.out.time_stride;
  };
  pdl_wait();
  pdl_launch_dependents();

  Token tokens[kBatch];
  const auto load_tokens = [&](int count) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, x += args.x.time_stride) {
      if (i == 0 || i < count) tokens[i] = Token::load(x);
    }
  };
  load_tokens(length);
  const bool is_ring = !kOneToken && args.ring_position;
  int64_t slot = row;
  if (args.slot_of) {
    slot = args.slot_of(row);
    if (const Status status = slot_status(args.slots, slot); status != Status::kLive)
      return put_skipped_outputs<kChannels>(status, length, store_output);
  }
  T* stored = args.states[slot] + uint64_t{channel} * kColumns;
  const auto loaded = State::load(stored, 0);
  const auto weights = Vec<T, kWidth * kChannels>::load(args.weight + uint64_t{channel} * kWidth);
  const Token biases = args.bias ? Token::load(args.bias + channel) : Token{};
  const int oldest = is_ring ? State::oldest_column(args.ring_position(row)) : 0;
  State state(loaded, 0);
  if (is_ring) state.rotate(oldest);

  with_activation(args.activation, [&](Activation activation) {
#pragma unroll 1
    for (int left = length;; load_tokens(left -= kBatch)) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float outputs[kChannels];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          float sum = biases[c];
#pragma unroll
          for (int tap = 0; tap < kWidth; ++tap) {
            const int column = kColumns - kWidth + 1 + tap;
            const float input = column < kColumns ? state.columns[column][c] : tokens[i][c];
            sum = fmaf(weights[c * kWidth + tap], input, sum);
          }
          outputs[c] = activate<Math>(activation, sum);
        }
        store_output(outputs);
        state.push(tokens[i]);
        if (left == i + 1) return;
      }
    }
  });
  if (is_ring) state.rotate_back(oldest + length);
  state.store(stored, 0);
}

template <typename T, int kWidth, int kColumns>
void launch_update(const Conv& conv, const View& out, const Context& context) {
  const Filter& filter = conv.filter;
  const Args<T> args = {
      FastDivmod(ceil_div(conv.channels, channels_each(kColumns, sizeof(T)) * kThreads)),
      static_cast<uint32_t>(conv.channels),
      static_cast<int>(conv.length),
      filter.activation,
      Rows<T>(conv.x),
      Rows<T>(out),
      Rows<T>(conv.states.values),
      static_cast<const T*>(filter.weight.data),
      static_cast<const T*>(filter.bias.data),
      conv.states.slot_of,
      conv.states.slots,
      conv.states.ring_position};
  const int64_t blocks = conv.batch_size * args.blocks_across.value;
  if (conv.length == 1 && !conv.states.ring_position)
    return launch<fast_decode_kernel<T, kWidth, kColumns, true>>(blocks, args, context);
  launch<fast_decode_kernel<T, kWidth, kColumns, false>>(blocks, args, context);
}

}  // namespace

bool suits_plain_update(const Conv& conv, const View& out) {
  const Filter& filter = conv.filter;
  const States& states = conv.states;
  const int channels = channels_each(states.columns, size_of(conv.x.dtype));
  return (filter.width == 3 || filter.width == 4) && states.columns <= filter.width &&
         FilterLayout(filter, filter.dilation).packs && filter.weight.dtype == conv.x.dtype &&
         states.values && states.values.dtype == conv.x.dtype &&
         states.values.channel_stride != 1 && vectorizes_state(conv, channels) &&
         vectorizes_channels(conv.x, channels) && vectorizes_channels(out, channels) &&
         conv.channels <= INT32_MAX;
}

void plain_update(const Conv& conv, const View& out, Context& context) {
  with_type(conv.x.dtype, [&](auto type) {
    with_at_least<3, 4>(conv.filter.width, [&](auto width) {
      constexpr int kWidth = width;
      with_at_least<kWidth - 1, kWidth>(conv.states.columns, [&](auto columns) {
        launch_update<typename decltype(type)::Type, kWidth, columns>(conv, out, context);
      });
    });
  });
}

}  // namespace causal_conv1d::gpu
