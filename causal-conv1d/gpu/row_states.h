// Short states at the ends of channel-first rows, and their gradients. Where rows are short, a
// launch of their own would read much of `x` again.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "kernels.h"
#include "packed.h"

namespace causal_conv1d::gpu {

constexpr int kRowStateColumns = 3;

// Whether the call has states, and RowStates can move its initial ones and the `others` as they
// are.
inline bool suits_row_states(const Conv& conv, std::initializer_list<View> others) {
  const States& states = conv.states;
  const auto is_given = [](const View& view) { return static_cast<bool>(view); };
  const auto is_like_x = [&](const View& view) { return !view || view.dtype == conv.x.dtype; };
  return !is_packed(conv) && !states.slot_of && !states.ring_position &&
         states.columns == conv.filter.history() && states.columns <= kRowStateColumns &&
         states.columns <= conv.length &&
         (states.values || std::any_of(others.begin(), others.end(), is_given)) &&
         is_like_x(states.values) && std::all_of(others.begin(), others.end(), is_like_x);
}

// One channel of one row's state.
template <typename T>
struct RowState {
  Packed<T, 1> by_age[kRowStateColumns] = {};

  // Overwrites the values before index `end`, as far as they lie in the array.
  template <int kCount>
  CONV_DEVICE void place_before(int end, float (&values)[kCount]) const {
#pragma unroll
    for (int age = 0; age < kRowStateColumns; ++age) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = i + age + 1 == end ? by_age[age][0] : values[i];
    }
  }
};

// A state for each row, indexed by age: 0 is its newest column.
struct RowStates {
  View by_age;
  int columns;  // none where the tensor is absent

  RowStates(const Conv& conv, const View& states)
      : by_age(states), columns(states ? conv.filter.history() : 0) {
    if (!states) return;
    by_age.data =
        static_cast<char*>(states.data) + states.offset(0, 0, columns - 1) * size_of(states.dtype);
    by_age.time_stride = -states.time_stride;
  }

  // Columns that it lacks are 0.
  template <typename T>
  CONV_DEVICE RowState<T> load(uint32_t row, uint32_t channel) const {
    RowState<T> state;
#pragma unroll
    for (int age = 0; age < kRowStateColumns; ++age) {
      if (age < columns) state.by_age[age] = Packed<T, 1>::load(by_age.at<T>(row, channel, age));
    }
    return state;
  }

  template <typename T, typename ValueAt>
  CONV_DEVICE void store(uint32_t row, uint32_t channel, ValueAt value_at) const {
#pragma unroll
    for (int age = 0; age < kRowStateColumns; ++age) {
      if (age < columns)
        Packed<T, 1>::round({value_at(age)}).store(by_age.at<T>(row, channel, age));
    }
  }
};

}  // namespace causal_conv1d::gpu
