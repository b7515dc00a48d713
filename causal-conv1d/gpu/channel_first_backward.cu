// Reads `x` and `dout` once and writes `dx` once. A thread works out the kTaps - 1 outputs after
// its span again, since they depend on its last inputs. channel_first.h says which thread owns
// what.
#include "channel_first.h"
#include "filter_gradient.h"
#include "kernels.h"

#ifndef CF_BWD_BLOCKS
#define CF_BWD_BLOCKS 1
#endif

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View dout;
  View dx;
  TapMasks masks;
  SpanGrid grid;
  FilterGradient filter_gradient;
};

template <typename T, int kTaps>
struct Loaded {
  Span span;
  Packed<T, kTaps> x_before, x_after, dout_after;
  Packed<T, kSpan<T>> x, dout;
};

template <bool kPlain, typename T, int kTaps>
CONV_DEVICE void span_backward(const Args& args, GradientWindow<kTaps, 1>& window,
                               const Loaded<T, kTaps>& loaded, int64_t channel,
                               float (&dx)[kSpan<T>]) {
  constexpr int kCount = kSpan<T>, kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  const Span& span = loaded.span;
  float inputs[kTaps + kCount + kDelay];
#pragma unroll
  for (int i = -kTaps; i < kCount + kDelay; ++i) {
    inputs[kTaps + i] = i < 0        ? loaded.x_before[kTaps + i]
                        : i < kCount ? loaded.x[i]
                                     : loaded.x_after[i - kCount];
  }
  insert_state<kTaps>(inputs, conv, span, channel, kPlain ? 0 : kCount);

  TapMaskReader reader(kPlain ? TapMasks{} : args.masks, conv.filter, span.sequence, span.first);
  const int outputs = kPlain || status_of(conv, span) == Status::kLive ? span.ahead : 0;
  const EightMasks masks[] = {reader.next().from(-span.before).before(outputs),
                              reader.next().before(outputs - 8)};
#pragma unroll
  for (int i = 1; i < kTaps; ++i) window.push(&inputs[i]);
  window.clear_dinputs();
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
    for (int i = 0; i < kCount + kDelay; ++i) {
      const float dout = i < kCount ? loaded.dout[i] : loaded.dout_after[i - kCount];
      const TapMask taps = !kPlain                          ? masks[i / 8][i % 8]
                           : i < kCount || outputs > kCount ? kAllTaps
                                                            : 0;
      window.push(&inputs[kTaps + i]);
      window.step(activation, taps, &dout, i < kCount);
      if (i >= kDelay) dx[i - kDelay] = window.finished_dinput()[0];
    }
  });
}

template <typename T, int kTaps, bool kPlain>
__global__ void __launch_bounds__(kThreads, CF_BWD_BLOCKS)
    channel_first_backward_kernel(const Args args) {
  wait_for_earlier_kernels();
  constexpr int kCount = kSpan<T>;
  const Conv& conv = args.conv;
  const int64_t channel = args.grid.channel();
  SpanCursor<T, kPlain> cursor(conv, args.grid, args.dx, channel);
  GradientWindow<kTaps, 1> window = {};

  const auto load_next = [&]() -> Loaded<T, kTaps> {
    const Span span = cursor.next();
    const T* x = cursor.row(conv.x, span);
    const int64_t stride = kPlain ? 1 : args.dout.time_stride;
    const T* dout = cursor.row(args.dout, span) + span.begin * (stride - 1);
    return {span,
            load_span<kPlain, -kTaps, kTaps>(x, span),
            load_span<kPlain, kCount, kTaps>(x, span),
            load_span<kPlain, kCount, kTaps>(dout, span, stride),
            load_span<kPlain, 0, kCount>(x, span),
            load_span<kPlain, 0, kCount>(dout, span, stride)};
  };
  if (channel < conv.channels && !cursor.done()) {
    Loaded<T, kTaps> next = load_next();
    window.template load_filter<T>(conv.filter, channel);
    for (bool more = true; more;) {
      const Loaded<T, kTaps> current = next;
      more = !cursor.done();
      if (more) next = load_next();
      if (!kPlain && current.span.ahead <= 0) continue;
      float dx[kCount];
      span_backward<kPlain>(args, window, current, channel, dx);
      store_span<kPlain>(cursor.row(args.dx, current.span), current.span, dx);
    }
  }
  sum_over_threads(window.dfilter, 0, args.grid.lane_bits);
  if (channel < conv.channels && args.grid.lane() == 0) {
    args.filter_gradient.put(args.grid.part(), channel, window.dfilter);
  }
}

}  // namespace

void channel_first_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  const TapMasks masks = make_tap_masks(conv, context);
  with_span_shape(conv, gradients.dx, {conv.x, gradients.dout},
                  [&](auto type, auto taps, auto plain, SpanGrid grid) {
                    constexpr auto kKernel =
                        channel_first_backward_kernel<typename decltype(type)::Type, taps, plain>;
                    grid.share(TUNE("cf_bwd_lanes", kThreads), TUNE("cf_bwd_spans", 16));
                    const FilterGradient filter_gradient(conv, gradients, grid.parts, context);
                    launch<kKernel>(
                        grid.blocks(conv),
                        Args{conv, gradients.dout, gradients.dx, masks, grid, filter_gradient},
                        context);
                    filter_gradient.finish(context);
                  });
}

}  // namespace causal_conv1d::gpu
