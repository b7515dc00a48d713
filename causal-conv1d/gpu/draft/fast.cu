// A thread owns up to four channels of one sequence, and holds their history in registers. It reads
// the history and `x` once, and writes `out`, the slot and the windows once. Where a tree branches
// it reads the token's ancestors again, from cache.
//
// A thread moves so few bytes that instructions and memory latency set the speed. So it batches its
// loads and stalls only twice: on all its indices, and then on its filter, history and first
// tokens. In a chain no token is read after its output is written, so `out` may be `x`.
#include "../common/launch.h"
#include "../fusion/hooks.h"
#include "links.h"
#include "writers.h"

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

// An instance's template keys, which plan.h lists, and what follows from them.
template <typename Element, int kWidth, ColumnAccess kPool, bool kFloatFilter, bool kTrees,
          Fusion kFusion = Fusion::kNone>
struct TraitsOf {
  using T = Element;
  using Weight = std::conditional_t<kFloatFilter, float, T>;
  // With kAnyWidth, the width and the strides are known only at run time.
  static constexpr bool kIsVectorized = kWidth != kAnyWidth;
  static constexpr int kTaps = kIsVectorized ? kWidth : kLargeStencil, kColumns = kTaps - 1;
  static constexpr int kChannels = fast_draft_channels(kWidth);
  static constexpr bool kMayBranch = kTrees;  // and may have windows
  // A tree's step is much code, so only the instance for SGLang's usual pool unrolls its loop.
  static constexpr int kUnrolledSteps =
      kMayBranch && kPool != ColumnAccess::kAsMatrix ? 1 : kTokensInFlight;
  static constexpr int kMinBlocks =
      kFastDraftMinBlocks<(kWidth == kSmallStencil && !kTrees && kFusion == Fusion::kNone)>;

  using Hooks = FusionHooks<kFusion, T, kChannels>;
  using Slot = Columns<T, kColumns, kChannels, kPool>;
  using State = typename Slot::State;
  using Tree = SharedTree<kMayBranch>;
  using NewSlot = SlotWriter<T, kColumns, kChannels, kPool>;
  using Windows = WindowWriter<T, kColumns, kChannels, kPool>;
};

// Computes an index's address while the previous kernel drains. nvcc would sink it below pdl_wait.
CONV_DEVICE void prepare_load(Index& index, bool prefetches) {
  if constexpr (kBuiltForAmd) return;
  index.low_address = opaque(index.low_address);
  index.high_address = opaque(index.high_address);
  if (prefetches) prefetch(index.low_address);
}

// Calls pdl_wait, and then loads all the indices of a sequence at once.
template <typename Traits>
CONV_DEVICE DraftFinder::Indices load_indices(const DraftFinder& finder,
                                              const typename Traits::Tree& tree, uint32_t index,
                                              bool prefetches) {
  auto indices = finder.locate<Traits::kMayBranch>(index);
  auto links = tree.locate_links(index, finder.sequences().entry_length());
  prepare_load(indices.begin, prefetches);
  prepare_load(indices.end, prefetches);
  prepare_load(indices.slot, prefetches);
  prepare_load(indices.count, prefetches);
  if constexpr (Traits::kMayBranch) {
    prepare_load(indices.window_row, prefetches);
    prepare_load(links.child, prefetches);
    prepare_load(links.sibling, prefetches);
  }
  pdl_wait();
  pdl_launch_dependents();

  indices.load();
  links.load();
  tree.share(links);
  return indices;
}

// A thread's channels of one sequence, in `x` and in `out`.
template <typename Traits>
class Tokens {
 public:
  using T = typename Traits::T;
  using Hooks = typename Traits::Hooks;
  using Token = typename Hooks::Token;
  using Slices = typename Hooks::Slices;

  CONV_DEVICE Tokens(const Args& args, const Hooks& hooks, const DraftSequence& sequence,
                     uint32_t channel)
      : hooks_(hooks),
        x_view_(args.x),
        out_view_(hooks.own_part(args.out)),
        length_(sequence.length),
        x_(first_token(x_view_, sequence, channel)),
        out_(first_token(out_view_, sequence, channel)) {}

  // The convolution's input at a token, from memory.
  CONV_DEVICE Token input(int position) const { return hooks_.prologue(load(position).of); }

