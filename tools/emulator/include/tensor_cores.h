// The twins of ldmatrix and mma.m16n8k16, after the figures of PTX's manual.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace emulator {

// Calls `read(values)` with the `own` of all 32 lanes. A shuffle is where they wait for each other.
template <typename Value, typename Read>
void with_all_lanes(const Value& own, Read read) {
  static Value values[32];
  __shfl_xor_sync(~0u, 0.0f, 1);
  values[threadIdx.x % 32] = own;
  __shfl_xor_sync(~0u, 0.0f, 1);
  read(values);
}

struct TensorCores {
  // Lane 8 i + r names row r of matrix i. Lane 4 g + q gets its elements (g, 2 q) and (g, 2 q + 1).
  template <bool kTransposed>
  static void load(uint32_t (&to)[4], const void* row) {
    struct Row {
      uint16_t elements[8];
    };
    const uint4 words = *static_cast<const uint4*>(row);  // whole, for the sanitizers
    with_all_lanes(__builtin_bit_cast(Row, words), [&](const Row* rows) {
      const int g = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
      for (int i = 0; i < 4; ++i, rows += 8) {
        const auto at = [&](int c) -> uint32_t {
          return kTransposed ? rows[c].elements[g] : rows[g].elements[c];
        };
        to[i] = at(column) | at(column + 1) << 16;
      }
    });
  }

  // Lane 4 g + q holds the rows g and g + 8 of `a` and `sums`, and column g of `b`. Along their
  // other axis it holds 2 q and 2 q + 1, and in `a` and `b` those plus 8.
  template <typename T>
  static void multiply_add(const uint32_t (&a)[4], const uint32_t* b, float (&sums)[4]) {
    struct Operands {
      float words[6][2];  // of `a`, then of `b`
    } own;
    for (int i = 0; i < 12; ++i) {
      const uint32_t word = i < 8 ? a[i / 2] : b[i / 2 - 4];
      own.words[i / 2][i % 2] = widen(__builtin_bit_cast(T, uint16_t(word >> i % 2 * 16)));
    }
    with_all_lanes(own, [&](const Operands* lanes) {
      const int g = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
      for (int i = 0; i < 4; ++i) {
        const Operands *of_row = lanes + 4 * g, *of_column = lanes + 4 * (column + i % 2);
        for (int k = 0; k < 16; ++k) {
          sums[i] += of_row[k % 8 / 2].words[k / 8 * 2 + i / 2][k % 2] *
                     of_column[k % 8 / 2].words[4 + k / 8][k % 2];
        }
      }
    });
  }

 private:
  static float widen(__half value) { return __half2float(value); }
  static float widen(__nv_bfloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }
};

}  // namespace emulator
