// A vector of float32 for the instruction set being compiled, and all that differs between them.
#pragma once

#include "isa.h"

namespace causal_conv1d::cpu::CONV_ISA {

constexpr int kLanes = CONV_LANES;
using Vector = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <typename Body>
inline void with_element_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(Float16{});
    case DType::kBFloat16:
      return body(BFloat16{});
  }
}

template <typename Value = Vector>
inline Value read(const void* source) {
  Value value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <typename Value>
inline void write(void* target, Value value) {
  std::memcpy(target, &value, sizeof value);
}

inline Vector splat(float value) { return value - Vector{}; }  // adding would lose a negative zero

inline Vector keep_where(Ints mask, Vector values) { return mask ? values : Vector{}; }

// Lane i of the result is lane kIndex[i] of `a` followed by `b`.
template <int... kIndex>
inline Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

// `widen` reads kLanes elements, and `narrow` writes them, rounded to the nearest even.
inline Vector widen(const float* source) { return read(source); }
inline void narrow(float* target, Vector values) { write(target, values); }

inline Words widen_bits(const void* source) {
#if CONV_LANES == 16  // GCC converts in two halves
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(source)));
#elif CONV_LANES == 8
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(source)));
#else
  return __builtin_convertvector(read<HalfWords>(source), Words);
#endif
}

inline Vector widen(const BFloat16* source) { return Vector(widen_bits(source) << 16); }

inline void narrow(BFloat16* target, Vector values) {
  const Words bits = Words(values);
  const Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : ~Words{};
  write(target, __builtin_convertvector(rounded >> 16, HalfWords));
}

// Products are fused in `multiply_add` or nowhere (the build turns contraction off), so that an
// output has the same bits whichever loop computes it.
#if CONV_LANES == 16
using Math = ScalarMath</*kHasFma=*/true>;
inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
inline Vector widen(const Float16* source) {
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(source));
}
inline void narrow(Float16* target, Vector values) {
  write(target, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
#elif CONV_LANES == 8
using Math = ScalarMath</*kHasFma=*/true>;
inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
inline Vector widen(const Float16* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }
inline void narrow(Float16* target, Vector values) {
  write(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
using Math = ScalarMath</*kHasFma=*/true>;
inline Vector multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
inline Vector widen(const Float16* source) { return vcvt_f32_f16(read<float16x4_t>(source)); }
inline void narrow(Float16* target, Vector values) { write(target, vcvt_f16_f32(values)); }
#else
using Math = ScalarMath</*kHasFma=*/false>;
inline Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

constexpr uint32_t kExponentGap = (127 - 15) << 23;
constexpr uint32_t kHalfBits = 126 << 23;  // of 0.5f, whose last place is a float16 subnormal's

inline Vector widen(const Float16* source) {
  const Words bits = widen_bits(source), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + kExponentGap;
  const Words subnormal = Words(Vector(magnitude + kHalfBits) - 0.5f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Vector((magnitude < 0x7c00 ? finite : normal + kExponentGap) | (bits ^ magnitude) << 16);
}

inline void narrow(Float16* target, Vector values) {
  const Words bits = Words(values) & 0x7fffffff;
  const Vector magnitude = Vector(bits);
  const Words normal = (bits - kExponentGap + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words finite = magnitude < 0x1p-14f ? Words(magnitude + 0.5f) - kHalfBits : normal;
  const Words beyond = 0x7c00 | (Words(values != values) & 0x200);
  const Words result = (magnitude < 0x1p16f ? finite : beyond) | (Words(values) ^ bits) >> 16;
  write(target, __builtin_convertvector(result, HalfWords));
}
#endif

}  // namespace causal_conv1d::cpu::CONV_ISA