  // Issues the loads of up to kTokensInFlight tokens. `first` must be in the sequence.
  CONV_DEVICE void fill_queue(int first) {
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i) {
      if (i == 0 || first + i < length_) queue_[i] = load(first + i);
    }
  }

  CONV_DEVICE const Slices& front() const { return queue_[0]; }

  // A loop that isn't unrolled can't index registers, so the queue moves up.
  CONV_DEVICE void pop() {
#pragma unroll
    for (int i = 1; i < kTokensInFlight; ++i) queue_[i - 1] = queue_[i];
  }

  CONV_DEVICE void put_output(const Token& output, bool stores) {
    if (stores) output.store(out_);
    out_ += out_view_.time_stride;
  }

  // Zeros for padding and NaN for a wrong index, through the epilogue.
  CONV_DEVICE void put_skipped(Status status) {
    int position = 0;
    put_skipped_outputs<Traits::kChannels>(status, length_, [&](auto& values) {
      put_output(hooks_.epilogue(load(position++).of, Token::round(values)), true);
    });
  }

 private:
  static CONV_DEVICE T* first_token(const View& view, const DraftSequence& sequence,
                                    uint32_t channel) {
    if (Traits::kIsVectorized) return view.at<T>(sequence.batch, 0, sequence.begin) + channel;
    return view.at<T>(sequence.batch, channel, sequence.begin);
  }

  CONV_DEVICE Slices load(int position) const {
    return hooks_.load(x_ + position * x_view_.time_stride);
  }

  const Hooks& hooks_;
  const View& x_view_;
  const View out_view_;  // a copy, as Split's own_part returns a temporary
  const int length_;
  const T* const x_;
  T* out_;
  Slices queue_[kTokensInFlight] = {};
};

// Rebuilds the state just after the token `parent`, where a tree branches. It pushes the last
// kColumns tokens on the path from the root to `parent` into `history`.
template <typename Traits>
CONV_DEVICE typename Traits::State state_after(int parent, typename Traits::State history,
                                               const typename Traits::Tree& tree,
                                               const Tokens<Traits>& tokens) {
  int positions[Traits::kColumns] = {parent};
  typename Traits::State::Column inputs[Traits::kColumns] = {};
#pragma unroll
  for (int lag = 0; lag < Traits::kColumns; ++lag) {
    if (lag > 0) positions[lag] = tree.before(positions[lag - 1]);
    if (positions[lag] >= 0) inputs[lag] = tokens.input(positions[lag]);
  }
#pragma unroll
  for (int lag = Traits::kColumns - 1; lag >= 0; --lag) {
    if (positions[lag] >= 0) history.push(inputs[lag]);
  }
  return history;
}

// The filter, and the latest inputs on the path from the root to a token. It holds those twice: as
// floats for the sums, and in the pool's type for the windows.
template <typename Traits>
class PathStencil {
 public:
  using Hooks = typename Traits::Hooks;
  using State = typename Traits::State;

  // Issues the loads of the filter.
  CONV_DEVICE PathStencil(const Args& args, uint32_t channel) : layout_(args.layout) {
    if constexpr (Traits::kIsVectorized) {
      stencil_.filter.template load_vectorized<typename Traits::Weight>(args.filter, channel);
    } else {
      stencil_.filter.template load<typename Traits::T>(args.filter, layout_, channel);
    }
  }

  CONV_DEVICE void unpack_filter() { stencil_.filter.hold_unpacked(); }

  CONV_DEVICE void resume_from(const State& state) {
    state_ = state;
#pragma unroll
    for (const auto& column : state.columns) stencil_.push(column);
  }

  // Slides the filter on to the token `x`, and returns its output.
  CONV_DEVICE typename Hooks::Token step(const Hooks& hooks, const typename Hooks::Slices& x,
                                         Activation activation) {
    // Bit 0 is always set, and saying so drops the test for padding.
    const TapMask taps = Traits::kIsVectorized ? ~TapMask{0} : layout_.taps | 1;
    return hooks.step(stencil_, x.of, activation, taps);
  }

  CONV_DEVICE void push(const typename Hooks::Token& input) { state_.push(input); }
  CONV_DEVICE const State& state() const { return state_; }

 private:
  const FilterLayout& layout_;
  Stencil<Traits::kTaps, Traits::kChannels> stencil_ = {};
  State state_;
};

