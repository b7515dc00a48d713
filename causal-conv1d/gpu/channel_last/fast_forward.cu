// A thread's walk is so short that it loads all of it at once. Every walk is whole, so a row's last
// may overlap the one before and store the same values again. Otherwise it reads `x` once and
// writes `out` once. The few rows before each walk come again from cache.
#include "../kernels.h"
#include "fast.h"

namespace causal_conv1d::gpu {
namespace {

// Short walks keep the card's accesses close together and its last wave brief, and long ones save
// instructions (H100, H200).
constexpr int long_walk(int element_bytes, int taps) {
  return element_bytes == 4 && taps == kFewTaps ? 8 : 16;
}
constexpr int kShortWalk = 4;  // for small inputs

struct Args {
  FastDivmod groups, tiles_per_sequence;
  uint32_t last_thread;
  uint32_t last_first;  // where a row's last walk begins
  WindowLayout layout;
  View out;
  Conv conv;
  View final_states;
  VarlenIndex batch;
  // Threads that write halves of one sector should do so at the same time (H100).
  bool stores_together;
};

// Holds the registers to what the walk needs, which the rare ways to load a filter would exceed.
template <int kWeights, bool kPacked>
constexpr int kLeastBlocks = kWeights > 16  ? 3
                             : kWeights > 8 ? 4
                             : kPacked      ? 6
                                            : 8;

// A kPlain call has no states, and a filter of kTaps that FilterRegisters::load_vectorized serves.
template <typename T, int kTaps, int kChannels, int kRows, Varlen kVarlen, bool kPlain>
__global__ void CONV_LAUNCH_BOUNDS(kThreads,
                                   (kLeastBlocks<kTaps * kChannels, kVarlen != Varlen::kNone>))
    channel_last_fast_forward_kernel(const Args args) {
  using Access = TokenAccess<T, kChannels>;
  using Token = typename Access::Token;
  const Conv& conv = args.conv;
  // Threads past the last repeat its work, so that all come to a barrier.
  const uint32_t index = min(blockIdx.x * kThreads + threadIdx.x, args.last_thread),
                 walk = args.groups.quotient(index);
  const uint32_t channel = args.groups.remainder(index) * kChannels,
                 x_row = args.tiles_per_sequence.quotient(walk),
                 first = min(args.tiles_per_sequence.remainder(walk) * kRows, args.last_first);
  Sequence sequence;
  sequence.batch = sequence.slot = x_row;
  sequence.has_state = !kPlain && kVarlen != Varlen::kCuSeqlens && conv.states.values;
  const TileStart start = {sequence, channel, first, 1};
  TokenCursor x = start.cursor<T>(conv.x);
  pdl_wait();

  Boundaries<kVarlen, kRows> bounds(args.batch);
  bounds.turn_to(x_row, first);
  Token inputs[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) inputs[row] = Access::load(x.take());
  Window<kTaps, kChannels> window = {};
  begin_tile<Access, kPlain>(window, conv, args.layout, start);
  if (kVarlen == Varlen::kNone && !kPlain && first == args.last_first && args.final_states) {
    store_final_state<T, kTaps>(conv, args.final_states, x_row, channel,
                                [&](int lag) { return inputs[kRows - lag]; });
  }

  bounds.share();
  if (kVarlen != Varlen::kCuSeqlens && args.stores_together) __syncthreads();

  TokenCursor out = start.cursor<T>(args.out);
  const auto step = [&](Token input, Activation activation, TapMask taps) {
    float outputs[kChannels];
    window.push(input);
    window.output(activation, taps, outputs);
    Token::round(outputs).store(out.take());
  };

  if (!bounds.none_in_reach()) {
    const TokenMasks taps = bounds.taps();
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      step(inputs[row], conv.filter.activation, args.layout.taps & taps[row]);
    return;
  }
  const TapMask taps = kPlain ? ~TapMask{0} : unmasked_taps<kTaps>(args.layout);
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) step(inputs[row], activation, taps);
  });
}

