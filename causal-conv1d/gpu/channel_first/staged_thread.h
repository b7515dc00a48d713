// What the staged forward and backward share. They serve channel-first filters of a few taps, at
// any dilation and alignment.
//
// A block owns a few channels of a strip and goes through it tile by tile. It stages a tile in
// shared memory as floats, where a tap is one load away however far back it reaches. Neighbouring
// threads then take neighbouring positions, with the filter in registers.
#pragma once

#include "../auxiliary/tap_masks.h"
#include "../common/scheduler.h"
#include "../common/window.h"
#include "staged_load.h"

namespace causal_conv1d::gpu {

// Elements that a thread works out before it stores any, since no load may pass a store.
constexpr int kLaneBatch = 4;
static_assert((kLaneElements - kLaneBatch) * kThreads >= 2 * kMaxHistory + kQuad,
              "a tile must hold a batch beside the longest halo");

struct StagedPlan {
  Conv conv;
  FilterLayout layout;
  TapMasks masks;             // only of `seq_idx`: the scheduler keeps ragged sequences apart
  int distances[kMaxWindow];  // by lag. A tap that the filter lacks repeats its oldest.
  ChannelBlocks blocks;
  TileScheduler scheduler;
  int columns;  // of a tile

  // A tile needs `halo` inputs besides its own. A block takes up to `most_tiles` full ones.
  StagedPlan(const Conv& conv, int halo, int most_tiles, int resident_blocks, Context& context)
      : conv(conv),
        layout(conv.filter, 1),
        masks(conv.seq_idx ? make_tap_masks(conv, 1, context) : TapMasks{}) {
    for (int lag = 0; lag < kMaxWindow; ++lag)
      distances[lag] = std::min<int>(lag * conv.filter.dilation, conv.filter.history());
    const int extra = halo + kQuad - 1;  // a row begins anywhere in its first quad
    // As few lanes as leave most of a tile to its own columns. Their channels share the masks.
    const int wanted_lanes = std::max<int>(ceil_div(extra, kLaneBatch), kLaneGroup);
    blocks = ChannelBlocks(conv, ceil_log2(wanted_lanes, kThreads));
    const int batch = kLaneBatch << blocks.lane_bits;
    const int most_columns = ((kLaneElements << blocks.lane_bits) - extra) / batch * batch;
    if (conv.cu_seqlens) {
      columns = most_columns;
      scheduler.gap = batch;
    } else {  // equal tiles, none of which spans two rows
      const int64_t row_tiles = ceil_div(conv.length, most_columns);
      columns = static_cast<int>(ceil_div(conv.length, row_tiles * batch)) * batch;
      scheduler.gap = static_cast<int>(floor_modulo(-conv.length, columns));
    }
    scheduler.cut(conv, blocks, columns, most_tiles * most_columns / columns, resident_blocks);
  }

  int64_t splits() const { return scheduler.ranges(conv); }

  // Calls `visit(sequence, first, count)` for each tile of the block's strip.
  template <typename Visit>
  CONV_DEVICE void for_each_tile(Visit visit) const {
    scheduler.for_each_tile(conv, blocks.part(), columns, visit);
  }
};

// A thread's share of the work on a tile.
template <typename T, int kTaps, bool kMasked>
class StagedThread : public StagedLane {
 public:
  CONV_DEVICE explicit StagedThread(const StagedPlan& plan)
      : StagedLane(plan.conv, plan.blocks), plan_(plan) {
    if (has_channel) filter.template load<T>(plan.conv.filter, plan.layout, channel);
  }

  FilterRegisters<kTaps, 1> filter;

  // Copies the inputs from `first` that lie before the sequence: its state, or zeros.
  CONV_DEVICE void stage_state(float* target, const Sequence& sequence, int64_t first) const {
    if (first >= 0) return;
    const int64_t own_channel = opaque(channel);
    generate_singly(target, 0, static_cast<int>(-first),
                    [&](int i) { return input_at(plan_.conv, sequence, own_channel, first + i); });
  }

  // A function that gives the mask of each position from `first`.
  CONV_DEVICE auto masks_from(const TapMasks& masks, const Sequence& sequence,
                              int64_t first) const {
    const uint8_t* bytes = kMasked ? masks.at(sequence.batch, first) : nullptr;
    return [=, taps = unmasked_taps<kTaps>(plan_.layout)](int64_t i) -> TapMask {
      return kMasked ? bytes[i] : taps;
    };
  }

  // The filter with a value for each tap: before `newest` where `direction` is -1, and after it
  // where 1.
  CONV_DEVICE Window<kTaps, 1> window_at(const float* newest, int direction) const {
    Window<kTaps, 1> window;
    window.filter = filter;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag)
      window.inputs[lag][0] = newest[lag == 0 ? 0 : direction * plan_.distances[lag]];
    return window;
  }

  // Sets this thread's share of the first `count` elements to `compute(index)`.
  template <typename Element, typename Compute>
  CONV_DEVICE void generate(Element* target, int count, Compute compute) const {
    const int batch = kLaneBatch * lanes, batched = has_channel ? count & -batch : 0;
#pragma unroll 1
    for (int index = first_of(kLaneBatch); index < batched; index += batch) {
      float values[kLaneBatch];
#pragma unroll
      for (int n = 0; n < kLaneBatch; ++n) values[n] = compute(index + n * kLaneGroup);
#pragma unroll
      for (int n = 0; n < kLaneBatch; ++n)
        Vec<Element, 1>::round({values[n]}).store(target + index + n * kLaneGroup);
    }
    generate_singly(target, batched, count, compute);
  }

  // The same for any range, in less code.
  template <typename Element, typename Compute>
  CONV_DEVICE void generate_singly(Element* target, int begin, int end, Compute compute) const {
#pragma unroll 1
    for (int index = begin + lane; has_channel && index < end; index += lanes)
      Vec<Element, 1>::round({compute(index)}).store(target + index);
  }

  CONV_DEVICE void fill(T* target, int count, float value) const {
    generate_singly(target, 0, count, [=](int) { return value; });
  }

 private:
  const StagedPlan& plan_;
};

// Calls `body(type, taps, masked)`.
template <typename Body>
void with_staged_shape(const Conv& conv, Body body) {
  with_window(conv, [&](auto type, auto taps) {
    if (conv.seq_idx) return body(type, taps, Constant<true>{});
    body(type, taps, Constant<false>{});
  });
}

}  // namespace causal_conv1d::gpu
