// All sequences laid end to end and cut into equal strips, so that work is shared evenly whatever
// their number and lengths, and with no need for the host to read `cu_seqlens`.
#pragma once

#include "../sequence.h"
#include "launch.h"

namespace causal_conv1d::gpu {

// The last index in [low, high) whose start is at most `place`, or `low`.
template <typename Start>
CONV_DEVICE int64_t last_start_before(int64_t place, int64_t low, int64_t high, Start start) {
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (start(middle) <= place ? low : high) = middle;
  }
  return low;
}

struct Timeline {
  int lead = 0;  // positions before each sequence that are work too
  int gap = 0;   // columns added to each sequence: its lead, and what it costs to begin one
  int strip_columns = 0;

  int64_t columns(const Conv& conv) const {
    return conv.rows * conv.length + sequences_with_padding(conv) * gap;
  }

  int64_t strips(const Conv& conv) const { return ceil_div(columns(conv), strip_columns); }

  // Calls `visit(sequence, first, end)` with the positions of each sequence that lie in a strip.
  template <typename Visit>
  CONV_DEVICE void for_each_piece(const Conv& conv, int64_t strip, Visit visit) const {
    const int64_t low = strip * strip_columns, high = low + strip_columns;
    const int64_t count = sequences_with_padding(conv);
    int64_t index = !conv.cu_seqlens ? low / (conv.length + gap)
                                     : last_start_before(low, 0, count, [&](int64_t i) {
                                         return ragged_begin(conv, i) + i * gap;
                                       });
    for (; index < count; ++index) {
      const Sequence sequence = sequence_at(conv, index);
      const int64_t origin = sequence.row * conv.length + sequence.begin + index * gap + lead;
      const int64_t first = low - origin > -lead ? low - origin : -lead;
      const int64_t end = high - origin < sequence.length ? high - origin : sequence.length;
      if (first < end) visit(sequence, first, end);
      if (origin + sequence.length >= high) break;
    }
  }
};

}  // namespace causal_conv1d::gpu
