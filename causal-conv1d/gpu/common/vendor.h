// Everything that differs between CUDA and ROCm, beyond the names that hipify translates.
// Each NVIDIA instruction has a portable twin. Nothing here or elsewhere knows the wave size.
#pragma once

#if defined(__HIPCC__)
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>

#define CONV_DEVICE __device__ __forceinline__

// Inlines a function's calls too. HIP's compiler may leave a long lambda as a call, and then keeps
// all that it captures in memory.
#if defined(__HIPCC__)
#define CONV_FLATTEN __attribute__((flatten))
#else
#define CONV_FLATTEN
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define CONV_AMPERE 1
#else
#define CONV_AMPERE 0
#endif

// The minimum of blocks for each SM caps a kernel's registers. The figures were measured on NVIDIA
// cards, and HIP gives that argument another meaning.
#if defined(__NVCC__)
#define CONV_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, CONV_AMPERE ? (blocks) : 1)
#else
#define CONV_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
#endif

namespace causal_conv1d::gpu {

using Half = __half;
#if defined(__HIPCC__)
using BFloat16 = __hip_bfloat16;
// HIP's uint4 is a struct, and the compiler may move its members apart.
using TwoWords = uint32_t __attribute__((ext_vector_type(2)));
using FourWords = uint32_t __attribute__((ext_vector_type(4)));
#else
using BFloat16 = __nv_bfloat16;
using TwoWords = uint2;
using FourWords = uint4;
#endif

template <typename To, typename From>
CONV_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Returns `value`, but hides where it came from. The optimiser then neither works it out again in
// every turn of a loop, nor hoists what follows from it out of a rare branch.
template <typename Value>
CONV_DEVICE Value opaque(Value value) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(Value) == 8) asm volatile("" : "+l"(value));
  if constexpr (sizeof(Value) == 4) asm volatile("" : "+r"(value));
  if constexpr (std::is_pointer_v<Value>) __builtin_assume(__isGlobal(value));
#elif defined(__HIP_DEVICE_COMPILE__)
  if constexpr (!std::is_pointer_v<Value>) asm volatile("" : "+v"(value));
#endif
  return value;
}

// The same for an address in shared memory, whose base costs four instructions from Hopper on.
template <typename T>
CONV_DEVICE T* opaque_shared(T* pointer) {
#if defined(__CUDA_ARCH__)
  const uint32_t address = opaque(static_cast<uint32_t>(__cvta_generic_to_shared(pointer)));
  return static_cast<T*>(__cvta_shared_to_generic(address));
#else
  return pointer;
#endif
}

// Beside a branch that stores element by element, nvcc splits a plain 16-byte store into four.
CONV_DEVICE void store_unsplit(FourWords* target, FourWords value) {
#if defined(__CUDA_ARCH__)
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w));
#else
  *target = value;
#endif
}

struct Math {
  // Two special-function instructions, each good to 22 bits. The library calls add range checks
  // that a sigmoid doesn't need, and the hardware tanh has only 11 bits.
  static CONV_DEVICE float sigmoid(float x) {
    constexpr float kLog2E = 1.4426950408889634f;
#if defined(__CUDA_ARCH__)
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -kLog2E));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
    return result;
#elif defined(__HIP_DEVICE_COMPILE__)
    return __builtin_amdgcn_rcpf(1.0f + __builtin_amdgcn_exp2f(x * -kLog2E));
#else
    return 1.0f / (1.0f + exp2f(x * -kLog2E));
#endif
  }
};

// Rounds two floats to a 16-bit type, into one word.
template <typename T>
CONV_DEVICE uint32_t round_pair(float low, float high) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
#if CONV_AMPERE
  uint32_t word;
  if constexpr (kHalf) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  if constexpr (!kHalf) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  const auto round = [](float value) -> uint32_t {
#if defined(__HIP_DEVICE_COMPILE__)
    // Fused with the multiply before it, the conversion would round differently in each kernel.
    asm("" : "+v"(value));
#endif
    return kHalf ? bit_cast<uint16_t>(__float2half(value))
                 : bit_cast<uint16_t>(__float2bfloat16(value));
  };
  return round(low) | round(high) << 16;
#endif
}

// cp.async: copies from global to shared memory that hold no register while they are in flight.
#if defined(CONV_EMULATED)
using emulator::AsyncCopy;
#else
struct AsyncCopy {
  static constexpr bool kAvailable = CONV_AMPERE;

  template <int kBytes>
  static CONV_DEVICE void start([[maybe_unused]] void* shared,
                                [[maybe_unused]] const void* global) {
#if CONV_AMPERE
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
    if constexpr (kBytes == 16) {  // only these can skip the L1 cache
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(global),
                   "n"(kBytes)
                   : "memory");
    }
#endif
  }

  // 16 bytes, where this thread's next copies will take the rest of the cache line. It goes through
  // L1, and has L2 fetch the whole line.
  static CONV_DEVICE void start_in_line([[maybe_unused]] void* shared,
                                        [[maybe_unused]] const void* global) {
#if CONV_AMPERE
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(global)
                 : "memory");
#endif
  }

  static CONV_DEVICE void commit_group() {
#if CONV_AMPERE
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  // Returns when all of this thread's groups but the newest `kPending` have arrived.
  template <int kPending>
  static CONV_DEVICE void wait() {
#if CONV_AMPERE
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
  }
};
#endif

// Programmatic dependent launch (PDL): from Hopper on, a kernel can start while the one before it
// drains. This waits until that one has finished, so every kernel calls it before touching memory.
CONV_DEVICE void pdl_wait() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, and run as far as its own pdl_wait.
CONV_DEVICE void pdl_launch_dependents() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whether the code that the driver picked for `kernel` holds pdl_wait.
template <typename Args>
bool supports_pdl([[maybe_unused]] void (*kernel)(Args)) {
#if defined(__NVCC__)
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.ptxVersion >= 90;
#else
  return false;
#endif
}

template <typename Args>
cudaError_t launch_kernel(void (*kernel)(Args), dim3 grid, dim3 block, const Args& args,
                          cudaStream_t stream, [[maybe_unused]] bool pdl) {
  void* pointers[] = {const_cast<Args*>(&args)};
#if defined(__NVCC__)
  cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, block, 0, stream, &attribute, pdl ? 1u : 0u};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers);
#elif defined(__HIPCC__)
  return hipLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, pointers, 0, stream);
#else
  return cudaLaunchKernel(kernel, grid, block, pointers, 0, stream);
#endif
}

}  // namespace causal_conv1d::gpu
