// Feeds a thread rows of one or two tensors, a chunk at a time, while later chunks are in flight.
#pragma once

#include "../common/launch.h"
#include "../common/vec.h"

namespace causal_conv1d::gpu {

constexpr int kChunkTokens = 8;
constexpr int kMostChunksAhead = 2;  // more were no faster (H200)

// A thread's share of a row: kChannels of T, which it loads in kPieces aligned accesses.
template <typename Element, int kCount, int kAccesses = 1>
struct TokenAccess {
  using T = Element;
  using Token = Vec<T, kCount>;
  using Piece = Vec<T, kCount / kAccesses>;
  static constexpr int kChannels = kCount, kPieces = kAccesses;

  static CONV_DEVICE Token load(const char* source) {
    Token row;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Piece piece = Piece::load(source + i * Piece::kBytes);
      memcpy(&row.words[i * sizeof(Piece) / 4], &piece, sizeof(Piece));
    }
    return row;
  }
};

// Each row's address is the last one's plus a step. Left to itself, nvcc would multiply each out.
struct TokenCursor {
  char* row;
  int step;  // bytes

  template <typename T>
  static CONV_DEVICE TokenCursor at(const View& view, int64_t row, int64_t channel, int64_t time,
                                    int dilation) {
    return {reinterpret_cast<char*>(view.at<T>(row, channel, time)),
            static_cast<int>(view.time_stride) * dilation * static_cast<int>(sizeof(T))};
  }

  // Returns the row and goes on to the next.
  CONV_DEVICE char* take() {
    char* taken = row;
    row = opaque(row + step);
    return taken;
  }

  CONV_DEVICE TokenCursor moved(int rows) const { return {row + int64_t{step} * rows, step}; }
  CONV_DEVICE TokenCursor before() const { return {row - step, -step}; }
};

template <typename Token, int kTensors>
struct Chunk {
  Token rows[kChunkTokens][kTensors];

  // Lets a loop that isn't unrolled find each row at index 0, and so keep the chunk in registers.
  CONV_DEVICE void drop_first() {
#pragma unroll
    for (int i = 0; i < (kChunkTokens - 1) * kTensors; ++i)
      rows[i / kTensors][i % kTensors] = rows[i / kTensors + 1][i % kTensors];
  }
};

template <typename Access, int kTensors>
class TokenPipeline {
 public:
  using Token = typename Access::Token;

  // Only `rows` rows are read. Later ones have unspecified values.
  CONV_DEVICE TokenPipeline(const TokenCursor (&cursors)[kTensors], int rows) {
    turn_to(cursors, rows);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) fetch(stage);
  }

  // Whether every row has been asked for. Up to kMostChunksAhead chunks are then still to come.
  CONV_DEVICE bool is_spent() const { return rows_left_ <= 0; }

  // Lets a spent stream go on with other rows, from the next chunk that it asks for.
  CONV_DEVICE void turn_to(const TokenCursor (&cursors)[kTensors], int rows) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) cursors_[i] = cursors[i];
    rows_left_ = rows;
  }

  CONV_DEVICE Chunk<Token, kTensors> next() {
    auto chunk = ahead_;
    if constexpr (kAsync) {
      AsyncCopy::wait<kStages - 1>();
#pragma unroll
      for (int i = 0; i < kChunkTokens * kTensors; ++i) {
        chunk.rows[i / kTensors][i % kTensors] =
            Token::load(slot(stage_, i / kTensors, i % kTensors));
      }
    }
    fetch(stage_);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    return chunk;
  }

 private:
  static constexpr int kPieceBytes = Access::Piece::kBytes;
  // Chunks arrive in shared memory where the card can copy there, or else in registers. Each
  // thread has slots of its own, so there is no barrier.
  static constexpr bool kAsync = AsyncCopy::kAvailable && kPieceBytes >= 4;
  static constexpr int kStages = kAsync ? kMostChunksAhead : 1;

  static CONV_DEVICE char* slot(int stage, int row, int tensor) {
    alignas(kWidestAccess) __shared__ Token ring[kStages][kChunkTokens][kTensors][kThreads];
    return reinterpret_cast<char*>(&ring[stage][row][tensor][threadIdx.x]);
  }

  CONV_DEVICE void fetch_rows(int stage, int count) {
#pragma unroll
    for (int i = 0; i < kChunkTokens * kTensors; ++i) {
      const int row = i / kTensors, tensor = i % kTensors;
      const char* source = cursors_[tensor].take();
      if (row >= count) continue;
      if constexpr (kAsync) {
#pragma unroll
        for (int byte = 0; byte < Token::kBytes; byte += kPieceBytes) {
          AsyncCopy::start<kPieceBytes>(slot(stage, row, tensor) + byte, source + byte);
        }
      } else {
        ahead_.rows[row][tensor] = Access::load(source);
      }
    }
  }

  CONV_DEVICE void fetch(int stage) {
    if (rows_left_ >= kChunkTokens) {
      fetch_rows(stage, kChunkTokens);
    } else if (rows_left_ > 0) {
      fetch_rows(stage, rows_left_);
    }
    if constexpr (kAsync) AsyncCopy::close_group();
    rows_left_ -= kChunkTokens;
  }

  TokenCursor cursors_[kTensors];
  int rows_left_;
  int stage_ = 0;
  Chunk<Token, kTensors> ahead_ = {};
};

}  // namespace causal_conv1d::gpu
