// The kernels for x86-64 with AVX-512.
#if defined(__x86_64__)
#include "isa.h"

#define CONV_ISA avx512
#define CONV_LANES 16
CONV_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
#include "backward.h"
#include "draft.h"
#include "forward.h"
CONV_END_TARGET

namespace causal_conv1d::cpu {
const Kernels kAvx512 = {avx512::forward, avx512::backward, avx512::draft};
}
#endif
