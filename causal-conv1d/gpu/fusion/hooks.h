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
      : HooksOf<kFusion, T, kChannels>(args, channel), slice_bytes(args.slice_bytes) {}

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

  // Slides the stencil on to the token `x`, and returns its result.
  template <int kTaps>
  CONV_DEVICE Token step(Stencil<kTaps, kChannels>& stencil, const Token* x, Activation activation,
                         TapMask taps) const {
    float outputs[kChannels];
    stencil.push(this->prologue(x));
    stencil.output(silu_or_identity(activation), taps, outputs);
    return this->epilogue(x, Token::round(outputs));
  }
};

// A GradientStencil with a fusion's epilogue_gradient before it, and its prologue_gradient after.
template <typename Hooks, int kTaps, int kChannels>
struct FusedGradientStencil : GradientStencil<kTaps, kChannels> {
  typename Hooks::Saved saved[kTaps] = {};  // by age, like `dinputs`

  // `tokens` are the slices of `x`, and then `dout`.
  CONV_DEVICE void step(const Hooks& hooks, const typename Hooks::Token* tokens,
                        Activation activation, TapMask taps, bool owns) {
    const auto dout = tokens[Hooks::kSlices];
    this->push(hooks.prologue(tokens));
#pragma unroll
    for (int age = kTaps - 1; age > 0; --age) saved[age] = saved[age - 1];
    GradientStencil<kTaps, kChannels>::step(
        silu_or_identity(activation), taps, dout, owns, [&](const auto& outputs, auto& douts) {
          saved[0] = hooks.epilogue_gradient(tokens, dout, outputs, douts);
        });
  }

  // The gradient of the token `age` steps back.
  CONV_DEVICE typename Hooks::Slices dx(const Hooks& hooks, int age) const {
    typename Hooks::Slices dx;
    hooks.prologue_gradient(saved[age], this->dinputs[age], dx.of);
    return dx;
  }
};

// Writes one channel of a sequence's final state, which holds the prologue's results.
template <Fusion kFusion, typename T>
CONV_DEVICE void save_state(const Conv& conv, const FusionArgs& args, const View& target,
                            const Sequence& sequence, int64_t channel) {
  save_state(conv, target, unpadded(conv, sequence), channel, [&](int64_t position, bool wanted) {
    if constexpr (traits_of(kFusion).has_prologue) {
      const FusionHooks<kFusion, T, 1> hooks(args, channel);
      const T* x = conv.x.at<T>(sequence.batch, channel, sequence.begin + position);
      if (wanted && position >= 0) return hooks.prologue(hooks.load(x).of)[0];
    }
    return input_at(conv, sequence, channel, position, wanted);
  });
}

}  // namespace causal_conv1d::gpu
