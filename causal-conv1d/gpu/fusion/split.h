// The convolution's channels go to several tensors. Some are normalised by head:
// h * rsqrt(sum(h * h) + eps).
#pragma once

#include "identity.h"

namespace causal_conv1d::gpu {

template <typename T, int kChannels>
class Split : public Identity<T, kChannels> {
 public:
  static_assert(kChannels == kHeadLaneChannels);
  using Token = Vec<T, kChannels>;
  using Floats = float[kChannels];
  using typename Identity<T, kChannels>::Saved;

  CONV_DEVICE Split(const FusionArgs& args, int64_t channel)
      : Identity<T, kChannels>(args, channel),
        part_(args.parts[0]),
        is_normalised_(args.normalised & 1),
        eps_(args.eps) {
    // An index known only at run time would make the thread copy the kernel's arguments.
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

  CONV_DEVICE Token epilogue(const Token*, Token conv) const {
    if (!is_normalised_) return conv;
    const float scale = rsqrtf(head_dot(conv, conv) + eps_);
    return Token::round_each([&](int c) { return conv[c] * scale; });
  }

  CONV_DEVICE Saved epilogue_gradient(const Token*, Token, const Floats& conv,
                                      Floats& dconv) const {
    if (!is_normalised_) return {};
    const float squares = head_dot(conv, conv), along = head_dot(conv, dconv);
    const float scale = rsqrtf(squares + eps_);
    const float projection = along * scale * scale;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) dconv[c] = (dconv[c] - conv[c] * projection) * scale;
    return {};
  }

 private:
  // Every lane gets the same bits, in every kernel, so streaming stays exact.
  template <typename Values>
  static CONV_DEVICE float head_dot(const Values& a, const Values& b) {
    float sum = 0.0f;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sum = fmaf(a[c], b[c], sum);
    return sum_of_lanes<kHeadLanes>(sum);
  }

  FusionArgs::Part part_;
  bool is_normalised_;
  const float& eps_;
};

}  // namespace causal_conv1d::gpu
