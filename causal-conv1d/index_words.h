// Indices of either width, as 32-bit words. Loading one takes no branch and waits for nothing, so a
// GPU thread can have several in flight.
#pragma once

#include "views.h"

namespace causal_conv1d {

class IndexWords {
 public:
  struct Loaded {
    int32_t low, high;
  };

  explicit IndexWords(const IndexView& view)
      : words_(static_cast<int32_t*>(view.data)),
        is_wide_(view && view.type == IndexType::kInt64),
        batch_stride_(view.batch_stride << is_wide_),
        time_stride_(view.time_stride << is_wide_) {}

  CONV_INLINE explicit operator bool() const { return words_ != nullptr; }

  CONV_INLINE Loaded load(uint32_t batch, uint32_t time = 0) const {
    return {at(batch, time)[0], at(batch, time)[is_wide_]};
  }

  // Reads nothing where the indices are absent or not `wanted`. `otherwise` is not negative.
  CONV_INLINE Loaded load_or(int32_t otherwise, uint32_t batch, bool wanted = true) const {
    return words_ && wanted ? load(batch) : Loaded{otherwise, 0};
  }

  CONV_INLINE int64_t value(Loaded loaded) const {
    const uint64_t high = static_cast<uint32_t>(is_wide_ ? loaded.high : loaded.low >> 31);
    return static_cast<int64_t>(high << 32 | static_cast<uint32_t>(loaded.low));
  }

  // The value if it is from 0 to INT32_MAX, and otherwise a negative number.
  CONV_INLINE int small_value(Loaded loaded) const {
    return is_wide_ && loaded.high != 0 ? -1 : loaded.low;
  }

  // `value` is not negative.
  CONV_INLINE void store(uint32_t batch, uint32_t time, int value) const {
    at(batch, time)[0] = value;
    if (is_wide_) at(batch, time)[1] = 0;
  }

 private:
  CONV_INLINE int32_t* at(uint32_t batch, uint32_t time) const {
    return words_ + batch * batch_stride_ + time * time_stride_;
  }

  int32_t* words_;
  uint32_t is_wide_;
  int64_t batch_stride_, time_stride_;
};

}  // namespace causal_conv1d
