// What the builds of the kernels share. There is one for each instruction set (ISA).
//
// An ISA's source file includes this header, enables its instructions, and then includes the
// kernels into the namespace CONV_ISA. Shared code must be included here, before that: the linker
// keeps one copy of an inline function, and that copy has to run on any processor.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../backend.h"
#include "../draft.h"
#include "plan.h"
#include "prefetch.h"
#include "scalar_math.h"

#define CONV_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define CONV_BEGIN_TARGET(features) \
  CONV_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CONV_END_TARGET CONV_PRAGMA(clang attribute pop)
#else
#define CONV_BEGIN_TARGET(features) CONV_PRAGMA(GCC push_options) CONV_PRAGMA(GCC target(features))
#define CONV_END_TARGET CONV_PRAGMA(GCC pop_options)
#endif

namespace causal_conv1d::cpu {

// Where a forward pass leaves each sequence's last inputs.
struct StateOutput {
  View states;  // optional
  bool is_pool;
};

// One ISA's entry points. They expect valid index values, at least one channel, and `seq_idx` as
// contiguous int32.
struct Kernels {
  void (*forward)(const Conv&, const View& out, const StateOutput&, Context&);
  void (*backward)(const Conv&, const Gradients&, Context&);
  void (*draft)(const Conv&, const Drafts&, const View& out, Context&);
};

extern const Kernels kBaseline, kAvx2, kAvx512;

// Zeroed floats that start on a cache line.
class AlignedFloats {
 public:
  explicit AlignedFloats(int floats) : lines_(divide_up(floats, kLineFloats)) {}
  float* data() { return reinterpret_cast<float*>(lines_.data()); }

 private:
  static constexpr int kLineFloats = 16;
  struct alignas(kLineFloats * sizeof(float)) Line {
    float values[kLineFloats];
  };
  std::vector<Line> lines_;
};

}  // namespace causal_conv1d::cpu
