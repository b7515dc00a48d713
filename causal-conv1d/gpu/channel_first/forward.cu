// Channel-first, where rows start at the same place in a span in both tensors. A thread owns a few
// spans of one channel of one row, and loads them all at once. Reads `x` once and writes `out`
// once. The inputs before each span come again from cache.
#include "../kernels.h"
#include "inputs.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kBatch = 4;  // spans in flight

// The wider the filter, the more spans it takes to pay for loading it (H100).
template <typename T, int kTaps, Form kForm>
constexpr int kMostSpans = kForm == Form::kPlain ? 3 : kTaps;

struct Args {
  Conv conv;
  View out;
  FilterLayout layout;
  TapMasks masks;
  FastDivmod lanes;  // threads of a line, which is one channel of one row
  // Lines are taken in the order of memory.
  bool channels_are_inner;
  FastDivmod inner_lines;
  uint32_t threads;
};

template <typename T, int kTaps, Form kForm>
__global__ void __launch_bounds__(kThreads) channel_first_forward_kernel(const Args args) {
  const Conv& conv = args.conv;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x, line = args.lanes.quotient(index);
  const uint32_t inner = args.inner_lines.remainder(line), outer = args.inner_lines.quotient(line);
  const int64_t row = args.channels_are_inner ? outer : inner,
                channel = args.channels_are_inner ? inner : outer;
  const T* x = conv.x.at<T>(row, channel, 0);
  T* out = args.out.at<T>(row, channel, 0);
  const int back = reinterpret_cast<uintptr_t>(x) / sizeof(T) % kVecSize<T>;
  const int length = static_cast<int>(conv.length), step = args.lanes.value * kVecSize<T>,
            lane = args.lanes.remainder(index), start = lane * kVecSize<T> - back;
  pdl_wait();
  if (index >= args.threads) return;

  VecWithHistory<T, kTaps> spans[kBatch];
  const auto load_batch = [&](int base) {
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int first = base + n * step;
      spans[n] = {};
      if (first < length)
        spans[n].load(-first, [&](int back) { return x + first - back * kVecSize<T>; });
    }
  };
  load_batch(start);
  VecFilter<T, kTaps> filter;
  load_filter<kForm>(filter, conv, args.layout, channel);
#pragma unroll 1
  for (int base = start;; load_batch(base += kBatch * step)) {
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int first = base + n * step;
      if (first >= length) return;
      // Only the first few spans of a line can reach before it.
      const bool is_early = n <= kHaloVecs<T, kTaps> && first < kTaps - 1;
      spans[n].clear_unreached();
      auto inputs = inputs_of<kForm>(spans[n], conv, row, channel, first, is_early);
      const VecMasks<kForm == Form::kMasked> masks(args.masks, row, first);
      filter.forward(inputs, masks, {-first, length - first}, out + first);
    }
    if (kMostSpans<T, kTaps, kForm> <= kBatch) return;
  }
}

}  // namespace

bool suits_channel_first(const Conv& conv, std::initializer_list<View> views) {
  constexpr int64_t kMostIndex = 1 << 30;
  const Filter& filter = conv.filter;
  const int span = kWidestAccess / size_of(conv.x.dtype);
  if (filter.history() >= kMaxLags) return false;
  if (is_varlen(conv) && (filter.width > kMaxWindow || filter.dilation > 1)) return false;
  if (conv.states.slot_of && !conv.cu_seqlens) return false;
  if (conv.batch_size * (conv.length + 2 * span) > kMostIndex) return false;
  if (conv.batch_size * conv.channels * vecs_per_sequence(conv) > INT32_MAX) return false;
  // With both ends aligned, no span that holds an element sticks out of the tensor.
  return std::all_of(views.begin(), views.end(), [&](const View& view) {
    return !view ||
           (view.time_stride == 1 && view.batch_stride * (conv.batch_size - 1) <= kMostIndex &&
            is_aligned(view.data, kWidestAccess) && extent_of(view, conv) % span == 0 &&
            lines_up(view, conv.x));
  });
}

void channel_first_forward(const Conv& conv, const View& out, Context& context) {
  with_span_shape(conv, [&](auto type, auto taps, auto form) {
    using T = typename decltype(type)::Type;
    const int64_t lines = conv.batch_size * conv.channels, spans = vecs_per_sequence(conv);
    // A small input gives each thread fewer spans, so that it still fills the card.
    constexpr int kBlocksThatFill = 8;  // a compute unit
    const int64_t each = std::clamp<int64_t>(
        lines * spans / (int64_t{sm_count(context)} * kBlocksThatFill * kThreads), 1,
        kMostSpans<T, taps, form>);
    // On a short line, a few neighbouring threads still make one access.
    const int64_t lanes =
        std::max<int64_t>(ceil_div(spans, each), std::min<int64_t>(ceil_div(spans, 2), 4));
    const bool channels_are_inner = conv.x.channel_stride <= conv.x.batch_stride;
    const Args args = {conv,
                       out,
                       {conv.filter, conv.filter.dilation},
                       make_tap_masks(conv, 1, context),
                       FastDivmod(lanes),
                       channels_are_inner,
                       FastDivmod(channels_are_inner ? conv.channels : conv.batch_size),
                       static_cast<uint32_t>(lines * lanes)};
    launch<channel_first_forward_kernel<T, taps, form>>(ceil_div(lines * lanes, kThreads), args,
                                                        context);
  });
}

}  // namespace causal_conv1d::gpu
