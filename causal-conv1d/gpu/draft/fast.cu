// A thread owns up to four channels of one sequence, and holds their history in registers. It reads
// the history and `x` once, and writes `out`, the slot and the windows once. Where a tree branches
// it reads the token's ancestors again, from cache.
//
// As in decode, a thread moves so few bytes that its instructions and its waits set the speed. It
// waits twice: for all its indices, and then for its filter, its history and its first tokens. In a
// chain no token is read after its output is written, so `out` may be `x`.
#include "../common/launch.h"
#include "../fusion/seam.h"
#include "links.h"
#include "slot.h"
#include "windows.h"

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
  WindowArgs windows;
  FusionArgs fusion;
};

// Does what can come before pdl_wait: it works out the addresses, which nvcc would put off until
// their loads, and one thread of a sequence `prefetches` them.
template <typename... Indices>
CONV_DEVICE void prepare_loads(bool prefetches, Indices&... indices) {
  const auto prepare = [&](Index& index) {
    index.low_address = opaque(index.low_address);
    index.high_address = opaque(index.high_address);
    if (prefetches) prefetch(index.low_address);
  };
  if constexpr (!kBuiltForAmd) (prepare(indices), ...);
}

// The state just after the token `parent`: the history, then as many of the tokens on the path to
// `parent` as a state holds. `before(token)` gives a parent, and `input(token)` loads a token.
template <int kColumns, typename State, typename Before, typename Input>
CONV_DEVICE State state_after(int parent, State history, Before before, Input input) {
  int positions[kColumns] = {parent};
  typename State::Column inputs[kColumns] = {};
#pragma unroll
  for (int lag = 0; lag < kColumns; ++lag) {
    if (lag > 0) positions[lag] = before(positions[lag - 1]);
    if (positions[lag] >= 0) inputs[lag] = input(positions[lag]);
  }
#pragma unroll
  for (int lag = kColumns - 1; lag >= 0; --lag) {
    if (positions[lag] >= 0) history.push(inputs[lag]);
  }
  return history;
}

template <typename T, int kWidth, ColumnAccess kPool, bool kFloatFilter, WindowKind kWindowKind,
          Fusion kFusion = Fusion::kNone>
