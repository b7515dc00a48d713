// c * conv(b * v), where b, c and v are the three slices of `x`.
#pragma once

#include "identity.h"

namespace causal_conv1d::gpu {

template <typename T, int kChannels>
struct Gated : Identity<T, kChannels> {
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

}  // namespace causal_conv1d::gpu
