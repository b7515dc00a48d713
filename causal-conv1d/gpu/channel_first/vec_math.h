// The arithmetic of the channel-first kernels, on one 16-byte vector of a channel's tokens.
#pragma once

#include "../common/element.h"
#include "../common/simd.h"
#include "../common/tap_masks.h"

namespace causal_conv1d::gpu {

// Where the sequence begins and ends, counted from a vector's first element.
struct VecBounds {
  int begin, end;

  CONV_DEVICE bool covers(int count) const { return begin <= 0 && end >= count; }

  // Bit i tells whether element i lies in the sequence.
  CONV_DEVICE uint32_t inside() const { return ~0u >> max(32 - end, 0) & ~0u << max(begin, 0); }
};

template <typename T>
CONV_DEVICE void store_vec(T* target, VecBounds bounds, const Vec<T, kVecSize<T>>& vec) {
  if (bounds.covers(kVecSize<T>)) return vec.store_whole(target);
  const uint32_t inside = bounds.inside();
#pragma unroll
  for (int i = 0; i < kVecSize<T>; ++i) {
    if (inside >> i & 1) vec.element(i).store(target + i);
  }
}

// Tells whether the output `i` tokens from a vector's start reads its input at `lag`, as far as the
// boundaries of packed sequences go.
template <bool kMasked>
struct VecMasks {
  EightMasks masks[2];

  VecMasks() = default;
  CONV_DEVICE VecMasks(const TapMasks& tap_masks, int64_t batch, int64_t first) {
    if constexpr (kMasked) {
      TapMaskReader reader(tap_masks, 0, batch, first);
      masks[0] = reader.next();
      masks[1] = reader.next();
    }
  }

  // One shift for each lag serves eight tokens.
  CONV_DEVICE bool operator()(int i, int lag) const {
    return !kMasked || has_tap(EightMasks{masks[i / 8].bytes >> lag}[i % 8], 0);
  }
};

// A vector and its history as floats. Index 0 is the vector's first element.
template <typename T, int kTaps>
struct VecInputs {
  static constexpr int kHistory = kTaps - 1;
  static constexpr int kEarly = kHistory + kVecSize<T> - 1;  // values that can precede the sequence

  float values[kHistory + kVecSize<T>];

  template <typename Input>
  CONV_DEVICE explicit VecInputs(const Input& input) {
#pragma unroll
    for (int i = -kHistory; i < kVecSize<T>; ++i) values[kHistory + i] = input[i];
  }

  CONV_DEVICE float operator[](int i) const { return values[kHistory + i]; }

  CONV_DEVICE void clear_before(int begin) {
#pragma unroll
    for (int i = 0; i < kEarly; ++i) values[i] = i - kHistory < begin ? 0.0f : values[i];
  }

  // Puts the initial state before index `begin`. It selects at every index, as indexing at run time
  // would move the values to local memory.
  CONV_DEVICE void insert_state(const Conv& conv, const Sequence& sequence, int64_t channel,
                                int begin) {
    if (begin <= -kHistory) return;
    clear_before(begin);
    if (!sequence.has_state) return;
    const StateReader state = {conv.states, sequence, opaque(channel)};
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
  static constexpr int kSize = kVecSize<T>;
  using Tokens = Simd<kSize>;

  TapMask taps;
  Activation activation;

  CONV_DEVICE void load(const Filter& filter, const FilterLayout& layout, int64_t channel) {
    FilterRegisters<kTaps, 1>::template load<T>(filter, layout, channel);
    taps = layout.taps;
    activation = filter.activation;
  }

  // In the order of Stencil::sum.
  template <typename Masks>
  CONV_DEVICE void sum(const VecInputs<T, kTaps>& inputs, const Masks& masks,
                       float (&sums)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i] = this->biases[0];
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
      if (lag > 0 && !has_tap(taps, lag)) continue;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (masks(i, lag)) sums[i] = fmaf(this->weights[lag][0], inputs[i - lag], sums[i]);
      }
    }
  }

  template <typename Masks>
  CONV_DEVICE void forward(const VecInputs<T, kTaps>& inputs, const Masks& masks, VecBounds bounds,
                           T* out) const {
    float outputs[kSize];
    sum(inputs, masks, outputs);
    const auto apply = [&](Activation constant) {
#pragma unroll
      for (int i = 0; i < kSize; i += Tokens::kFloats) {
        Tokens::set(outputs, i, activate<Math>(constant, Tokens::get(outputs, i)));
        clear_padding(outputs, i, masks);
      }
    };
    // With two branches, AMD's compiler stalls between the loads of the weights and the bias.
    if constexpr (kBuiltForAmd) with_activation(activation, apply);
    if constexpr (!kBuiltForAmd) with_silu_or_identity(activation, apply);
    store_vec(out, bounds, Vec<T, kSize>::round(outputs));
  }

  template <typename Masks>
  static CONV_DEVICE void clear_padding(float* values, int first, const Masks& masks) {
#pragma unroll
    for (int i = first; i < first + Tokens::kFloats; ++i)
      values[i] = masks(i, 0) ? values[i] : 0.0f;
  }
};

