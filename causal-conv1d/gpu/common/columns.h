// Moves a thread's latest inputs between its registers and a slot or a window.
#pragma once

#include "register_state.h"

namespace causal_conv1d::gpu {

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
