// The arithmetic of the channel-first kernels.
//
// A span is 16 bytes of one channel, placed so that storing it is one aligned access. The first and
// last spans of a sequence may therefore stick out of it.
#pragma once

#include "../auxiliary/tap_masks.h"
#include "../common/element.h"

namespace causal_conv1d::gpu {

template <typename T>
constexpr int kVecSize = kWidestAccess / sizeof(T);

// Whether each row of one tensor starts at the same place in a span as the other's does.
inline bool lines_up(const View& one, const View& other) {
  const int span = kWidestAccess / size_of(one.dtype);
  const auto place = [](const View& view) {
    return reinterpret_cast<uintptr_t>(view.data) % kWidestAccess;
  };
  return place(one) == place(other) && (one.batch_stride - other.batch_stride) % span == 0 &&
         (one.channel_stride - other.channel_stride) % span == 0;
}

// Where the sequence begins and ends, counted from a span's first element.
struct VecBounds {
  int begin, end;

  CONV_DEVICE bool covers(int count) const { return begin <= 0 && end >= count; }

  // Bit i tells whether element `first + i` lies in the sequence.
  CONV_DEVICE uint32_t inside(int first = 0) const {
    return ~0u >> max(32 - end + first, 0) & ~0u << max(begin - first, 0);
  }
};

template <typename T>
CONV_DEVICE void store_vec(T* target, VecBounds bounds, const float (&values)[kVecSize<T>]) {
  const auto packed = Vec<T, kVecSize<T>>::round(values);
  if (bounds.covers(kVecSize<T>)) return packed.store_whole(target);
  const uint32_t inside = bounds.inside();
#pragma unroll
  for (int i = 0; i < kVecSize<T>; ++i) {
    if (inside >> i & 1) packed.element(i).store(target + i);
  }
}

// Tells whether the output `i` places into a span reads its input at `lag`, as far as the
// bounds of packed sequences go.
template <bool kMasked>
struct VecMasks {
  EightMasks masks[2];

  VecMasks() = default;
  CONV_DEVICE VecMasks(const TapMasks& tap_masks, int64_t row, int64_t position) {
    if constexpr (kMasked) {
      TapMaskReader reader(tap_masks, 0, row, position);
      masks[0] = reader.next();
      masks[1] = reader.next();
    }
  }

  CONV_DEVICE bool operator()(int i, int lag) const {
    return !kMasked || counts(EightMasks{masks[i / 8].bytes >> lag}[i % 8], 0);
  }
};

// The inputs of kOutputs outputs from the start of a span.
template <typename T, int kTaps, int kOutputs>
struct VecInputs {
  static constexpr int kHistory = kTaps - 1;
  static constexpr int kEarly = kHistory + kVecSize<T> - 1;  // values that can precede the sequence

  float values[kHistory + kOutputs];

  template <typename Input>
  CONV_DEVICE explicit VecInputs(const Input& input) {
#pragma unroll
    for (int i = -kHistory; i < kOutputs; ++i) values[kHistory + i] = input(i);
  }

  CONV_DEVICE float operator[](int i) const { return values[kHistory + i]; }

  CONV_DEVICE void clear_before(int begin) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) values[i] = i - kHistory < begin ? 0.0f : values[i];
  }

  CONV_DEVICE void insert_state(const Conv& conv, const Sequence& sequence, int64_t channel,
                                int begin) {
    if (begin <= -kHistory) return;
    clear_before(begin);
    if (!sequence.has_state) return;
    const StateReader state(conv, sequence, opaque(channel));
    DynamicElement newest_first[kHistory];
#pragma unroll
    for (int age = 0; age < kHistory; ++age)
      newest_first[age] = state.load(-min(age + 1, conv.filter.history()));
#pragma unroll
    for (int age = 0; age < kHistory; ++age) {
      const float value = newest_first[age].value(conv.states.values.dtype);
#pragma unroll
      for (int i = 0; i < kEarly - age; ++i)
        values[i] = i - kHistory + age + 1 == begin ? value : values[i];
    }
  }
};

template <typename T, int kTaps>
struct VecFilter : FilterRegisters<kTaps, 1> {
  TapMask taps;
  Activation activation;