template <typename T, int kTaps>
struct VecGradients : VecFilter<T, kTaps> {
  static constexpr int kSize = kVecSize<T>;
  static constexpr int kReach = kSize + kTaps - 1;  // the outputs that read a vector's inputs
  using Tokens = Simd<kSize>;

  float dfilter[kTaps + 1][1] = {};  // the weights by lag, then the bias

  // Fills the first kSize of `dsums`, the gradients before the activation, with 0 outside the
  // sequence. Where this thread `owns` the vector, it also adds them to the filter's gradient.
  template <typename Dout, typename Masks>
  CONV_DEVICE void find_dsums(const VecInputs<T, kTaps>& inputs, const Dout& dout,
                              const Masks& masks, VecBounds bounds, bool owns,
                              float (&dsums)[kReach]) {
    with_silu_or_identity(this->activation, [&](Activation constant) {
      float sums[kSize];
      this->sum(inputs, masks, sums);
#pragma unroll
      for (int i = 0; i < kSize; i += Tokens::kFloats) {
        const auto sum = Tokens::get(sums, i);
        Tokens::set(dsums, i, activation_gradient<Math>(constant, sum, Tokens::get(dout, i)));
        this->clear_padding(dsums, i, masks);
      }
    });
    // A warp that has an end of a sequence runs both ways. For a wide filter that costs more than
    // always taking the second.
    if (kTaps <= kLargeStencil && bounds.covers(kSize)) {
      if (owns) add_to_filter(inputs, dsums, masks);
      return;
    }
    const uint32_t inside = bounds.inside();
#pragma unroll
    for (int i = 0; i < kSize; ++i) dsums[i] = inside >> i & 1 ? dsums[i] : 0.0f;
    if (owns)
      add_to_filter(inputs, dsums,
                    [&](int i, int lag) { return (inside >> i & 1) && masks(i, lag); });
  }

  template <typename Masks>
  CONV_DEVICE void add_to_inputs(const float (&dsums)[kReach], const Masks& masks,
                                 float (&dinputs)[kSize]) const {
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      if (lag > 0 && !has_tap(this->taps, lag)) continue;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (masks(i + lag, lag))
          dinputs[i] = fmaf(this->weights[lag][0], dsums[i + lag], dinputs[i]);
      }
    }
  }

 private:
  // The sums of taps that the filter lacks are never read, so they need no mask.
  template <typename Masks>
  CONV_DEVICE void add_to_filter(const VecInputs<T, kTaps>& inputs, const float (&dsums)[kReach],
                                 const Masks& masks) {
    // nvcc would branch around each token of a wide filter. Interleaved, they get predicates.
    constexpr int kTogether = kTaps > kLargeStencil && !kBuiltForAmd ? 4 : 1;
#pragma unroll
    for (int first = 0; first < kSize; first += kTogether) {
#pragma unroll
      for (int n = 0; n < kTaps * kTogether; ++n) {
        const int i = first + n % kTogether, lag = n / kTogether;
        if (lag == 0) dfilter[kTaps][0] += dsums[i];
        if (masks(i, lag)) dfilter[lag][0] = fmaf(inputs[i - lag], dsums[i], dfilter[lag][0]);
      }
    }
  }
};

}  // namespace causal_conv1d::gpu
