// A thread owns up to four channels of one sequence, and holds their history in registers. It reads
// the history and `x` once, and writes `out`, the slot and the windows once. Where a tree branches
// it reads the token's ancestors again, from cache.
//
// All its indices are in flight together, and then its history and first tokens. In a chain no
// token is read after its output is written, so `out` may be `x`.
#include "../common/launch.h"
#include "../fusion/seam.h"
#include "columns.h"
#include "links.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  FastDivmod blocks_per_sequence;
  Conv conv;
  Drafts drafts;
  View out;
  FilterLayout layout;
  ColumnAccess pool_access, window_access;
  bool windows_overlap;
  FusionArgs fusion;
};

// The state just after the token `parent`: the history, then as many of the tokens on the path to
// `parent` as a state holds. `input(token)` loads one.
template <int kColumns, typename State, typename Input>
CONV_DEVICE State state_after(int parent, State history, const Drafts& drafts,
                              const DraftSequence& sequence, Input input) {
  int positions[kColumns] = {parent};
  typename State::Column inputs[kColumns] = {};
#pragma unroll
  for (int lag = 0; lag < kColumns; ++lag) {
    if (lag > 0) positions[lag] = position_before(drafts, sequence, positions[lag - 1]);
    if (positions[lag] >= 0) inputs[lag] = input(positions[lag]);
  }
#pragma unroll
  for (int lag = kColumns - 1; lag >= 0; --lag) {
    if (positions[lag] >= 0) history.push(inputs[lag]);
  }
  return history;
}

template <typename T, int kTaps, int kChannels, Fusion kFusion = Fusion::kNone>
__global__ void __launch_bounds__(kThreads) fast_draft_kernel(const Args args) {
  using ThreadSeam = Seam<kFusion, T, kChannels>;
  using ThreadColumns = Columns<T, kTaps - 1, kChannels>;
  using State = typename ThreadColumns::State;
  const Conv& conv = args.conv;
  const Drafts& drafts = args.drafts;
  const uint32_t channel =
      (args.blocks_per_sequence.remainder(blockIdx.x) * kThreads + threadIdx.x) * kChannels;
  pdl_wait();
  pdl_launch_dependents();

  const DraftIndices indices(conv, drafts, args.blocks_per_sequence.quotient(blockIdx.x));
  Window<kTaps, kChannels> window = {};
  if (channel < conv.channels) window.filter.template load<T>(conv.filter, args.layout, channel);
  const DraftSequence sequence = indices.sequence(conv, drafts);
  if (sequence.length == 0 || is_kept(sequence.status, conv.keeps_padding)) return;
  fill_parents(drafts, sequence);
  if (channel >= conv.channels) return;

  const ThreadSeam seam(args.fusion, channel);
  const T* x = conv.x.at<T>(sequence.batch, channel, sequence.begin);
  const auto load_token = [&](int token) { return seam.load(x + token * conv.x.time_stride); };
  const View& part = seam.own_part(args.out);
  T* out = part.at<T>(sequence.batch, channel, sequence.begin);
  if (sequence.status != Status::kLive) {
    int token = 0;
    return put_skipped_outputs<kChannels>(sequence.status, sequence.length, [&](auto& values) {
      seam.epilogue(load_token(token).of, ThreadSeam::Token::round(values))
          .store(out + token * part.time_stride);
      ++token;
    });
  }

  typename ThreadSeam::Slices queue[kTokensInFlight] = {};
  const auto fill_queue = [&](int first) {
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i) {
      if (first + i < sequence.length) queue[i] = load_token(first + i);
    }
  };
  fill_queue(0);
  const int history = conv.filter.history();
  const ThreadColumns slot(conv.states.values, args.pool_access, history, sequence.slot, channel);
  const State initial = slot.load(sequence.history_column);
  end_loads();
  const bool has_windows = sequence.window_row >= 0;
  ThreadColumns windows(drafts.windows.values, args.window_access, history,
                        has_windows ? sequence.window_row : 0, channel);

  // The latest inputs in the order of `x`, which the slot gets, and on the path to this token.
  State chain = initial, path = initial;
#pragma unroll 1
  for (int token = 0; token < sequence.length; ++token, out += part.time_stride) {
    if (const int parent = position_before(drafts, sequence, token); parent != token - 1) {
      path = state_after<kTaps - 1>(parent, initial, drafts, sequence, [&](int earlier) {
        return seam.prologue(load_token(earlier).of);
      });
    }
#pragma unroll
    for (const auto& column : path.columns) window.push(column);
    // Bit 0 is always set, and saying so drops the test for padding.
    seam.step(window, queue[0].of, seam.compiled(conv.filter.activation), args.layout.taps | 1)
        .store(out);
    const auto input = seam.prologue(queue[0].of);
    chain.push(input);
    path.push(input);

    const int past_first_state = token + 1 - dropped_inputs(drafts, sequence);
    if (past_first_state == 0) slot.store(chain);
    if (past_first_state > 0) slot.append(chain, past_first_state);
    if (has_windows && args.windows_overlap && token > 0) {
      windows.append(path, 0);
    } else if (has_windows) {
      windows.store(path);
    }
    windows.advance(drafts.windows.step_stride);

#pragma unroll
    for (int i = 1; i < kTokensInFlight; ++i) queue[i - 1] = queue[i];
    if ((token + 1) % kTokensInFlight == 0) fill_queue(token + 1);
  }
}

}  // namespace

template <>
void launch(const FastDraft& plan, const Call& call, const Workspace& workspace) {
  const Filter& filter = call.conv.filter;
  const Args args = {plan.blocks_per_sequence,
                     call.conv,
                     call.drafts,
                     call.out,
                     {filter, filter.dilation},
                     plan.pool_access,
                     plan.window_access,
                     windows_overlap(call.drafts.windows, filter.history()),
                     FusionArgs(call)};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return fast_draft_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
