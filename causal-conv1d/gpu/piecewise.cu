// Channel-first where spans don't line up: tensors that are aligned unlike each other, and the
// backward of ragged batches with states. A few neighbouring threads own a strip of one channel and
// take the spans of each sequence in it in turn, each loading a batch before it computes any. Each
// tensor moves once, and the inputs on either side of a span come again from cache.
#include "dispatch.h"
#include "filter_gradient.h"
#include "kernels.h"
#include "timeline.h"
#include "wide_span.h"

namespace causal_conv1d::gpu {
namespace {

// Any distance that is beyond a strip will do, and this one fits an int.
CONV_DEVICE int capped(int64_t distance) {
  constexpr int kFar = 1 << 28;
  return distance > kFar ? kFar : distance < -kFar ? -kFar : static_cast<int>(distance);
}

// The spans that start in a piece of a sequence. Offsets count from the first of them.
template <typename T>
struct SpanRun {
  int64_t start;  // the position of offset 0: negative where that span sticks out
  int columns;    // spans start below this offset
  SpanBounds bounds;
  T* target;

  CONV_DEVICE SpanRun(const View& result, const Sequence& sequence, int64_t channel, int64_t first,
                      int count) {
    target = result.at<T>(sequence.batch, channel, 0) + sequence.begin + first;
    int back = reinterpret_cast<uintptr_t>(target) / sizeof(T) % kSpan<T>;
    if (first > 0 && back > 0) back -= kSpan<T>;  // that span is the last piece's
    target -= back;
    start = first - back;
    columns = count + back;
    bounds = {capped(-start), capped(sequence.length - start)};
  }

  CONV_DEVICE SpanBounds bounds_at(int offset) const {
    return {bounds.begin - offset, bounds.end - offset};
  }

  CONV_DEVICE void fill(const ChannelBlocks& blocks, float value) const {
    const int end = min(bounds.end, ceil_div(columns, kSpan<T>) * kSpan<T>);
#pragma unroll 1
    for (int offset = max(bounds.begin, 0) + blocks.lane(); offset < end;
         offset += 1 << blocks.lane_bits) {
      Packed<T, 1>::round({value}).store(target + offset);
    }
  }

  // Calls `load(n, offset)` for a batch of this thread's spans, and then `compute(n, offset)`.
  template <int kBatch, typename Load, typename Compute>
  CONV_DEVICE void for_each_batch(const ChannelBlocks& blocks, Load load, Compute compute) const {
    const int step = kSpan<T> << blocks.lane_bits;
#pragma unroll 1
    for (int base = blocks.lane() * kSpan<T>; base < columns; base += kBatch * step) {
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (n == 0 || base + n * step < columns) load(n, base + n * step);
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (n == 0 || base + n * step < columns) compute(n, base + n * step);
      }
    }
  }
};

// A tensor that spans are read from, and how many elements it reaches over.
struct Source {
  View view;
  int64_t extent;

  Source(const View& view, const Conv& conv) : view(view), extent(extent_of(view, conv)) {}
};

// Elements outside the sequence get unspecified values. Whole accesses may reach into the rows
// around it, but never out of the tensor. They are words with kByWords, and otherwise spans.
template <typename T, int kBefore, int kAfter, bool kByWords>
class SpanReader {
 public:
  CONV_DEVICE SpanReader(const Source& source, const Sequence& sequence, int64_t channel,
                         const SpanRun<T>& run)
      : stride_(source.view.time_stride) {
    const int64_t place = source.view.offset(sequence.batch, channel, sequence.begin + run.start);
    first_ = static_cast<const T*>(source.view.data) + place;
    const int overhang = is_shifted();
    lowest_ = kBefore + overhang - capped(place);
    highest_ = stride_ == 1 && (kByWords || is_aligned(first_, kWidestAccess))
                   ? capped(source.extent - place) - kSpan<T> - kAfter - overhang
                   : -1;
  }

  CONV_DEVICE void load(WideSpan<T, kBefore, kAfter>& span, const SpanRun<T>& run,
                        int offset) const {
    if (loads_whole(offset))
      return kByWords ? span.load_words(first_ + offset, is_shifted()) : span.load(first_ + offset);
    const int64_t stride = opaque(stride_);
    span.gather(first_ + offset * stride, stride, run.bounds_at(offset));
  }

