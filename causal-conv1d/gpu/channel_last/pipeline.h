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

  // Returns the address and goes on to the next token. vendor.h explains kLean.
  template <bool kLean = false>
  CONV_DEVICE char* take() {
    char* taken = address;
    address = advanced<kLean>(address, step);
    return taken;
  }

  CONV_DEVICE TokenCursor moved(int tokens) const {
    return {address + int64_t{step} * tokens, step};
  }
  // Runs backward from the token before this one.
  CONV_DEVICE TokenCursor before() const { return {address - step, -step}; }
};

// One position of each of a pipeline's streams.
template <typename Token, int kStreams>
struct Streams {
  Token of[kStreams];
};

template <typename Token, int kStreams>
struct Chunk {
  Streams<Token, kStreams> tokens[kChunkTokens];

  CONV_DEVICE const Streams<Token, kStreams>& operator[](int i) const { return tokens[i]; }

  // Lets a rolled loop find each token at index 0, and so keep the chunk in registers.
  CONV_DEVICE void drop_first(int count = 1) {
#pragma unroll
    for (int i = count; i < kChunkTokens; ++i) tokens[i - count] = tokens[i];
  }
};

// The same, left in a thread's slots of shared memory.
template <typename Token, int kStreams>
struct SharedChunk {
  const Token* first;

  CONV_DEVICE Streams<Token, kStreams> operator[](int i) const {
    Streams<Token, kStreams> tokens;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream)
      tokens.of[stream] = Token::load(first + (i * kStreams + stream) * kThreads);
    return tokens;
  }

  CONV_DEVICE void drop_first(int count) { first += count * kStreams * kThreads; }
};

enum class Feed {
  kPlain,
  kInPlace,  // `with_next` leaves a chunk in its stage, and refills that afterwards
  // The last tensor is channel-first, and its cursor steps from channel to channel. Its tiles must
  // be whole chunks.
  kLastTransposed,
};

// Chunks arrive in shared memory where the card has cp.async, and otherwise in registers. Each
// thread has slots of its own, so there is no barrier.
//
// The first tensor has kSlices, `slice_bytes` apart, and a chunk holds a stream for each.
template <typename T, int kChannels, int kTensors, int kSlices, Feed kFeed = Feed::kPlain>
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
    for (int i = 0; i < kStages; ++i) refill();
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
        chunk.tokens[token].of[stream] = Token::load(slot(token, stream));
      }
    }
    if constexpr (kLastTransposed)
      transposed_.read(stage(), [&](int i, Token token) { chunk.tokens[i].of[kDirect] = token; });
    refill();
    return chunk;
  }

  // Calls `body(chunk)` with the oldest chunk.
  template <typename Body>
  CONV_FLATTEN CONV_DEVICE void with_next(Body body) {
    if constexpr (kAsync && kFeed == Feed::kInPlace) {
      AsyncCopy::wait<kStages - 1>();
      body(SharedChunk<Token, kStreams>{slot(0, 0)});
      refill();
    } else {
      body(next());
    }
  }

 private:
  static constexpr bool kLastTransposed = kFeed == Feed::kLastTransposed;
  static constexpr int kDirect = kStreams - kLastTransposed;  // the channel-last streams
  static constexpr bool kAsync = AsyncCopy::kAvailable && Token::kBytes >= 4;
  static constexpr int kStages = kAsync ? kPipelineStages : 1;

  static constexpr int kStageSlots = kChunkTokens * kDirect * kThreads;
  static_assert(kStages <= 2);

  CONV_DEVICE int stage() const { return kStages > 1 && first_slot_ >= kStageSlots; }

  CONV_DEVICE Token* slot(int token, int stream) const {
    alignas(kMaxVecBytes) __shared__ Token slots[kStages * kStageSlots];
    return &slots[first_slot_] + (token * kDirect + stream) * kThreads;
  }

  // Fetches a chunk into the current stage, and moves on to the other.
  CONV_DEVICE void refill() {
    if (unfetched_ >= kChunkTokens) {
      fetch_tokens(kChunkTokens);
      if constexpr (kLastTransposed) {
        TokenCursor& cursor = cursors_[kTensors - 1];
        transposed_.fetch(stage(), cursor.address, cursor.step);
        cursor.address += kChunkTokens * sizeof(T);
      }
    } else if (!kLastTransposed && unfetched_ > 0) {
      fetch_tokens(unfetched_);
    }
    if constexpr (kAsync) AsyncCopy::commit_group();
    unfetched_ -= kChunkTokens;
    first_slot_ ^= (kStages - 1) * kStageSlots;
  }

  CONV_DEVICE void fetch_tokens(int count) {
    const char* source = nullptr;
#pragma unroll
    for (int i = 0; i < kChunkTokens * kDirect; ++i) {
      const int token = i / kDirect, stream = i % kDirect;
      const bool is_later_slice = stream > 0 && stream < kSlices;
      source =
          is_later_slice ? source + slice_bytes_ : cursors_[max(stream - kSlices + 1, 0)].take();
      if (token >= count) continue;
      if constexpr (kAsync) AsyncCopy::start<Token::kBytes>(slot(token, stream), source);
      if constexpr (!kAsync) prefetched_.tokens[token].of[stream] = Token::load(source);
    }
  }

  TokenCursor cursors_[kTensors];
  const int64_t& slice_bytes_;
  int unfetched_;
  uint32_t first_slot_ = threadIdx.x;  // this thread's, in the current stage
  Chunk<Token, kStreams> prefetched_ = {};
  struct Nothing {};
  std::conditional_t<kLastTransposed, TransposedSource<T, kChannels, kStages>, Nothing> transposed_;
};

}  // namespace causal_conv1d::gpu