  CONV_DEVICE void load(const Filter& filter, const FilterLayout& layout, int64_t channel) {
    FilterRegisters<kTaps, 1>::template load<T>(filter, layout, channel);
    taps = layout.taps;
    activation = filter.activation;
  }

  // In the order of sum_at.
  template <int kOutputs, typename Masks>
  CONV_DEVICE void sum(const VecInputs<T, kTaps, kOutputs>& inputs, const Masks& masks,
                       float (&sums)[kOutputs]) const {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) sums[i] = this->biases[0];
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
      if (lag > 0 && !counts(taps, lag)) continue;
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        if (masks(i, lag)) sums[i] = fmaf(this->weights[lag][0], inputs[i - lag], sums[i]);
      }
    }
  }

  template <typename Masks>
  CONV_DEVICE void forward(const VecInputs<T, kTaps, kVecSize<T>>& inputs, const Masks& masks,
                           VecBounds bounds, T* out) const {
    float outputs[kVecSize<T>];
    sum(inputs, masks, outputs);
    with_activation(activation, [&](Activation constant) {
#pragma unroll
      for (int i = 0; i < kVecSize<T>; ++i) {
        const float output = activate<Math>(constant, outputs[i]);
        outputs[i] = masks(i, 0) ? output : 0.0f;
      }
    });
    store_vec(out, bounds, outputs);
  }
};

template <typename T, int kTaps>
struct VecGradients : VecFilter<T, kTaps> {
  // The outputs that depend on a span's inputs.
  static constexpr int kReach = kVecSize<T> + kTaps - 1;

  float dfilter[kTaps + 1][1] = {};  // the weights by lag, then the bias

  // Fills the first kOutputs of `dsums`, the gradients of the sums. Where this thread `owns` the
  // span, it adds the span's outputs to the filter's gradient.
  template <int kOutputs, typename Dout, typename Masks>
  CONV_DEVICE void gather(const VecInputs<T, kTaps, kOutputs>& inputs, const Dout& dout,
                          const Masks& masks, VecBounds bounds, bool owns, float (&dsums)[kReach]) {
    with_activation(this->activation, [&](Activation constant) {
      float sums[kOutputs];
      this->sum(inputs, masks, sums);
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        const float dsum = activation_gradient<Math>(constant, sums[i], dout(i));
        dsums[i] = masks(i, 0) && (i < kVecSize<T> || i < bounds.end) ? dsum : 0.0f;
      }
    });
    if (owns && bounds.covers(kVecSize<T>)) return add_to_filter(inputs, dsums, masks);
    if (bounds.covers(kVecSize<T>)) return;
    const uint32_t inside = bounds.inside();
#pragma unroll
    for (int i = 0; i < kVecSize<T>; ++i) dsums[i] = inside >> i & 1 ? dsums[i] : 0.0f;
    if (owns)
      add_to_filter(inputs, dsums,
                    [&](int i, int lag) { return (inside >> i & 1) && masks(i, lag); });
  }

  template <typename Masks>
  CONV_DEVICE void add_to_inputs(const float (&dsums)[kReach], const Masks& masks,
                                 float (&dinputs)[kVecSize<T>]) const {
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      if (lag > 0 && !counts(this->taps, lag)) continue;
#pragma unroll
      for (int i = 0; i < kVecSize<T>; ++i) {
        if (masks(i + lag, lag))
          dinputs[i] = fmaf(this->weights[lag][0], dsums[i + lag], dinputs[i]);
      }
    }
  }

 private:
  // The sums of taps that the filter lacks are never read, so they need no mask.
  template <typename Inputs, typename Masks>
  CONV_DEVICE void add_to_filter(const Inputs& inputs, const float (&dsums)[kReach],
                                 const Masks& masks) {
#pragma unroll
    for (int i = 0; i < kVecSize<T>; ++i) {
      dfilter[kTaps][0] += dsums[i];
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        if (masks(i, lag)) dfilter[lag][0] = fmaf(inputs[i - lag], dsums[i], dfilter[lag][0]);
      }
    }
  }
};

}  // namespace causal_conv1d::gpu
