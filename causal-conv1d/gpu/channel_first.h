// What the channel-first forward and backward share.
//
// A span is 16 bytes of one sequence of one channel, placed so that storing it is one aligned
// access. Its first and last may therefore stick out of the sequence. A thread owns one channel and
// takes every few spans of it, loading the next before it computes the current. The inputs on
// either side of a span come again from cache, so threads exchange nothing.
//
// Kernels have a plain form, for the common case in which no span sticks out or needs a mask.
#pragma once

#include <initializer_list>

#include "dispatch.h"
#include "element.h"
#include "tap_masks.h"
#include "timeline.h"

namespace causal_conv1d::gpu {

template <typename T>
constexpr int kSpan = kWidestAccess / sizeof(T);

struct Span {
  int64_t sequence;  // its index
  int64_t begin;     // the sequence's, in its row
  int64_t first;     // the span's first position in the sequence: negative where it sticks out
  int before;        // positions of the sequence before `first`, and from it on, both capped
  int ahead;
};

// A channel's spans are cut into parts. A block has one part of a few channels, and 2^lane_bits
// threads for each of them.
struct SpanGrid {
  int64_t spans_per_row;  // of a batch that isn't ragged
  int64_t spans;          // of a channel
  int lane_bits;
  int spans_per_thread;
  uint32_t parts;

  // A ragged sequence has room for a span that sticks out at each end.
  static constexpr int kSpare = 2;

  SpanGrid(const Conv& conv, int span, bool aligned)
      : spans_per_row(ceil_div(conv.length + (aligned ? 0 : span - 1), span)),
        spans(conv.cu_seqlens ? conv.length / span + kSpare * sequences_with_padding(conv)
                              : conv.rows * spans_per_row) {}

  void share(int most_lanes, int64_t most_spans_per_thread) {
    lane_bits = ceil_log2(ceil_div(spans, most_spans_per_thread), most_lanes);
    parts = static_cast<uint32_t>(ceil_div(spans, most_spans_per_thread << lane_bits));
    spans_per_thread = static_cast<int>(ceil_div(spans, int64_t{parts} << lane_bits));
  }

  int64_t blocks(const Conv& conv) const {
    return parts * ceil_div(conv.channels, kThreads >> lane_bits);
  }

  CONV_DEVICE uint32_t part() const { return blockIdx.x % parts; }
  CONV_DEVICE int lane() const { return threadIdx.x & ((1 << lane_bits) - 1); }
  CONV_DEVICE int64_t channel() const {
    return int64_t{blockIdx.x / parts} * (kThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  }
};

// Steps through one thread's spans. They are aligned in `target`.
template <typename T, bool kPlain>
class SpanCursor {
 public:
  CONV_DEVICE SpanCursor(const Conv& conv, const SpanGrid& grid, const View& target,
                         int64_t channel)
      : conv_(conv), grid_(grid), target_(target), channel_(channel) {
    offset_ = (int64_t{grid.part()} * grid.spans_per_thread << grid.lane_bits) + grid.lane();
    const int64_t left = (grid.spans - offset_ + (1 << grid.lane_bits) - 1) >> grid.lane_bits;
    left_ = static_cast<int>(left < grid.spans_per_thread ? left : grid.spans_per_thread);
  }

  CONV_DEVICE bool done() const { return left_ <= 0; }

  CONV_DEVICE Span next() {
    if (is_ragged()) {
      if (offset_ >= ragged_end_) seek_ragged();
    } else if (offset_ >= grid_.spans_per_row) {
      const int64_t rows = offset_ / grid_.spans_per_row;
      sequence_ += rows;
      offset_ -= rows * grid_.spans_per_row;
    }
    Span span = {sequence_, begin_, offset_ * kSpan<T>};
    if constexpr (!kPlain) {
      span.first -= reinterpret_cast<uintptr_t>(row(target_, span)) / sizeof(T) % kSpan<T>;
    }
    span.before = capped(span.first);
    span.ahead = capped((is_ragged() ? length_ : conv_.length) - span.first);
    offset_ += 1 << grid_.lane_bits;
    --left_;
    return span;
  }

  // The first position of the span's sequence.
  CONV_DEVICE T* row(const View& view, const Span& span) const {
    return static_cast<T*>(view.data) + view.offset(is_ragged() ? 0 : span.sequence, channel_, 0) +
           span.begin;
  }

 private:
  CONV_DEVICE bool is_ragged() const { return !kPlain && conv_.cu_seqlens; }

  static CONV_DEVICE int capped(int64_t count) {
    constexpr int kCap = 1 << 16;
    return static_cast<int>(count > kCap ? kCap : !kPlain && count < -kCap ? -kCap : count);
  }

