// Channel-first for a plain batch: no states, no packed sequences, and rows that start at the same
// place in a span in every tensor. Without those options a span takes a third fewer instructions.
//
// A thread owns one channel and takes every few spans of it, through all rows, with the next ones
// in flight while it computes. Each tensor moves once.
#include "dispatch.h"
#include "filter_gradient.h"
#include "kernels.h"
#include "span_ring.h"

namespace causal_conv1d::gpu {
namespace {

struct ForwardArgs {
  RingPlan plan;
  View x;
  View out;
};

template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads) plain_forward_kernel(const ForwardArgs args) {
  const RingPlan& plan = args.plan;
  const int64_t channel = plan.blocks.channel();
  const ChannelRows<T> sources[] = {{args.x, channel}}, out(args.out, channel);
  wait_for_earlier_kernels();

  SpanRing<T, 1, kSideSpans<T, kTaps>, 0> ring(plan, args.x, sources);
  SpanFilter<T, kTaps> filter;
  if (channel < plan.channels) filter.load(plan.filter, plan.layout, channel);
  ring.run(
      [&](int index, SpanPlace place) {
        const SpanBounds bounds = plan.bounds(place);
        filter.forward(ring.template inputs<kTaps>(index, bounds), SpanMasks<false>(), bounds,
                       out[place]);
      },
      [](int, SpanPlace) {});
}

struct BackwardArgs {
  RingPlan plan;
  View x;
  View dout;
  View dx;
  FilterGradient filter_gradient;
};

template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads) plain_backward_kernel(const BackwardArgs args) {
  constexpr int kSide = kSideSpans<T, kTaps>, kShared = kTaps < kSpan<T> ? kTaps : kSpan<T>;
  using Gradients = SpanGradients<T, kTaps>;
  using Shared = Packed<float, kShared>;
  // The first of each span's dsums, for the threads whose inputs reach those outputs.
  alignas(kWidestAccess) __shared__ Shared shared_dsums[kRingRounds * kThreads];
  const RingPlan& plan = args.plan;
  const int64_t channel = plan.blocks.channel();
  const ChannelRows<T> sources[] = {{args.x, channel}, {args.dout, channel}}, dx(args.dx, channel);
  wait_for_earlier_kernels();

  SpanRing<T, 2, kSide, kSide> ring(plan, args.x, sources);
  Gradients gradients;
  if (channel < plan.channels) gradients.load(plan.filter, plan.layout, channel);
  float dsums[Gradients::kReach];
  ring.run(
      [&](int index, SpanPlace place) {
        const SpanBounds bounds = plan.bounds(place);
        const auto dout = ring.span(1, index);
        gradients.gather(
            ring.template inputs<kTaps>(index, bounds), [&](int i) { return dout[i]; },
            SpanMasks<false>(), bounds, ring.owns(index), dsums);
        Shared shared;
        memcpy(&shared, dsums, sizeof(shared));
        shared.store(&shared_dsums[ring.slot(index)]);
      },
      [&](int index, SpanPlace place) {
        if (!ring.owns(index)) return;
        const SpanBounds bounds = plan.bounds(place);
        Shared later[kSide] = {};
#pragma unroll
        for (int n = 0; n < kSide; ++n) {
          if (bounds.end > (n + 1) * kSpan<T>)
            later[n] = Shared::load(&shared_dsums[ring.slot(index + n + 1)]);
        }
#pragma unroll
        for (int i = 0; i < kTaps - 1; ++i) dsums[kSpan<T> + i] = later[i / kShared][i % kShared];
        gradients.store_dx(dsums, SpanMasks<false>(), bounds, dx[place]);
      });
  sum_over_threads(gradients.dfilter, 0, plan.blocks.lane_bits);
  if (channel < plan.channels && plan.blocks.lane() == 0) {
    args.filter_gradient.put(plan.blocks.part(), channel, plan.layout.taps, gradients.dfilter);
  }
}

template <typename Body>
void with_span_shape(const Conv& conv, Body body) {
  with_type(conv.x.dtype, [&](auto type) {
    with_at_least<4, 8, kMaxLags>(conv.filter.history() + 1, [&](auto taps) { body(type, taps); });
  });
}

}  // namespace

bool suits_plain(const Conv& conv, std::initializer_list<View> views) {
  constexpr int64_t kMostIndex = 1 << 30;
  const int span = kWidestAccess / size_of(conv.x.dtype);
  if (conv.seq_idx || conv.cu_seqlens || conv.states.values || conv.states.slot_of) return false;
  if (conv.rows * (conv.length + 2 * span) > kMostIndex) return false;
  // With both ends aligned, no span that holds an element sticks out of the tensor.
  return std::all_of(views.begin(), views.end(), [&](const View& view) {
    return !view || (view.time_stride == 1 && view.row_stride <= kMostIndex &&
                     is_aligned(view.data, kWidestAccess) && extent_of(view, conv) % span == 0 &&
                     (view.row_stride - conv.x.row_stride) % span == 0 &&
                     (view.channel_stride - conv.x.channel_stride) % span == 0);
  });
}

void plain_forward(const Conv& conv, const View& out, Context& context) {
  with_span_shape(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    constexpr auto kKernel = plain_forward_kernel<T, taps>;
    const RingPlan plan(conv, kSpan<T>, kSideSpans<T, taps>, TUNE("rounds", 8),
                        resident_blocks<kKernel>(context));
    launch<kKernel>(plan.blocks.across.value * plan.parts(), ForwardArgs{plan, conv.x, out},
                    context);
  });
}

void plain_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_span_shape(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    constexpr auto kKernel = plain_backward_kernel<T, taps>;
    const RingPlan plan(conv, kSpan<T>, kSideSpans<T, taps>, TUNE("rounds", 16),
                        resident_blocks<kKernel>(context));
    const FilterGradient filter_gradient(conv, gradients, plan.parts(), context);
    launch<kKernel>(plan.blocks.across.value * plan.parts(),
                    BackwardArgs{plan, conv.x, gradients.dout, gradients.dx, filter_gradient},
                    context);
    filter_gradient.finish(context);
  });
}

}  // namespace causal_conv1d::gpu