// The whole block calls it, for a live sequence.
template <typename Traits>
CONV_DEVICE void convolve(const Args& args, const typename Traits::Hooks& hooks,
                          const typename Traits::Tree& tree, const DraftSequence& sequence,
                          uint32_t channel, bool has_channel) {
  // The second stall: the first tokens, the history, the filter and the parents.
  Tokens<Traits> tokens(args, hooks, sequence, channel);
  tokens.fill_queue(0);
  const int history = Traits::kIsVectorized ? Traits::kColumns : args.filter.history();
  const typename Traits::Slot slot(args.pool, history, sequence.slot, channel);
  const auto stored = slot.load(sequence.read_column);
  PathStencil<Traits> path(args, channel);
  end_loads();
  tree.fill_parents(sequence);
  if (!has_channel) return;
  const typename Traits::State initial = slot.unpack(stored);
  path.unpack_filter();
  if (CONV_RARELY(tree.has_wrong_parent(sequence))) return tokens.put_skipped(Status::kBadSlot);

  typename Traits::NewSlot new_slot(slot, initial, sequence.write_column);
  typename Traits::Windows windows(args.windows, history, sequence.window_row, channel);
  path.resume_from(initial);
  const Activation given = hooks.compiled(args.filter.activation);
  // SGLang's trees are faster if nvcc hoists, and have the registers for it.
  constexpr bool kIsUnrolledTree = Traits::kMayBranch && Traits::kUnrolledSteps > 1;
  loop_with_silu_or_identity</*kLetsNvccHoist=*/kIsUnrolledTree>(given, [&](Activation activation) {
#pragma unroll 1
    for (int token = 0;; tokens.fill_queue(token)) {
#pragma unroll Traits::kUnrolledSteps
      for (int turn = 0; turn < kTokensInFlight; ++turn, tokens.pop()) {
        const int parent = Traits::kMayBranch ? tree.before(token) : token - 1;
        if (parent != token - 1)
          path.resume_from(state_after<Traits>(parent, initial, tree, tokens));

        // A chain runs the whole queue, even past its last token, and only masks the stores. With
        // no branch between them the steps overlap, which hides latency where an SM has few warps.
        const bool stores = Traits::kMayBranch || token < sequence.length;
        tokens.put_output(path.step(hooks, tokens.front(), activation), stores);
        const auto input = hooks.prologue(tokens.front().of);
        new_slot.put(input, stores);
        path.push(input);
        if constexpr (Traits::kMayBranch) windows.put(token, path.state());
        const bool may_stop = Traits::kMayBranch || turn == kTokensInFlight - 1;
        if (++token >= sequence.length && may_stop) return;
      }
    }
  });
  new_slot.finish();
}

template <typename Traits>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, Traits::kMinBlocks)
    fast_draft_kernel(const Args args) {
  const uint32_t first_thread = args.blocks_per_sequence.remainder(blockIdx.x) * kThreads;
  const uint32_t block_channel = first_thread * Traits::kChannels;
  const uint32_t own_channel = block_channel + threadIdx.x * Traits::kChannels;
  const bool has_channel = own_channel < args.channels;
  // A thread past the last channel stays only for a tree's barriers. It loads what the block's
  // first thread does, but writes no channel.
  if (!has_channel && !Traits::kMayBranch) return;
  const uint32_t channel = has_channel ? own_channel : block_channel;
  const typename Traits::Hooks hooks(args.fusion, channel);
  const typename Traits::Tree tree(args.tree);
  const SequenceFinder& sequences = args.finder.sequences();

  // The first stall: the indices.
  const uint32_t index = args.blocks_per_sequence.quotient(blockIdx.x);
  Index next_end = sequences.locate_next_end(index);
  const auto indices =
      load_indices<Traits>(args.finder, tree, index, /*prefetches=*/own_channel == 0);
  next_end.load();
  DraftSequence sequence = args.finder.find<Traits::kMayBranch>(indices);
  if (sequence.length == 0) return;
  const bool is_live = sequence.status == Status::kLive;
  const bool looks_right = sequences.sees_right_offsets(indices, next_end);
  if (is_live) convolve<Traits>(args, hooks, tree, sequence, channel, has_channel);
  if (is_live && looks_right) return;
  // The rare cases come last, to keep their code out of the way. NaN may replace the outputs.
  sequences.check_offsets(sequence, indices);
  if (sequence.status == Status::kLive || skips_output(sequence.status, args.keeps_padding)) return;
  if (has_channel) Tokens<Traits>(args, hooks, sequence, channel).put_skipped(sequence.status);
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
                      windows_overlap(windows, conv.filter.history())},
                     FusionArgs(call)};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return fast_draft_kernel<TraitsOf<decltype(type), keys...>>;
  });
}

}  // namespace causal_conv1d::gpu
