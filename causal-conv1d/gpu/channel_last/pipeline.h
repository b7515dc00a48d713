// Feeds a thread its tokens a chunk at a time, while later chunks are in flight.
#pragma once

#include "../common/vec.h"
#include "../tuning.h"
#include "transposed.h"

namespace causal_conv1d::gpu {

// Each token's address is the last one's plus a step. Left to itself, nvcc would multiply each out.
struct TokenCursor {
  char* address;
  int step;  // bytes

  template <typename T>
  static CONV_DEVICE TokenCursor at(const View& view, int64_t batch, int64_t channel, int64_t token,
                                    int dilation) {
    return {reinterpret_cast<char*>(view.at<T>(batch, channel, token)),
            static_cast<int>(view.time_stride) * dilation * static_cast<int>(sizeof(T))};
  }

  // Returns the address and goes on to the next token.
  CONV_DEVICE char* take() {
    char* taken = address;
    address = opaque(address + step);
    return taken;
  }

  CONV_DEVICE TokenCursor moved(int tokens) const {
    return {address + int64_t{step} * tokens, step};
  }
  // Runs backward from the token before this one.
  CONV_DEVICE TokenCursor before() const { return {address - step, -step}; }
};

template <typename Token, int kStreams>
struct Chunk {
  Token tokens[kChunkTokens][kStreams];

  // Lets a rolled loop find each token at index 0, and so keep the chunk in registers.
  CONV_DEVICE void drop_first() {
#pragma unroll
    for (int i = 0; i < (kChunkTokens - 1) * kStreams; ++i)
      tokens[i / kStreams][i % kStreams] = tokens[i / kStreams + 1][i % kStreams];
  }
};

// Chunks arrive in shared memory where the card has cp.async, and otherwise in registers. Each
// thread has slots of its own, so there is no barrier.
//
// The first tensor has kSlices, `slice_bytes` apart, and a chunk holds a stream for each. With
// kLastTransposed the last tensor is channel-first, and its cursor steps from channel to channel.
// Its tiles must be whole chunks.
template <typename T, int kChannels, int kTensors, int kSlices, bool kLastTransposed = false>
class TokenPipeline {
 public:
  using Token = Vec<T, kChannels>;
  static constexpr int kStreams = kSlices + kTensors - 1;

  // Only `tokens` are read. Later ones have unspecified values.
  CONV_DEVICE TokenPipeline(const TokenCursor (&cursors)[kTensors], const int64_t& slice_bytes,
                            int tokens)
      : slice_bytes_(slice_bytes) {
    continue_with(cursors, tokens);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) fetch(stage);
  }

  // Whether all the loads have been issued. Up to kPipelineStages chunks are then still to come.
  CONV_DEVICE bool has_fetched_all() const { return unfetched_ <= 0; }

  // Then this starts fetching another tile, so the pipeline doesn't drain between tiles.
  CONV_DEVICE void continue_with(const TokenCursor (&cursors)[kTensors], int tokens) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) cursors_[i] = cursors[i];
    unfetched_ = tokens;
  }

  // Waits for the oldest chunk, and refills its stage.
  CONV_DEVICE Chunk<Token, kStreams> next() {
    auto chunk = prefetched_;
    if constexpr (kAsync) {
      AsyncCopy::wait<kStages - 1>();
#pragma unroll
      for (int i = 0; i < kChunkTokens * kDirect; ++i) {
        const int token = i / kDirect, stream = i % kDirect;
        chunk.tokens[token][stream] = Token::load(slot(stage_, token, stream));
      }
    }
    if constexpr (kLastTransposed)
      transposed_.read(stage_, [&](int i, Token token) { chunk.tokens[i][kDirect] = token; });
    fetch(stage_);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    return chunk;
  }

 private:
  static constexpr int kDirect = kStreams - kLastTransposed;  // the channel-last streams
  static constexpr bool kAsync = AsyncCopy::kAvailable && Token::kBytes >= 4;
  static constexpr int kStages = kAsync ? kPipelineStages : 1;

  static CONV_DEVICE char* slot(int stage, int token, int stream) {
    alignas(kMaxVecBytes) __shared__ Token slots[kStages][kChunkTokens][kDirect][kThreads];
    return reinterpret_cast<char*>(&slots[stage][token][stream][threadIdx.x]);
  }

  CONV_DEVICE void fetch(int stage) {
    if (unfetched_ >= kChunkTokens) {
      fetch_tokens(stage, kChunkTokens);
      if constexpr (kLastTransposed) {
        TokenCursor& cursor = cursors_[kTensors - 1];
        transposed_.fetch(stage, cursor.address, cursor.step);
        cursor.address += kChunkTokens * sizeof(T);
      }
    } else if (!kLastTransposed && unfetched_ > 0) {
      fetch_tokens(stage, unfetched_);
    }
    if constexpr (kAsync) AsyncCopy::commit_group();
    unfetched_ -= kChunkTokens;
  }

  CONV_DEVICE void fetch_tokens(int stage, int count) {
    const char* source = nullptr;
#pragma unroll
    for (int i = 0; i < kChunkTokens * kDirect; ++i) {
      const int token = i / kDirect, stream = i % kDirect;
      const bool is_later_slice = stream > 0 && stream < kSlices;
      source =
          is_later_slice ? source + slice_bytes_ : cursors_[max(stream - kSlices + 1, 0)].take();
      if (token >= count) continue;
      if constexpr (kAsync) AsyncCopy::start<Token::kBytes>(slot(stage, token, stream), source);
      if constexpr (!kAsync) prefetched_.tokens[token][stream] = Token::load(source);
    }
  }

  TokenCursor cursors_[kTensors];
  const int64_t& slice_bytes_;
  int unfetched_;
  int stage_ = 0;
  Chunk<Token, kStreams> prefetched_ = {};
  struct Nothing {};
  std::conditional_t<kLastTransposed, TransposedSource<T, kChannels, kStages>, Nothing> transposed_;
};

}  // namespace causal_conv1d::gpu
