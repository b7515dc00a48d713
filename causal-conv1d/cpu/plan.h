// How a call is shared among threads, and cut into tiles.
//
// A task is one group of channels over one span, a run of the tokens. The spans are equally long,
// so a thread's load is its number of tasks. A thread gets a range of them, merges neighbouring
// groups into blocks, and computes each block a tile at a time: consecutive tokens of one sequence,
// few enough to stay in cache as float32.
//
// Only the blocks depend on the thread count. No sum crosses channels, so results are the same.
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

// Waking a thread costs about as much as computing this many elements.
constexpr int kElementsWorthAThread = 16384;

struct Plan {
  int group_channels = 1;  // 1 where vectors run along time, else a vector's lanes
  int vector_tokens = 1;   // a vector's lanes where they run along time, else 1
  int block_groups = 1;    // the most groups in a block
  int tile_tokens = 1;     // the most tokens in a tile, and at least `halo`
  int halo = 0;            // room on each side of a tile for the history, in whole vectors
  int64_t groups = 0;
  int64_t spans = 0;
  int64_t tokens = 0;  // in all spans, as `start_of` counts them
  int64_t grain = 1;   // the fewest tasks that are worth a thread

  int64_t tasks() const { return groups * spans; }
};

// Where a sequence starts if all are laid end to end. Each counts one token more than it has, so
// that an empty one also falls in a span, which writes its state.
inline int64_t start_of(const Conv& conv, int64_t index) {
  return index + (conv.cu_seqlens ? varlen_begin(conv, index) : index * conv.length);
}

// `layout`'s strides decide which way vectors run. The sizes were measured on an AMD EPYC (Zen 5)
// with 48 KiB of L1 cache.
inline Plan make_plan(const Conv& conv, const View& layout, int lanes, int widest_block,
                      int shortest_span) {
  constexpr int kFloatsAlongTime = 4096, kFloatsAcrossChannels = 16384;  // in a tile
  constexpr int kTokensAlongTime = 2048;
  constexpr int kTokensAcrossChannels = 32;
  constexpr int kEnoughBlocks = 256;  // over all spans: four for each of 64 threads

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
  plan.vector_tokens = lanes / plan.group_channels;
  plan.halo = round_up(std::max(conv.filter.history(), kMaxTransposedColumns), plan.vector_tokens);
  plan.tile_tokens = std::max(plan.halo, static_cast<int>(std::min(tokens, conv.length)));
  plan.tile_tokens = round_up(plan.tile_tokens, plan.vector_tokens);

  const int tile_floats = along_time ? kFloatsAlongTime : kFloatsAcrossChannels;
  const int64_t block_channels =
      std::min<int64_t>(std::clamp(tile_floats / plan.tile_tokens, 1, widest_block), conv.channels);
  plan.block_groups = static_cast<int>(divide_up(block_channels, plan.group_channels));
  plan.groups = divide_up(conv.channels, plan.group_channels);

  // Each span should keep memory accesses long. Along time that takes many tokens. Across channels
  // it takes whole blocks, so there the threads share out the tokens before the channels.
  const int64_t blocks = along_time ? plan.groups : divide_up(plan.groups, plan.block_groups);
  // `cut` may move a boundary by a halo, which must be a small share of a span.
  const int shortest = std::max({shortest_span, 4 * plan.halo, along_time ? kTokensAlongTime : 0});
  plan.tokens = start_of(conv, sequences_with_padding(conv));
  plan.spans = std::clamp<int64_t>(plan.tokens / shortest, 1, divide_up(kEnoughBlocks, blocks));
  const int64_t task_elements = plan.group_channels * (plan.tokens / plan.spans);
  plan.grain = std::max<int64_t>(kElementsWorthAThread / std::max<int64_t>(task_elements, 1), 1);
  return plan;
}

inline Plan forward_plan(const Conv& conv, int lanes) {
  constexpr int kWidestBlock = 512;
  constexpr int kShortestSpan = 64;  // tokens, enough to repay loading the filter
  return make_plan(conv, conv.x, lanes, kWidestBlock, kShortestSpan);
}

