// Feeds a thread its tokens a chunk at a time, while later chunks are in flight.
#pragma once

#include "../common/vec.h"
#include "../tuning.h"
#include "transposed.h"

namespace causal_conv1d::gpu {

// A thread's channels of one token, which it loads in kLoads aligned pieces.
template <typename Element, int kCount, int kLoads = 1>
struct TokenAccess {
  using T = Element;
  using Token = Vec<T, kCount>;
  using Piece = Vec<T, kCount / kLoads>;
  static constexpr int kChannels = kCount;

  static CONV_DEVICE Token load(const char* source) {
    Token token;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Piece piece = Piece::load(source + i * Piece::kBytes);
      copy_bytes<sizeof(Piece)>(&token.words[i * sizeof(Piece) / 4], &piece);
    }
    return token;
  }
};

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

template <typename Token, int kTensors>
struct Chunk {
  Token tokens[kChunkTokens][kTensors];

  // Lets a rolled loop find each token at index 0, and so keep the chunk in registers.
  CONV_DEVICE void drop_first() {
#pragma unroll
    for (int i = 0; i < (kChunkTokens - 1) * kTensors; ++i)
      tokens[i / kTensors][i % kTensors] = tokens[i / kTensors + 1][i % kTensors];
  }
};

// Chunks arrive in shared memory where the card has cp.async, and otherwise in registers. Each
// thread has slots of its own, so there is no barrier.
//
// With kLastTransposed the last tensor is channel-first, and its cursor steps from channel to
// channel. Its tiles must be whole chunks.
template <typename Access, int kTensors, bool kLastTransposed = false>
class TokenPipeline {
 public:
  using Token = typename Access::Token;

  // Only `tokens` are read. Later ones have unspecified values.
  CONV_DEVICE TokenPipeline(const TokenCursor (&cursors)[kTensors], int tokens) {
    continue_with(cursors, tokens);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) fetch(stage);
  }

  // Whether every token has been asked for. Up to kPipelineStages chunks are then still to come.
  CONV_DEVICE bool has_fetched_all() const { return unfetched_ <= 0; }

  // After that, it can go on with another tile's tokens and never drain.
  CONV_DEVICE void continue_with(const TokenCursor (&cursors)[kTensors], int tokens) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) cursors_[i] = cursors[i];
    unfetched_ = tokens;
  }

  // Waits for the oldest chunk, and refills its stage.
  CONV_DEVICE Chunk<Token, kTensors> next() {
    auto chunk = prefetched_;
    if constexpr (kAsync) {
      AsyncCopy::wait<kStages - 1>();
#pragma unroll
      for (int i = 0; i < kChunkTokens * kDirect; ++i) {
        const int token = i / kDirect, tensor = i % kDirect;
        chunk.tokens[token][tensor] = Token::load(slot(stage_, token, tensor));
      }
    }
    if constexpr (kLastTransposed)
      transposed_.read(stage_, [&](int i, Token token) { chunk.tokens[i][kDirect] = token; });
    fetch(stage_);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    return chunk;
  }

 private:
  static constexpr int kDirect = kTensors - kLastTransposed;  // the channel-last tensors
  static constexpr int kPieceBytes = Access::Piece::kBytes;
  static constexpr bool kAsync = AsyncCopy::kAvailable && kPieceBytes >= 4;
  static constexpr int kStages = kAsync ? kPipelineStages : 1;

  static CONV_DEVICE char* slot(int stage, int token, int tensor) {
    alignas(kMaxVecBytes) __shared__ Token slots[kStages][kChunkTokens][kDirect][kThreads];
    return reinterpret_cast<char*>(&slots[stage][token][tensor][threadIdx.x]);
  }

  CONV_DEVICE void fetch(int stage) {
    if (unfetched_ >= kChunkTokens) {
      fetch_tokens(stage, kChunkTokens);
      if constexpr (kLastTransposed) {
        TokenCursor& cursor = cursors_[kDirect];
        transposed_.fetch(stage, cursor.address, cursor.step);
        cursor.address += kChunkTokens * sizeof(typename Access::T);
      }
    } else if (!kLastTransposed && unfetched_ > 0) {
      fetch_tokens(stage, unfetched_);
    }
    if constexpr (kAsync) AsyncCopy::commit_group();
    unfetched_ -= kChunkTokens;
  }

  CONV_DEVICE void fetch_tokens(int stage, int count) {
#pragma unroll
    for (int i = 0; i < kChunkTokens * kDirect; ++i) {
      const int token = i / kDirect, tensor = i % kDirect;
      const char* source = cursors_[tensor].take();
      if (token >= count) continue;
      if constexpr (kAsync) {
#pragma unroll
        for (int byte = 0; byte < Token::kBytes; byte += kPieceBytes)
          AsyncCopy::start<kPieceBytes>(slot(stage, token, tensor) + byte, source + byte);
      } else {
        prefetched_.tokens[token][tensor] = Access::load(source);
      }
    }
  }

  TokenCursor cursors_[kTensors];
  int unfetched_;
  int stage_ = 0;
  Chunk<Token, kTensors> prefetched_ = {};
  struct Nothing {};
  std::conditional_t<kLastTransposed,
                     TransposedSource<typename Access::T, Access::kChannels, kStages>, Nothing>
      transposed_;
};

}  // namespace causal_conv1d::gpu
