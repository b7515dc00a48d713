// Launches the instantiation that a plan names.
#pragma once

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "../auxiliary/plan.h"
#include "vec.h"

namespace causal_conv1d::gpu {

// Where a plan runs, and the scratch that its launches share.
struct Workspace {
  int device;
  cudaStream_t stream;
  TapMasks tap_masks, reach_masks;
  float* partial_sums;
};

// Each kernel's file defines this for its own struct.
template <typename Kernel>
void launch(const Kernel& plan, const Call& call, const Workspace& workspace);

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("causal_conv1d: ") + cudaGetErrorString(error));
  }
}

// Asks once for each device. Each caller's lambda has its own type, and so its own answers.
template <typename Ask>
auto remember(int device, Ask ask) {
  static std::mutex mutex;
  static std::map<int, decltype(ask())> answers;
  const std::lock_guard lock(mutex);
  const auto known = answers.find(device);
  return known != answers.end() ? known->second : answers.emplace(device, ask()).first->second;
}

template <typename T>
struct TypeTag {
  using Type = T;
};

template <typename Tag>
using TypeOf = typename Tag::Type;

// Calls `found(type, keys...)` where an instance has the `wanted` keys, with them as constants.
template <CompiledFor kTypes, auto... kKeys, typename Found>
void find_instance(Instance<kTypes, kKeys...> instance, const Keys& wanted, Found found) {
  const auto try_type = [&](auto type) {
    constexpr DType kDType = kDTypeOf<TypeOf<decltype(type)>>;
    if constexpr (includes(kTypes, kDType)) {
      if (wanted.dtype == kDType && instance.has(wanted))
        found(type, std::integral_constant<decltype(kKeys), kKeys>{}...);
    }
  };
  try_type(TypeTag<float>{});
  try_type(TypeTag<Half>{});
  try_type(TypeTag<BFloat16>{});
}

template <typename... Instances, typename Found>
void find_instance(InstanceList<Instances...>, const Keys& wanted, Found found) {
  (find_instance(Instances{}, wanted, found), ...);
}

// `kernel_for(type, keys...)` returns the kernel with those template arguments. It is instantiated
// for every entry of the kernel's list, and for no other.
template <typename Kernel, typename Args, typename KernelFor>
void launch_instance(const Kernel& plan, const Args& args, const Workspace& workspace,
                     KernelFor kernel_for) {
  if (plan.blocks == 0) return;
  void (*kernel)(Args) = nullptr;
  find_instance(typename Kernel::Compiled{}, plan.keys,
                [&](auto... keys) { kernel = kernel_for(keys...); });
  if (!kernel) throw std::logic_error(std::string(Kernel::kName) + " lacks the planned keys");
  const bool pdl = remember(workspace.device, [&] { return supports_pdl(kernel); });
  check(launch_kernel(kernel, dim3(static_cast<unsigned>(plan.blocks)), dim3(kThreads), args,
                      workspace.stream, pdl));
}

}  // namespace causal_conv1d::gpu
