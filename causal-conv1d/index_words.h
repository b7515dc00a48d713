// Indices of either width, as 32-bit words, so that a GPU thread can have several in flight.
#pragma once

#include "views.h"

namespace causal_conv1d {

// One index. `load` issues the loads, and the first use of the value stalls on them.
struct Index {
  // Both are the same word for an int32, and null where nothing is to be loaded.
  const int32_t *low_address = nullptr, *high_address = nullptr;
  int32_t low = 0, high = 0;
  uint32_t is_int64 = false;

  CONV_INLINE void load() {
    if (low_address) low = *low_address, high = *high_address;
  }

  CONV_INLINE int64_t value() const {
    const uint64_t upper = static_cast<uint32_t>(is_int64 ? high : low >> 31);
    return static_cast<int64_t>(upper << 32 | static_cast<uint32_t>(low));
  }

  // The value if it is from 0 to INT32_MAX, and otherwise a negative number.
  CONV_INLINE int small_value() const { return is_int64 && high != 0 ? -1 : low; }
};

class IndexWords {
 public:
  explicit IndexWords(const IndexView& view)
      : words_(static_cast<int32_t*>(view.data)),
        is_int64_(view && view.type == IndexType::kInt64),
        batch_stride_(view.batch_stride << is_int64_),
        time_stride_(view.time_stride << is_int64_) {}

  CONV_INLINE explicit operator bool() const { return words_ != nullptr; }

  CONV_INLINE Index load(uint32_t batch, uint32_t time = 0) const {
    const int32_t* address = at(batch, time);
    return {address, address + is_int64_, address[0], address[is_int64_], is_int64_};
  }

  // An index yet to be loaded. Where the indices are absent or it isn't `wanted`, it keeps the
  // value `otherwise`, which is not negative.
  CONV_INLINE Index locate(int32_t otherwise, bool wanted, uint32_t batch,
                           uint32_t time = 0) const {
    const int32_t* address = words_ && wanted ? at(batch, time) : nullptr;
    return {address, address + (wanted ? is_int64_ : 0), otherwise, 0, is_int64_};
  }

  // `value` is not negative.
  CONV_INLINE void store(uint32_t batch, uint32_t time, int value) const {
    at(batch, time)[0] = value;
    if (is_int64_) at(batch, time)[1] = 0;
  }

 private:
  CONV_INLINE int32_t* at(uint32_t batch, uint32_t time) const {
    return words_ + batch * batch_stride_ + time * time_stride_;
  }

  int32_t* words_;
  uint32_t is_int64_;
  int64_t batch_stride_, time_stride_;
};

}  // namespace causal_conv1d
