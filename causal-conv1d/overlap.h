// Whether tensors share memory. The answers are exact, so slices of one buffer may interleave.
// _core/overlap.py has the same two tests, and explains them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace causal_conv1d {

// An axis in memory: an index from 0 to `last`, times a stride in bytes.
struct Axis {
  int64_t stride, last;
};

// The offsets that the indices of some axes can add up to.
class Offsets {
 public:
  void add(Axis axis) {
    if (axis.stride == 0 || axis.last == 0) return;
    Axis* const end = axes_ + count_;
    Axis* const place = std::find_if(axes_, end, [&](Axis a) { return a.stride <= axis.stride; });
    if (place != end && place->stride == axis.stride) {
      place->last += axis.last;
    } else {
      std::copy_backward(place, end, end + 1);
      *place = axis;
      ++count_;
    }
  }

  // Whether one is from `low` to `high`, using the axes from `first` on.
  bool has_between(int64_t low, int64_t high, int first = 0) const {
    if (high < 0 || first == count_) return low <= 0 && high >= 0;
    const auto [stride, last] = axes_[first];
    int64_t inner_reach = 0, divisor = stride;
    for (int i = first + 1; i < count_; ++i) {
      inner_reach += axes_[i].stride * axes_[i].last;
      divisor = std::gcd(divisor, axes_[i].stride);
    }
    if (high / divisor * divisor < low) return false;
    for (int64_t index = std::min(last, high / stride);
         index >= 0 && index * stride + inner_reach >= low; --index) {
      if (has_between(low - index * stride, high - index * stride, first + 1)) return true;
    }
    return false;
  }

 private:
  Axis axes_[8];  // those of two tensors, the widest stride first
  int count_ = 0;
};

// Where a tensor's elements lie. It has at least one.
struct Footprint {
  intptr_t first, last;  // the addresses of those two elements
  int64_t element_bytes;
  Axis axes[4];
  int rank;

  bool overlaps(const Footprint& other) const {
    const int64_t low = other.last - first - (element_bytes - 1);
    const int64_t high = other.last - first + (other.element_bytes - 1);
    if (high < 0 || other.first >= last + element_bytes) return false;
    Offsets offsets;
    for (int i = 0; i < rank; ++i) offsets.add(axes[i]);
    for (int i = 0; i < other.rank; ++i) offsets.add(other.axes[i]);
    return offsets.has_between(low, high);
  }

  bool overlaps_itself() const {
    for (int outer = 0; outer < rank; ++outer) {
      const auto [stride, last_index] = axes[outer];
      const auto is_inner = [&, stride = stride](int i) {
        return i != outer && axes[i].stride <= stride;
      };
      int64_t target = -stride;
      for (int i = 0; i < rank; ++i) target += is_inner(i) ? axes[i].stride * axes[i].last : 0;
      if (last_index == 0 || target < 0) continue;
      Offsets offsets;
      offsets.add({stride, last_index - 1});
      for (int i = 0; i < rank; ++i)
        offsets.add({axes[i].stride, is_inner(i) ? 2 * axes[i].last : 0});
      if (offsets.has_between(target, target)) return true;
    }
    return false;
  }
};

}  // namespace causal_conv1d
