// How a thread of the fast kernel writes its channels of the windows.
#pragma once

#include "../common/columns.h"

namespace causal_conv1d::gpu {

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
