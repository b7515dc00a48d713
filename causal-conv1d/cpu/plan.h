// How a call is cut into tasks, and a task into tiles.
//
// A task owns one block of channels over one split of the tokens. It computes them a tile at a
// time: consecutive tokens of one sequence, few enough to stay in cache as float32. The cuts depend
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
constexpr int kMaxTransposedColumns = 4;

struct Plan {
  int group_channels = 1;  // 1 where vectors run along time, else a vector's lanes
  int block_channels = 1;  // a multiple of `group_channels`
  int tile_tokens = 1;     // at least the history, so only a sequence's first tile reads its state
  int halo = 0;  // tokens of room on each side of a tile for the history, in whole vectors
  int64_t blocks = 0;
  int64_t splits = 0;
  int64_t split_size = 0;  // in the units of `start_of`
  int64_t grain = 1;       // the fewest tasks that are worth a thread

  int64_t tasks() const { return blocks * splits; }
};

// Where a sequence starts if all are laid end to end. Each counts one token more than it has, so
// that an empty one also falls in a split, which writes its state.
inline int64_t start_of(const Conv& conv, int64_t index) {
  return index + (conv.cu_seqlens ? varlen_begin(conv, index) : index * conv.length);
}

// `layout`'s strides decide which way vectors run. The sizes were measured on an AMD EPYC (Zen 5)
// with 48 KiB of L1 cache.
inline Plan make_plan(const Conv& conv, const View& layout, int lanes, int widest_block,
                      int shortest_split) {
  constexpr int kFloatsAlongTime = 4096, kFloatsAcrossChannels = 16384;  // in a tile
  constexpr int kTokensAlongTime = 2048;
  constexpr int kTokensAcrossChannels = 32;
  constexpr int kEnoughTasks = 256;
  constexpr int kElementsWorthAThread = 16384;

  // Shorter sequences are quicker with vectors across channels, even if that takes a transpose. The
  // figure for AVX2 was measured on Zen 2.
  const int shortest_along_time = lanes == 8 ? 128 : 48;
  const int64_t mean_length = conv.batch_size * conv.length / std::max<int64_t>(conv.sequences, 1);
  const bool along_time = mean_length >= shortest_along_time &&
                          (layout.time_stride < layout.channel_stride || 2 * conv.channels < lanes);
  const int64_t tokens = along_time ? std::min<int64_t>(4 * mean_length, kTokensAlongTime)
                                    : int64_t{kTokensAcrossChannels};
  Plan plan;
  plan.group_channels = along_time ? 1 : lanes;
  const int tokens_in_vector = lanes / plan.group_channels;
  plan.halo = round_up(std::max(conv.filter.history(), kMaxTransposedColumns), tokens_in_vector);
  plan.tile_tokens = std::max(plan.halo, static_cast<int>(std::min(tokens, conv.length)));
  plan.tile_tokens = round_up(plan.tile_tokens, tokens_in_vector);
  const int tile_floats = along_time ? kFloatsAlongTime : kFloatsAcrossChannels;
  const int most_channels =
      round_up(std::clamp(tile_floats / plan.tile_tokens, 1, widest_block), plan.group_channels);
  plan.blocks = divide_up(conv.channels, most_channels);
  plan.block_channels =
      round_up(static_cast<int>(divide_up(conv.channels, plan.blocks)), plan.group_channels);

  const int64_t total = start_of(conv, sequences_with_padding(conv));
  plan.splits =
      std::clamp<int64_t>(total / shortest_split, 1, divide_up(kEnoughTasks, plan.blocks));
  plan.split_size = divide_up(total, plan.splits);
  plan.grain = divide_up(kElementsWorthAThread, plan.block_channels * plan.split_size + 1);
  return plan;
}

// `length` tokens of sequence `index`, from its token `begin`, in one block of channels.
struct Tile {
  Sequence sequence;
  int64_t index = 0;
  int64_t block = 0;
  int64_t begin = 0;
  int length = 0;

  int64_t begin_in_x() const { return sequence.begin + begin; }
};

// Calls `visit(tile, next)` for each tile that begins in a task's split. `next` is the tile to
// prefetch. An empty sequence has one tile, of no tokens.
template <typename Visit>
void for_each_tile(const Conv& conv, const Plan& plan, int64_t task, Visit&& visit) {
  const int64_t block = task % plan.blocks, split = task / plan.blocks;
  const int64_t from = split * plan.split_size, to = from + plan.split_size;
  const int64_t count = sequences_with_padding(conv);
  int64_t index = 0;
  for (int64_t past = count; past - index > 1;) {
    const int64_t middle = index + (past - index) / 2;
    (start_of(conv, middle) <= from ? index : past) = middle;
  }
  std::optional<Tile> first, pending;
  for (; index < count && start_of(conv, index) < to; ++index) {
    const Sequence sequence = sequence_at(conv, index);
    const int64_t start = start_of(conv, index);
    const int64_t end = std::min(std::max<int64_t>(sequence.length, 1), to - start);
    int64_t begin = start < from ? divide_up(from - start, plan.tile_tokens) * plan.tile_tokens : 0;
    for (; begin < end; begin += plan.tile_tokens) {
      const int length =
          static_cast<int>(std::min<int64_t>(plan.tile_tokens, sequence.length - begin));
      const Tile tile = {sequence, index, block, begin, length};
      if (pending) visit(*pending, tile);
      if (!first) first = tile;
      pending = tile;
    }
  }
  if (!first) return;
  first->block = std::min(block + 1, plan.blocks - 1);
  visit(*pending, *first);
}

}  // namespace causal_conv1d::cpu
