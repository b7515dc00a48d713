// How a kernel calls a fusion. Every token goes through FusionHooks, which with Fusion::kNone
// compiles to a plain load and store.
#pragma once

#include "../common/element.h"
#include "../common/stencil.h"
#include "fusions.h"

namespace causal_conv1d::gpu {

// Kernels with hooks lack kOtherActivation. Saying so drops the others' code from their stencils.
CONV_DEVICE Activation silu_or_identity(Activation activation) {
  return activation == Activation::kSilu ? Activation::kSilu : Activation::kIdentity;
}

// A fusion's hooks for one thread, with the loads and stores of its slices.
template <Fusion kFusion, typename T, int kChannels>
struct FusionHooks : HooksOf<kFusion, T, kChannels> {
  using Own = HooksOf<kFusion, T, kChannels>;
  using Token = Vec<T, kChannels>;
  static constexpr int kSlices = traits_of(kFusion).slices;

  // One token of `x` or of `dx`.
  struct Slices {
    Token of[kSlices];
  };

  const int64_t& slice_bytes;

  // Narrows the activation to the fusion's own, so the compiler drops the code of the others.
  static CONV_DEVICE Activation compiled(Activation activation) {
    return compiled_activation(kFusion, activation);
  }

  CONV_DEVICE FusionHooks(const FusionArgs& args, int64_t channel)
      : Own(args, channel), slice_bytes(args.slice_bytes) {}

  CONV_DEVICE Slices load(const void* source) const {
    Slices x;
#pragma unroll
    for (int i = 0; i < kSlices; ++i)
      x.of[i] = Token::load(static_cast<const char*>(source) + i * slice_bytes);
    return x;
  }

  CONV_DEVICE void store(const Slices& dx, char* target) const {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) dx.of[i].store(target + i * slice_bytes);
  }

  // The result of a token, given the convolution's rounded output.
  CONV_DEVICE Token epilogue(const Token* x, Token conv) const {
    Token result[] = {Own::epilogue(x, conv)};
    this->normalise(result);
    return result[0];
  }

  // Slides the stencil on to the token `x`, and returns its result.
  template <int kTaps>
  CONV_DEVICE Token step(Stencil<kTaps, kChannels>& stencil, const Token* x, Activation activation,
                         TapMask taps) const {
    return epilogue(x, convolve(stencil, x, activation, taps));
  }

  // The same for a tile. Token i has the mask `taps_of(i)`, and `put(i, result)` takes its result.
  template <int kTaps, int kTokens, typename TapsOf, typename Put>
  CONV_DEVICE void steps(Stencil<kTaps, kChannels>& stencil, const Slices (&x)[kTokens],
                         Activation activation, TapsOf taps_of, Put put) const {
    constexpr int kGroup = Own::kForwardGroup;
#pragma unroll
    for (int first = 0; first < kTokens; first += kGroup) {
      Token results[kGroup];
#pragma unroll
      for (int i = first; i < first + kGroup; ++i)
        results[i - first] =
            Own::epilogue(x[i].of, convolve(stencil, x[i].of, activation, taps_of(i)));
      this->normalise(results);
#pragma unroll
      for (int i = first; i < first + kGroup; ++i) put(i, results[i - first]);
    }
  }

 private:
  template <int kTaps>
  CONV_DEVICE Token convolve(Stencil<kTaps, kChannels>& stencil, const Token* x,
                             Activation activation, TapMask taps) const {
    float outputs[kChannels];
    stencil.push(this->prologue(x));
    stencil.output(silu_or_identity(activation), taps, outputs);
    return Token::round(outputs);
  }
};

// A GradientStencil with a fusion's epilogue_gradient before it, and its prologue_gradient after.
template <typename Hooks, int kTaps, int kChannels>
struct FusedGradientStencil : GradientStencil<kTaps, kChannels> {
  typename Hooks::Saved saved[kTaps] = {};  // by age, like `dinputs`