__global__ void CONV_LAUNCH_BOUNDS(
    kThreads, (kFastDraftMinBlocks<kWidth <= kNarrowWindow && kWindowKind == WindowKind::kNone &&
                                   kFusion == Fusion::kNone>)) fast_draft_kernel(const Args args) {
  constexpr bool kIsExact = kWidth != kAnyWidth;
  constexpr int kTaps = kIsExact ? kWidth : kWideWindow, kChannels = fast_draft_channels(kWidth);
  constexpr bool kWindows = kWindowKind != WindowKind::kNone;
  constexpr bool kMayBranch = kWindowKind == WindowKind::kAny;
  using Weight = std::conditional_t<kFloatFilter, float, T>;
  using ThreadSeam = Seam<kFusion, T, kChannels>;
  using ThreadColumns = Columns<T, kTaps - 1, kChannels, kPool>;
  using State = typename ThreadColumns::State;
  const uint32_t first_group = args.blocks_per_sequence.remainder(blockIdx.x) * kThreads;
  const bool has_channel = (first_group + threadIdx.x) * kChannels < args.channels;
  // A spare thread stays for the barriers of a tree or of sliding windows. It repeats the work of
  // the block's first thread, but writes no tensor.
  static_assert(kWindowKind != WindowKind::kSliding || kPool == ColumnAccess::kAsMatrix,
                "SlotWriter would store a spare thread's history");
  if (!has_channel && !kWindows) return;
  const uint32_t channel = (first_group + (has_channel ? threadIdx.x : 0)) * kChannels;
  const ThreadSeam seam(args.fusion, channel);
  const uint32_t index = args.blocks_per_sequence.quotient(blockIdx.x);
  const SharedTree<kMayBranch> tree(args.tree);
  auto indices = args.finder.locate<kWindows>(index);
  auto links = tree.locate_links(index, args.finder.entry_length());
  const bool prefetches = first_group + threadIdx.x == 0;
  prepare_loads(prefetches, indices.begin, indices.end, indices.slot, indices.count);
  if (kWindows) prepare_loads(prefetches, indices.window_row);
  if (kMayBranch) prepare_loads(prefetches, links.child, links.sibling);
  pdl_wait();
  pdl_launch_dependents();

  indices.load();
  links.load();
  tree.share(links);
  const DraftSequence sequence = args.finder.find<kWindows>(indices);
  if (sequence.length == 0 || skips_output(sequence.status, args.keeps_padding)) return;

  const auto first_token = [&](const View& view) {
    return view.at<T>(sequence.batch, kIsExact ? 0 : channel, sequence.begin) +
           (kIsExact ? channel : 0);
  };
  const View& part = seam.own_part(args.out);
  const T* const x = first_token(args.x);
  T* out = first_token(part);
  const auto token_at = [&](int position) { return seam.load(x + position * args.x.time_stride); };
  const auto skip = [&](Status status) {
    if (!has_channel) return;
    int position = 0;
    put_skipped_outputs<kChannels>(status, sequence.length, [&](auto& values) {
      seam.epilogue(token_at(position++).of, ThreadSeam::Token::round(values)).store(out);
      out += part.time_stride;
    });
  };
  if (sequence.status != Status::kLive) return skip(sequence.status);

  typename ThreadSeam::Slices queue[kTokensInFlight] = {};
  const auto fill_queue = [&](int first) {
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i) {
      if (i == 0 || first + i < sequence.length) queue[i] = token_at(first + i);
    }
  };
  fill_queue(0);
  const int history = kIsExact ? kWidth - 1 : args.filter.history();
  const ThreadColumns slot(args.pool, history, sequence.slot, channel);
  const auto stored = slot.load(sequence.read_column);
  Window<kTaps, kChannels> window = {};
  if constexpr (kIsExact) window.filter.template load_vectorized<Weight>(args.filter, channel);
  if constexpr (!kIsExact) window.filter.template load<T>(args.filter, args.layout, channel);
  end_loads();
  tree.fill_parents(sequence);
  if (tree.has_wrong_parent(sequence)) return skip(Status::kBadSlot);
  if (!has_channel && kMayBranch) return;
  const State initial = slot.unpack(stored);
  window.filter.hold_unpacked();

  SlotWriter<T, kTaps - 1, kChannels, kPool> new_slot(slot, initial, sequence.write_column);
  WindowWriter<kWindowKind, T, kTaps - 1, kChannels, kPool> windows(args.windows, history,
                                                                    sequence.window_row, channel);
  windows.begin(initial);
  State path;  // the latest inputs on the way to this token
  const auto resume_from = [&](const State& state) {
    path = state;
#pragma unroll
    for (const auto& column : state.columns) window.push(column);
  };
  resume_from(initial);

  const auto before = [&](int token) { return tree.before(token); };
  // A chain steps on past its last token, to the end of the queue. With no branch between them the
  // steps overlap, which matters where an SM has only a few warps.
  const auto step = [&](int token, const typename ThreadSeam::Slices& slices,
                        Activation activation) {
    const bool exists = kMayBranch || (token < sequence.length && has_channel);
    const int parent = kMayBranch ? before(token) : token - 1;
    if (parent != token - 1) {
      resume_from(state_after<kTaps - 1>(parent, initial, before, [&](int earlier) {
        return seam.prologue(token_at(earlier).of);
      }));
    }
    // Bit 0 is always set, and saying so drops the test for padding.
    const TapMask taps = kIsExact ? ~TapMask{0} : args.layout.taps | 1;
    const auto result = seam.step(window, slices.of, activation, taps);
    if (exists) result.store(out);
    out += part.time_stride;
    const auto input = seam.prologue(slices.of);
    new_slot.put(input, exists);
    path.push(input);
    if (exists) windows.put(token, path);
  };
  // A tree's step is long, so only the instance for SGLang's usual pool unrolls it. A rolled loop
  // can't index registers, so the queue moves up.
  constexpr int kUnrolled = kMayBranch && kPool != ColumnAccess::kAsMatrix ? 1 : kTokensInFlight;
  loop_with_activation(seam.compiled(args.filter.activation), [&](Activation activation) {
#pragma unroll 1
    for (int token = 0;; fill_queue(token)) {
#pragma unroll kUnrolled
      for (int turn = 0; turn < kTokensInFlight; ++turn) {
        step(token, queue[0], activation);
        if (++token >= sequence.length && (kMayBranch || turn == kTokensInFlight - 1)) return;
#pragma unroll
        for (int i = 1; i < kTokensInFlight; ++i) queue[i - 1] = queue[i];
      }
    }
  });
  if (has_channel) new_slot.finish();
  const uint32_t first_channel = first_group * kChannels, block_channels = kThreads * kChannels;
  windows.finish(sequence.length, first_channel,
                 min(args.channels - first_channel, block_channels));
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
                     {windows.values, windows.step_stride, plan.scatters_windows,
                      windows_overlap(windows, conv.filter.history()), plan.sliding_columns},
                     FusionArgs(call)};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return fast_draft_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
