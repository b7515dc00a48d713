// The kernels for any processor: SSE2 on x86-64, NEON on aarch64.
#include "isa.h"

#define CONV_ISA baseline
#define CONV_LANES 4
#include "backward.h"
#include "draft.h"
#include "forward.h"

namespace causal_conv1d::cpu {
const Kernels kBaseline = {baseline::forward, baseline::backward, baseline::draft};
}
