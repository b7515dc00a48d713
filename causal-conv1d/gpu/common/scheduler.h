// All sequences laid end to end and cut into equal ranges, so that work is shared evenly whatever
// their number and lengths, and with no need for the host to read `cu_seqlens`.
#pragma once

#include "../../sequence.h"
#include "launch.h"

namespace causal_conv1d::gpu {

// The last index below `count` whose start is at most `place`, or 0.
template <typename Index, typename Start>
CONV_DEVICE Index last_start_before(Index place, Index count, Start start) {
  Index low = 0, high = count;
  while (high - low > 1) {
    const Index middle = low + ((high - low) >> 1);
    (start(middle) <= place ? low : high) = middle;
  }
  return low;
}

struct TileScheduler {
  int lead = 0;  // positions before each sequence that are work too
  int gap = 0;   // columns added to each sequence: its lead, and what it costs to begin one
  int range_size = 0;

  int64_t columns(const Conv& conv) const {
    return conv.batch_size * conv.length + sequences_with_padding(conv) * gap;
  }

  // Cuts ranges of up to `most_tiles` whole tiles, and of fewer where the blocks would not
  // otherwise fill the card twice. Call it once the gap is set.
  void cut(const Conv& conv, const ChannelBlocks& blocks, int tile_columns, int most_tiles,
           int resident_blocks) {
    const int64_t tiles = ceil_div(columns(conv), tile_columns) * blocks.across.value;
    range_size = tile_columns * static_cast<int>(std::clamp<int64_t>(tiles / (2 * resident_blocks),
                                                                     1, most_tiles));
  }

  int64_t ranges(const Conv& conv) const { return ceil_div(columns(conv), range_size); }

  // Calls `visit(sequence, first, count)` with the positions of each sequence that lie in a strip.
  // With kEmptyToo, that includes each empty sequence that begins there.
  template <bool kEmptyToo = false, typename Visit>
  CONV_DEVICE void for_each_segment(const Conv& conv, uint32_t strip, Visit visit) const {
    const int64_t low = int64_t{strip} * range_size, count = sequences_with_padding(conv);
    int64_t index, first;  // `first` counts from the start of sequence `index`
    if (conv.cu_seqlens) {
      const auto start = [&](int64_t i) { return varlen_begin(conv, i) + i * gap; };
      index = last_start_before(low, count, start);
      first = low - start(index) - lead;
    } else {
      index = low / (conv.length + gap);
      first = low - index * (conv.length + gap) - lead;
    }
    // Offsets that are out of order leave `first` anywhere.
    if (first < -lead) first = -lead;
    for (int left = range_size; index < count; ++index, first = -lead) {
      const Sequence sequence = sequence_at(conv, index);
      const int64_t rest = sequence.length - first;
      // A strip that starts in the gap has a negative count of columns, and spends that much less.
      const int columns = rest < left ? static_cast<int>(rest > -gap ? rest : -gap) : left;
      if (columns > 0 || (kEmptyToo && first == 0)) visit(sequence, first, columns);
      left -= columns + gap - lead;
      if (left <= 0) break;
    }
  }

  // The same, with at most `columns` positions at a time. A copy of that would cost a register.
  template <typename Visit>
  CONV_DEVICE void for_each_tile(const Conv& conv, uint32_t strip, const int& columns,
                                 Visit visit) const {
    for_each_segment(conv, strip, [&](const Sequence& sequence, int64_t first, int count) {
      for (int done = 0; done < count; done += columns)
        visit(sequence, first + done, min(count - done, columns));
    });
  }
};

}  // namespace causal_conv1d::gpu
