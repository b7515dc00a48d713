// Launches the instantiation that a plan names.
#pragma once

#include "../auxiliary/plan.h"
#include "vec.h"

namespace causal_conv1d::gpu {

// Where a plan runs, and the scratch that its launches share.
struct Workspace {
  bool uses_pdl;
  cudaStream_t stream;
  TapMasks tap_masks, reach_masks;
  float* partial_sums;
};

// Each kernel's file defines this for its own struct.
template <typename Kernel>
void launch(const Kernel& plan, const Call& call, const Workspace& workspace);

// These are in backend.cu, since their standard headers would slow down every kernel's compilation.
void check(cudaError_t error);
void check_is_compiled(const void* kernel);

// Calls `found(type, keys...)` where an instance has the `wanted` keys, with them as constants.
// `type` is a value of the type of `x`.
template <CompiledFor kTypes, auto... kKeys, typename Found>
bool find_instance(Instance<kTypes, kKeys...> instance, const Keys& wanted, Found found) {
  if (!instance.has(wanted)) return false;
  const auto try_type = [&](auto type) {
    constexpr DType kDType = kDTypeOf<decltype(type)>;
    if constexpr (includes(kTypes, kDType)) {
      if (wanted.dtype == kDType) found(type, std::integral_constant<decltype(kKeys), kKeys>{}...);
    }
  };
  try_type(float{});
  try_type(Half{});
  try_type(BFloat16{});
  return true;
}

template <typename... Instances, typename Found>
bool find_instance(InstanceList<Instances...>, const Keys& wanted, Found found) {
  return (find_instance(Instances{}, wanted, found) || ...);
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
  check_is_compiled(reinterpret_cast<const void*>(kernel));
  check(launch_kernel(kernel, dim3(static_cast<unsigned>(plan.blocks)), dim3(kThreads), args,
                      workspace.stream, workspace.uses_pdl));
}

// The `kernel_for` of a kernel whose template parameters are the type of `x` and then its keys. It
// is a macro since a function template can't be passed as an argument.
#define CONV_INSTANCES(kernel) \
  [](auto type, auto... keys) { return kernel<decltype(type), keys...>; }

}  // namespace causal_conv1d::gpu
