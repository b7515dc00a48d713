// Comes before a kernel's file, whose launches are then printed and not made. It compiles only the
// bfloat16 instances for which WANTED, a condition on `kBytes`, holds.
#pragma once

#include <cstdio>

#include "gpu/common/launch.h"

namespace causal_conv1d::gpu {

template <typename Kernel, typename Args, typename KernelFor>
void print_launch(const Kernel& plan, const Args& args, const Workspace&, KernelFor kernel_for) {
  printf("%s %lu %ld ", Kernel::kName, plan.keys.bytes, plan.blocks);
  for (size_t i = 0; i < sizeof args; ++i)
    printf("%02x", reinterpret_cast<const uint8_t*>(&args)[i]);
  puts("");
  find_instance(typename Kernel::Compiled{}, plan.keys, [&](auto type, auto... keys) {
    constexpr uint64_t kBytes = Keys(DType{}, decltype(keys)::value...).bytes;
    if constexpr (std::is_same_v<decltype(type), BFloat16> && (WANTED)) kernel_for(type, keys...);
  });
}

}  // namespace causal_conv1d::gpu

#define launch_instance print_launch
