// The spans of a channel-first batch, fed through a ring in shared memory.
//
// A channel's spans are numbered through all rows and cut into splits. The threads of a channel
// take a part one round at a time, from its end to its start, a span each. Later rounds are in
// flight meanwhile, and a thread finds the inputs before its span in its neighbours' slots.
#pragma once

#include "inputs.h"

namespace causal_conv1d::gpu {

constexpr int kRingRounds = 4;
constexpr int kRingSlots = kRingRounds * kThreads;

struct VecPlace {
  int row, first;
};

struct RingPlan {
  Conv conv;
  FilterLayout layout;
  TapMasks masks;
  ChannelBlocks blocks;
  int length;
  FastDivmod sequence_vecs;
  int spans;   // of a channel
  int rounds;  // of a part

  RingPlan(const Conv& conv, int side_spans, int most_rounds, int resident_blocks, Context& context)
      : conv(conv),
        layout(conv.filter, conv.filter.dilation),
        masks(make_tap_masks(conv, 1, context)),
        length(static_cast<int>(conv.length)),
        sequence_vecs(vecs_per_sequence(conv)),
        spans(static_cast<int>(conv.batch_size * sequence_vecs.value)) {
    // A small input gives each thread fewer spans, so that it still fills the device.
    const int64_t thread_spans =
        std::clamp<int64_t>(spans * conv.channels / kThreads / resident_blocks, 1, most_rounds);
    // Short rows are next to those of other channels, and so should their threads be.
    constexpr uint32_t kShortRow = 8;
    const int64_t lanes =
        std::min<int64_t>(ceil_div<int64_t>(spans, thread_spans),
                          sequence_vecs.value < kShortRow ? sequence_vecs.value : kThreads);
    blocks = ChannelBlocks(conv, ceil_log2(std::max<int64_t>(lanes, side_spans), kThreads));
    // The splits fill whole waves of blocks, as nearly as they can.
    const int64_t all_rounds = ceil_div(spans, 1 << blocks.lane_bits), across = blocks.across.value;
    const int64_t waves = ceil_div(all_rounds * across, int64_t{most_rounds} * resident_blocks);
    const int64_t splits = std::max<int64_t>((waves * resident_blocks + across / 2) / across, 1);
    rounds = static_cast<int>(ceil_div(all_rounds, splits));
    // One part needs no second launch to add its sums, and that is worth a few rounds (H200).
    const int rounds_of_launch = conv.x.dtype == DType::kFloat32 ? 7 : 3;
    if (all_rounds <= rounds + rounds_of_launch) rounds = static_cast<int>(all_rounds);
  }

  int64_t splits() const { return ceil_div(spans, rounds << blocks.lane_bits); }
};

// One channel of a tensor.
template <typename T>
struct ChannelPointer {
  T* first;
  int stride;

  CONV_DEVICE ChannelPointer(const View& view, int64_t channel)
      : first(opaque(view.at<T>(0, channel, 0))), stride(static_cast<int>(view.batch_stride)) {}
  CONV_DEVICE T* operator[](VecPlace place) const {
    return first + (place.row * stride + place.first);
  }
};

// Spans are counted from the start of the block's part. It reads kHalo spans before the part, and
// computes as many after it. Where rows are kAligned, each is whole spans.
template <typename T, int kHalo, bool kAligned>
class VecRing {
 public:
  static constexpr int kTensors = 2;
  using Span = Vec<T, kVecSize<T>>;

  CONV_DEVICE VecRing(const RingPlan& plan, const ChannelPointer<T> (&sources)[kTensors])
      : plan_(plan),
        sources_(sources),
        lanes_(1 << plan.blocks.lane_bits),
        size_(plan.rounds * lanes_),
        start_(plan.blocks.part() * size_),
        phase_(opaque(static_cast<uint32_t>(plan.blocks.channel() * plan.conv.x.channel_stride))),
        row_phase_(static_cast<uint32_t>(plan.conv.x.batch_stride)) {
    alignas(kWidestAccess) __shared__ Span slots[kTensors * kRingSlots];
    slots_ = part_of(slots);
    low_ = max(-kHalo, -start_);
    high_ =
        plan.blocks.channel() < plan.conv.channels ? min(size_ + kHalo, plan.spans - start_) : low_;
    index_ = size_ + plan.blocks.lane();
#pragma unroll
    for (int round = 0; round < kRingRounds; ++round) fetch(index_ - round * lanes_);
  }

  // Calls `first(index, place)` and, after a barrier, `second(index, place)` for this thread's
  // spans. `first` may read its own round and the next, so the ring waits for both. After the
  // barrier nobody reads the round any more, and its slots are filled again.
  template <typename First, typename Second>
  CONV_DEVICE void run(First first, Second second) {
    arrive<kRingRounds - 2>();
#pragma unroll 1
    for (; index_ >= 0; index_ -= lanes_) {
      const VecPlace place = place_of(index_);
      const bool exists = index_ < high_ && holds_element(place);
      if (exists) first(index_, place);
      arrive<kRingRounds - 3>();
      fetch(index_ - kRingRounds * lanes_);
      if (exists) second(index_, place);
    }
  }

  CONV_DEVICE bool owns(int index) const { return index < size_; }

  // The compiler can tell from these that an aligned span is whole.
  CONV_DEVICE VecBounds bounds(VecPlace place) const {
    const int rest = plan_.length - place.first;
    return kAligned ? VecBounds{0, max(rest, kVecSize<T>)} : VecBounds{-place.first, rest};
  }

  // This channel's part of an array of kRingSlots in shared memory.
  template <typename Slot>
  CONV_DEVICE Slot* part_of(Slot* slots) const {
    return opaque_shared(slots + (threadIdx.x - plan_.blocks.lane()) * kRingRounds);
  }

  // Where span `index` is kept in such a part.
  CONV_DEVICE int slot(int index) const { return index & (kRingRounds * lanes_ - 1); }

  CONV_DEVICE T* at(int tensor, int index) const {
    return reinterpret_cast<T*>(slots_ + slot(index) + tensor * kRingSlots);
  }

 private:
  CONV_DEVICE VecPlace place_of(int index) const {
    const uint32_t row = plan_.sequence_vecs.quotient(start_ + index);
    const int back = kAligned ? 0 : (phase_ + row * row_phase_) % kVecSize<T>;
    return {static_cast<int>(row),
            static_cast<int>(plan_.sequence_vecs.remainder(start_ + index)) * kVecSize<T> - back};
  }

  CONV_DEVICE bool holds_element(VecPlace place) const {
    return kAligned || place.first < plan_.length;
  }

  // Without async copies a span waits in registers until the next fetch.
  CONV_DEVICE void fetch(int index) {
    land();
    const VecPlace place = place_of(index);
    if (index >= low_ && index < high_ && holds_element(place)) {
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
  const ChannelPointer<T> (&sources_)[kTensors];
  const int lanes_, size_, start_;
  const uint32_t phase_, row_phase_;  // of the address within a span
  int low_, high_;                    // the spans that are read
  int index_;
  Span* slots_;
  Span held_[kTensors] = {};
  int held_index_ = 0;
  bool holds_ = false;
};

}  // namespace causal_conv1d::gpu
