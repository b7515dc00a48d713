// Reads the masks that auxiliary/tap_masks.cu has written.
#pragma once

#include "../auxiliary/plan.h"
#include "filter.h"

namespace causal_conv1d::gpu {

// The masks of eight neighbouring tokens, the first in the lowest byte.
struct EightMasks {
  uint64_t bytes;

  static CONV_DEVICE EightMasks all(TapMask taps) { return {taps * 0x0101010101010101ull}; }

  CONV_DEVICE TapMask operator[](int i) const { return static_cast<uint8_t>(bytes >> 8 * i); }
};

// Reads masks eight at a time from any token, with aligned loads issued one call early.
class TapMaskReader {
 public:
  // Without `masks.bytes`, every mask is `taps`.
  CONV_DEVICE TapMaskReader(const TapMasks& masks, TapMask taps, int64_t batch, int64_t token) {
    low_ = high_ = EightMasks::all(taps).bytes;
    if (!masks.bytes) return;
    const uint8_t* first = masks.at(batch, token);
    const int offset = reinterpret_cast<uintptr_t>(first) % 8;
    shift_ = 8 * offset;
    word_ = reinterpret_cast<const uint64_t*>(first - offset);
    low_ = *word_;
    high_ = *++word_;
  }

  CONV_DEVICE EightMasks next() {
    if (!word_) return {low_};
    // Two shifts, as one of 64 bits is undefined.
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

}  // namespace causal_conv1d::gpu
