// A thread owns up to four channels of one sequence, and holds their history in registers. It reads
// the history and `x` once, and writes `out`, the slot and the windows once. Where a tree branches
// it reads the token's ancestors again, from cache.
//
// As in decode, a thread moves so few bytes that its instructions and its waits set the speed. All
// its indices are in flight with the filter, and then its history with its first tokens. In a chain
// no token is read after its output is written, so `out` may be `x`.
#include "../common/launch.h"
#include "../fusion/seam.h"
#include "columns.h"
#include "links.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  FastDivmod blocks_per_sequence;
  uint32_t channels;
  DraftFinder finder;
  Filter filter;
  View x, out, pool;
  bool keeps_padding;
  FilterLayout layout;
  DraftTree tree;
  View windows;
  int64_t window_step_stride;
  bool scatters_windows, windows_overlap;
  FusionArgs fusion;
};

// The state just after the token `parent`: the history, then as many of the tokens on the path to
// `parent` as a state holds. `input(token)` loads one.
template <int kColumns, typename State, typename Input>
CONV_DEVICE State state_after(int parent, State history, const DraftTree& tree,
                              const DraftSequence& sequence, Input input) {
  int positions[kColumns] = {parent};
  typename State::Column inputs[kColumns] = {};
#pragma unroll
  for (int lag = 0; lag < kColumns; ++lag) {
    if (lag > 0) positions[lag] = tree.before(sequence, positions[lag - 1]);
    if (positions[lag] >= 0) inputs[lag] = input(positions[lag]);
  }
#pragma unroll
  for (int lag = kColumns - 1; lag >= 0; --lag) {
    if (positions[lag] >= 0) history.push(inputs[lag]);
  }
  return history;
}

template <typename T, int kWidth, ColumnAccess kPool, bool kFloatFilter, bool kWindows,
          Fusion kFusion = Fusion::kNone>
