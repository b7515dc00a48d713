// Lends torch's device, stream, allocator and threads to a backend for one call.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "argument.h"
#include "route_switches.h"

#if defined(CUDA_KERNEL) || defined(ROCM_KERNEL)
// Torch's header declares this only under USE_CUDA, but its ROCm build exports it too.
extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void**);
#endif

namespace causal_conv1d::ops {

class TorchContext final : public Context {
 public:
  explicit TorchContext(const Argument& x) : x_(x) {
    RouteSwitches::apply_to(*this);
#if defined(CUDA_KERNEL) || defined(ROCM_KERNEL)
    device = x.device_index;
    // A guard costs host time even where it changes nothing.
    if (device != torch::stable::accelerator::getCurrentDeviceIndex()) guard_.emplace(device);
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
#endif
  }

  Tensor empty(Sizes sizes, Sizes strides, int32_t dtype) {
    AtenTensorHandle handle = nullptr;
    if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, x_.device_type,
                                 x_.device_index, &handle) != AOTI_TORCH_SUCCESS) {
      fail_to_allocate(sizes, dtype);
    }
    held_bytes_ += bytes_of(sizes, dtype);
    return Tensor(handle);
  }

  // With the strides of torch.empty_like, which is a microsecond slower.
  Tensor empty_like(const Argument& like) {
    int64_t strides[3];
    if (like.dense_strides(strides)) {
      return empty(like.sizes, Sizes(strides, like.rank()), like.dtype);
    }
    try {
      Tensor result = torch::stable::empty_like(*like.tensor);
      held_bytes_ += bytes_of(like.sizes, like.dtype);
      return result;
    } catch (const std::runtime_error&) {
      fail_to_allocate(like.sizes, like.dtype);
    }
  }

  void* scratch(size_t bytes) override {
    scratch_.push_back(empty({static_cast<int64_t>(bytes)}, {1}, aoti_torch_dtype_uint8()));
    return scratch_.back().data_ptr();
  }

  void parallel_for(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& body) override {
    torch::stable::parallel_for(0, count, grain, body);
  }

 private:
  // A double, since the product of an expanded tensor's sizes may overflow an integer.
  static double bytes_of(Sizes sizes, int32_t dtype) {
    double bytes = aoti_torch_dtype_element_size(dtype);
    for (const int64_t size : sizes) bytes *= size;
    return bytes;
  }

  // The C interface drops torch's own error. _backends/native.py reads the two sizes from this
  // message, and allocates them again to get it.
  [[noreturn]] void fail_to_allocate(Sizes sizes, int32_t dtype) const {
    const auto text = [](double bytes) {
      return std::to_string(static_cast<int64_t>(std::min(bytes, 0x1p62)));
    };
    throw std::runtime_error("holding " + text(held_bytes_) + " bytes, could not allocate " +
                             text(bytes_of(sizes, dtype)) + " more");
  }

  const Argument& x_;
  double held_bytes_ = 0;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  // Torch's allocator hands freed memory only to later work on the same stream.
  std::vector<Tensor> scratch_;
};

}  // namespace causal_conv1d::ops