  CONV_DEVICE void seek_ragged() {
    const auto start = [&](int64_t i) {
      return ragged_begin(conv_, i) / kSpan<T> + SpanGrid::kSpare * i;
    };
    const int64_t place = ragged_start_ + offset_;
    // Each sequence takes kSpare spans or more, which bounds how many have been passed.
    const int64_t bound = sequence_ + 2 + (offset_ - ragged_end_) / SpanGrid::kSpare;
    const int64_t count = sequences_with_padding(conv_);
    sequence_ = last_start_before(place, sequence_, bound < count ? bound : count, start);
    begin_ = ragged_begin(conv_, sequence_);
    length_ = ragged_begin(conv_, sequence_ + 1) - begin_;
    ragged_start_ = start(sequence_);
    ragged_end_ = start(sequence_ + 1) - ragged_start_;
    offset_ = place - ragged_start_;
  }

  const Conv& conv_;
  const SpanGrid& grid_;
  const View& target_;
  const int64_t channel_;
  int left_;
  int64_t offset_;  // in spans, from the start of `sequence_`
  int64_t sequence_ = 0, begin_ = 0, length_ = 0, ragged_start_ = 0, ragged_end_ = 0;
};

// Whether the element `offset` after the span's first lies in the sequence.
CONV_DEVICE bool inside(const Span& span, int offset) {
  return offset >= -span.before && offset < span.ahead;
}

// Loads kCount elements from kOffset after the span's first. Those outside the sequence are 0.
template <bool kPlain, int kOffset, int kCount, typename T>
CONV_DEVICE Packed<T, kCount> load_span(const T* row, const Span& span, int64_t stride = 1) {
  using Values = Packed<T, kCount>;
  Values values = {};
  if constexpr (kPlain) {
    if (kOffset == 0 || inside(span, kOffset)) values = Values::load(row + span.first + kOffset);
  } else {
    const T* source = row + (span.first + kOffset) * stride;
    if (inside(span, kOffset) && inside(span, kOffset + kCount - 1) && stride == 1 &&
        is_aligned(source, Values::kAlignment)) {
      return Values::load(source);
    }
    if (kOffset + kCount <= -span.before || kOffset >= span.ahead) return values;
    Packed<T, 1> elements[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (inside(span, kOffset + i)) elements[i] = Packed<T, 1>::load(source + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values.set(i, elements[i]);
  }
  return values;
}

template <bool kPlain, typename T>
CONV_DEVICE void store_span(T* row, const Span& span, const float (&values)[kSpan<T>]) {
  const auto packed = Packed<T, kSpan<T>>::round(values);
  if (kPlain || (inside(span, 0) && inside(span, kSpan<T> - 1))) {
    packed.store(row + span.first);
  } else {
#pragma unroll
    for (int i = 0; i < kSpan<T>; ++i) {
      if (inside(span, i)) packed.element(i).store(row + span.first + i);
    }
  }
}

// Overwrites the inputs that precede the sequence. `inputs[kBefore]` is the span's first.
template <int kBefore, int kCount>
CONV_DEVICE void insert_state(float (&inputs)[kCount], const Conv& conv, const Span& span,
                              int64_t channel, int reach) {
  const int history = conv.filter.width - 1;
  if (!conv.states.values || span.before >= history) return;
  const Sequence sequence = sequence_at(conv, span.sequence);
#pragma unroll 1
  for (int position = -history; position < 0; ++position) {
    const float value = state_at(conv, sequence, channel, position);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < kBefore + reach)
        inputs[i] = i - kBefore == position - span.before ? value : inputs[i];
    }
  }
}

// Calls `body(type, taps, plain)`, and tells whether every row of `target` starts a span.
template <typename Body>
void with_span_shape(const Conv& conv, const View& target, std::initializer_list<View> sources,
                     Body body) {
  with_type(conv.x.dtype, [&](auto type) {
    constexpr int kCount = kSpan<typename decltype(type)::Type>;
    const bool aligned = packs_time(target, kCount);
    bool plain = aligned && conv.length % kCount == 0 && conv.filter.width == 4 && !conv.seq_idx &&
                 !conv.cu_seqlens && !conv.states.slot_of && TUNE("cf_plain", 1);
    for (const View& source : sources) plain &= packs_time(source, kCount);
    const SpanGrid grid(conv, kCount, aligned);
    if (plain) return body(type, std::integral_constant<int, 4>{}, std::true_type{}, grid);
    with_at_least<4, kMaxWindow>(conv.filter.width,
                                 [&](auto taps) { body(type, taps, std::false_type{}, grid); });
  });
}

CONV_DEVICE Status status_of(const Conv& conv, const Span& span) {
  if (span.sequence == conv.sequences) return Status::kPadding;
  return conv.states.slot_of ? slot_status(conv.states, conv.states.slot_of(span.sequence))
                             : Status::kLive;
}

}  // namespace causal_conv1d::gpu
