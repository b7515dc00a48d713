// How a call is cut into tasks, and a task into tiles.
//
// A task owns one block of channels over one part of the tokens. It walks them a tile at a time: a
// span of one sequence, small enough to stay in cache as float32. The cuts depend
// on the shapes alone, so sums have the same order for any number of threads.
#pragma once

#include <algorithm>
#include <optional>

#include "../sequence.h"

namespace causal_conv1d::cpu {

inline int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

inline int round_up(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// States and filters with up to this many columns are transposed in registers.
constexpr int kMaxDenseColumns = 4;

struct Plan {
  int group = 1;  // channels in a vector: 1 where vectors run along time
  int block = 1;  // channels in a task, a multiple of `group`
  int span = 1;   // positions in a tile; no less than the history, so one tile reads each state
  int halo = 0;   // room on each side of a tile for the history, in whole vectors
  int64_t blocks = 0;
  int64_t parts = 0;
  int64_t part_size = 0;  // in the units of `start_of`
  int64_t grain = 1;      // the fewest tasks that are worth a thread

  int64_t tasks() const { return blocks * parts; }
};

// The sequences laid end to end, each a unit longer than it is so that an empty one has an owner.
inline int64_t start_of(const Conv& conv, int64_t index) {
  return index + (conv.cu_seqlens ? varlen_begin(conv, index) : index * conv.length);
}

// Vectors follow the strides of `layout`. The sizes were measured on an AMD EPYC (Zen 5) with 48
// KiB of first-level cache.
inline Plan make_plan(const Conv& conv, const View& layout, int lanes, int widest_block,
                      int shortest_part) {
  constexpr int kTileAlongTime = 4096, kTileAcrossChannels = 16384;  // floats
  constexpr int kSpanAlongTime = 2048;
  constexpr int kSpanAcrossChannels = 32;
  constexpr int kEnoughTasks = 256;
  constexpr int kElementsWorthAThread = 16384;

  // Shorter sequences are quicker transposed. The figure for AVX2 was measured on Zen 2.
  const int shortest_along_time = lanes == 8 ? 128 : 48;
  const int64_t mean_length = conv.batch_size * conv.length / std::max<int64_t>(conv.sequences, 1);
  const bool along_time = mean_length >= shortest_along_time &&
                          (layout.time_stride < layout.channel_stride || 2 * conv.channels < lanes);
  const int64_t span = along_time ? std::min<int64_t>(4 * mean_length, kSpanAlongTime)
                                  : int64_t{kSpanAcrossChannels};
  Plan plan;
  plan.group = along_time ? 1 : lanes;
  const int positions_in_vector = lanes / plan.group;
  plan.halo = round_up(std::max(conv.filter.history(), kMaxDenseColumns), positions_in_vector);
  plan.span = std::max(plan.halo, static_cast<int>(std::min(span, conv.length)));
  plan.span = round_up(plan.span, positions_in_vector);
  const int tile = along_time ? kTileAlongTime : kTileAcrossChannels;
  const int most_channels = round_up(std::clamp(tile / plan.span, 1, widest_block), plan.group);
  plan.blocks = divide_up(conv.channels, most_channels);
  plan.block = round_up(static_cast<int>(divide_up(conv.channels, plan.blocks)), plan.group);

  const int64_t total = start_of(conv, sequences_with_padding(conv));
  plan.parts = std::clamp<int64_t>(total / shortest_part, 1, divide_up(kEnoughTasks, plan.blocks));
  plan.part_size = divide_up(total, plan.parts);
  plan.grain = divide_up(kElementsWorthAThread, plan.block * plan.part_size + 1);
  return plan;
}

// `length` positions of sequence `index`, from `begin`, in one block of channels.
struct Span {
  Sequence sequence;
  int64_t index = 0;
  int64_t block = 0;
  int64_t begin = 0;
  int length = 0;

  int64_t column() const { return sequence.begin + begin; }  // of `x`
};

// Visits each span that begins in a task's part, along with the one that its thread will likely
// take next. An empty sequence has one span, of no length.
template <typename Visit>
void for_each_span(const Conv& conv, const Plan& plan, int64_t task, Visit&& visit) {
  const int64_t block = task % plan.blocks, part = task / plan.blocks;
  const int64_t from = part * plan.part_size, to = from + plan.part_size;
  const int64_t count = sequences_with_padding(conv);
  int64_t index = 0;
  for (int64_t past = count; past - index > 1;) {
    const int64_t middle = index + (past - index) / 2;
    (start_of(conv, middle) <= from ? index : past) = middle;
  }
  std::optional<Span> first, waiting;
  for (; index < count && start_of(conv, index) < to; ++index) {
    const Sequence sequence = sequence_at(conv, index);
    const int64_t start = start_of(conv, index);
    const int64_t end = std::min(std::max<int64_t>(sequence.length, 1), to - start);
    int64_t begin = start < from ? divide_up(from - start, plan.span) * plan.span : 0;
    for (; begin < end; begin += plan.span) {
      const int length = static_cast<int>(std::min<int64_t>(plan.span, sequence.length - begin));
      const Span span = {sequence, index, block, begin, length};
      if (waiting) visit(*waiting, span);
      if (!first) first = span;
      waiting = span;
    }
  }
  if (!first) return;
  first->block = std::min(block + 1, plan.blocks - 1);
  visit(*waiting, *first);
}

}  // namespace causal_conv1d::cpu
