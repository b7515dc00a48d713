// Channel-first, where rows start at the same place in a span in every tensor. Each tensor moves
// once. span_ring.h says which thread owns what.
#include "dispatch.h"
#include "filter_gradient.h"
#include "kernels.h"
#include "span_ring.h"

namespace causal_conv1d::gpu {
namespace {

// Instructions limit these kernels, so a call pays only for the options that it has.
enum class Form {
  kPlain,     // every tap, and no states
  kUnmasked,  // any filter and states
  kMasked,    // packed sequences too
};

// A long part spreads the cost of beginning it, and a short one keeps the last wave brief. Measured
// on an H100 and an H200.
template <int kTaps>
constexpr RingTuning kForwardTuning = {kTaps <= 4 ? 5 : 16, 32};
template <int kTaps>
constexpr RingTuning kBackwardTuning = {kTaps <= 4 ? 16 : 32, 8};

template <Form kForm, typename Filter>
CONV_DEVICE void load_filter(Filter& filter, const RingPlan& plan, int64_t channel) {
  if (channel < plan.conv.channels) filter.load(plan.conv.filter, plan.layout, channel);
  if constexpr (kForm == Form::kPlain) filter.taps = ~TapMask{0};
}

template <int kTaps, Form kForm, typename Ring>
CONV_DEVICE auto inputs_at(const Ring& ring, const RingPlan& plan, int index, SpanPlace place) {
  auto inputs = ring.template inputs<kTaps>(index, plan.bounds(place));
  if (kForm != Form::kPlain && plan.conv.states.values && place.first < kTaps - 1) {
    inputs.insert_state(plan.conv, sequence_at(plan.conv, place.row), plan.blocks.channel(),
                        -place.first);
  }
  return inputs;
}

struct ForwardArgs {
  RingPlan plan;
  View out;
};

template <typename T, int kTaps, Form kForm>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kForm == Form::kPlain ? 12 : 6)
    channel_first_forward_kernel(const ForwardArgs args) {
  const RingPlan& plan = args.plan;
  const int64_t channel = plan.blocks.channel();
  const ChannelRows<T> sources[] = {{plan.conv.x, channel}}, out(args.out, channel);
  wait_for_earlier_kernels();

  SpanRing<T, 1, kSideSpans<T, kTaps>, 0> ring(plan, sources);
  SpanFilter<T, kTaps> filter;
  load_filter<kForm>(filter, plan, channel);
  ring.run(
      [&](int index, SpanPlace place) {
        const SpanMasks<kForm == Form::kMasked> masks(plan.masks, place.row, place.first);
        filter.forward(inputs_at<kTaps, kForm>(ring, plan, index, place), masks, plan.bounds(place),
                       out[place]);
      },
      [](int, SpanPlace) {});
}

struct BackwardArgs {
  RingPlan plan;
  View dout;
  View dx;
  FilterGradient filter_gradient;
};

template <typename T, int kTaps, Form kForm>
__global__ void __launch_bounds__(kThreads) channel_first_backward_kernel(const BackwardArgs args) {
  constexpr int kSide = kSideSpans<T, kTaps>, kShared = kTaps < kSpan<T> ? kTaps : kSpan<T>;
  using Shared = Packed<float, kShared>;
  // The first of each span's dsums, for the threads whose inputs reach those outputs.
  alignas(kWidestAccess) __shared__ Shared shared_dsums[kRingRounds * kThreads];
  const RingPlan& plan = args.plan;
  const int64_t channel = plan.blocks.channel();
  const ChannelRows<T> sources[] = {{plan.conv.x, channel}, {args.dout, channel}},
                       dx(args.dx, channel);
  wait_for_earlier_kernels();

  SpanRing<T, 2, kSide, kSide> ring(plan, sources);
  SpanGradients<T, kTaps> gradients;
  load_filter<kForm>(gradients, plan, channel);
  float dsums[SpanGradients<T, kTaps>::kReach];
  SpanMasks<kForm == Form::kMasked> masks;
  ring.run(
      [&](int index, SpanPlace place) {
        masks = {plan.masks, place.row, place.first};
        const auto dout = ring.span(1, index);
        gradients.gather(
            inputs_at<kTaps, kForm>(ring, plan, index, place), [&](int i) { return dout[i]; },
            masks, plan.bounds(place), ring.owns(index), dsums);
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
        gradients.store_dx(dsums, masks, bounds, dx[place]);
      });
  args.filter_gradient.put_channel(plan.blocks, plan.layout.taps, gradients.dfilter);
}

// Calls `body(type, taps, form)`.
template <typename Body>
void with_span_shape(const Conv& conv, Body body) {
  with_type(conv.x.dtype, [&](auto type) {
    const int lags = conv.filter.history() + 1;
    if (conv.seq_idx || conv.cu_seqlens) {
      with_at_least<4, kMaxWindow>(lags,
                                   [&](auto taps) { body(type, taps, Constant<Form::kMasked>{}); });
    } else if (lags == 4 && conv.filter.width == 4 && !conv.states.values) {
      body(type, Constant<4>{}, Constant<Form::kPlain>{});
    } else {
      with_at_least<4, 8, kMaxLags>(
          lags, [&](auto taps) { body(type, taps, Constant<Form::kUnmasked>{}); });
    }
  });
}

}  // namespace

