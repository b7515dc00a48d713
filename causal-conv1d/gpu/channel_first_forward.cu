// Reads `x` once and writes `out` once. channel_first.h says which thread owns what.
#include "channel_first.h"
#include "kernels.h"

#ifndef CF_FWD_BLOCKS
#define CF_FWD_BLOCKS 1
#endif

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  TapMasks masks;
  SpanGrid grid;
};

template <typename T, int kTaps, bool kPlain>
__global__ void __launch_bounds__(kThreads, CF_FWD_BLOCKS)
    channel_first_forward_kernel(const Args args) {
  wait_for_earlier_kernels();
  constexpr int kCount = kSpan<T>;
  const Conv& conv = args.conv;
  const int64_t channel = args.grid.channel();
  SpanCursor<T, kPlain> cursor(conv, args.grid, args.out, channel);
  if (channel >= conv.channels || cursor.done()) return;

  struct Loaded {
    Span span;
    Packed<T, kTaps> before;
    Packed<T, kCount> inside;
  };
  const auto load_next = [&]() -> Loaded {
    const Span span = cursor.next();
    const T* x = cursor.row(conv.x, span);
    return {span, load_span<kPlain, -kTaps, kTaps>(x, span), load_span<kPlain, 0, kCount>(x, span)};
  };
  Loaded next = load_next();
  Window<kTaps, 1> window = {};
  window.template load_filter<T>(conv.filter, channel);

  for (bool more = true; more;) {
    const Loaded current = next;
    more = !cursor.done();
    if (more) next = load_next();
    const Span& span = current.span;
    if (!kPlain && span.ahead <= 0) continue;

    float inputs[kTaps + kCount], outputs[kCount];
#pragma unroll
    for (int i = 0; i < kTaps + kCount; ++i)
      inputs[i] = i < kTaps ? current.before[i] : current.inside[i - kTaps];
    insert_state<kTaps>(inputs, conv, span, channel, kPlain ? 0 : kCount);
    const EightMasks masks =
        TapMaskReader(kPlain ? TapMasks{} : args.masks, conv.filter, span.sequence, span.first)
            .next();
#pragma unroll
    for (int i = 1; i < kTaps; ++i) window.push(&inputs[i]);
    with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float output[1];
        window.push(&inputs[kTaps + i]);
        window.output(activation, kPlain ? kAllTaps : masks[i], output);
        outputs[i] = output[0];
      }
    });
    if (const Status status = kPlain ? Status::kLive : status_of(conv, span);
        status != Status::kLive) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) outputs[i] = filler(status);
    }
    store_span<kPlain>(cursor.row(args.out, span), span, outputs);
  }
}

}  // namespace

void channel_first_forward(const Conv& conv, const View& out, Context& context) {
  const TapMasks masks = make_tap_masks(conv, context);
  with_span_shape(conv, out, {conv.x}, [&](auto type, auto taps, auto plain, SpanGrid grid) {
    constexpr auto kKernel =
        channel_first_forward_kernel<typename decltype(type)::Type, taps, plain>;
    grid.share(TUNE("cf_fwd_lanes", kThreads), TUNE("cf_fwd_spans", 4));
    launch<kKernel>(grid.blocks(conv), Args{conv, out, masks, grid}, context);
  });
}

}  // namespace causal_conv1d::gpu