inline Plan backward_plan(const Conv& conv, const View& dout, int lanes) {
  constexpr int kWidestBlock = 256;
  // Keeps the partial sums near 3% of a 16-bit `x`, or less.
  constexpr int kTokensForEachPartial = 64;
  // Vectors across channels suit either layout; those along time suit only one.
  const View& layout = dout.channel_stride == 1 ? dout : conv.x;
  return make_plan(conv, layout, lanes, kWidestBlock,
                   kTokensForEachPartial * (conv.filter.width + 1));
}

// Vectors run across channels, and a tile holds a whole sequence of up to `longest` tokens.
inline Plan draft_plan(const Conv& conv, int longest, int lanes) {
  constexpr int kTileFloats = 8192;
  Plan plan;
  plan.group_channels = lanes;
  plan.halo = conv.filter.history();
  plan.tile_tokens = std::max({plan.halo, longest, 1});
  plan.groups = divide_up(conv.channels, lanes);
  const int fitting = kTileFloats / ((plan.tile_tokens + plan.halo) * lanes);
  plan.block_groups = static_cast<int>(std::clamp<int64_t>(fitting, 1, plan.groups));
  plan.spans = 1;
  plan.tokens = start_of(conv, sequences_with_padding(conv));
  plan.grain = divide_up(kElementsWorthAThread, lanes * std::max<int64_t>(plan.tokens, 1));
  return plan;
}

// Neighbouring channels that one thread computes together, over one span.
struct Block {
  int64_t span = 0;
  int64_t first_channel = 0;
  int channels = 0;
};

// Merges the tasks [begin, end) into as few blocks as fit a tile, of even widths.
template <typename Visit>
void for_each_block(const Conv& conv, const Plan& plan, int64_t begin, int64_t end, Visit&& visit) {
  while (begin < end) {
    const int64_t group = begin % plan.groups, channel = group * plan.group_channels;
    const int64_t groups_left = std::min(end - begin, plan.groups - group);
    const int64_t groups = divide_up(groups_left, divide_up(groups_left, plan.block_groups));
    const int64_t channels = std::min(groups * plan.group_channels, conv.channels - channel);
    visit(Block{begin / plan.groups, channel, static_cast<int>(channels)});
    begin += groups;
  }
}

// `length` tokens of sequence `index`, from its token `begin`, in one block.
struct Tile {
  Sequence sequence;
  int64_t index = 0;
  Block block;
  int64_t begin = 0;
  int length = 0;

  int64_t begin_in_x() const { return sequence.begin + begin; }
};

// Where to cut a sequence for a span that starts at its `token`: on a whole vector, and past the
// history, so that only the sequence's first tile reads its state.
inline int64_t cut(const Plan& plan, int64_t token) {
  if (token <= 0) return 0;
  return std::max<int64_t>(divide_up(token, plan.vector_tokens) * plan.vector_tokens, plan.halo);
}

// Calls `visit(tile, next)` for each tile of a block, where `next` is the tile to prefetch. An
// empty sequence has one tile, of no tokens.
template <typename Visit>
void for_each_tile(const Conv& conv, const Plan& plan, const Block& block, Visit&& visit) {
  const int64_t from = plan.tokens * block.span / plan.spans;
  const int64_t to = plan.tokens * (block.span + 1) / plan.spans;
  const int64_t count = sequences_with_padding(conv);
  int64_t index = last_start_up_to(from, count, [&](int64_t i) { return start_of(conv, i); });
  std::optional<Tile> first, pending;
  for (; index < count && start_of(conv, index) < to; ++index) {
    const Sequence sequence = sequence_at(conv, index);
    const int64_t start = start_of(conv, index);
    const int64_t end = std::min(cut(plan, to - start), sequence.length);
    for (int64_t begin = cut(plan, from - start); begin < std::max<int64_t>(end, 1);
         begin += plan.tile_tokens) {
      const int length = static_cast<int>(std::min<int64_t>(plan.tile_tokens, end - begin));
      const Tile tile = {sequence, index, block, begin, length};
      if (pending) visit(*pending, tile);
      if (!first) first = tile;
      pending = tile;
    }
  }
  if (!first) return;
  // The thread will likely go on to the same tokens of the following channels.
  first->block.first_channel =
      std::min(block.first_channel + block.channels, conv.channels - block.channels);
  visit(*pending, *first);
}

}  // namespace causal_conv1d::cpu
