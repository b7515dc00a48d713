// Feeds the backward its vectors of `x` and `dout`. The lanes of a channel take its split one round
// at a time, from its end to its start, and later rounds are in flight meanwhile.
//
// With cp.async they arrive in a ring buffer in shared memory, where a thread finds its vector's
// history in the slots of its neighbours. Without it they arrive in registers, a round ahead, and
// the history comes again from cache. Only two rounds of dsums then take shared memory, which is
// what limits the blocks on an AMD card.
#pragma once

#include "../common/indexing.h"
#include "inputs.h"

namespace causal_conv1d::gpu {

constexpr int kRounds = AsyncCopy::kAvailable ? kRingRounds : 2;
constexpr int kRingSlots = kRounds * kThreads;

// `first` is the vector's first token, and negative where it sticks out of the sequence.
struct VecPlace {
  int batch, first;
};

// One channel of a tensor.
template <typename T>
struct ChannelPointer {
  T* first;
  int batch_stride;

  CONV_DEVICE ChannelPointer(const View& view, int64_t channel)
      : first(opaque(view.at<T>(0, channel, 0))),
        batch_stride(static_cast<int>(view.batch_stride)) {}
  CONV_DEVICE T* operator[](VecPlace place) const {
    return first + (place.batch * batch_stride + place.first);
  }
};

// An index counts vectors from the start of the block's split. The ring also reads kHalo vectors
// before the split, for their inputs, and computes kHalo after it, for their dsums.
template <typename T, int kTaps, bool kAligned>
class VecRing {
 public:
  static constexpr int kTensors = 2, kHalo = kHaloVecs<T, kTaps>;
  static constexpr bool kAsync = AsyncCopy::kAvailable;
  using Tiling = ChannelFirstBackward::Tiling;

  CONV_DEVICE VecRing(const Conv& conv, const Tiling& tiling,
                      const ChannelPointer<T> (&sources)[kTensors])
      : tiling_(tiling),
        sources_(sources),
        lanes_(1 << tiling.grid.lane_bits),
        size_(tiling.rounds * lanes_),
        start_(split_in(tiling.grid) * size_),
        channel_offset_(
            opaque(static_cast<uint32_t>(channel_in(tiling.grid) * conv.x.channel_stride))),
        batch_stride_(static_cast<uint32_t>(conv.x.batch_stride)) {
    if constexpr (kAsync) {
      alignas(kMaxVecBytes) __shared__ Slot slots[kTensors * kRingSlots];
      slots_ = own_part_of(slots);
    }
    low_ = max(-kHalo, -start_);
    const bool has_channel = channel_in(tiling.grid) < conv.channels;
    high_ = has_channel ? min(size_ + kHalo, tiling.channel_vecs - start_) : low_;
    index_ = size_ + lane_in(tiling.grid);  // the first round is the halo's
#pragma unroll
    for (int round = 0; round < (kAsync ? kRounds : 1); ++round) fetch(index_ - round * lanes_);
  }

  // Calls `first(index, place)` and, after a barrier, `second(index, place)` for each of this
  // thread's vectors. `first` gets its operands from `x` and `dout`.
  template <typename First, typename Second>
  CONV_DEVICE void run(First first, Second second) {
    if constexpr (kAsync) run_from_shared(first, second);
    if constexpr (!kAsync) run_from_registers(first, second);
  }

  CONV_DEVICE auto x(int index, VecPlace place) const {
    if constexpr (kAsync) {
      VecWithHistory<T, kTaps> x = {};
      x.load(-place.first, [&](int back) { return at(0, index - back); });
      return x;
    } else {
      return x_;
    }
  }

  CONV_DEVICE auto dout(int index) const {
    if constexpr (kAsync)
      return Slot::load(at(1, index));
    else
      return dout_;
  }

  // False in the halo.
  CONV_DEVICE bool owns(int index) const { return index < size_; }

  // The max lets the compiler see that an aligned vector is whole.
  CONV_DEVICE VecBounds bounds(VecPlace place) const {
    const int rest = tiling_.length - place.first;
    return kAligned ? VecBounds{0, max(rest, kVecSize<T>)} : VecBounds{-place.first, rest};
  }

  // This channel's part of an array of kRingSlots in shared memory.
  template <typename Element>
  CONV_DEVICE Element* own_part_of(Element* slots) const {
    return opaque_shared(slots + (threadIdx.x - lane_in(tiling_.grid)) * kRounds);
  }