__global__ void __launch_bounds__(kThreads) fast_draft_kernel(const Args args) {
  constexpr bool kIsExact = kWidth != kAnyWidth;
  constexpr int kTaps = kIsExact ? kWidth : kWideWindow, kChannels = fast_draft_channels(kWidth);
  using Weight = std::conditional_t<kFloatFilter, float, T>;
  using ThreadSeam = Seam<kFusion, T, kChannels>;
  using ThreadColumns = Columns<T, kTaps - 1, kChannels, kPool>;
  using State = typename ThreadColumns::State;
  const uint32_t channel =
      (args.blocks_per_sequence.remainder(blockIdx.x) * kThreads + threadIdx.x) * kChannels;
  // A thread with no channel stays for the barrier of a tree's links, and touches no tensor.
  const bool has_channel = !kWindows || channel < args.channels;
  if (!kWindows && channel >= args.channels) return;
  const ThreadSeam seam(args.fusion, channel);
  pdl_wait();
  pdl_launch_dependents();

  const auto indices = args.finder.load<kWindows>(args.blocks_per_sequence.quotient(blockIdx.x));
  Window<kTaps, kChannels> window = {};
  if (has_channel) {
    if constexpr (kIsExact) window.filter.template load_vectorized<Weight>(args.filter, channel);
    if constexpr (!kIsExact) window.filter.template load<T>(args.filter, args.layout, channel);
  }
  const DraftSequence sequence = args.finder.find<kWindows>(indices);
  if (sequence.length == 0 || skips_output(sequence.status, args.keeps_padding)) return;

  const auto first_token = [&](const View& view) {
    return view.at<T>(sequence.batch, kIsExact ? 0 : channel, sequence.begin) +
           (kIsExact ? channel : 0);
  };
  const View& part = seam.own_part(args.out);
  const T* const x = first_token(args.x);
  T* out = first_token(part);
  const T* unread = x;
  const auto take_token = [&] {
    const T* token = unread;
    unread += args.x.time_stride;
    return seam.load(token);
  };
  if (sequence.status != Status::kLive) {
    if (!has_channel) return;
    return put_skipped_outputs<kChannels>(sequence.status, sequence.length, [&](auto& values) {
      seam.epilogue(take_token().of, ThreadSeam::Token::round(values)).store(out);
      out += part.time_stride;
    });
  }

  typename ThreadSeam::Slices queue[kTokensInFlight] = {};
  const auto fill_queue = [&](int first) {
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i) {
      if (i == 0 || first + i < sequence.length) queue[i] = take_token();
    }
  };
  if (has_channel) fill_queue(0);
  const int history = kIsExact ? kWidth - 1 : args.filter.history();
  const ThreadColumns slot(args.pool, history, sequence.slot, channel);
  const State initial = has_channel ? slot.load(sequence.history_column) : State{};
  end_loads();
  if constexpr (kWindows) fill_parents(args.tree, sequence);
  if (!has_channel) return;

  const bool has_windows = sequence.window_row >= 0;
  ThreadColumns windows(args.windows, history, has_windows ? sequence.window_row : 0, channel,
                        args.scatters_windows);
  // The latest inputs in the order of `x`, which the slot gets, and on the path to this token.
  State chain = initial, path;
  const auto resume_from = [&](const State& state) {
    path = state;
#pragma unroll
    for (const auto& column : state.columns) window.push(column);
  };
  resume_from(initial);

  const auto step = [&](int token, const typename ThreadSeam::Slices& slices) {
    const int parent = kWindows ? args.tree.before(sequence, token) : token - 1;
    if (parent != token - 1) {
      resume_from(state_after<kTaps - 1>(parent, initial, args.tree, sequence, [&](int earlier) {
        return seam.prologue(seam.load(x + earlier * args.x.time_stride).of);
      }));
    }
    // Bit 0 is always set, and saying so drops the test for padding.
    const TapMask taps = kIsExact ? ~TapMask{0} : args.layout.taps | 1;
    seam.step(window, slices.of, seam.compiled(args.filter.activation), taps).store(out);
    out += part.time_stride;
    const auto input = seam.prologue(slices.of);
    chain.push(input);
    path.push(input);

    const int past_first_state = token + 1 - sequence.dropped;
    if (past_first_state == 0) slot.store(chain);
    if (past_first_state > 0) slot.append(chain, past_first_state);
    if (!has_windows) return;
    if (args.windows_overlap && token > 0) {
      windows.append(path, 0);  // the other columns are those of the window before
    } else {
      windows.store(path);
    }
    windows.advance(args.window_step_stride);
  };
  // With windows a step is too long to unroll. A rolled loop can't index registers, so the queue
  // moves up.
  constexpr int kUnrolled = kWindows ? 1 : kTokensInFlight;
#pragma unroll 1
  for (int token = 0;; fill_queue(token)) {
#pragma unroll kUnrolled
    for (int turn = 0; turn < kTokensInFlight; ++turn) {
      step(token, queue[0]);
      if (++token == sequence.length) return;
#pragma unroll
      for (int i = 1; i < kTokensInFlight; ++i) queue[i - 1] = queue[i];
    }
  }
}

}  // namespace

template <>
void launch(const FastDraft& plan, const Call& call, const Workspace& workspace) {
  const Conv& conv = call.conv;
  const Windows& windows = call.drafts.windows;
  const Args args = {plan.blocks_per_sequence,
                     static_cast<uint32_t>(conv.channels),
                     {conv, call.drafts},
                     conv.filter,
                     conv.x,
                     call.out,
                     conv.states.values,
                     conv.keeps_padding,
                     {conv.filter, conv.filter.dilation},
                     DraftTree(call.drafts),
                     windows.values,
                     windows.step_stride,
                     plan.scatters_windows,
                     windows_overlap(windows, conv.filter.history()),
                     FusionArgs(call)};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return fast_draft_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
