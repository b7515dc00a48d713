// The seam between the kernels and the fusions. A kernel moves every token through it, and with
// Fusion::kNone it compiles to nothing.
#pragma once

#include "../common/element.h"
#include "../common/window.h"
#include "gated.h"
#include "residual.h"
#include "split.h"

namespace causal_conv1d::gpu {

template <Fusion kFusion, typename T, int kChannels>
using HooksOf = std::conditional_t<
    kFusion == Fusion::kGated, Gated<T, kChannels>,
    std::conditional_t<kFusion == Fusion::kResidual, Residual<T, kChannels>,
                       std::conditional_t<kFusion == Fusion::kSplit, Split<T, kChannels>,
                                          Identity<T, kChannels>>>>;

// A fusion's hooks for one thread, with the loads and stores of its slices.
template <Fusion kFusion, typename T, int kChannels>
struct Seam : HooksOf<kFusion, T, kChannels> {
  using Token = Vec<T, kChannels>;
  static constexpr int kSlices = slices_of(kFusion);

  // One token of `x` or of `dx`.
  struct Slices {
    Token of[kSlices];
  };

  const int64_t& slice_bytes;

  // Tells the compiler which activations a call can have.
  static CONV_DEVICE Activation compiled(Activation activation) {
    return compiled_activation(kFusion, activation);
  }

  CONV_DEVICE Seam(const FusionArgs& args, int64_t channel)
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

  // Slides the window on to the token `x`, and returns its result.
  template <int kTaps>
  CONV_DEVICE Token step(Window<kTaps, kChannels>& window, const Token* x, Activation activation,
                         TapMask taps) const {
    float outputs[kChannels];
    window.push(this->prologue(x));
    window.output(activation, taps, outputs);
    return this->epilogue(x, Token::round(outputs));
  }
};

// A GradientWindow between a fusion's two gradients.
template <typename Seam, int kTaps, int kChannels>
struct FusedGradientWindow : GradientWindow<kTaps, kChannels> {
  typename Seam::Saved saved[kTaps] = {};  // by age, like `dinputs`

  // `tokens` are the slices of `x`, and then `dout`.
  CONV_DEVICE void step(const Seam& seam, const typename Seam::Token* tokens, Activation activation,
                        TapMask taps, bool owns) {
    const auto dout = tokens[Seam::kSlices];
    this->push(seam.prologue(tokens));
#pragma unroll
    for (int age = kTaps - 1; age > 0; --age) saved[age] = saved[age - 1];
    GradientWindow<kTaps, kChannels>::step(
        activation, taps, dout, owns, [&](const auto& outputs, auto& douts) {
          saved[0] = seam.epilogue_gradient(tokens, dout, outputs, douts);
        });
  }

  // Of the token `age` steps back.
  CONV_DEVICE typename Seam::Slices dx(const Seam& seam, int age) const {
    typename Seam::Slices dx;
    seam.prologue_gradient(saved[age], this->dinputs[age], dx.of);
    return dx;
  }
};

// Writes one channel of a sequence's final state, which holds the prologue's results.
template <Fusion kFusion, typename T>
CONV_DEVICE void save_state(const Conv& conv, const FusionArgs& args, const View& target,
                            const Sequence& sequence, int64_t channel) {
  save_state(conv, target, unpadded(conv, sequence), channel, [&](int64_t position, bool wanted) {
    if constexpr (has_prologue(kFusion)) {
      const Seam<kFusion, T, 1> seam(args, channel);
      const T* x = conv.x.at<T>(sequence.batch, channel, sequence.begin + position);
      if (wanted && position >= 0) return seam.prologue(seam.load(x).of)[0];
    }
    return input_at(conv, sequence, channel, position, wanted);
  });
}

}  // namespace causal_conv1d::gpu
