// The spans of a channel-first batch, fed through a ring in shared memory.
//
// A channel's spans are numbered through all rows and cut into parts. The threads of a channel take
// a part one round at a time, from its end to its start, a span each. Later rounds are in flight
// meanwhile, and a thread finds the inputs before its span in its neighbours' slots.
#pragma once

#include "span.h"

namespace causal_conv1d::gpu {

constexpr int kRingRounds = 4;

// How many spans a filter's history can reach into.
template <typename T, int kTaps>
constexpr int kSideSpans = ceil_div(kTaps - 1, kSpan<T>);

struct SpanPlace {
  int row, first;
};

struct RingTuning {
  int most_rounds;  // of a part
  int short_row;    // below this many spans, a round takes one row of several channels
};

struct RingPlan {
  Conv conv;
  TapLayout layout;
  TapMasks masks;
  ChannelBlocks blocks;
  int length;
  Divisor spans_per_row;
  int spans;   // of a channel
  int rounds;  // of a part

  RingPlan(const Conv& conv, int span, int side_spans, RingTuning tuning, int resident_blocks,
           Context& context)
      : conv(conv),
        layout(conv.filter, conv.filter.dilation),
        masks(make_tap_masks(conv, context)),
        length(static_cast<int>(conv.length)),
        spans_per_row(ceil_div(length + (packs_time(conv.x, span) ? 0 : span - 1), span)),
        spans(static_cast<int>(conv.rows * spans_per_row.value)) {
    // A small input gives each thread fewer spans, so that it still fills the device.
    rounds = static_cast<int>(std::clamp<int64_t>(
        spans * conv.channels / kThreads / resident_blocks, 1, tuning.most_rounds));
    // Short rows are next to those of other channels, and so should their threads be.
    const int row_spans = static_cast<int>(spans_per_row.value);
    const int lanes =
        std::min<int>(ceil_div(spans, rounds), row_spans < tuning.short_row ? row_spans : kThreads);
    blocks = ChannelBlocks(conv, ceil_log2(std::max(lanes, side_spans), kThreads));
    const int all_rounds = ceil_div(spans, 1 << blocks.lane_bits);
    // The parts fill whole waves of blocks.
    const int64_t across = blocks.across.value;
    const int64_t waves =
        ceil_div(all_rounds * across, int64_t{tuning.most_rounds} * resident_blocks);
    rounds = static_cast<int>(
        ceil_div<int64_t>(all_rounds, std::max<int64_t>(waves * resident_blocks / across, 1)));
  }

  int64_t parts() const { return ceil_div(spans, rounds << blocks.lane_bits); }

  CONV_DEVICE SpanBounds bounds(SpanPlace place) const {
    return {-place.first, length - place.first};
  }
};

// One channel of a tensor.
template <typename T>
struct ChannelRows {
  T* first;
  int stride;

  CONV_DEVICE ChannelRows(const View& view, int64_t channel)
      : first(opaque(view.at<T>(0, channel, 0))), stride(static_cast<int>(view.row_stride)) {}
  CONV_DEVICE T* operator[](SpanPlace place) const {
    return first + (place.row * stride + place.first);
  }
};

// Spans are counted from the start of the block's part. It reads kBefore spans before the part, and
// computes kAfter after it.
template <typename T, int kTensors, int kBefore, int kAfter>
class SpanRing {
 public:
  using Span = Packed<T, kSpan<T>>;

  CONV_DEVICE SpanRing(const RingPlan& plan, const ChannelRows<T> (&sources)[kTensors])
      : plan_(plan),
        sources_(sources),
        lanes_(1 << plan.blocks.lane_bits),
        size_(plan.rounds * lanes_),
        start_(plan.blocks.part() * size_),
        first_slot_(opaque((threadIdx.x - plan.blocks.lane()) * kRingRounds)),
        phase_(opaque(static_cast<uint32_t>(plan.blocks.channel() * plan.conv.x.channel_stride))),
        row_phase_(static_cast<uint32_t>(plan.conv.x.row_stride)) {
    low_ = max(-kBefore, -start_);
    high_ = plan.blocks.channel() < plan.conv.channels ? min(size_ + kAfter, plan.spans - start_)
                                                       : low_;
    index_ = size_ - (kAfter > 0 ? 0 : lanes_) + plan.blocks.lane();
#pragma unroll
    for (int round = 0; round < kRingRounds; ++round) fetch(index_ - round * lanes_);
  }