bool suits_channel_first(const Conv& conv, std::initializer_list<View> views) {
  constexpr int64_t kMostIndex = 1 << 30;
  const Filter& filter = conv.filter;
  const int span = kWidestAccess / size_of(conv.x.dtype);
  const bool has_masks = filter.width <= kMaxWindow && filter.dilation == 1;
  if (conv.seq_idx || conv.cu_seqlens ? !has_masks : filter.history() >= kMaxLags) return false;
  if (conv.states.slot_of || (conv.cu_seqlens && conv.states.values)) return false;
  if (conv.rows * (conv.length + 2 * span) > kMostIndex) return false;
  // With both ends aligned, no span that holds an element sticks out of the tensor.
  return std::all_of(views.begin(), views.end(), [&](const View& view) {
    return !view || (view.time_stride == 1 && view.row_stride * (conv.rows - 1) <= kMostIndex &&
                     is_aligned(view.data, kWidestAccess) && extent_of(view, conv) % span == 0 &&
                     (view.row_stride - conv.x.row_stride) % span == 0 &&
                     (view.channel_stride - conv.x.channel_stride) % span == 0);
  });
}

void channel_first_forward(const Conv& conv, const View& out, Context& context) {
  with_span_shape(conv, [&](auto type, auto taps, auto form) {
    using T = typename decltype(type)::Type;
    constexpr auto kKernel = channel_first_forward_kernel<T, taps, form>;
    const RingPlan plan(conv, kSpan<T>, kSideSpans<T, taps>, kForwardTuning<taps>,
                        resident_blocks<kKernel>(context), context);
    launch<kKernel>(plan.blocks.across.value * plan.parts(), ForwardArgs{plan, out}, context);
  });
}

void channel_first_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_span_shape(conv, [&](auto type, auto taps, auto form) {
    using T = typename decltype(type)::Type;
    constexpr auto kKernel = channel_first_backward_kernel<T, taps, form>;
    const RingPlan plan(conv, kSpan<T>, kSideSpans<T, taps>, kBackwardTuning<taps>,
                        resident_blocks<kKernel>(context), context);
    const FilterGradient filter_gradient(conv, gradients, plan.parts(), context);
    launch<kKernel>(plan.blocks.across.value * plan.parts(),
                    BackwardArgs{plan, gradients.dout, gradients.dx, filter_gradient}, context);
    filter_gradient.finish(context);
  });
}

}  // namespace causal_conv1d::gpu
