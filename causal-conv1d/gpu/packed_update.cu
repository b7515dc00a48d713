// Decoding. A thread owns two channels of one row and holds their whole state in registers, so the
// state moves once each way in wide accesses, and `x` and `out` once.
//
// A thread moves so few bytes that its instructions and registers set the speed. So the commonest
// calls have a plain form: one token, a shifting state with neighbouring columns, one dtype.
#include "dispatch.h"
#include "element.h"
#include "kernels.h"
#include "launch.h"
#include "taps.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kPair = 2;
constexpr int kTokenBatch = 4;  // loads of `x` in flight
constexpr int kMostColumns = 10;
constexpr int kMostPlainColumns = 4;

struct Args {
  Conv conv;
  View out;
  TapLayout layout;
  Divisor blocks_across;
  bool packs_tokens;
};

// Both channels' columns in the state's own type, so that those which stay keep their bits.
template <typename T, int kColumns, int kChannels>
struct Columns {
  using Column = Packed<T, kChannels>;
  using Whole = Packed<T, kColumns * kChannels>;
  static constexpr int kWords = Column::kBytes / 4;

  Column columns[kColumns];

  // The state as it lies in memory. `pitch` is 0 where a channel's columns are neighbours.
  static CONV_DEVICE Whole load(const T* source, int64_t pitch) {
    if (pitch == 0) return Whole::load(source);
    Whole whole;
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      memcpy(&whole.words[j * kWords], Column::load(source + j * pitch).words, Column::kBytes);
    return whole;
  }

  CONV_DEVICE Columns(const Whole& whole, int64_t pitch) {
    memcpy(columns, &whole, sizeof(whole));
    if (pitch != 0) return;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      Packed<T, 1> elements[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) elements[c] = whole.element(c * kColumns + j);
      columns[j] = Column::join(elements);
    }
  }

  CONV_DEVICE void store(T* target, int64_t pitch) const {
    if (pitch == 0) {
      Packed<T, 1> elements[kColumns * kChannels];
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        elements[i] = columns[i % kColumns].element(i / kColumns);
      Whole::join(elements).store(target);
    } else {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) columns[j].store(target + j * pitch);
    }
  }

  // Moves each column `count` places toward the first, around the end. It goes by powers of two,
  // as an index known only at run time would move the columns out of registers.
  CONV_DEVICE void rotate(int count) {
#pragma unroll
    for (int places = 1; places < kColumns; places *= 2) {
      const Columns old = *this;
#pragma unroll
      for (int i = 0; i < kColumns * kWords; ++i) {
        const int j = i / kWords, word = i % kWords;
        const uint32_t moved = old.columns[(j + places) % kColumns].words[word],
                       kept = old.columns[j].words[word];
        columns[j].words[word] = count & places ? moved : kept;
      }
    }
  }

  template <typename Token>
  CONV_DEVICE void push(const Token& token) {
    rotate(1);
    if constexpr (std::is_same_v<Token, Column>) {
      columns[kColumns - 1] = token;
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        columns[kColumns - 1].words[c] = __float_as_uint(token[c]);
    }
  }
};

// `Stored` is T or float, so the state holds `x` exactly and serves as the window too.
template <typename T, typename Stored, int kColumns, int kChannels, bool kPlain>
__global__ void __launch_bounds__(kThreads) packed_update_kernel(const Args args) {
  using Token = Packed<T, kChannels>;
  constexpr int kTaps = kPlain && kColumns == kMostPlainColumns ? kColumns : kColumns + 1;
  constexpr int kBatch = kPlain ? 1 : kTokenBatch;
  const Conv& conv = args.conv;
  const States& states = conv.states;
  const uint32_t row = args.blocks_across.quotient(blockIdx.x);
  const uint32_t channel =
      (args.blocks_across.remainder(blockIdx.x) * kThreads + threadIdx.x) * kChannels;
  if (channel >= conv.channels) return;
  const int length = kPlain ? 1 : static_cast<int>(conv.length);
  const bool packs_tokens = kPlain || args.packs_tokens;
  const int64_t pitch = kPlain || states.values.channel_stride != 1 ? 0 : states.values.time_stride;
  const T* x = conv.x.at<T>(row, 0, 0) + channel * (kPlain ? 1 : conv.x.channel_stride);
  T* out = args.out.at<T>(row, 0, 0) + channel * (kPlain ? 1 : args.out.channel_stride);
  wait_for_earlier_kernels();
  admit_next_kernel();

  Token tokens[kBatch];
  const auto load_tokens = [&](int count) {
    if (packs_tokens) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, x += conv.x.time_stride) {
        if (i < count) tokens[i] = Token::load(x);
      }
    } else {
      Packed<T, 1> elements[kBatch][kChannels] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i, x += conv.x.time_stride) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          if (i < count) elements[i][c] = Packed<T, 1>::load(x + c * conv.x.channel_stride);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) tokens[i] = Token::join(elements[i]);
    }
  };
  const auto store_output = [&](const float (&values)[kChannels]) {
    const Token token = Token::round(values);
    if (packs_tokens) token.store(out);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (!packs_tokens) token.element(c).store(out + c * args.out.channel_stride);
    }
    out += args.out.time_stride;
  };

  load_tokens(length);
  int64_t slot = row;
  if (states.slot_of) {
    slot = states.slot_of(row);
    if (const Status status = slot_status(states, slot); status != Status::kLive) {
      float fillers[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) fillers[c] = filler(status);
#pragma unroll 1
      for (int i = 0; i < length; ++i) store_output(fillers);
      return;
    }
  }
  Stored* stored =
      states.values.at<Stored>(slot, 0, 0) + uint64_t{channel} * (pitch ? 1 : kColumns);
  const auto loaded = Columns<Stored, kColumns, kChannels>::load(stored, pitch);
  const bool is_ring = !kPlain && states.ring_position;
  const int64_t ring_position = is_ring ? states.ring_position(row) : 0;
  Taps<kTaps, kChannels> filter = {};
  if constexpr (kPlain) filter.template load_packed<T>(conv.filter, channel);
  if constexpr (!kPlain) filter.template load<T>(conv.filter, args.layout, channel);
  Columns<Stored, kColumns, kChannels> state(loaded, pitch);

  // A ring is turned into a shifting state, and turned back after.
  int oldest = 0;
  if (is_ring) state.rotate(oldest = static_cast<int>(floor_modulo(ring_position, kColumns)));
