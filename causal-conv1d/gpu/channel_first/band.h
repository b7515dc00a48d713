// Where the vectors of a backward block lie. The block has one band of a few channels.
#pragma once

#include "../common/indexing.h"
#include "inputs.h"

namespace causal_conv1d::gpu {

struct VecPlace {
  int batch;
  int first_token;  // negative where the vector sticks out of its sequence
};

// One channel of a tensor.
template <typename T>
struct ChannelPointer {
  T* base;
  int batch_stride;

  CONV_DEVICE ChannelPointer(const View& view, int64_t channel)
      : base(opaque(view.at<T>(0, channel, 0))),
        batch_stride(static_cast<int>(view.batch_stride)) {}
  CONV_DEVICE T* operator[](VecPlace place) const {
    return base + (place.batch * batch_stride + place.first_token);
  }
};

// The band of this thread's channel. An index counts vectors from its start. The block also reads
// a halo on both sides: earlier vectors for their inputs, and later ones to work out their dsums.
template <typename T, int kTaps, bool kAligned>
class ChannelBand {
 public:
  using Tiling = ChannelFirstBackward::Tiling;

  CONV_DEVICE ChannelBand(const Conv& conv, const Tiling& tiling)
      : tiling_(tiling),
        lanes_(1 << tiling.grid.lane_bits),
        size_(tiling.band_rounds * lanes_),
        start_(band_in(tiling.grid) * size_),
        channel_offset_(
            opaque(static_cast<uint32_t>(channel_in(tiling.grid) * conv.x.channel_stride))),
        batch_stride_(static_cast<uint32_t>(conv.x.batch_stride)) {
    constexpr int kHalo = kHaloVecs<T, kTaps>;
    low_ = max(-kHalo, -start_);
    const bool has_channel = channel_in(tiling.grid) < conv.channels;
    high_ = has_channel ? min(size_ + kHalo, tiling.channel_vecs - start_) : low_;
  }

  CONV_DEVICE int lanes() const { return lanes_; }

  // This thread's vector in the first round, which is the later halo's.
  CONV_DEVICE int first_index() const { return size_ + lane_in(tiling_.grid); }

  // False in the later halo.
  CONV_DEVICE bool owns(int index) const { return index < size_; }

  CONV_DEVICE VecPlace place_of(int index) const {
    const uint32_t batch = tiling_.sequence_vecs.quotient(start_ + index);
    const int nth = tiling_.sequence_vecs.remainder(start_ + index);
    const int misalignment = kAligned ? 0 : (channel_offset_ + batch * batch_stride_) % kVecSize<T>;
    return {static_cast<int>(batch), nth * kVecSize<T> - misalignment};
  }

  // Every sequence is given as many vectors as the worst aligned needs, so its last may be empty.
  CONV_DEVICE bool has_tokens(int index, VecPlace place) const {
    return index < high_ && (kAligned || place.first_token < tiling_.length);
  }

  CONV_DEVICE bool is_before_halo(int index) const { return index < low_; }

  // The max lets the compiler see that an aligned vector is whole.
  CONV_DEVICE VecBounds bounds(VecPlace place) const {
    const int rest = tiling_.length - place.first_token;
    return kAligned ? VecBounds{0, max(rest, kVecSize<T>)} : VecBounds{-place.first_token, rest};
  }

  // The channel's part of a circular buffer in shared memory, with kDepth slots for each thread.
  template <int kDepth, typename Slot>
  CONV_DEVICE Slot* own_part_of(Slot* slots) const {
    return opaque_shared(slots + (threadIdx.x - lane_in(tiling_.grid)) * kDepth);
  }

  // Where vector `index` is kept in such a part.
  template <int kDepth>
  CONV_DEVICE int slot(int index) const {
    static_assert((kDepth & (kDepth - 1)) == 0);
    return index & (kDepth * lanes_ - 1);
  }

 private:
  const Tiling& tiling_;
  const int lanes_, size_, start_;
  const uint32_t channel_offset_, batch_stride_;  // only their low bits matter
  int low_, high_;                                // the vectors that are read
};

}  // namespace causal_conv1d::gpu
