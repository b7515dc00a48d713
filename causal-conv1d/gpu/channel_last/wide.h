// What the two kernels for wide filters share. A thread slides a window of kTaps + 8 tokens along
// its tile, a chunk of 8 at a time. It takes one tap for the whole chunk before the next, so a
// narrower filter skips its missing taps with a branch, and a weight is needed only briefly.
#pragma once

#include "../common/filter_gradient.h"
#include "../common/stencil.h"
#include "pipeline.h"
#include "plan.h"

namespace causal_conv1d::gpu {

template <int kChannels>
using ChunkValues = float[kChunkTokens][kChannels];

// A thread's tile: the positions from `first` to `end` of a sequence of `length`. An idle thread's
// sequence is empty.
struct WindowTile {
  uint32_t band, batch;
  int block_channel, channel;
  int first = 0, end = 0, length = 0;

  CONV_DEVICE WindowTile(const WideTiling& tiling, const Conv& conv, int thread_channels)
      : band(tiling.blocks_per_band.quotient(blockIdx.x)),
        block_channel(tiling.blocks_per_band.remainder(blockIdx.x) * kWideLanes * thread_channels),
        channel(block_channel + threadIdx.x % kWideLanes * thread_channels) {
    const uint32_t index = band * kWideBandTiles + threadIdx.x / kWideLanes;
    batch = tiling.tiles_per_sequence.quotient(index);
    if (batch >= conv.batch_size || channel >= conv.channels) return;
    length = static_cast<int>(conv.length);
    first =
        static_cast<int>(tiling.tiles_per_sequence.remainder(index)) * tiling.tokens - tiling.lead;
    end = min(first + tiling.tokens, length);
  }
};

// Loads a thread's channels of a sequence, a chunk at a time from `position`. With kHasStates,
// negative positions are the last columns of `states`, if any. Only those from `begin` to `end` are
// read, and the others are 0.
template <typename T, int kChannels, bool kHasStates>
class ChunkReader {
 public:
  struct Tokens {
    Vec<T, kChannels> of[kChunkTokens];
  };

  CONV_DEVICE ChunkReader(const WindowTile& tile, const View& view, const States& states,
                          int position, int begin, int end)
      : tile_(tile),
        states_(states),
        cursor_(TokenCursor::at<T>(view, tile.batch, tile.channel, position, 1)),
        position_(position),
        begin_(max(begin, kHasStates && states.values && tile.length > 0 ? -columns() : 0)),
        end_(min(end, tile.length)) {}

  // Issues the loads. Their first use stalls on them.
  CONV_DEVICE Tokens next() {
    // Chunks start at multiples of their size, so none is partly in the state.
    TokenCursor cursor = cursor_;
    if (kHasStates && position_ < 0) {
      cursor =
          TokenCursor::at<T>(states_.values, tile_.batch, tile_.channel, columns() + position_, 1);
    }
    const uint32_t wanted = positions_before(end_) & ~positions_before(begin_);
    Tokens tokens = {};
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
      const char* source = cursor.take</*kLean=*/true>();
      if (wanted >> i & 1) tokens.of[i] = Vec<T, kChannels>::load(source);
    }
    cursor_ = cursor_.moved(kChunkTokens);
    position_ += kChunkTokens;
    return tokens;
  }

 private:
  CONV_DEVICE int columns() const { return static_cast<int>(states_.columns); }

  // A bit for each token of the next chunk, set if it comes before `limit`.
  CONV_DEVICE uint32_t positions_before(int limit) const {
    return (1u << min(max(limit - position_, 0), kChunkTokens)) - 1;
  }

  const WindowTile& tile_;
  const States& states_;
  TokenCursor cursor_;
  int position_, begin_, end_;
};

// The newest chunk of a sequence and the kReach positions before it, oldest first.
template <int kReach, int kChannels>
struct Window {
  float values[kReach + kChunkTokens][kChannels] = {};

  template <typename TokenAt>
  CONV_DEVICE void push(TokenAt token_at) {
#pragma unroll
    for (int i = 0; i < kReach + kChunkTokens; ++i) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        values[i][c] = i < kReach ? values[i + kChunkTokens][c] : token_at(i - kReach)[c];
    }
  }
};

