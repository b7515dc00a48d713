#include "plan.h"

namespace causal_conv1d::gpu {
namespace {

// A thread's accesses also move by multiples of `step_stride`.
ColumnAccess column_access(const View& view, int64_t step_stride, bool can_be_matrix, int columns,
                           int channels) {
  if (vectorizes_channels(view, channels) && step_stride % channels == 0)
    return ColumnAccess::kByColumn;
  const int size = size_of(view.dtype), alignment = access_bytes(columns * channels * size);
  const bool is_matrix = can_be_matrix && has_contiguous_channels(view, columns) &&
                         is_aligned(view.data, alignment) &&
                         (view.batch_stride | step_stride) * size % alignment == 0;
  return is_matrix ? ColumnAccess::kAsMatrix : ColumnAccess::kByElement;
}

template <typename Kernel>
Kernel with_grid(const Conv& conv, int channels) {
  Kernel launch = {};
  launch.blocks_per_sequence = FastDivmod(ceil_div(conv.channels, channels * kThreads));
  launch.blocks = sequences_with_padding(conv) * launch.blocks_per_sequence.value;
  launch.handles_states = true;
  return launch;
}

}  // namespace

std::optional<FastDraft> FastDraft::plan(const Call& call, const Device&, const Tuning&) {
  const Conv& conv = call.conv;
  const View& pool = conv.states.values;
  const Windows& windows = call.drafts.windows;
  const int history = conv.filter.history();
  if (history >= kWideWindow || conv.channels > INT32_MAX || pool.dtype != conv.x.dtype ||
      (windows.values && windows.values.dtype != conv.x.dtype))
    return {};
  // A tree reads its tokens again where it branches.
  if (call.drafts.parents && (options_of(call) & kInPlace)) return {};

  const Fusion fusion = call.fused.fusion;
  int taps = window_for(history + 1), channels = taps == kNarrowWindow ? 4 : 2;
  if (!Compiled::has(Keys(conv.x.dtype, taps, channels, fusion)) || conv.channels % channels != 0 ||
      !vectorizes_channels(conv.x, channels) || !vectorizes_channels(call.out, channels) ||
      !fits_parts(call, channels))
    taps = kWideWindow, channels = 1;

  FastDraft launch = with_grid<FastDraft>(conv, channels);
  launch.keys = {conv.x.dtype, taps, channels, fusion};
  const bool fills_window = history == taps - 1;
  launch.pool_access =
      column_access(pool, 0, fills_window && conv.states.columns == history, history, channels);
  launch.window_access =
      column_access(windows.values, windows.step_stride,
                    fills_window && !windows_overlap(windows, history), history, channels);
  return launch;
}

std::optional<GeneralDraft> GeneralDraft::plan(const Call& call, const Device&, const Tuning&) {
  GeneralDraft launch = with_grid<GeneralDraft>(call.conv, 1);
  launch.keys = Keys(call.conv.x.dtype);
  return launch;
}

}  // namespace causal_conv1d::gpu
