// Decoding with every option. A thread owns two channels of one row and holds their whole state in
// registers, so the state moves once each way, and `x` and `out` once.
#include "../common/dispatch.h"
#include "../common/element.h"
#include "../common/filter.h"
#include "../common/launch.h"
#include "../kernels.h"
#include "register_state.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kMostColumns = 10;
constexpr int kMostFloatColumns = 4;  // beside a 16-bit `x`

struct Args {
  Conv conv;
  View out;
  FilterLayout layout;
  FastDivmod blocks_across;
  bool packs_tokens;
};

// `Stored` is T or float, so the state holds `x` exactly and serves as the window too.
template <typename T, typename Stored, int kColumns>
__global__ void __launch_bounds__(kThreads) vectorized_decode_kernel(const Args args) {
  using Token = Vec<T, kPair>;
  constexpr int kTaps = kColumns + 1;
  const Conv& conv = args.conv;
  const States& states = conv.states;
  const uint32_t row = args.blocks_across.quotient(blockIdx.x);
  const uint32_t channel =
      (args.blocks_across.remainder(blockIdx.x) * kThreads + threadIdx.x) * kPair;
  if (channel >= conv.channels) return;
  const int length = static_cast<int>(conv.length);
  const bool packs_tokens = args.packs_tokens;
  const int64_t pitch = states.values.channel_stride != 1 ? 0 : states.values.time_stride;
  const T* x = conv.x.at<T>(row, channel, 0);
  T* out = args.out.at<T>(row, channel, 0);
  pdl_wait();
  pdl_launch_dependents();

  Token tokens[kTokenBatch];
  const auto load_tokens = [&](int count) {
    if (packs_tokens) {
#pragma unroll
      for (int i = 0; i < kTokenBatch; ++i, x += conv.x.time_stride) {
        if (i < count) tokens[i] = Token::load(x);
      }
    } else {
      Vec<T, 1> elements[kTokenBatch][kPair] = {};
#pragma unroll
      for (int i = 0; i < kTokenBatch; ++i, x += conv.x.time_stride) {
#pragma unroll
        for (int c = 0; c < kPair; ++c) {
          if (i < count) elements[i][c] = Vec<T, 1>::load(x + c * conv.x.channel_stride);
        }
      }
#pragma unroll
      for (int i = 0; i < kTokenBatch; ++i) tokens[i] = Token::join(elements[i]);
    }
  };
  const auto store_output = [&](const float (&values)[kPair]) {
    const Token token = Token::round(values);
    if (packs_tokens) token.store(out);
#pragma unroll
    for (int c = 0; c < kPair; ++c) {
      if (!packs_tokens) token.element(c).store(out + c * args.out.channel_stride);
    }
    out += args.out.time_stride;
  };

  load_tokens(length);
  int64_t slot = row;
  if (states.slot_of) {
    slot = states.slot_of(row);
    if (const Status status = slot_status(states.slots, slot); status != Status::kLive)
      return put_skipped_outputs<kPair>(status, length, store_output);
  }
  Stored* stored =
      states.values.at<Stored>(slot, 0, 0) + uint64_t{channel} * (pitch ? 1 : kColumns);
  const auto loaded = RegisterState<Stored, kColumns, kPair>::load(stored, pitch);
  const bool is_ring = static_cast<bool>(states.ring_position);
  const int64_t ring_position = is_ring ? states.ring_position(row) : 0;
  FilterRegisters<kTaps, kPair> filter = {};
  filter.template load<T>(conv.filter, args.layout, channel);
  RegisterState<Stored, kColumns, kPair> state(loaded, pitch);

  int oldest = 0;
  if (is_ring) state.rotate(oldest = state.oldest_column(ring_position));
#pragma unroll 1
  for (int left = length; left > 0; left -= kTokenBatch) {
    if (left < length) load_tokens(left);
#pragma unroll
    for (int i = 0; i < kTokenBatch; ++i) {
      if (i >= left) break;
      float outputs[kPair];
#pragma unroll
      for (int c = 0; c < kPair; ++c) {
        outputs[c] = filter.biases[c];
#pragma unroll
        for (int lag = kTaps - 1; lag > 0; --lag) {
          if (counts(args.layout.taps, lag))
            outputs[c] = fmaf(filter.weights[lag][c], state.columns[kColumns - lag][c], outputs[c]);
        }
        outputs[c] = fmaf(filter.weights[0][c], tokens[i][c], outputs[c]);
      }
      with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
        for (int c = 0; c < kPair; ++c) outputs[c] = activate<Math>(activation, outputs[c]);
      });
      store_output(outputs);
      state.push(tokens[i]);
    }
  }
  if (is_ring) state.rotate_back(oldest + length);
  state.store(stored, pitch);
}

template <typename T, typename Stored, int kColumns>
void launch_update(const Conv& conv, const View& out, const Context& context) {
  const Args args = {conv,
                     out,
                     {conv.filter, conv.filter.dilation},
                     FastDivmod(ceil_div(conv.channels, kPair * kThreads)),
                     vectorizes_channels(conv.x, kPair) && vectorizes_channels(out, kPair)};
  launch<vectorized_decode_kernel<T, Stored, kColumns>>(conv.batch_size * args.blocks_across.value,
                                                        args, context);
}

}  // namespace

bool suits_packed_update(const Conv& conv) {
  const View& state = conv.states.values;
  const int64_t columns = conv.states.columns;
  const bool has_kernel = state.dtype == conv.x.dtype
                              ? columns <= kMostColumns
                              : state.dtype == DType::kFloat32 && columns <= kMostFloatColumns;
  return state && columns >= 1 && has_kernel && conv.channels <= INT32_MAX &&
         vectorizes_state(conv, kPair);
}

void packed_update(const Conv& conv, const View& out, Context& context) {
  with_type(conv.x.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    with_at_least<1, 2, 3, 4, 5, 6, 7, 8, 9, kMostColumns>(conv.states.columns, [&](auto columns) {
      if constexpr (columns <= kMostFloatColumns) {
        if (conv.states.values.dtype != conv.x.dtype)
          return launch_update<T, float, columns>(conv, out, context);
      }
      launch_update<T, T, columns>(conv, out, context);
    });
  });
}

}  // namespace causal_conv1d::gpu
