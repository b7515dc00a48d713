#include "plan.h"

namespace causal_conv1d::gpu {
namespace {

ColumnAccess window_access(const Windows& windows, int columns, int channels) {
  View every_step = windows.values;
  every_step.batch_stride |= windows.step_stride;  // as aligned as the worse of the two
  return column_access(every_step, columns, channels);
}

// The keys of the instance for the call's own width and layout, if there is one.
std::optional<Keys> vectorized_keys(const Call& call) {
  const Conv& conv = call.conv;
  const Filter& filter = conv.filter;
  const int channels = fast_draft_channels(filter.width);
  const bool is_float_filter = filter.weight.dtype == DType::kFloat32;
  if (filter.width == 1 || conv.channels % channels != 0 ||
      !FilterLayout(filter, filter.dilation).vectorizes ||
      !(is_float_filter || filter.weight.dtype == conv.x.dtype) ||
      !vectorizes_channels(conv.x, channels) || !vectorizes_channels(call.out, channels) ||
      !fits_parts(call, channels))
    return {};
  const ColumnAccess pool = column_access(conv.states.values, filter.history(), channels);
  if (pool == ColumnAccess::kAsMatrix && conv.states.columns != filter.history()) return {};
  const bool needs_trees = call.drafts.parents || call.drafts.windows.is_given;
  for (const bool trees : {needs_trees, true}) {
    const Keys keys(conv.x.dtype, filter.width, pool, is_float_filter, trees, call.fusion());
    if (FastDraft::Compiled::has(keys)) return keys;
  }
  return {};
}

}  // namespace

std::optional<FastDraft> FastDraft::plan(const Call& call, const Card&) {
  const Conv& conv = call.conv;
  const View& pool = conv.states.values;
  const Windows& windows = call.drafts.windows;
  const int history = conv.filter.history();
  if (history >= kLargeStencil || conv.channels > INT32_MAX || pool.dtype != conv.x.dtype ||
      (windows.values && windows.values.dtype != conv.x.dtype))
    return {};
  // A tree reads its tokens again where it branches.
  if (call.drafts.parents && (options_of(call) & kInPlace)) return {};
  // SharedTree's table has an entry for each thread.
  if (call.drafts.parents && DraftFinder(conv, call.drafts).max_length() > kThreads) return {};

  FastDraft launch;
  launch.keys = vectorized_keys(call).value_or(
      Keys(conv.x.dtype, kAnyWidth, ColumnAccess::kByElement, false, true, call.fusion()));
  const int channels = fast_draft_channels(launch.keys[0]);
  launch.set_grid(conv, channels);
  launch.scatters_windows = channels > 1 && window_access(windows, history, channels) !=
                                                column_access(pool, history, channels);
  return launch;
}

std::optional<GeneralDraft> GeneralDraft::plan(const Call& call, const Card&) {
  GeneralDraft launch;
  launch.keys = {call.conv.x.dtype};
  launch.set_grid(call.conv, 1);
  return launch;
}

}  // namespace causal_conv1d::gpu