#pragma unroll 1
  for (int left = length; left > 0; left -= kBatch) {
    if (left < length) load_tokens(left);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= left) break;
      float outputs[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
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
        for (int c = 0; c < kChannels; ++c) outputs[c] = activate<Math>(activation, outputs[c]);
      });
      store_output(outputs);
      state.push(tokens[i]);
    }
  }
  if (is_ring) state.rotate((kColumns - (oldest + length) % kColumns) % kColumns);
  state.store(stored, pitch);
}

// Whether each thread's share of the state is a few aligned accesses.
bool packs_state(const Conv& conv, int channels) {
  const View& state = conv.states.values;
  const int columns = static_cast<int>(conv.states.columns), size = size_of(state.dtype);
  if (conv.channels % channels != 0) return false;
  if (state.channel_stride == 1) return packs_channels(state, channels);
  const int alignment = access_bytes(columns * channels * size);
  return state.time_stride == 1 && state.channel_stride == columns &&
         is_aligned(state.data, alignment) && state.row_stride * size % alignment == 0;
}

Args plan(const Conv& conv, const View& out, int channels) {
  return {conv,
          out,
          {conv.filter, conv.filter.dilation},
          Divisor(ceil_div(conv.channels, channels * kThreads)),
          packs_channels(conv.x, channels) && packs_channels(out, channels)};
}

bool is_plain(const Args& args, int channels) {
  const Conv& conv = args.conv;
  const States& states = conv.states;
  return conv.length == 1 && args.packs_tokens && args.layout.packs &&
         packs_state(conv, channels) && !states.ring_position &&
         states.values.channel_stride != 1 && conv.filter.width >= states.columns &&
         conv.filter.width <= kMostPlainColumns && states.values.dtype == conv.x.dtype &&
         conv.filter.weight.dtype == conv.x.dtype;
}

template <auto kKernel>
void launch_rows(const Args& args, const Context& context) {
  launch<kKernel>(args.conv.rows * args.blocks_across.value, args, context);
}

}  // namespace

bool suits_packed_update(const Conv& conv) {
  const View& state = conv.states.values;
  const int64_t columns = conv.states.columns;
  const bool has_kernel = state.dtype == conv.x.dtype
                              ? columns <= kMostColumns
                              : state.dtype == DType::kFloat32 && columns <= kMostPlainColumns;
  return state && columns >= 2 && has_kernel && conv.channels <= INT32_MAX &&
         packs_state(conv, kPair);
}

void packed_update(const Conv& conv, const View& out, Context& context) {
  with_type(conv.x.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    with_at_least<2, 3, 4, 5, 6, 7, 8, 9, kMostColumns>(conv.states.columns, [&](auto columns) {
      if constexpr (columns <= kMostPlainColumns) {
        // Enough channels for 16 bytes of state.
        constexpr int kChannels = kPair * columns * sizeof(T) < kWidestAccess ? 2 * kPair : kPair;
        if (const Args args = plan(conv, out, kChannels); is_plain(args, kChannels)) {
          return launch_rows<packed_update_kernel<T, T, columns, kChannels, true>>(args, context);
        }
        if (conv.states.values.dtype != conv.x.dtype) {
          return launch_rows<packed_update_kernel<T, float, columns, kPair, false>>(
              plan(conv, out, kPair), context);
        }
      }
      launch_rows<packed_update_kernel<T, T, columns, kPair, false>>(plan(conv, out, kPair),
                                                                     context);
    });
  });
}

}  // namespace causal_conv1d::gpu
