// The kernels for x86-64 with AVX2.
#if defined(__x86_64__)
#include "isa.h"

#define CONV_ISA avx2
#define CONV_LANES 8
CONV_BEGIN_TARGET("avx2,fma,f16c")
#include "backward.h"
#include "draft.h"
#include "forward.h"
CONV_END_TARGET

namespace causal_conv1d::cpu {
const Kernels kAvx2 = {avx2::forward, avx2::backward, avx2::draft};
}
#endif