  // Where vector `index` is kept in such a part.
  CONV_DEVICE int slot(int index) const { return index & (kRounds * lanes_ - 1); }

 private:
  using Slot = Vec<T, kVecSize<T>>;

  // `first` may read its own round and the next, so the ring waits for both. After the barrier
  // nobody reads the round any more, and its slots are filled again.
  template <typename First, typename Second>
  CONV_DEVICE void run_from_shared(First first, Second second) {
    wait_for_rounds<kRingRounds - 2>();
#pragma unroll 1
    for (; index_ >= 0; index_ -= lanes_) {
      const VecPlace place = place_of(index_);
      const bool exists = index_ < high_ && holds_token(place);
      if (exists) first(index_, place);
      wait_for_rounds<kRingRounds - 3>();
      fetch(index_ - kRingRounds * lanes_);
      if (exists) second(index_, place);
    }
  }

  template <typename First, typename Second>
  CONV_DEVICE void run_from_registers(First first, Second second) {
#pragma unroll 1
    for (; index_ >= 0; index_ -= lanes_) {
      const VecPlace place = next_place_;
      const bool exists = index_ < high_ && holds_token(place);
      unpack_next();
      fetch(index_ - lanes_);
      if (exists) first(index_, place);
      __syncthreads();
      if (exists) second(index_, place);
      __syncthreads();  // the next round's dsums take the slots of the previous round's
    }
  }

  CONV_DEVICE T* at(int tensor, int index) const {
    return reinterpret_cast<T*>(slots_ + slot(index) + tensor * kRingSlots);
  }

  CONV_DEVICE VecPlace place_of(int index) const {
    const uint32_t batch = tiling_.sequence_vecs.quotient(start_ + index);
    const int nth = tiling_.sequence_vecs.remainder(start_ + index);
    const int misalignment = kAligned ? 0 : (channel_offset_ + batch * batch_stride_) % kVecSize<T>;
    return {static_cast<int>(batch), nth * kVecSize<T> - misalignment};
  }

  // Every sequence is given as many vectors as the worst aligned needs, so its last may be empty.
  CONV_DEVICE bool holds_token(VecPlace place) const {
    return kAligned || place.first < tiling_.length;
  }

  CONV_DEVICE void fetch(int index) {
    const VecPlace place = place_of(index);
    if constexpr (kAsync) {
      if (index >= low_ && index < high_ && holds_token(place)) {
#pragma unroll
        for (int tensor = 0; tensor < kTensors; ++tensor)
          AsyncCopy::start<kMaxVecBytes>(at(tensor, index), sources_[tensor][place]);
      }
      AsyncCopy::commit_group();
    } else {
      next_place_ = place;
#pragma unroll
      for (auto& history : next_x_.before) history = {};
      if (index < 0 || index >= high_ || !holds_token(place)) return;
      const T* x = sources_[0][place];
      next_x_.load(-place.first, [&](int back) { return x - back * kVecSize<T>; });
      next_dout_ = Slot::load(sources_[1][place]);
    }
  }

  // Pinned, so that the wait comes before the next loads, and those can reuse the registers.
  CONV_DEVICE void unpack_next() {
    x_ = VecInputs<T, kTaps>(next_x_);
#pragma unroll
    for (float& value : x_.values) value = pinned(value);
#pragma unroll
    for (int i = 0; i < kVecSize<T>; ++i) dout_[i] = pinned(next_dout_[i]);
  }

  // Afterwards the whole block sees every round but the newest kPending.
  template <int kPending>
  CONV_DEVICE void wait_for_rounds() {
    AsyncCopy::wait<kPending>();
    __syncthreads();
  }

  const Tiling& tiling_;
  const ChannelPointer<T> (&sources_)[kTensors];
  const int lanes_, size_, start_;
  const uint32_t channel_offset_, batch_stride_;  // only their low bits matter
  int low_, high_;                                // the vectors that are read
  int index_;
  Slot* slots_;

  // Without cp.async.
  VecPlace next_place_;
  VecWithHistory<T, kTaps> next_x_ = {};
  Slot next_dout_ = {};
  VecInputs<T, kTaps> x_{next_x_};
  float dout_[kVecSize<T>];
};

}  // namespace causal_conv1d::gpu