  // Call it where the elements are first needed, as it waits for their loads.
  CONV_DEVICE void settle(WideSpan<T, kBefore, kAfter>& span, int offset) const {
    if (is_shifted() && loads_whole(offset)) span.unshift();
  }

 private:
  CONV_DEVICE bool is_shifted() const {
    return kByWords && sizeof(T) == 2 && !is_aligned(first_, sizeof(uint32_t));
  }
  CONV_DEVICE bool loads_whole(int offset) const { return offset >= lowest_ && offset <= highest_; }

  const T* first_;
  const int64_t& stride_;
  int lowest_, highest_;  // the offsets that whole accesses serve
};

struct Plan {
  Conv conv;
  TapLayout layout;
  ChannelBlocks blocks;
  Timeline timeline;

  // A thread loads `batch` columns at a time, up to `turns` times.
  Plan(const Conv& conv, int span, int batch, int turns, int resident_blocks)
      : conv(conv), layout(conv.filter, conv.filter.dilation) {
    // Fewer lanes leave fewer idle at the end of a sequence. But only the first span of a batch
    // may reach back before the sequence, and a few lanes must share a cache line (H100, H200).
    const int64_t length = ceil_div(conv.batch_size * conv.length, sequences_with_padding(conv));
    const int64_t lanes = length / batch / (conv.cu_seqlens || length % batch != 0 ? 4 : 1);
    const int fewest = ceil_div(conv.filter.history() + span - 1, span);
    const int neighbours = length >= 24 * span ? 8 : length > 3 * span ? 4 : 1;
    blocks = ChannelBlocks(conv, ceil_log2(std::max<int64_t>({lanes, fewest, neighbours}), 32));
    const int tile = batch << blocks.lane_bits;
    timeline.gap =
        static_cast<int>(conv.cu_seqlens ? span : ceil_div(length, tile) * tile - length);
    timeline.cut(conv, blocks, tile, turns, resident_blocks);
  }

