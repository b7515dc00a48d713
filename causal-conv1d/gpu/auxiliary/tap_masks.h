// Vec sequences boiled down to one byte for each position: its TapMask. Comparing the ids once,
// rather than once for each channel, makes packed sequences as fast as plain ones.
#pragma once

#include "../common/filter.h"
#include "../common/launch.h"
#include "../kernels.h"

namespace causal_conv1d::gpu {

// The masks of eight steps of a window, the first in the lowest byte.
struct EightMasks {
  uint64_t bytes;

  static CONV_DEVICE EightMasks all(TapMask taps) { return {taps * 0x0101010101010101ull}; }

  CONV_DEVICE TapMask operator[](int step) const { return static_cast<uint8_t>(bytes >> 8 * step); }
};

// Positions `spacing` apart are neighbours here, as those a dilation apart are for a walk.
struct TapMasks {
  // A reader may start up to 8 steps before a row and look this many bytes past it.
  static constexpr int kMargin = 40;

  uint8_t* bytes = nullptr;  // optional
  int64_t steps = 0;         // in each phase of a row
  int spacing = 1;

  CONV_DEVICE uint8_t* at(int64_t row, int64_t position) const {
    if (spacing == 1) return bytes + row * steps + position;
    return bytes + (row * spacing + position % spacing) * steps + position / spacing;
  }
};

// Reads masks eight at a time from any position, with aligned loads that run a turn ahead.
class TapMaskReader {
 public:
  // Without `masks.bytes`, every mask is `taps`.
  CONV_DEVICE TapMaskReader(const TapMasks& masks, TapMask taps, int64_t row, int64_t position) {
    low_ = high_ = EightMasks::all(taps).bytes;
    if (!masks.bytes) return;
    const uint8_t* first = masks.at(row, position);
    const int offset = reinterpret_cast<uintptr_t>(first) % 8;
    shift_ = 8 * offset;
    word_ = reinterpret_cast<const uint64_t*>(first - offset);
    low_ = *word_;
    high_ = *++word_;
  }

  CONV_DEVICE EightMasks next() {
    if (!word_) return {low_};
    const EightMasks masks = {low_ >> shift_ | high_ << 1 << (63 - shift_)};
    low_ = high_;
    high_ = *++word_;
    return masks;
  }

 private:
  const uint64_t* word_ = nullptr;
  uint64_t low_, high_;
  int shift_ = 0;
};

// From `seq_idx` or `cu_seqlens`, if there is one, for a filter of up to kMaxWindow taps.
TapMasks make_tap_masks(const Conv& conv, int spacing, Context& context);

// Looking the other way, from `seq_idx`: bit `lag` tells whether an input counts in the output that
// has it at that tap.
TapMasks make_reach_masks(const Conv& conv, Context& context);

}  // namespace causal_conv1d::gpu
