// The hooks of a fusion, with defaults that do nothing. A fusion derives from this, and hides those
// that it needs. Each works on a thread's channels of one token, and `x` has that token's slices.
#pragma once

#include "../common/vec.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// What a kernel is given for its hooks. It is small, as every byte adds to the time of a launch.
struct FusionArgs {
  struct Part {
    void* data;  // less `first_channel` elements, so the convolution's channel indexes it
    int64_t batch_stride;
    int32_t time_stride;
    uint32_t first_channel = UINT32_MAX;
  } parts[kMaxParts];
  int64_t slice_bytes;      // from one slice of `x` to the next
  uint32_t normalised = 0;  // a bit for each part
  float eps;

  explicit FusionArgs(const Call& call)
      : slice_bytes(call.conv.channels * size_of(call.conv.x.dtype)), eps(call.outputs.eps) {
    int64_t channel = 0;
    for (int i = 0; i < call.outputs.part_count; ++i) {
      const auto& [view, channels, head_size] = call.outputs.parts[i];
      parts[i] = {static_cast<char*>(view.data) - channel * size_of(view.dtype), view.batch_stride,
                  static_cast<int32_t>(view.time_stride), static_cast<uint32_t>(channel)};
      normalised |= (head_size > 0) << i;
      channel += channels;
    }
  }
};

template <typename T, int kChannels>
struct Identity {
  using Token = Vec<T, kChannels>;
  using Floats = float[kChannels];

  CONV_DEVICE Identity(const FusionArgs&, int64_t /*channel*/) {}

  // The tensor that holds this thread's channels of `out`, or of `dout`.
  template <typename Tensor>
  CONV_DEVICE const Tensor& own_part(const Tensor& whole) const {
    return whole;
  }

  // The convolution's input.
  CONV_DEVICE Token prologue(const Token* x) const { return x[0]; }

  // The result, given the convolution's rounded output.
  CONV_DEVICE Token epilogue(const Token* /*x*/, Token conv) const { return conv; }

  // Follows the epilogue where results depend on other lanes. It takes a few tokens together, since
  // they can share the shuffles, and its gradient comes before the epilogue's.
  static constexpr int kForwardGroup = 1, kBackwardGroup = 1;

  template <int kTokens>
  CONV_DEVICE void normalise(Token (& /*results*/)[kTokens]) const {}

  template <int kTokens>
  CONV_DEVICE void normalise_gradient(const Floats (& /*conv*/)[kTokens],
                                      Floats (& /*dconv*/)[kTokens]) const {}

  // What epilogue_gradient keeps for prologue_gradient, which runs kTaps - 1 tokens later.
  struct Saved {};

  // `dconv` comes as `dout`, and leaves as the gradient of the convolution's output.
  CONV_DEVICE Saved epilogue_gradient(const Token* /*x*/, Token /*dout*/, const Floats& /*conv*/,
                                      Floats& /*dconv*/) const {
    return {};
  }

  // Fills the slices of `dx`, given the gradient of the convolution's input.
  CONV_DEVICE void prologue_gradient(Saved, const Floats& dinput, Token* dx) const {
    dx[0] = Token::round(dinput);
  }
};

}  // namespace causal_conv1d::gpu
