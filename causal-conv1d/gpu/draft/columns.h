// Moves a thread's latest inputs between its registers and a slot or a window.
#pragma once

#include "../decode/register_state.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// A thread's channels of one slot or window. A history of under kColumns is the last of a State's.
template <typename T, int kColumns, int kChannels>
class Columns {
 public:
  using State = RegisterState<T, kColumns, kChannels, Pool::kChannelFirst>;
  using Column = typename State::Column;

  CONV_DEVICE Columns(const View& view, ColumnAccess access, int history, int64_t row,
                      uint32_t channel)
      : view_(view), access_(access), history_(history), first_(view.at<T>(row, channel, 0)) {}

  CONV_DEVICE State load(int64_t first_column) const {
    if constexpr (kChannels > 1) {
      if (access_ == ColumnAccess::kAsMatrix) return State(first_, 0);
    }
    State state = {};
    for_each_column([&](int held, int column) {
      const T* source = first_ + (first_column + column) * view_.time_stride;
      state.columns[held] =
          is_by_column() ? Column::load(source) : Column::gather(source, view_.channel_stride);
    });
    return state;
  }

  // Writes the first columns.
  CONV_DEVICE void store(const State& state) const {
    if constexpr (kChannels > 1) {
      if (access_ == ColumnAccess::kAsMatrix) return state.store(first_, 0);
    }
    for_each_column([&](int held, int column) { store_column(state.columns[held], column); });
  }

  // Writes the newest input alone, `steps` columns past the last that `store` writes.
  CONV_DEVICE void append(const State& state, int steps) const {
    store_column(state.columns[kColumns - 1], history_ - 1 + steps);
  }

  CONV_DEVICE void advance(int64_t elements) { first_ += elements; }

 private:
  CONV_DEVICE bool is_by_column() const {
    return kChannels == 1 || access_ == ColumnAccess::kByColumn;
  }

  template <typename Visit>
  CONV_DEVICE void for_each_column(Visit visit) const {
#pragma unroll
    for (int held = 0; held < kColumns; ++held) {
      if (held >= kColumns - history_) visit(held, held - (kColumns - history_));
    }
  }

  CONV_DEVICE void store_column(const Column& values, int column) const {
    T* target = first_ + column * view_.time_stride;
    is_by_column() ? values.store(target) : values.scatter(target, view_.channel_stride);
  }

  const View& view_;
  ColumnAccess access_;
  int history_;
  T* first_;
};

}  // namespace causal_conv1d::gpu
