// Feeds a thread rows of one or two tensors, a chunk at a time, while later chunks are in flight.
// The bytes in flight, not the arithmetic, decide how near a kernel gets to the speed of memory.
#pragma once

#include "launch.h"
#include "packed.h"

#ifndef FWD_STAGES
#define FWD_STAGES 2
#endif
#ifndef BWD_STAGES
#define BWD_STAGES 2
#endif

namespace causal_conv1d::gpu {

constexpr int kChunkRows = 8;

template <typename T>
struct RowCursor {
  T* row;
  int64_t step;

  CONV_DEVICE T* next() {
    T* current = row;
    row += step;
    return current;
  }
};

template <typename T, int kChannels, int kTensors>
class RowStream {
 public:
  using Row = Packed<T, kChannels>;
  using Cursors = RowCursor<const T>[kTensors];

  // Only `rows` rows are read. Later ones have unspecified values.
  CONV_DEVICE RowStream(const Cursors& cursors, int rows) : rows_left_(rows) {
#pragma unroll
    for (int i = 0; i < kTensors; ++i) cursors_[i] = cursors[i];
#pragma unroll
    for (int stage = 0; stage < (kAsync ? kStages : 1); ++stage) fetch(stage);
  }

  // Hands `consume` the next chunk, as a function of (tensor, row).
  template <typename Consume>
  CONV_DEVICE void next(Consume consume) {
    if constexpr (kAsync) {
      AsyncCopy::wait<kStages - 1>();
#ifdef LATE_FETCH
      consume([&](int tensor, int row) { return Row::load(slot(stage_, tensor, row)); });
      fetch(stage_);
#else
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < kTensors * kChunkRows; ++i)
        chunk.rows[i % kTensors][i / kTensors] =
            Row::load(slot(stage_, i % kTensors, i / kTensors));
      fetch(stage_);
      consume([&](int tensor, int row) { return chunk.rows[tensor][row]; });
#endif
      stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    } else {
      const Chunk chunk = ahead_;
      fetch(0);
      consume([&](int tensor, int row) { return chunk.rows[tensor][row]; });
    }
  }

 private:
  struct Chunk {
    Row rows[kTensors][kChunkRows];
  };

  // Chunks wait in a ring in shared memory where the card can copy there, or else in registers.
  // Each thread has slots of its own, so there is no barrier.
  static constexpr int kStages = kTensors == 1 ? FWD_STAGES : BWD_STAGES;
  static constexpr bool kAsync = AsyncCopy::kAvailable && Row::kBytes >= 4 && kStages > 0;

  static CONV_DEVICE void* slot(int stage, int tensor, int row) {
    alignas(kWidestAccess)
        __shared__ Row ring[kStages > 0 ? kStages : 1][kTensors][kChunkRows][kThreads];
    return &ring[stage][tensor][row][threadIdx.x];
  }

  CONV_DEVICE void fetch(int stage) {
    if (rows_left_ > 0) {
#pragma unroll
      for (int row = 0; row < kChunkRows; ++row) {
#pragma unroll
        for (int tensor = 0; tensor < kTensors; ++tensor) {
          const T* source = cursors_[tensor].next();
          if (row >= rows_left_) continue;
          if constexpr (kAsync) AsyncCopy::start<Row::kBytes>(slot(stage, tensor, row), source);
          if constexpr (!kAsync) ahead_.rows[tensor][row] = Row::load(source);
        }
      }
    }
    if constexpr (kAsync) AsyncCopy::close_group();
    rows_left_ -= kChunkRows;
  }

  Cursors cursors_;
  int rows_left_;
  int stage_ = 0;
  Chunk ahead_ = {};
};

}  // namespace causal_conv1d::gpu
