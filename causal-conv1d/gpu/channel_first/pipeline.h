// Feeds the backward its vectors of `x` and `dout`, while those of the coming rounds are in flight.
// In a round each lane takes one vector. The rounds go from the band's last tokens to its first.
//
// Both pipelines have one loop, `run`. For each of this thread's vectors it calls
// `before_barrier(index, place, x, dout)` and then `after_barrier(index, place)`. The caller can
// pass values between them in a circular buffer of kDepth rounds.
#pragma once

#include "band.h"

namespace causal_conv1d::gpu {

// With cp.async, vectors arrive in shared memory, where a thread finds its vector's history in the
// slots of its neighbours.
template <typename T, int kTaps, bool kAligned>
class SharedVecPipeline {
 public:
  static constexpr int kDepth = kRoundsInFlight;
  static_assert(kDepth >= 4, "two rounds are being read, and the waits leave one or two in flight");

  CONV_DEVICE SharedVecPipeline(const ChannelBand<T, kTaps, kAligned>& band,
                                const ChannelPointer<T>& x, const ChannelPointer<T>& dout)
      : band_(band), x_(x), dout_(dout), index_(band.first_index()) {
    alignas(kMaxVecBytes) __shared__ Slot slots[kTensors * kDepth * kThreads];
    slots_ = band.template own_part_of<kDepth>(slots);
#pragma unroll
    for (int round = 0; round < kDepth; ++round) fetch(index_ - round * band.lanes());
  }

  // A vector's history may lie in the coming round, so two rounds must have arrived. After the
  // barrier nobody reads the present round any more, and its slots are filled again.
  template <typename Before, typename After>
  CONV_DEVICE void run(Before before_barrier, After after_barrier) {
    wait_and_sync<kDepth - 2>();
#pragma unroll 1
    for (; index_ >= 0; index_ -= band_.lanes()) {
      const VecPlace place = band_.place_of(index_);
      const bool exists = band_.has_tokens(index_, place);
      if (exists) {
        VecWithHistory<T, kTaps> x = {};
        x.load(-place.first_token, [&](int back) { return at(kX, index_ - back); });
        before_barrier(index_, place, x, Slot::load(at(kDout, index_)));
      }
      wait_and_sync<kDepth - 3>();  // one fewer is in flight, until the refill
      fetch(index_ - kDepth * band_.lanes());
      if (exists) after_barrier(index_, place);
    }
  }

 private:
  using Slot = Vec<T, kVecSize<T>>;
  enum { kX, kDout, kTensors };

  CONV_DEVICE T* at(int tensor, int index) const {
    const int slot = band_.template slot<kDepth>(index);
    return reinterpret_cast<T*>(slots_ + slot + tensor * kDepth * kThreads);
  }

  CONV_DEVICE void fetch(int index) {
    const VecPlace place = band_.place_of(index);
    if (!band_.is_before_halo(index) && band_.has_tokens(index, place)) {
      AsyncCopy::start<kMaxVecBytes>(at(kX, index), x_[place]);
      AsyncCopy::start<kMaxVecBytes>(at(kDout, index), dout_[place]);
    }
    AsyncCopy::commit_group();
  }

  // Afterwards the whole block sees every round but the kPending that were issued last.
  template <int kPending>
  CONV_DEVICE void wait_and_sync() {
    AsyncCopy::wait<kPending>();
    __syncthreads();
  }

  const ChannelBand<T, kTaps, kAligned>& band_;
  const ChannelPointer<T>&x_, &dout_;
  int index_;
  Slot* slots_;
};

// Without cp.async, they arrive in registers a round ahead, and the history comes again from cache.
// That saves shared memory, which is what limits the blocks on an AMD card.
template <typename T, int kTaps, bool kAligned>
class RegisterVecPipeline {
 public:
  static constexpr int kDepth = 2;

  CONV_DEVICE RegisterVecPipeline(const ChannelBand<T, kTaps, kAligned>& band,
                                  const ChannelPointer<T>& x, const ChannelPointer<T>& dout)
      : band_(band), x_(x), dout_(dout), index_(band.first_index()) {
    fetch(index_);
  }

  template <typename Before, typename After>
  CONV_DEVICE void run(Before before_barrier, After after_barrier) {
#pragma unroll 1
    for (; index_ >= 0; index_ -= band_.lanes()) {
      const VecPlace place = next_place_;
      const bool exists = band_.has_tokens(index_, place);
      // Pinned, so that the wait comes before the next loads, and those can reuse the registers.
      VecInputs<T, kTaps> x(next_x_);
#pragma unroll
      for (float& value : x.values) value = pinned(value);
      float dout[kVecSize<T>];
#pragma unroll
      for (int i = 0; i < kVecSize<T>; ++i) dout[i] = pinned(next_dout_[i]);
      fetch(index_ - band_.lanes());

      if (exists) before_barrier(index_, place, x, dout);
      __syncthreads();
      if (exists) after_barrier(index_, place);
      __syncthreads();  // the coming round overwrites the caller's slots of the round before this
    }
  }

 private:
  CONV_DEVICE void fetch(int index) {
    next_place_ = band_.place_of(index);
#pragma unroll
    for (auto& history : next_x_.before) history = {};
    if (index < 0 || !band_.has_tokens(index, next_place_)) return;
    const T* x = x_[next_place_];
    next_x_.load(-next_place_.first_token, [&](int back) { return x - back * kVecSize<T>; });
    next_dout_ = next_dout_.load(dout_[next_place_]);
  }

  const ChannelBand<T, kTaps, kAligned>& band_;
  const ChannelPointer<T>&x_, &dout_;
  int index_;
  VecPlace next_place_;
  VecWithHistory<T, kTaps> next_x_ = {};
  Vec<T, kVecSize<T>> next_dout_ = {};
};

template <typename T, int kTaps, bool kAligned>
using VecPipeline = std::conditional_t<AsyncCopy::kAvailable, SharedVecPipeline<T, kTaps, kAligned>,
                                       RegisterVecPipeline<T, kTaps, kAligned>>;

}  // namespace causal_conv1d::gpu
