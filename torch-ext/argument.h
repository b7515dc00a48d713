// A named tensor argument: its checks, and its view for a backend.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>

#include "errors.h"
#include "views.h"

namespace causal_conv1d::ops {

using torch::stable::Tensor;

// Which axis of the tensor serves as a view's row, channel and time.
struct Axes {
  static constexpr int kNone = -1;
  int batch, channel, time;
};

// Checks pass on an absent argument, and its views are empty.
class Argument {
 public:
  // Each property is a call into torch, so each is read once.
  Argument(const char* name, const Tensor* tensor) : name_(name), tensor_(tensor) {
    if (!tensor) return;
    sizes_ = tensor->sizes();
    int64_t* strides = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor->get(), &strides));
    strides_ = strides;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor->get(), &dtype_));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor->get(), &device_.type));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor->get(), &device_.index));
  }
  Argument(const char* name, const Tensor& tensor) : Argument(name, &tensor) {}
  Argument(const char* name, const std::optional<Tensor>& tensor)
      : Argument(name, tensor ? &*tensor : nullptr) {}

  explicit operator bool() const { return tensor_ != nullptr; }
  const char* name() const { return name_; }
  const Tensor& tensor() const { return *tensor_; }
  Sizes sizes() const { return sizes_; }
  int64_t size(int axis) const { return sizes_[axis]; }
  int32_t torch_dtype() const { return dtype_; }
  Device device() const { return device_; }

  // 0 for an axis that the tensor lacks, or of size 1.
  int64_t stride(int axis) const {
    const bool steps = axis >= 0 && axis < static_cast<int>(sizes_.size()) && sizes_[axis] > 1;
    return steps ? strides_[axis] : 0;
  }

  const Argument& shaped(Sizes wanted) const {
    const auto fits = [](int64_t want, int64_t got) { return want == kAny || want == got; };
    if (tensor_ && !std::equal(wanted.begin(), wanted.end(), sizes_.begin(), sizes_.end(), fits)) {
      fail(name_, " must have shape ", Shape{wanted}, ", got ", Shape{sizes_});
    }
    return *this;
  }

  const Argument& beside(const Argument& x) const {
    if (tensor_ && (device_.type != x.device_.type || device_.index != x.device_.index)) {
      fail(name_, " is on ", device_, " but must be with ", x.name_, " on ", x.device_);
    }
    return *this;
  }

  const Argument& typed_as(const Argument& x) const {
    if (tensor_ && dtype_ != x.dtype_) {
      fail(name_, " must have the dtype of ", x.name_, ", ", x.dtype_name(), ", got ",
           dtype_name());
    }
    return *this;
  }

  const Argument& writable() const {
    for (size_t axis = 0; axis < sizes_.size() && !is_empty(); ++axis) {
      if (sizes_[axis] > 1 && strides_[axis] == 0) {
        fail(name_, " is written, so its elements must not overlap, got strides ",
             Shape{Sizes(strides_, sizes_.size())});
      }
    }
    return *this;
  }

  View view(Axes axes = {0, 1, 2}) const {
    if (!tensor_) return {};
    return {data(), stride(axes.batch), stride(axes.channel), stride(axes.time), float_type()};
  }

  IndexView indices() const {
    if (!tensor_) return {};
    const bool narrow = dtype_ == aoti_torch_dtype_int32();
    if (!narrow && dtype_ != aoti_torch_dtype_int64()) {
      fail(name_, " must be int32 or int64, got ", dtype_name());
    }
    return {data(), stride(0), stride(1), narrow ? IndexType::kInt32 : IndexType::kInt64};
  }

  IndexView flags() const {
    if (!tensor_ || dtype_ != aoti_torch_dtype_bool()) return indices();
    return {data(), stride(0), 0, IndexType::kBool};
  }

  // The strides of torch.empty_like for up to three axes. False where they hang on how torch breaks
  // a tie between axes.
  bool dense_strides(int64_t* result) const {
    const int rank = static_cast<int>(sizes_.size());
    bool dense = true, tied = false;
    for (int axis = 0; axis < rank; ++axis) {
      result[axis] = 1;
      tied |= strides_[axis] == 0;
      for (int other = 0; other < rank; ++other) {
        if (strides_[other] < strides_[axis]) result[axis] *= sizes_[other];
        tied |= other != axis && strides_[other] == strides_[axis];
      }
      for (int other = 0; other < axis; ++other) {
        dense &= strides_[other] != strides_[axis] || sizes_[other] == 1 || sizes_[axis] == 1;
      }
      dense &= sizes_[axis] == 1 || result[axis] == strides_[axis];
    }
    if (dense) std::copy_n(strides_, rank, result);
    return !is_empty() && (dense || !tied);
  }

 private:
  bool is_empty() const { return std::find(sizes_.begin(), sizes_.end(), 0) != sizes_.end(); }

  void* data() const {
    if (is_empty()) return nullptr;
    // A null pointer would not tell: a view of a freed storage adds its offset to it.
    int64_t bytes = 0;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor_->get(), &bytes));
    if (bytes == 0) fail(name_, " must have memory for its elements, got a freed storage");
    return tensor_->data_ptr();
  }

  const char* dtype_name() const { return torch::headeronly::toString(tensor_->scalar_type()); }

  DType float_type() const {
    if (dtype_ == aoti_torch_dtype_bfloat16()) return DType::kBFloat16;
    if (dtype_ == aoti_torch_dtype_float16()) return DType::kFloat16;
    if (dtype_ == aoti_torch_dtype_float32()) return DType::kFloat32;
    fail(name_, " must be float32, float16 or bfloat16, got ", dtype_name());
  }

  const char* name_;
  const Tensor* tensor_;
  Sizes sizes_;
  const int64_t* strides_ = nullptr;
  int32_t dtype_ = 0;
  Device device_;
};

}  // namespace causal_conv1d::ops
