// How a thread of the fast kernel writes its channels of a slot, and of the windows.
#pragma once

#include "../common/columns.h"

namespace causal_conv1d::gpu {

// The slot gets the history and then the tokens, from `first_column` on. Columns are written as
// they come, except with kAsMatrix, where `finish` writes them all at once.
template <typename T, int kColumns, int kChannels, ColumnAccess kAccess>
class SlotWriter {
 public:
  using Slot = Columns<T, kColumns, kChannels, kAccess>;

  CONV_DEVICE SlotWriter(const Slot& slot, const typename Slot::State& initial, int first_column)
      : slot_(slot), latest_(initial), next_column_(first_column - (kColumns - slot.history())) {
    if constexpr (!kIsMatrix) {
      slot_.advance_columns(next_column_);
#pragma unroll
      for (int held = 0; held < kColumns; ++held)
        put(initial.columns[held], held >= kColumns - slot.history());
    }
  }

  CONV_DEVICE void put(const typename Slot::Column& input, bool stores) {
    if constexpr (kIsMatrix) {
      if (stores) latest_.push(input);
    } else {
      if (next_column_++ >= 0 && stores) slot_.store_column(input, 0);
      slot_.advance_columns(1);
    }
  }

  CONV_DEVICE void finish() const {
    if constexpr (kIsMatrix) slot_.store(latest_);
  }

 private:
  static constexpr bool kIsMatrix = kAccess == ColumnAccess::kAsMatrix;

  Slot slot_;
  typename Slot::State latest_;
  int next_column_;
};

struct WindowArgs {
  View view;
  int64_t step_stride;
  bool scatters, overlaps;
};

template <typename T, int kColumns, int kChannels, ColumnAccess kAccess>
class WindowWriter {
 public:
  using Window = Columns<T, kColumns, kChannels, kAccess>;

  CONV_DEVICE WindowWriter(const WindowArgs& args, int history, int64_t row, uint32_t channel)
      : args_(args),
        has_row_(row >= 0),
        window_(args.view, history, has_row_ ? row : 0, channel, args.scatters) {}

  // `state` is the state just after `token`.
  CONV_DEVICE void put(int token, const typename Window::State& state) {
    if (!has_row_) return;
    if (args_.overlaps && token > 0) {
      // The other columns are those of the window before.
      window_.store_column(state.columns[kColumns - 1], window_.history() - 1);
    } else {
      window_.store(state);
    }
    window_.advance(args_.step_stride);
  }

 private:
  const WindowArgs& args_;
  bool has_row_;
  Window window_;
};

}  // namespace causal_conv1d::gpu
