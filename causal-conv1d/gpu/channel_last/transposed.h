// Reads a channel-first tensor of a 16-bit type for a channel-last thread.
//
// A chunk of one channel is 16 bytes, at any alignment. So the thread loads the two aligned vectors
// that hold it, and shifts and transposes them in registers. Each lane reads a cache line of its
// own, and comes back to it for the next chunks while it is still in cache.
#pragma once

#include "../common/vec.h"
#include "../tuning.h"

namespace causal_conv1d::gpu {

template <typename T, int kChannels, int kStages>
class TransposedSource {
 public:
  static_assert(kVecSize<T> == kChunkTokens);

  // Starts to load the chunk whose first channel is at `address`.
  CONV_DEVICE void fetch(int stage, const char* address, int channel_bytes) {
    uint32_t offsets = 0;
#pragma unroll
    for (int c = 0; c < kChannels; ++c, address += channel_bytes) {
      const uint32_t offset = reinterpret_cast<uintptr_t>(address) % kMaxVecBytes;
      offsets |= offset << kOffsetBits * c;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // An aligned chunk needs no second vector, and that one may lie past the tensor.
        if (half == 1 && offset == 0) continue;
        const char* source = address - offset + half * kMaxVecBytes;
        if constexpr (kAsync) AsyncCopy::start_in_line(slot(stage, c, half), source);
        if constexpr (!kAsync) prefetched_[c][half] = ChannelVec::load(source);
      }
    }
    const int shift = kOffsetBits * kChannels * stage;
    offsets_ = (offsets_ & ~(kStageMask << shift)) | offsets << shift;
  }

  // Calls `put(token, channels)` for each token of a stage that has arrived.
  template <typename Put>
  CONV_DEVICE void read(int stage, Put put) const {
    Vec<T, 1> elements[kChunkTokens][kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      ChannelVec low = prefetched_[c][0], high = prefetched_[c][1];
      if constexpr (kAsync) low = low.load(slot(stage, c, 0)), high = high.load(slot(stage, c, 1));
      const ChannelVec chunk =
          shifted(low, high, offsets_ >> kOffsetBits * (kChannels * stage + c));
#pragma unroll
      for (int token = 0; token < kChunkTokens; ++token) elements[token][c] = chunk.element(token);
    }
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token)
      put(token, Vec<T, kChannels>::join(elements[token]));
  }

 private:
  using ChannelVec = Vec<T, kChunkTokens>;
  static constexpr bool kAsync = AsyncCopy::kAvailable;
  static constexpr int kOffsetBits = 4;
  static constexpr uint32_t kStageMask = (1 << kOffsetBits * kChannels) - 1;

  static CONV_DEVICE ChannelVec* slot(int stage, int channel, int half) {
    alignas(kMaxVecBytes) __shared__ ChannelVec slots[kStages][kChannels][2][kThreads];
    return &slots[stage][channel][half][threadIdx.x];
  }

  // The 16 bytes that start `bytes` % 16 into `low`. It shifts by one bit of that at a time, as an
  // index known only at run time would move the words out of registers.
  static CONV_DEVICE ChannelVec shifted(const ChannelVec& low, const ChannelVec& high,
                                        uint32_t bytes) {
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.words[i] : high.words[i - 4];
    const auto drop_words = [&](int count) {
#pragma unroll
      for (int i = 0; i < 4 + count; ++i) {
        const uint32_t moved = words[i + count], kept = words[i];
        words[i] = bytes & 4 * count ? moved : kept;
      }
    };
    drop_words(2);
    drop_words(1);
    ChannelVec chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      chunk.words[i] =
          static_cast<uint32_t>((uint64_t{words[i + 1]} << 32 | words[i]) >> 8 * (bytes & 2));
    return chunk;
  }

  uint32_t offsets_ = 0;  // of each stage's and channel's chunk in its first vector
  ChannelVec prefetched_[kChannels][2] = {};
};

}  // namespace causal_conv1d::gpu