  // Calls `first(index, place)` and, after a barrier, `second(index, place)` for this thread's
  // spans.
  template <typename First, typename Second>
  CONV_DEVICE void run(First first, Second second) {
    arrive<kRingRounds - 2>();
#pragma unroll 1
    for (; index_ >= 0; index_ -= lanes_) {
      const SpanPlace place = place_of(index_);
      const bool exists = index_ < high_ && place.first < plan_.length;
      if (exists) first(index_, place);
      arrive<kRingRounds - 3>();
      fetch(index_ - kRingRounds * lanes_);
      if (exists) second(index_, place);
    }
  }

  CONV_DEVICE bool owns(int index) const { return index < size_; }

  // Where span `index` is kept in a ring of kRingRounds * kThreads slots.
  CONV_DEVICE int slot(int index) const {
    return first_slot_ | (index & (kRingRounds * lanes_ - 1));
  }

  CONV_DEVICE Span span(int tensor, int index) const { return Span::load(at(tensor, index)); }

  // A span of the first tensor with the inputs before it, which are 0 before the row.
  template <int kTaps>
  CONV_DEVICE SpanInputs<T, kTaps, kSpan<T>> inputs(int index, SpanBounds bounds) const {
    constexpr int kEach = kTaps < kSpan<T> ? kTaps : kSpan<T>;
    Packed<T, kEach> before[kBefore] = {};
#pragma unroll
    for (int back = 0; back < kBefore; ++back) {
      if (bounds.begin < -back * kSpan<T>)
        before[back] =
            before[back].load(static_cast<T*>(at(0, index - 1 - back)) + kSpan<T> - kEach);
    }
    const Span middle = span(0, index);
    SpanInputs<T, kTaps, kSpan<T>> inputs([&](int i) {
      return i >= 0 ? middle[i] : before[(-1 - i) / kEach][(i + kBefore * kEach) % kEach];
    });
    if (bounds.begin > 1 - kTaps && bounds.begin % kSpan<T> != 0) inputs.clear_before(bounds.begin);
    return inputs;
  }

 private:
  CONV_DEVICE void* at(int tensor, int index) const {
    alignas(kWidestAccess) __shared__ Span ring[kTensors][kRingRounds * kThreads];
    return &ring[tensor][slot(index)];
  }

  CONV_DEVICE SpanPlace place_of(int index) const {
    const uint32_t row = plan_.spans_per_row.quotient(start_ + index);
    const int back = (phase_ + row * row_phase_) % kSpan<T>;
    return {static_cast<int>(row),
            static_cast<int>(plan_.spans_per_row.remainder(start_ + index)) * kSpan<T> - back};
  }

  // Without async copies a span waits in registers until the next fetch.
  CONV_DEVICE void fetch(int index) {
    land();
    const SpanPlace place = place_of(index);
    if (index >= low_ && index < high_ && place.first < plan_.length) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        if constexpr (AsyncCopy::kAvailable)
          AsyncCopy::start<kWidestAccess>(at(tensor, index), sources_[tensor][place]);
        if constexpr (!AsyncCopy::kAvailable) held_[tensor] = Span::load(sources_[tensor][place]);
      }
    }
    AsyncCopy::close_group();
    held_index_ = index;
    holds_ = !AsyncCopy::kAvailable;
  }

  CONV_DEVICE void land() {
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      if (holds_) held_[tensor].store(at(tensor, held_index_));
    }
    holds_ = false;
  }

  // Shows the block every round but the newest kPending.
  template <int kPending>
  CONV_DEVICE void arrive() {
    AsyncCopy::wait<kPending>();
    __syncthreads();
  }

  const RingPlan& plan_;
  const ChannelRows<T> (&sources_)[kTensors];
  const int lanes_, size_, start_, first_slot_;
  const uint32_t phase_, row_phase_;  // of the address within a span
  int low_, high_;                    // the spans that are read
  int index_;
  Span held_[kTensors] = {};
  int held_index_ = 0;
  bool holds_ = false;
};

}  // namespace causal_conv1d::gpu