// A block's weights, as float32 in shared memory. There they take no registers, and neighbouring
// threads can load neighbouring taps.
template <int kTaps, int kChannels>
class SharedFilter {
 public:
  using Channels = Simd<kChannels>;

  // The whole block constructs it, for its barrier.
  CONV_DEVICE SharedFilter(const Conv& conv, const WindowTile& tile) : width_(conv.filter.width) {
    constexpr int kLags = kTaps <= kSmallChunkWindow ? kSmallChunkWindow : kLargeChunkWindow;
    constexpr int kRows = kThreads / kLags, kTurns = kBlockChannels / kRows;
    alignas(8) __shared__ float weights[kLags][kPitch];
    const View &weight = conv.filter.weight, &bias = conv.filter.bias;
    const int lag = threadIdx.x % kLags, row = threadIdx.x / kLags;
    const int channels = static_cast<int>(conv.channels) - tile.block_channel;
    int64_t offset = weight.offset(0, tile.block_channel + row, width_ - 1 - lag);
    DynamicElement loaded[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn, offset += kRows * weight.channel_stride) {
      const bool exists = lag < width_ && row + turn * kRows < channels;
      loaded[turn] = DynamicElement::load(weight.data, weight.dtype, offset, exists);
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      biases_[c] = load(bias, 0, tile.channel + c, 0, bias && tile.length > 0);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      weights[lag][row + turn * kRows] = loaded[turn].value(weight.dtype);
    own_ = opaque_shared(&weights[0][tile.channel - tile.block_channel]);
    __syncthreads();
  }

  CONV_DEVICE bool has(int lag) const { return lag < kFewestTaps || lag < width_; }

  // Adds each tap to `sums`, from the oldest. `chunk_at(lag)` is the chunk that it multiplies.
  template <typename ChunkAt>
  CONV_DEVICE void apply(ChunkAt chunk_at, ChunkValues<kChannels>& sums) const {
    // The weights load a few taps early, as a load behind a tap's branch would stall it.
    constexpr int kEarly = 2;
    float weights[kTaps][kChannels];
#pragma unroll
    for (int lag = kTaps - 1 + kEarly; lag >= 0; --lag) {
      if (lag >= kEarly) {
        const auto loaded = Vec<float, kChannels>::load(own_ + (lag - kEarly) * kPitch);
#pragma unroll
        for (int c = 0; c < kChannels; ++c)
          weights[lag - kEarly][c] =
              __uint_as_float(kBuiltForAmd ? loaded.words[c] : opaque(loaded.words[c]));
      }
      if (lag >= kTaps || !has(lag)) continue;
#pragma unroll
      for (int i = 0; i < kChunkTokens; ++i) {
#pragma unroll
        for (int c = 0; c < kChannels; c += Channels::kFloats)
          Channels::add_product(sums[i], weights[lag], chunk_at(lag)[i], c);
      }
    }
  }

  // The sums at the window's newest chunk, added in the order of every other kernel.
  template <int kReach>
  CONV_DEVICE void sum(const Window<kReach, kChannels>& inputs,
                       ChunkValues<kChannels>& sums) const {
#pragma unroll
    for (int i = 0; i < kChunkTokens * kChannels; ++i)
      sums[i / kChannels][i % kChannels] = biases_[i % kChannels];
    apply([&](int lag) { return &inputs.values[kReach - lag]; }, sums);
  }

 private:
  static constexpr int kBlockChannels = kWideLanes * kChannels;
  static constexpr int kPitch = kBlockChannels + 2;  // spreads a channel's taps over the banks
  // Single channels have only the largest window. Pairs take the smallest that fits.
  static constexpr int kFewestTaps =
      (kChannels == 2 && kTaps == kLargeChunkWindow ? kSmallChunkWindow : kLargeStencil) + 1;

  int width_;
  float biases_[kChannels];
  const float* own_;
};

}  // namespace causal_conv1d::gpu
