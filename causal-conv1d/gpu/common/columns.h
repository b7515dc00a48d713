// A short state held in registers, which moves to and from a slot or a window in wide accesses.
#pragma once

#include "vec.h"

namespace causal_conv1d::gpu {

// A few channels' columns, oldest first. They keep the pool's own type, and so their bits.
template <typename T, int kColumns, int kChannels, Pool kPool>
struct RegisterState {
  using Column = Vec<T, kChannels>;
  using Whole = Vec<T, kColumns * kChannels>;  // as a channel-first pool holds it

  Column columns[kColumns];

  // The first of a thread's elements in a slot.
  static CONV_DEVICE uint64_t offset_of(uint32_t channel) {
    return uint64_t{channel} * (kPool == Pool::kChannelLast ? 1 : kColumns);
  }

  RegisterState() = default;

  // Only a channel-last pool needs `column_stride`.
  CONV_DEVICE RegisterState(const T* source, int64_t column_stride) {
    if constexpr (kPool == Pool::kChannelLast) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) columns[j] = Column::load(source + j * column_stride);
    } else {
      unpack(Whole::load(source));
    }
  }

  CONV_DEVICE void unpack(const Whole& whole) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      Vec<T, 1> elements[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) elements[c] = whole.element(c * kColumns + j);
      columns[j] = Column::join(elements);
    }
  }

  CONV_DEVICE void store(T* target, int64_t column_stride) const {
    if constexpr (kPool == Pool::kChannelLast) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) columns[j].store(target + j * column_stride);
    } else {
      Vec<T, 1> elements[kColumns * kChannels];
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        elements[i] = columns[i % kColumns].element(i / kColumns);
      Whole::join(elements).store(target);
    }
  }

  // Moves the first `count` columns to the end. That puts a ring in order, or back.
  CONV_DEVICE void rotate(int count) {
#pragma unroll 1
    for (; count > 0; --count) push(Column(columns[0]));
  }

  // Drops the oldest column. The token has the pool's type, or is widened to a float32 pool's.
  template <typename Token>
  CONV_DEVICE void push(const Token& token) {
#pragma unroll
    for (int j = 1; j < kColumns; ++j) columns[j - 1] = columns[j];
    if constexpr (std::is_same_v<Token, Column>) {
      columns[kColumns - 1] = token;
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        columns[kColumns - 1].words[c] = __float_as_uint(token[c]);
    }
  }
};

// A thread's channels of one slot or window. A history shorter than kColumns fills the last columns
// of a State.
template <typename T, int kColumns, int kChannels, ColumnAccess kAccess>
class Columns {
 public:
  using State = RegisterState<T, kColumns, kChannels, Pool::kChannelFirst>;
  using Column = typename State::Column;
  using Loaded =
      std::conditional_t<kAccess == ColumnAccess::kAsMatrix, typename State::Whole, State>;

  // With `scatters`, stores go element by element, and `load` must not be called.
  CONV_DEVICE Columns(const View& view, int history, int64_t row, uint32_t channel,
                      bool scatters = false)
      : view_(view), history_(history), scatters_(scatters), first_(view.at<T>(row, channel, 0)) {}

  // Issues the loads. Their first use, in `unpack`, stalls on them. With kAsMatrix a slot holds
  // only the history, so `first_column` is 0.
  CONV_DEVICE Loaded load(uint32_t first_column) const {
    Loaded loaded = {};
    if constexpr (kAccess == ColumnAccess::kAsMatrix) {
      loaded = Loaded::load(first_);
    } else {
      for_each_column(first_ + first_column * view_.time_stride, [&](int held, const T* source) {
        loaded.columns[held] = Column::load(source);
      });
    }
    return loaded;
  }

  static CONV_DEVICE State unpack(const Loaded& loaded) {
    State state;
    if constexpr (kAccess == ColumnAccess::kAsMatrix) state.unpack(loaded);
    if constexpr (kAccess != ColumnAccess::kAsMatrix) state = loaded;
    return state;
  }

  // Writes the state to the first `history` columns.
  CONV_DEVICE void store(const State& state) const {
    if constexpr (kAccess == ColumnAccess::kAsMatrix) {
      if (!scatters_) return state.store(first_, 0);
    }
    for_each_column(first_, [&](int held, T* target) { put(state.columns[held], target); });
  }

  CONV_DEVICE void store_column(const Column& values, int column) const {
    put(values, first_ + column * view_.time_stride);
  }

  CONV_DEVICE int history() const { return history_; }
  CONV_DEVICE void advance(int64_t elements) { first_ += elements; }
  CONV_DEVICE void advance_columns(int count) { advance(count * view_.time_stride); }

 private:
  template <typename Visit>
  CONV_DEVICE void for_each_column(T* column, Visit visit) const {
#pragma unroll
    for (int held = 0; held < kColumns; ++held) {
      if (held < kColumns - history_) continue;
      visit(held, column);
      column += view_.time_stride;
    }
  }

  CONV_DEVICE void put(const Column& values, T* target) const {
    if (kAccess == ColumnAccess::kByColumn && !scatters_) return values.store(target);
    values.scatter(target, view_.channel_stride);
  }

  static_assert(kAccess != ColumnAccess::kByElement || kChannels == 1);

  const View& view_;
  int history_;
  bool scatters_;
  T* first_;
};

}  // namespace causal_conv1d::gpu