  // Steps over kCount tokens, of which the thread owns the first `owned`. `tokens[i].of` has the
  // slices of `x` and then `dout`, `taps_of(i)` is its mask, and `after(i)` follows its step.
  template <int kCount, typename Tokens, typename TapsOf, typename After>
  CONV_DEVICE void steps(const Hooks& hooks, const Tokens& tokens, Activation wanted,
                         TapsOf taps_of, int owned, After after) {
    constexpr int kGroup = kCount < Hooks::kBackwardGroup ? kCount : Hooks::kBackwardGroup;
    constexpr int kDout = Hooks::kSlices;
    const Activation activation = silu_or_identity(wanted);
#pragma unroll
    for (int first = 0; first < kCount; first += kGroup) {
      std::decay_t<decltype(tokens[0])> group[kGroup];
      float outputs[kGroup][kChannels], douts[kGroup][kChannels];
      // A copy runs ahead, for the group's outputs. That is free, as the compiler reuses its sums.
      Stencil<kTaps, kChannels> ahead = *this;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        group[i] = tokens[first + i];
        ahead.push(hooks.prologue(group[i].of));
        ahead.output(activation, taps_of(first + i), outputs[i]);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) douts[i][c] = group[i].of[kDout][c];
      }
      hooks.normalise_gradient(outputs, douts);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
#pragma unroll
        for (int age = kTaps - 1; age > 0; --age) saved[age] = saved[age - 1];
        saved[0] = hooks.epilogue_gradient(group[i].of, group[i].of[kDout], outputs[i], douts[i]);
        this->push(hooks.prologue(group[i].of));
        GradientStencil<kTaps, kChannels>::step(activation, taps_of(first + i), douts[i],
                                                first + i < owned);
        after(first + i);
      }
    }
  }

  template <typename Streams>
  CONV_DEVICE void step(const Hooks& hooks, const Streams& token, Activation activation,
                        TapMask taps, bool owns) {
    steps<1>(hooks, &token, activation, [&](int) { return taps; }, owns, [](int) {});
  }

  // The gradient of the token `age` steps back.
  CONV_DEVICE typename Hooks::Slices dx(const Hooks& hooks, int age) const {
    typename Hooks::Slices dx;
    hooks.prologue_gradient(saved[age], this->dinputs[age], dx.of);
    return dx;
  }
};

// Writes one channel of a sequence's final state, which holds the prologue's results. It goes from
// the oldest column up, so a state that shifts in place is read before it is overwritten.
template <Fusion kFusion, typename T>
CONV_DEVICE void save_state(const Conv& conv, const FusionArgs& args, const View& target,
                            const Sequence& padded, int64_t channel) {
  const Sequence sequence = unpadded(conv, padded);
  const auto input = [&](int64_t position, bool wanted) {
    if constexpr (traits_of(kFusion).has_prologue) {
      const FusionHooks<kFusion, T, 1> hooks(args, channel);
      const T* x = conv.x.at<T>(padded.batch, channel, padded.begin + position);
      if (wanted && position >= 0) return hooks.prologue(hooks.load(x).of)[0];
    }
    return input_at(conv, padded, channel, position, wanted);
  };
  constexpr int kInFlight = kStateColumnsInFlight;
  const int64_t columns = conv.states.columns, oldest = sequence.length - columns;
  // A ring keeps the columns that no new input replaces.
  const bool is_ring = static_cast<bool>(conv.states.ring_position);
  const int64_t first = is_ring && oldest < 0 ? 0 : oldest;
  int64_t column = is_ring ? (sequence.oldest_column + first) % columns : 0;
  for (int64_t position = first; position < sequence.length; position += kInFlight) {
    float values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool shows =
          position + i < sequence.length && reaches_final_state(conv, sequence, position + i);
      values[i] = input(position + i, shows);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (position + i < sequence.length) store(target, sequence.slot, channel, column, values[i]);
      column = column + 1 == columns ? 0 : column + 1;
    }
  }
}

}  // namespace causal_conv1d::gpu
