// Vectors: neighbouring elements that move together. All reinterpreting of tensor data is here.
#pragma once

#include "layout.h"
#include "vendor.h"

namespace causal_conv1d::gpu {

template <typename T>
constexpr DType kDTypeOf = std::is_same_v<T, float>  ? DType::kFloat32
                           : std::is_same_v<T, Half> ? DType::kFloat16
                                                     : DType::kBFloat16;

// The elements in the widest access.
template <typename T>
constexpr int kVecSize = kMaxVecBytes / sizeof(T);

// Elements stay in raw 32-bit words until they are used, as converting one stalls on its load.
template <typename T, int kCount>
struct Vec {
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr int kAlignment = access_bytes(kBytes);
  static constexpr bool kPairs = sizeof(T) == 2;
  static_assert(kCount == 1 || kBytes % 4 == 0);

  uint32_t words[(kBytes + 3) / 4];

  // `source` and `target` are multiples of kAlignment.
  static CONV_DEVICE Vec load(const void* source) {
    Vec vec;
#pragma unroll
    for (int i = 0; i < kBytes / kAlignment; ++i) {
      const Access access = static_cast<const Access*>(source)[i];
      if constexpr (kAlignment <= 4) vec.words[i] = access;
      if constexpr (kAlignment > 4) copy_bytes<kAlignment>(&vec.words[i * kAlignment / 4], &access);
    }
    return vec;
  }

  CONV_DEVICE void store(void* target) const {
#pragma unroll
    for (int i = 0; i < kBytes / kAlignment; ++i) {
      Access access;
      if constexpr (kAlignment <= 4) access = static_cast<Access>(words[i]);
      if constexpr (kAlignment > 4) copy_bytes<kAlignment>(&access, &words[i * kAlignment / 4]);
      static_cast<Access*>(target)[i] = access;
    }
  }

  // One 16-byte store to global memory, which the compiler may not break up.
  CONV_DEVICE void store_whole(void* target) const {
    store_unbroken(static_cast<FourWords*>(target), bit_cast<FourWords>(words));
  }

  static CONV_DEVICE Vec round(const float (&values)[kCount]) {
    Vec vec;
#pragma unroll
    for (int i = 0; i < kCount; i += kPairs ? 2 : 1) {
      if constexpr (kPairs) vec.words[i / 2] = round_pair<T>(values[i], values[(i + 1) % kCount]);
      if constexpr (!kPairs) vec.words[i] = __float_as_uint(values[i]);
    }
    return vec;
  }

  template <typename Value>
  static CONV_DEVICE Vec round_each(Value value) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = value(i);
    return round(values);
  }

  CONV_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else if constexpr (std::is_same_v<T, Half>) {
      return __half2float(bit_cast<Half>(static_cast<uint16_t>(element(i).words[0])));
    } else {
      return __uint_as_float(words[i]);
    }
  }

  // One element as another type, with its bits untouched where that is the same.
  template <typename Other>
  CONV_DEVICE Vec<Other, 1> as() const {
    static_assert(kCount == 1);
    if constexpr (std::is_same_v<Other, T>)
      return *this;
    else
      return Vec<Other, 1>::round({(*this)[0]});
  }

  // These two move bits, with no conversion.
  CONV_DEVICE Vec<T, 1> element(int i) const {
    return {{kPairs ? words[i / 2] >> (i % 2 * 16) : words[i]}};
  }

  static CONV_DEVICE Vec join(const Vec<T, 1>* elements) {
    Vec vec;
#pragma unroll
    for (int i = 0; i < kCount; i += kPairs ? 2 : 1) {
      const uint32_t bits = elements[i].words[0];
      if constexpr (kPairs)
        vec.words[i / 2] = (bits & 0xffffu) | elements[(i + 1) % kCount].words[0] << 16;
      if constexpr (!kPairs) vec.words[i] = bits;
    }
    return vec;
  }

  // For elements that lie `stride` apart.
  static CONV_DEVICE Vec gather(const T* source, int64_t stride) {
    Vec<T, 1> elements[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) elements[i] = Vec<T, 1>::load(source + i * stride);
    return join(elements);
  }

  CONV_DEVICE void scatter(T* target, int64_t stride) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) element(i).store(target + i * stride);
  }

 private:
  using Access = std::conditional_t<
      kAlignment == 16, FourWords,
      std::conditional_t<kAlignment == 8, TwoWords,
                         std::conditional_t<kAlignment == 4, uint32_t, uint16_t>>>;
};

// One element of a view whose dtype is known only at run time. It has no branch, so that several
// loads can be in flight before the first value is needed.
struct DynamicElement {
  uint32_t bits = 0;

  static CONV_DEVICE DynamicElement load(const void* data, DType dtype, int64_t offset,
                                         bool wanted = true) {
    const char* source = static_cast<const char*>(data) + offset * size_of(dtype);
    uint32_t wide = 0, narrow = 0;
    if (wanted && dtype == DType::kFloat32) wide = Vec<float, 1>::load(source).words[0];
    if (wanted && dtype != DType::kFloat32) narrow = Vec<Half, 1>::load(source).words[0];
    return {dtype == DType::kFloat32 ? wide : narrow};
  }

  static CONV_DEVICE DynamicElement load(const View& view, int64_t offset) {
    return load(view.data, view.dtype, offset);
  }

  CONV_DEVICE float value(DType dtype) const {
    const float half = Vec<Half, 1>{{bits}}[0];
    return dtype == DType::kFloat16
               ? half
               : __uint_as_float(dtype == DType::kBFloat16 ? bits << 16 : bits);
  }
};

// 0 where it isn't `wanted`.
CONV_DEVICE float load(const View& view, int64_t batch, int64_t channel, int64_t time,
                       bool wanted = true) {
  return DynamicElement::load(view.data, view.dtype, view.offset(batch, channel, time), wanted)
      .value(view.dtype);
}

CONV_DEVICE void store(const View& view, int64_t batch, int64_t channel, int64_t time,
                       float value) {
  char* target =
      static_cast<char*>(view.data) + view.offset(batch, channel, time) * size_of(view.dtype);
  if (view.dtype == DType::kFloat32) Vec<float, 1>::round({value}).store(target);
  if (view.dtype == DType::kFloat16) Vec<Half, 1>::round({value}).store(target);
  if (view.dtype == DType::kBFloat16) Vec<BFloat16, 1>::round({value}).store(target);
}

}  // namespace causal_conv1d::gpu
