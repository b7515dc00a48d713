// Each fusion's hooks, which identity.h explains. _fusions.py has the same steps in PyTorch.
#pragma once

#include "../common/lanes.h"
#include "../common/simd.h"
#include "identity.h"

namespace causal_conv1d::gpu {

template <Fusion kFusion, typename T, int kChannels>
struct HooksOf : Identity<T, kChannels> {
  static_assert(kFusion == Fusion::kNone, "this fusion has no hooks");
  using Identity<T, kChannels>::Identity;
};

// c * conv(b * v), where b, c and v are the three slices of `x`.
template <typename T, int kChannels>
struct HooksOf<Fusion::kGated, T, kChannels> : Identity<T, kChannels> {
  using Identity<T, kChannels>::Identity;
  using Token = Vec<T, kChannels>;
  using Floats = float[kChannels];
  enum Slice { kB, kC, kV };

  CONV_DEVICE Token prologue(const Token* x) const { return product(x[kB], x[kV]); }

  CONV_DEVICE Token epilogue(const Token* x, Token conv) const { return product(x[kC], conv); }

  struct Saved {
    Token b, dc, v;
  };

  CONV_DEVICE Saved epilogue_gradient(const Token* x, Token dout, const Floats& conv,
                                      Floats& dconv) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) dconv[c] *= x[kC][c];
    return {x[kB], product(dout, conv), x[kV]};
  }

  CONV_DEVICE void prologue_gradient(Saved saved, const Floats& dinput, Token* dx) const {
    dx[kB] = product(saved.v, dinput);
    dx[kC] = saved.dc;
    dx[kV] = product(saved.b, dinput);
  }

 private:
  template <typename Factor>
  static CONV_DEVICE Token product(Token a, const Factor& b) {
    return Token::round_each([&](int c) { return a[c] * b[c]; });
  }
};

// x + conv(x).
template <typename T, int kChannels>
struct HooksOf<Fusion::kResidual, T, kChannels> : Identity<T, kChannels> {
  using Identity<T, kChannels>::Identity;
  using Token = Vec<T, kChannels>;
  using Floats = float[kChannels];

  CONV_DEVICE Token epilogue(const Token* x, Token conv) const {
    return Token::round_each([&](int c) { return x[0][c] + conv[c]; });
  }

  using Saved = Token;

  CONV_DEVICE Saved epilogue_gradient(const Token*, Token dout, const Floats&, Floats&) const {
    return dout;
  }

  CONV_DEVICE void prologue_gradient(Saved dout, const Floats& dinput, Token* dx) const {
    dx[0] = Token::round_each([&](int c) { return dout[c] + dinput[c]; });
  }
};

// The convolution's channels go to several tensors. Some are normalised by head:
// h * rsqrt(sum(h * h) + eps).
template <typename T, int kChannels>
struct HooksOf<Fusion::kSplit, T, kChannels> : Identity<T, kChannels> {
  static_assert(kChannels == traits_of(Fusion::kSplit).channels);
  using Token = Vec<T, kChannels>;
  using Floats = float[kChannels];
  // Without cp.async, a backward on two tokens at once would spill on a Radeon.
  static constexpr int kForwardGroup = 4, kBackwardGroup = kBuiltForAmd ? 1 : 2;

  CONV_DEVICE HooksOf(const FusionArgs& args, int64_t channel)
      : Identity<T, kChannels>(args, channel),
        part_(args.parts[0]),
        is_normalised_(args.normalised & 1),
        eps_(args.eps) {
    // Indexing `parts` at run time would copy the kernel's arguments to local memory.
#pragma unroll
    for (int i = 1; i < kMaxParts; ++i) {
      if (static_cast<uint32_t>(channel) >= args.parts[i].first_channel) {
        part_ = args.parts[i];
        is_normalised_ = args.normalised >> i & 1;
      }
    }
  }

  template <typename Tensor>
  CONV_DEVICE Tensor own_part(const Tensor&) const {
    return Tensor(View{part_.data, part_.batch_stride, 1, part_.time_stride, kDTypeOf<T>});
  }

  // A token gets the same bits in a group of any size, so streaming stays exact.
  template <int kTokens>
  CONV_DEVICE void normalise(Token (&results)[kTokens]) const {
    if (!is_normalised_) return;
    float scales[kTokens];
    gather_results<kLanes>(rsqrtf(head_dot(results, results) + eps_), scales);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      Floats scaled;
#pragma unroll
      for (int c = 0; c < kChannels; c += Channels::kFloats)
        Channels::set(scaled, c, Channels::get(results[i], c) * scales[i]);
      results[i] = Token::round(scaled);
    }
  }

  template <int kTokens>
  CONV_DEVICE void normalise_gradient(const Floats (&conv)[kTokens],
                                      Floats (&dconv)[kTokens]) const {
    if (!is_normalised_) return;
    const float scale = rsqrtf(head_dot(conv, conv) + eps_);
    float scales[kTokens], projections[kTokens];
    gather_results<kLanes>(scale, scales);
    gather_results<kLanes>(head_dot(conv, dconv) * scale * scale, projections);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
#pragma unroll
      for (int c = 0; c < kChannels; c += Channels::kFloats) {
        const auto across = multiply_add(Channels::get(conv[i], c), Channels::all(-projections[i]),
                                         Channels::get(dconv[i], c));
        Channels::set(dconv[i], c, across * scales[i]);
      }
    }
  }

 private:
  using Channels = Simd<kChannels>;
  static constexpr int kLanes = traits_of(Fusion::kSplit).lanes;

  // The dot product over a head, of the token that falls to this lane.
  template <typename Values, int kTokens>
  static CONV_DEVICE float head_dot(const Values (&a)[kTokens], const Values (&b)[kTokens]) {
    float sums[kTokens] = {};
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums[i] = fmaf(a[i][c], b[i][c], sums[i]);
    }
    return scattered_total<kLanes>(sums);
  }

  FusionArgs::Part part_;
  bool is_normalised_;
  const float& eps_;
};

}  // namespace causal_conv1d::gpu
