// How rows of a few tokens are cut into patches, and where those lie in shared memory. A patch is
// kThreads neighbouring channels of a few whole rows of one tensor.
#pragma once

#include "launch.h"
#include "packed.h"

namespace causal_conv1d::gpu {

// For all of a block's patches. Seven such blocks fit a compute unit of an H100.
constexpr int kPatchBytes = 31 * 1024;

// How many columns of kThreads elements those bytes hold.
constexpr int patch_capacity(int element_bytes) { return kPatchBytes / kThreads / element_bytes; }

// One tensor's patch. In shared memory its lines are dense where the tensor's are, and otherwise
// its channels are neighbours.
struct Patch {
  View view;
  int columns;  // none where the tensor is absent
  int start;    // in a row of shared memory
  int channel_step, column_step;
  int run_bits;  // the low bits of a place in such a row follow `view.channel_stride`
  bool is_wide;  // it moves in the widest accesses, and otherwise by elements
  Divisor accesses_per_row;

  Patch(const Conv& conv, const View& tensor, int64_t count, int start)
      : view(tensor), columns(tensor ? static_cast<int>(count) : 0), start(start) {
    constexpr int kAllBits = 31;
    const bool is_dense = has_dense_lines(view, columns);
    channel_step = is_dense ? std::max(columns, 1) : 1;
    column_step = is_dense ? 1 : kThreads;
    run_bits = is_dense ? kAllBits : kThreadBits;
    // Dense lines are copied as one column of that many more channels.
    if (is_dense) view.channel_stride = 1, view.time_stride = 0;
    const int span = kWidestAccess / size_of(conv.x.dtype);
    is_wide = packs_channels(view, span) && conv.channels * channel_step % span == 0;
    accesses_per_row = Divisor(std::max(columns, 1) * kThreads / (is_wide ? span : 1));
  }

  int end() const { return start + columns * kThreads; }
};

struct PatchPlan {
  int64_t rows, channels;
  int row_size;  // in shared memory, where the same row of each tensor lies together
  int rows_each;
  Divisor across;

  PatchPlan(const Conv& conv, int row_size, int64_t fewest_rows, int resident_blocks)
      : rows(conv.batch_size),
        channels(conv.channels),
        row_size(row_size),
        across(ceil_div(channels, kThreads)) {
    const int most = patch_capacity(size_of(conv.x.dtype)) * kThreads / row_size;
    // A few waves of blocks keep the last one brief, if each thread has tokens enough to pay for
    // its filter. A small input gets one wave (H200).
    constexpr int kWaves = 4, kFewestTokens = 32;
    const int64_t one_wave = ceil_div(rows * across.value, resident_blocks);
    const int64_t fewest =
        std::min<int64_t>(one_wave, ceil_div(kFewestTokens, static_cast<int>(conv.length)));
    rows_each = static_cast<int>(
        std::min<int64_t>(std::max<int64_t>({one_wave / kWaves, fewest, fewest_rows}), most));
  }

  int64_t patches_down() const { return ceil_div(rows, rows_each); }
};

}  // namespace causal_conv1d::gpu
