// What the kernels for rows of a few tokens share.
//
// A block moves a patch between global and shared memory in the order of memory, so that accesses
// are wide wherever a row begins and ends. A thread takes one channel of each row in turn, and so
// loads its filter once for all of them.
#pragma once

#include "patch_plan.h"
#include "window.h"

namespace causal_conv1d::gpu {

constexpr int kPatchTaps = 4;

// One channel of one row, in shared memory.
template <typename T>
struct Line {
  char* first;
  int step, columns;  // the step is in bytes

  CONV_DEVICE Packed<T, 1> operator[](int column) const {
    return Packed<T, 1>::load(first + column * step);
  }
  CONV_DEVICE void put(int column, Packed<T, 1> value) const { value.store(first + column * step); }

  // These two count from the newest column. Past the oldest, one reads 0 and the other is idle.
  CONV_DEVICE Packed<T, 1> by_age(int age) const {
    return age < columns ? (*this)[columns - 1 - age] : Packed<T, 1>{};
  }
  CONV_DEVICE void put_by_age(int age, Packed<T, 1> value) const {
    if (age < columns) put(columns - 1 - age, value);
  }
};

template <typename T>
class PatchBlock {
 public:
  CONV_DEVICE explicit PatchBlock(const PatchPlan& plan)
      : plan_(plan), first_channel_(int64_t{plan.across.remainder(blockIdx.x)} * kThreads) {
    alignas(kWidestAccess) __shared__ T patches[kPatchBytes / sizeof(T)];
    shared_ = opaque_shared(patches);
    const int64_t rest = plan.channels - first_channel_;
    channels_ = rest < kThreads ? static_cast<int>(rest) : kThreads;
  }

  CONV_DEVICE uint32_t part() const { return plan_.across.quotient(blockIdx.x); }
  CONV_DEVICE int64_t channel() const { return first_channel_ + threadIdx.x; }
  CONV_DEVICE bool has_channel() const { return threadIdx.x < channels_; }

  // False past the last patch.
  CONV_DEVICE bool turn_to(int64_t patch) {
    first_row_ = patch * plan_.rows_each;
    const int64_t rest = plan_.rows - first_row_;
    rows_ = rest < plan_.rows_each ? static_cast<int>(rest) : plan_.rows_each;
    return rest > 0;
  }

  // Calls `visit(lines...)` for each row, with this thread's line of each patch.
  template <typename Visit, typename... Patches>
  CONV_DEVICE void for_each_row(Visit visit, const Patches&... patches) const {
    const int row_bytes = plan_.row_size * sizeof(T);
    [&](auto... lines) {
#pragma unroll 1
      for (int left = rows_; left > 0; --left, ((lines.first += row_bytes), ...)) visit(lines...);
    }(first_line(patches)...);
  }

  // Its lines may be read after `arrive`.
  CONV_DEVICE void load(const Patch& patch) const {
    if (!patch.is_wide) return copy<1, true>(patch);
    if constexpr (AsyncCopy::kAvailable) {
#pragma unroll 1
      for (int access = threadIdx.x; access < accesses(patch); access += kThreads) {
        const Place place = place_of<kSpan>(patch, access);
        if (place.exists) AsyncCopy::start<kWidestAccess>(place.shared, place.global);
      }
    } else {
      copy<kSpan, true>(patch);
    }
  }

  CONV_DEVICE void arrive() const {
    AsyncCopy::close_group();
    AsyncCopy::wait<0>();
    __syncthreads();
  }

  // Call it after a barrier.
  CONV_DEVICE void store(const Patch& patch) const {
    patch.is_wide ? copy<kSpan, false>(patch) : copy<1, false>(patch);
  }

 private:
  static constexpr int kSpan = kWidestAccess / sizeof(T);

  struct Place {
    T *shared, *global;
    bool exists;
  };

  CONV_DEVICE Line<T> first_line(const Patch& patch) const {
    T* first = shared_ + patch.start + threadIdx.x * patch.channel_step;
    return {opaque_shared(reinterpret_cast<char*>(first)),
            opaque<int>(patch.column_step * sizeof(T)), opaque(patch.columns)};
  }

  CONV_DEVICE int accesses(const Patch& patch) const {
    return patch.columns > 0 ? rows_ * patch.accesses_per_row.value : 0;
  }

  template <int kCount>
  CONV_DEVICE Place place_of(const Patch& patch, int access) const {
    const uint32_t row = patch.accesses_per_row.quotient(access),
                   index = patch.accesses_per_row.remainder(access) * kCount;
    const uint32_t column = index >> patch.run_bits, along = index - (column << patch.run_bits);
    T* corner = patch.view.at<T>(first_row_, first_channel_ * patch.channel_step, 0);
    return {shared_ + patch.start + row * plan_.row_size + index,
            corner + patch.view.offset(row, along, column),
            access < accesses(patch) && along < channels_ * patch.channel_step};
  }

  template <int kCount, bool kInward>
  CONV_DEVICE void copy(const Patch& patch) const {
    constexpr int kBatch = !kInward ? 2 : kCount == 1 ? 8 : 4;  // loads in flight
#pragma unroll 1
    for (int first = threadIdx.x; first < accesses(patch); first += kBatch * kThreads) {
      Place places[kBatch];
      Packed<T, kCount> values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        places[i] = place_of<kCount>(patch, first + i * kThreads);
        if (places[i].exists)
          values[i] = values[i].load(kInward ? places[i].global : places[i].shared);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (places[i].exists) values[i].store(kInward ? places[i].shared : places[i].global);
      }
    }
  }

  const PatchPlan& plan_;
  const int64_t first_channel_;
  int64_t first_row_;
  int rows_, channels_;
  T* shared_;
};

template <bool kStates, typename T>
CONV_DEVICE void begin_line(Window<kPatchTaps, 1>& window, Line<T> state) {
#pragma unroll
  for (int age = kPatchTaps - 2; age >= 0; --age)
    window.push(kStates ? state.by_age(age) : Packed<T, 1>{});
}

// Calls `step(position, input)` along a line, which `step` may overwrite up to that position. The
// first turn is a copy of the code, where the positions are constants.
template <typename T, typename Step>
CONV_DEVICE void walk_line(Line<T> line, Step step) {
  const auto turn = [&](int first) {
    Packed<T, 1> input = line[first];
#pragma unroll
    for (int i = 0; i < kPatchTaps; ++i) {
      const bool is_last = first + i + 1 >= line.columns;
      const Packed<T, 1> next = is_last || i + 1 == kPatchTaps ? input : line[first + i + 1];
      step(first + i, input);
      if (is_last) return false;
      input = next;
    }
    return true;
  };
  if (!turn(0)) return;
#pragma unroll 1
  for (int first = kPatchTaps; turn(first);) first += kPatchTaps;
}

// Calls `body(type, has_states)`. A row is so short that a call pays only for the states it has.
template <typename Body>
void with_patch_shape(const Conv& conv, bool has_states, Body body) {
  with_type(conv.x.dtype, [&](auto type) {
    has_states ? body(type, Constant<true>{}) : body(type, Constant<false>{});
  });
}

}  // namespace causal_conv1d::gpu
