// A call's tensors: their checks, and their views for a backend.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <utility>

#include "backend.h"
#include "overlap.h"

namespace causal_conv1d::ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// In a shape that an argument must have: any size will do.
constexpr int64_t kAny = -1;

// Which axis of the tensor serves as a view's batch, channel and time.
struct ViewAxes {
  static constexpr int kNone = -1;
  int batch, channel, time;
};

// A tensor's properties. Each is a call into torch, so each is read once. An absent or empty tensor
// has no data, and empty views.
class Argument {
 public:
  const Tensor* tensor = nullptr;
  Sizes sizes;
  int32_t dtype, device_type, device_index;
  void* data = nullptr;

  Argument() {}
  explicit Argument(const Tensor& given) : tensor(&given), sizes(given.sizes()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(given.get(), &strides_));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(given.get(), &dtype));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(given.get(), &device_type));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(given.get(), &device_index));
    if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return;
    // A null pointer would not tell of a freed storage, as a view adds its offset to it.
    int64_t storage_bytes = 0;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(given.get(), &storage_bytes));
    require(storage_bytes > 0);
    data = given.data_ptr();
  }

  explicit operator bool() const { return tensor != nullptr; }
  int rank() const { return static_cast<int>(sizes.size()); }

  // 0 for an axis that the tensor lacks, or of size 1.
  int64_t stride(int axis) const {
    return axis >= 0 && axis < rank() && sizes[axis] > 1 ? strides_[axis] : 0;
  }

  bool has_shape(Sizes shape) const {
    const auto fits = [](int64_t want, int64_t got) { return want == kAny || want == got; };
    return std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits);
  }

  // Given that their shapes are equal.
  bool is_same_as(const Argument& other) const {
    for (int axis = 0; axis < rank(); ++axis) {
      if (stride(axis) != other.stride(axis)) return false;
    }
    return data == other.data && dtype == other.dtype;
  }

  // For a tensor that has data, and at most four axes.
  Footprint footprint() const {
    Footprint result;
    result.first = result.last = reinterpret_cast<intptr_t>(data);
    result.element_bytes = aoti_torch_dtype_element_size(dtype);
    result.rank = rank();
    for (int axis = 0; axis < rank(); ++axis) {
      result.axes[axis] = {strides_[axis] * result.element_bytes, sizes[axis] - 1};
      result.last += result.axes[axis].stride * result.axes[axis].last;
    }
    return result;
  }

  View view(ViewAxes axes = {0, 1, 2}) const {
    if (!tensor) return {};
    return {data, stride(axes.batch), stride(axes.channel), stride(axes.time), float_type()};
  }

  IndexView indices() const {
    if (!tensor) return {};
    const bool is_int32 = dtype == aoti_torch_dtype_int32();
    require(is_int32 || dtype == aoti_torch_dtype_int64());
    return {data, stride(0), stride(1), is_int32 ? IndexType::kInt32 : IndexType::kInt64};
  }

  IndexView flags() const {
    if (!tensor || dtype != aoti_torch_dtype_bool()) return indices();
    return {data, stride(0), 0, IndexType::kBool};
  }

  // The strides of torch.empty_like for up to three axes. False where they hang on how torch breaks
  // a tie between axes.
  bool dense_strides(int64_t* result) const {
    bool dense = true, tied = false;
    for (int axis = 0; axis < rank(); ++axis) {
      result[axis] = 1;
      tied |= strides_[axis] == 0;
      for (int other = 0; other < rank(); ++other) {
        if (strides_[other] < strides_[axis]) result[axis] *= sizes[other];
        tied |= other != axis && strides_[other] == strides_[axis];
      }
      for (int other = 0; other < axis; ++other) {
        dense &= strides_[other] != strides_[axis] || sizes[other] == 1 || sizes[axis] == 1;
      }
      dense &= sizes[axis] == 1 || result[axis] == strides_[axis];
    }
    if (dense) std::copy_n(strides_, rank(), result);
    return data && (dense || !tied);
  }

 private:
  DType float_type() const {
    if (dtype == aoti_torch_dtype_bfloat16()) return DType::kBFloat16;
    if (dtype == aoti_torch_dtype_float16()) return DType::kFloat16;
    require(dtype == aoti_torch_dtype_float32());
    return DType::kFloat32;
  }

  int64_t* strides_;
};

// The overlaps that a written tensor is allowed.
struct MayOverlap {
  const Argument* as_same_tensor = nullptr;
  bool steps_and_columns = false;  // a chain's windows, each of which is the last one moved on
};

// Takes a call's tensors in turn, those that it only reads first. Each must have its shape and the
// device of `x`, and a written one must overlap neither itself nor any before it.
class Arguments {
 public:
  const Argument& x = taken_[0];

  explicit Arguments(const Tensor& given) {
    taken_[0] = Argument(given);
    require(x.rank() == 2 || x.rank() == 3);
  }

  const Argument& read(const Tensor& tensor, Sizes shape) {
    const Argument& argument = taken_[count_++] = Argument(tensor);
    require(argument.has_shape(shape) && argument.device_type == x.device_type &&
            argument.device_index == x.device_index);
    return argument;
  }

  const Argument& written(const Tensor& tensor, Sizes shape, MayOverlap allowed = {}) {
    const Argument& argument = read(tensor, shape);
    if (!argument.data) return argument;
    Footprint own = argument.footprint();
    if (allowed.steps_and_columns && own.axes[1].stride == own.axes[3].stride)
      own.axes[1].last += std::exchange(own.axes[3].last, 0);
    require(!own.overlaps_itself());
    for (const Argument* other = taken_; other != &argument; ++other) {
      if (!other->data || (other == allowed.as_same_tensor && argument.is_same_as(*other)))
        continue;
      require(!own.overlaps(other->footprint()));
    }
    return argument;
  }

  const Argument& read(const OptionalTensor& tensor, Sizes shape) {
    return tensor ? read(*tensor, shape) : absent_;
  }

  const Argument& written(const OptionalTensor& tensor, Sizes shape, MayOverlap allowed = {}) {
    return tensor ? written(*tensor, shape, allowed) : absent_;
  }

 private:
  Argument taken_[12 + kMaxParts], absent_;  // a draft has the most
  int count_ = 1;
};

}  // namespace causal_conv1d::ops
