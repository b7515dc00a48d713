// Plain views of tensors: all that a backend knows of torch.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define CONV_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define CONV_INLINE inline
#endif

// Keeps a rare branch's code out of the way of the usual one.
#define CONV_RARELY(condition) __builtin_expect(static_cast<bool>(condition), false)

namespace causal_conv1d {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

CONV_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Floating-point values indexed by (batch, channel, time). Strides count elements; an axis that the
// tensor lacks, or of size 1, has stride 0. An absent or empty tensor has no data.
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t channel_stride = 0;
  int64_t time_stride = 0;
  DType dtype = DType::kFloat32;

  CONV_INLINE explicit operator bool() const { return data != nullptr; }

  CONV_INLINE int64_t offset(int64_t batch, int64_t channel, int64_t time) const {
    return batch * batch_stride + channel * channel_stride + time * time_stride;
  }

  template <typename T>
  CONV_INLINE T* at(int64_t batch, int64_t channel, int64_t time) const {
    return static_cast<T*>(data) + offset(batch, channel, time);
  }
};

enum class IndexType : int32_t { kBool, kInt32, kInt64 };

// Integers indexed by batch, or by (batch, time).
struct IndexView {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t time_stride = 0;
  IndexType type = IndexType::kInt32;

  CONV_INLINE explicit operator bool() const { return data != nullptr; }

  CONV_INLINE int64_t operator()(int64_t batch, int64_t time = 0) const {
    const int64_t offset = batch * batch_stride + time * time_stride;
    if (type == IndexType::kInt32) return static_cast<const int32_t*>(data)[offset];
    if (type == IndexType::kInt64) return static_cast<const int64_t*>(data)[offset];
    return static_cast<const uint8_t*>(data)[offset];
  }
};

}  // namespace causal_conv1d