  int64_t parts() const { return timeline.strips(conv); }
};

// Spans of each tensor that a thread has in flight, and how often it loads them. Measured on an
// H200.
template <int kTaps>
constexpr int kForwardBatch = kTaps <= 4 ? 4 : 2;
template <int kTaps>
constexpr int kBackwardBatch = kTaps <= 4 ? 2 : 1;
constexpr int kForwardTurns = 4;
constexpr int kBackwardTurns = 16;

struct ForwardArgs {
  Plan plan;
  Source x;
  View out;
};

template <typename T, int kTaps, bool kByWords>
__global__ void __launch_bounds__(kThreads) piecewise_forward_kernel(const ForwardArgs args) {
  wait_for_earlier_kernels();
  const Plan& plan = args.plan;
  const Conv& conv = plan.conv;
  const int64_t channel = plan.blocks.channel();
  if (channel >= conv.channels) return;
  SpanFilter<T, kTaps> filter;
  filter.load(conv.filter, plan.layout, channel);

  plan.timeline.for_each_piece(
      conv, plan.blocks.part(), [&](const Sequence& sequence, int64_t first, int count) {
        const SpanRun<T> run(args.out, sequence, channel, first, count);
        if (sequence.status != Status::kLive) return run.fill(plan.blocks, filler(sequence.status));
        const SpanReader<T, kTaps, 0, kByWords> x(args.x, sequence, channel, run);
        WideSpan<T, kTaps, 0> spans[kForwardBatch<kTaps>];
        run.template for_each_batch<kForwardBatch<kTaps>>(
            plan.blocks, [&](int n, int offset) { x.load(spans[n], run, offset); },
            [&](int n, int offset) {
              x.settle(spans[n], offset);
              SpanInputs<T, kTaps, kSpan<T>> inputs(spans[n]);
              if (n == 0) inputs.insert_state(conv, sequence, channel, run.bounds.begin - offset);
              filter.forward(inputs, NoMasks(), run.bounds_at(offset), run.target + offset);
            });
      });
}

struct BackwardArgs {
  Plan plan;
  Source x;
  Source dout;
  View dx;
  FilterGradient filter_gradient;
};

template <typename T, int kTaps, bool kByWords>
__global__ void __launch_bounds__(kThreads) piecewise_backward_kernel(const BackwardArgs args) {
  wait_for_earlier_kernels();
  const Plan& plan = args.plan;
  const Conv& conv = plan.conv;
  const int64_t channel = plan.blocks.channel();
  SpanGradients<T, kTaps> gradients;

  const auto visit = [&](const Sequence& sequence, int64_t first, int count) {
    const SpanRun<T> run(args.dx, sequence, channel, first, count);
    if (sequence.status != Status::kLive) return run.fill(plan.blocks, 0.0f);
    const SpanReader<T, kTaps, kTaps, kByWords> x(args.x, sequence, channel, run);
    const SpanReader<T, 0, kTaps, kByWords> dout(args.dout, sequence, channel, run);
    WideSpan<T, kTaps, kTaps> x_spans[kBackwardBatch<kTaps>];
    WideSpan<T, 0, kTaps> dout_spans[kBackwardBatch<kTaps>];
    run.template for_each_batch<kBackwardBatch<kTaps>>(
        plan.blocks,
        [&](int n, int offset) {
          x.load(x_spans[n], run, offset);
          dout.load(dout_spans[n], run, offset);
        },
        [&](int n, int offset) {
          // The outputs after the span are worked out again, since they depend on its last inputs.
          constexpr int kReach = SpanGradients<T, kTaps>::kReach;
          x.settle(x_spans[n], offset);
          dout.settle(dout_spans[n], offset);
          SpanInputs<T, kTaps, kReach> inputs(x_spans[n]);
          if (n == 0) inputs.insert_state(conv, sequence, channel, run.bounds.begin - offset);
          float dsums[kReach];
          gradients.gather(inputs, dout_spans[n], NoMasks(), run.bounds_at(offset), true, dsums);
          float dinputs[kSpan<T>] = {};
          gradients.add_to_inputs(dsums, NoMasks(), dinputs);
          store_span(run.target + offset, run.bounds_at(offset), dinputs);
        });
  };
  if (channel < conv.channels) {
    gradients.load(conv.filter, plan.layout, channel);
    plan.timeline.for_each_piece(conv, plan.blocks.part(), visit);
  }
  args.filter_gradient.put_channel(plan.blocks, plan.layout.taps, gradients.dfilter);
}

bool needs_words(const View& source, const View& result) {
  return source.time_stride == 1 && !lines_up(source, result);
}

// Calls `body(type, taps, by_words)`. Only a short filter has kernels that read by words.
template <typename Body>
void with_kernel_shape(const Conv& conv, bool is_misaligned, Body body) {
  with_type(conv.x.dtype, [&](auto type) {
    const int lags = conv.filter.history() + 1;
    if (is_misaligned && lags <= 4) return body(type, Constant<4>{}, Constant<true>{});
    with_at_least<4, 8, kMaxLags>(lags, [&](auto taps) { body(type, taps, Constant<false>{}); });
  });
}

}  // namespace

void piecewise_forward(const Conv& conv, const View& out, Context& context) {
  with_kernel_shape(conv, needs_words(conv.x, out), [&](auto type, auto taps, auto by_words) {
    using T = typename decltype(type)::Type;
    constexpr auto kKernel = piecewise_forward_kernel<T, taps, by_words>;
    const Plan plan(conv, kSpan<T>, kSpan<T> * kForwardBatch<taps>, kForwardTurns,
                    resident_blocks<kKernel>(context));
    launch<kKernel>(plan.blocks.across.value * plan.parts(), ForwardArgs{plan, {conv.x, conv}, out},
                    context);
  });
}

void piecewise_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  const bool is_misaligned =
      needs_words(conv.x, gradients.dx) || needs_words(gradients.dout, gradients.dx);
  with_kernel_shape(conv, is_misaligned, [&](auto type, auto taps, auto by_words) {
    using T = typename decltype(type)::Type;
    constexpr auto kKernel = piecewise_backward_kernel<T, taps, by_words>;
    const Plan plan(conv, kSpan<T>, kSpan<T> * kBackwardBatch<taps>, kBackwardTurns,
                    resident_blocks<kKernel>(context));
    const FilterGradient filter_gradient(conv, gradients, plan.parts(), context);
    launch<kKernel>(
        plan.blocks.across.value * plan.parts(),
        BackwardArgs{plan, {conv.x, conv}, {gradients.dout, conv}, gradients.dx, filter_gradient},
        context);
    filter_gradient.finish(context);
  });
}

}  // namespace causal_conv1d::gpu