template <typename T, int kTaps, int kChannels, int kRows, Varlen kVarlen, bool kPlain = false>
void launch_walks(const Conv& conv, const View& out, const View& final_states, Context& context) {
  const bool saves_states = is_last_rows(conv, final_states, kChannels);
  const int64_t groups = conv.channels / kChannels,
                tiles_per_sequence = ceil_div(conv.length, kRows);
  const int64_t threads = conv.batch_size * tiles_per_sequence * groups;
  const Args args = {FastDivmod(groups),
                     FastDivmod(tiles_per_sequence),
                     static_cast<uint32_t>(threads - 1),
                     static_cast<uint32_t>(conv.length - kRows),
                     {conv, kChannels},
                     out,
                     conv,
                     saves_states ? final_states : View{},
                     VarlenIndex(conv),
                     splits_sectors(out)};
  launch<channel_last_fast_forward_kernel<T, kTaps, kChannels, kRows, kVarlen, kPlain>>(
      ceil_div(threads, kThreads), args, context);
  if (!saves_states) save_states(conv, final_states, context);
}

// Elements for each thread of one block on each compute unit. With fewer, long walks and then wide
// ones would leave much of the card idle (H100).
constexpr int kElementsForLongWalks = 96, kElementsForWideWalks = 512;

bool has_fewer(const Conv& conv, int elements, const Context& context) {
  return conv.channels >= kNarrowestModel && conv.batch_size * conv.channels * conv.length <
                                                 int64_t{sm_count(context)} * kThreads * elements;
}

// A plain kernel would come to its barrier before its rows do.
bool is_plain(const Conv& conv, const View& out, const View& final_states) {
  const Filter& filter = conv.filter;
  return !conv.states.values && !final_states && !splits_sectors(out) && filter.width == kFewTaps &&
         filter.weight.dtype == conv.x.dtype && FilterLayout(filter, 1).packs;
}

template <typename T, int kTaps, Varlen kVarlen>
void launch_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  // More channels help only where they share bounds, or the many rows before a walk.
  constexpr int kMost =
      kMostChannels<T, kTaps, (kVarlen != Varlen::kNone || kTaps > kFewTaps ? 32 : 8)>;
  const int most =
      kVarlen != Varlen::kNone && has_fewer(conv, kElementsForWideWalks, context) ? 2 : kMost;
  const int channels = channels_for(conv, {conv.x, out}, most, context);
  with_at_least<1, 2, kMost>(channels, [&](auto constant) {
    constexpr int kChannels = constant, kRows = long_walk(sizeof(T), kTaps);
    if constexpr (kTaps == kFewTaps) {
      if (has_fewer(conv, kElementsForLongWalks, context))
        return launch_walks<T, kTaps, kChannels, kShortWalk, kVarlen>(conv, out, final_states,
                                                                      context);
      if constexpr (kChannels == kMost) {
        if (is_plain(conv, out, final_states))
          return launch_walks<T, kTaps, kChannels, kRows, kVarlen, true>(conv, out, {}, context);
      }
    }
    launch_walks<T, kTaps, kChannels, kRows, kVarlen>(conv, out, final_states, context);
  });
}

}  // namespace

bool suits_dense_forward(const Conv& conv, const View& final_states, const Context& context) {
  if (!is_dense(conv) || (conv.cu_seqlens && final_states)) return false;
  const bool has_few_taps = conv.filter.width <= kFewTaps;
  if (has_few_taps && has_fewer(conv, kElementsForLongWalks, context))
    return conv.length >= kShortWalk;
  const int rows = long_walk(size_of(conv.x.dtype), has_few_taps ? kFewTaps : kMaxWindow);
  return conv.length >= rows && floor_modulo(-conv.length, rows) <= conv.length / 4;  // overlap
}

void dense_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  with_window(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    if (conv.seq_idx)
      return launch_forward<T, kFewTaps, Varlen::kSeqIdx>(conv, out, final_states, context);
    if (conv.cu_seqlens)
      return launch_forward<T, kFewTaps, Varlen::kCuSeqlens>(conv, out, final_states, context);
    launch_forward<T, taps, Varlen::kNone>(conv, out, final_states, context);
  });
}

}  // namespace causal_conv1d::gpu
