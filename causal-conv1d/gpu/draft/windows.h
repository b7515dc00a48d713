// How a thread of the fast kernel writes its channels of the windows. Each WindowKind has a class
// with the same members. The whole block calls `finish`, after the last token.
#pragma once

#include "../common/columns.h"
#include "plan.h"

namespace causal_conv1d::gpu {

struct WindowArgs {
  View view;
  int64_t step_stride;
  bool scatters, overlaps;
  FastDivmod sliding_columns;
};

template <WindowKind kKind, typename T, int kColumns, int kChannels, ColumnAccess kAccess>
struct WindowWriter {
  using State = typename Columns<T, kColumns, kChannels, kAccess>::State;

  CONV_DEVICE WindowWriter(const WindowArgs&, int /*history*/, int64_t /*row*/,
                           uint32_t /*channel*/) {}
  CONV_DEVICE void begin(const State& /*initial*/) {}
  // `state` is the state just after `token`.
  CONV_DEVICE void put(int /*token*/, const State& /*state*/) {}
  // The block has `channels` from `first_channel` on.
  CONV_DEVICE void finish(int /*tokens*/, uint32_t /*first_channel*/, uint32_t /*channels*/) const {
  }
};

template <typename T, int kColumns, int kChannels, ColumnAccess kAccess>
class WindowWriter<WindowKind::kAny, T, kColumns, kChannels, kAccess> {
 public:
  using State = typename Columns<T, kColumns, kChannels, kAccess>::State;

  CONV_DEVICE WindowWriter(const WindowArgs& args, int history, int64_t row, uint32_t channel)
      : args_(args),
        history_(history),
        has_row_(row >= 0),
        window_(args.view, history, has_row_ ? row : 0, channel, args.scatters) {}

  CONV_DEVICE void begin(const State&) {}

  CONV_DEVICE void put(int token, const State& state) {
    if (!has_row_) return;
    if (args_.overlaps && token > 0) {
      // The other columns are those of the window before.
      window_.store_column(state.columns[kColumns - 1], history_ - 1);
    } else {
      window_.store(state);
    }
    window_.advance(args_.step_stride);
  }

  CONV_DEVICE void finish(int, uint32_t, uint32_t) const {}

 private:
  const WindowArgs& args_;
  int history_;
  bool has_row_;
  Columns<T, kColumns, kChannels, kAccess> window_;
};

// A channel's windows share their columns: the history less its oldest value, and then the tokens.
// Stored from registers, each element would be a write of its own, and the kernel five times
// slower. So the block stages its columns in shared memory, and copies them as one run.
template <typename T, int kColumns, int kChannels, ColumnAccess kAccess>
class WindowWriter<WindowKind::kSliding, T, kColumns, kChannels, kAccess> {
 public:
  using State = typename Columns<T, kColumns, kChannels, kAccess>::State;

  CONV_DEVICE WindowWriter(const WindowArgs& args, int, int64_t row, uint32_t)
      : args_(args), row_(row) {
    alignas(kMaxVecBytes)
        __shared__ T staged[kThreads * pitch(kMaxSlidingSteps + kColumns - 1) * kChannels];
    staged_ = opaque_shared(staged);
  }

  CONV_DEVICE void begin(const State& initial) const {
#pragma unroll
    for (int column = 1; column < kColumns; ++column)
      put_column(column - 1, initial.columns[column]);
  }

  CONV_DEVICE void put(int token, const State& state) const {
    put_column(kColumns - 1 + token, state.columns[kColumns - 1]);
  }

  CONV_DEVICE void finish(int tokens, uint32_t first_channel, uint32_t channels) const {
    if (row_ < 0) return;
    __syncthreads();
    T* const target = args_.view.template at<T>(row_, first_channel, 0);
    const uint32_t written = kColumns - 1 + tokens;
    if (written == args_.sliding_columns.value) return copy_vectors(target, channels);
    copy_first_columns(target, channels, written);
  }

 private:
  CONV_DEVICE void copy_vectors(T* target, uint32_t channels) const {
    const FastDivmod& columns = args_.sliding_columns;
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < channels / kChannels * columns.value; i += kThreads) {
      const T* source = staged_ + i * kChannels + columns.quotient(i) * padding();
      Vec<T, kChannels>::load(source).store(target + i * kChannels);
    }
  }

  // For fewer tokens than steps, as in SGLang's adaptive drafts. The stores stay coalesced.
  CONV_DEVICE void copy_first_columns(T* target, uint32_t channels, uint32_t count) const {
    const uint32_t column = threadIdx.x % count, channels_at_once = kThreads / count;
    if (threadIdx.x >= channels_at_once * count) return;
#pragma unroll 4
    for (uint32_t channel = threadIdx.x / count; channel < channels; channel += channels_at_once) {
      const uint32_t i = channel * args_.sliding_columns.value + column;
      Vec<T, 1>::load(staged_ + i + channel / kChannels * padding()).store(target + i);
    }
  }

  // The vectors from one thread's columns to the next's. It is odd, to avoid bank conflicts.
  static CONV_INLINE constexpr uint32_t pitch(uint32_t columns) { return columns | 1; }
  // The elements that this leaves after each thread's columns.
  CONV_DEVICE uint32_t padding() const { return args_.sliding_columns.value % 2 ? 0 : kChannels; }

  CONV_DEVICE void put_column(int column, const Vec<T, kChannels>& values) const {
    const uint32_t columns = args_.sliding_columns.value;
    T* const first = staged_ + threadIdx.x * pitch(columns) * kChannels + column;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values.element(c).store(first + c * columns);
  }

  const WindowArgs& args_;
  int64_t row_;
  T* staged_;
};

}  // namespace causal_conv1d::gpu
