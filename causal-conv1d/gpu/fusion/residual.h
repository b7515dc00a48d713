// x + conv(x).
#pragma once

#include "identity.h"

namespace causal_conv1d::gpu {

template <typename T, int kChannels>
struct Residual : Identity<T, kChannels> {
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

}  // namespace causal_conv1d::gpu
