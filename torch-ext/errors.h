// Error messages, with shapes and devices written as Python prints them.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/util/HeaderOnlyArrayRef.h>

#include <stdexcept>
#include <string>

namespace causal_conv1d::ops {

using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// In a shape that an argument must have: any size will do.
constexpr int64_t kAny = -1;

struct Shape {
  Sizes sizes;
};

struct Device {
  int32_t type = 0;
  int32_t index = 0;
};

inline std::string text(const char* words) { return words; }

inline std::string text(int64_t number) { return std::to_string(number); }

inline std::string text(Shape shape) {
  std::string sizes;
  for (const int64_t size : shape.sizes) {
    sizes += (sizes.empty() ? "" : ", ") + (size == kAny ? "*" : text(size));
  }
  return "(" + sizes + (shape.sizes.size() == 1 ? ",)" : ")");
}

inline std::string text(Device device) {
  if (device.type == aoti_torch_device_type_cpu()) return "cpu";
  if (device.type == aoti_torch_device_type_cuda()) return "cuda:" + text(device.index);
  return "another kind of device";
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error((text(parts) + ...));
}

}  // namespace causal_conv1d::ops
