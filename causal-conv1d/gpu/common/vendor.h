// Every type, instruction and runtime call that differs between CUDA and ROCm, beyond the names
// that hipify translates. Each vendor's instruction has a portable twin. Nothing here or elsewhere
// knows the wave size.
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

#if defined(CONV_EMULATED)
#include <tensor_cores.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "../../activation.h"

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
// HIP's uint4 is a struct, whose members the compiler may load and store one by one.
using TwoWords = uint32_t __attribute__((ext_vector_type(2)));
using FourWords = uint32_t __attribute__((ext_vector_type(4)));
#else
using BFloat16 = __nv_bfloat16;
using TwoWords = uint2;
using FourWords = uint4;
#endif

// HIP's memcpy is a loop over bytes, which leaves shuffles behind in every wide access.
template <int kBytes>
CONV_DEVICE void copy_bytes(void* target, const void* source) {
#if defined(__HIPCC__)
  __builtin_memcpy(target, source, kBytes);
#else
  memcpy(target, source, kBytes);
#endif
}

template <typename To, typename From>
CONV_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  copy_bytes<sizeof(To)>(&to, &from);
  return to;
}

// On AMD, makes `value` exist in a vector register at this point: the wait for its load comes here,
// and the optimiser can't see through it. nvcc needs no such help where this is used.
template <typename Value>
CONV_DEVICE Value pinned(Value value) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Keeps the block that calls it behind a branch, which masks lanes for free. The optimiser would
// run it in every lane and pay a select for each result.
CONV_DEVICE void keep_branch() { asm volatile(""); }

// On AMD, keeps the scheduler from moving the use of one load before the issue of the next.
CONV_DEVICE void end_loads() {
#if defined(__HIP_DEVICE_COMPILE__)
  __builtin_amdgcn_sched_barrier(0);
#endif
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
  if constexpr (std::is_pointer_v<Value>) {
    // Its type keeps it in global memory, or its accesses would become the slower flat ones.
    auto global = (std::remove_pointer_t<Value> __attribute__((address_space(1)))*)value;
    asm("" : "+v"(global));
    value = (Value)global;
  } else {
    value = pinned(value);
  }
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

// Moves an address in global memory. ptxas makes two instructions of a plain addition, and one of
// the lean form, which also saves a register. That one has the longer latency, so short calls on
// Hopper are slower with it.
template <bool kLean>
CONV_DEVICE char* advanced(char* address, int bytes) {
#if defined(__CUDA_ARCH__)
  if constexpr (kLean || __CUDA_ARCH__ / 100 == 10) {
    asm volatile("{ .reg .b64 step; mul.wide.s32 step, %1, 1; add.s64 %0, %0, step; }"
                 : "+l"(address)
                 : "r"(bytes));
    return opaque(address);
  }
#endif
  return opaque(address + bytes);
}

// Where another branch stores element by element, nvcc breaks a plain 16-byte store into four.
CONV_DEVICE void store_unbroken(FourWords* target, FourWords value) {
#if defined(__CUDA_ARCH__)
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w));
#else
  *target = value;
#endif
}

CONV_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

// The floats that one instruction adds or multiplies. That is two from CDNA 2 on, and on
// Blackwell's sm_100 and sm_103, but neither compiler pairs them well by itself.
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__) || \
    (defined(CONV_EMULATED) && defined(__clang__))
using PackedFloats = float __attribute__((ext_vector_type(2)));

CONV_DEVICE PackedFloats multiply_add(PackedFloats a, PackedFloats b, PackedFloats c) {
  return __builtin_elementwise_fma(a, b, c);
}
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ / 100 == 10
// It is all assembly, as nvcc's own functions break a pair into floats between instructions.
struct PackedFloats {
  uint64_t bits;

  PackedFloats() = default;
  CONV_DEVICE PackedFloats(float low, float high) {
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "f"(low), "f"(high));
  }
  CONV_DEVICE PackedFloats(float both) : PackedFloats(both, both) {}

  CONV_DEVICE float operator[](int i) const {
    float low, high;
    asm("mov.b64 {%0, %1}, %2;" : "=f"(low), "=f"(high) : "l"(bits));
    return i == 0 ? low : high;
  }
  CONV_DEVICE PackedFloats operator-() const { return {-(*this)[0], -(*this)[1]}; }
  CONV_DEVICE PackedFloats operator+(PackedFloats other) const {
    asm("add.rn.f32x2 %0, %1, %0;" : "+l"(other.bits) : "l"(bits));
    return other;
  }
  CONV_DEVICE PackedFloats operator*(PackedFloats other) const {
    asm("mul.rn.f32x2 %0, %1, %0;" : "+l"(other.bits) : "l"(bits));
    return other;
  }
};

CONV_DEVICE PackedFloats multiply_add(PackedFloats a, PackedFloats b, PackedFloats c) {
  asm("fma.rn.f32x2 %0, %1, %2, %0;" : "+l"(c.bits) : "l"(a.bits), "l"(b.bits));
  return c;
}

CONV_DEVICE PackedFloats if_positive(PackedFloats sum, PackedFloats value) {
  return {causal_conv1d::if_positive(sum[0], value[0]),
          causal_conv1d::if_positive(sum[1], value[1])};
}
#else
using PackedFloats = float;
#endif

// What activation.h needs, for a float or for PackedFloats.
class Math {
 public:
  template <typename Real>
  static CONV_DEVICE Real multiply_add(Real a, Real b, Real c) {
    return gpu::multiply_add(a, b, c);
  }

  // Two special-function instructions, each good to 22 bits. The library calls add range checks
  // that a sigmoid doesn't need, and the hardware tanh has only 11 bits.
  template <typename Real>
  static CONV_DEVICE Real sigmoid(Real x) {
    constexpr float kLog2E = 1.4426950408889634f;
    return reciprocal(power_of_two(x * -kLog2E) + 1.0f);
  }

 private:
#if defined(__CUDA_ARCH__)
  static CONV_DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static CONV_DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#elif defined(__HIP_DEVICE_COMPILE__)
  static CONV_DEVICE float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }
  static CONV_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
#else
  static CONV_DEVICE float power_of_two(float x) { return exp2f(x); }
  static CONV_DEVICE float reciprocal(float x) { return 1.0f / x; }
#endif

  template <typename Pair>
  static CONV_DEVICE Pair power_of_two(Pair x) {
    return {power_of_two(x[0]), power_of_two(x[1])};
  }
  template <typename Pair>
  static CONV_DEVICE Pair reciprocal(Pair x) {
    return {reciprocal(x[0]), reciprocal(x[1])};
  }
};

// Before gfx950 AMD has no instruction for this, and older HIP headers branch on each value.
CONV_DEVICE uint32_t round_bfloat16_pair(float low, float high) {
#if defined(__gfx950__)
  using Pair = __bf16 __attribute__((ext_vector_type(2)));
  return bit_cast<uint32_t>(__builtin_convertvector(PackedFloats{low, high}, Pair));
#elif defined(__HIP_DEVICE_COMPILE__)
  // To nearest even, in the upper half. A NaN's payload could carry into its sign.
  const auto round = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff0000u : bits + 0x7fff + (bits >> 16 & 1);
  };
  constexpr uint32_t kUpperHalves = 0x07060302;
  return __builtin_amdgcn_perm(round(high), round(low), kUpperHalves);
#else
  const auto round = [](float value) -> uint32_t {
    return bit_cast<uint16_t>(__float2bfloat16(value));
  };
  return round(low) | round(high) << 16;
#endif
}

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
  if constexpr (!kHalf) return round_bfloat16_pair(low, high);
  const auto round = [](float value) -> uint32_t {
#if defined(__HIP_DEVICE_COMPILE__)
    // Fused with the multiply before it, the conversion would round differently in each kernel.
    asm("" : "+v"(value));
#endif
    return bit_cast<uint16_t>(__float2half(value));
  };
  return round(low) | round(high) << 16;
#endif
}

// The `value` of the lane whose index differs in the bits of kXor, which is below 32.
template <int kXor>
CONV_DEVICE float shuffle_xor(float value) {
#if defined(__HIP_DEVICE_COMPILE__)
  constexpr int kPattern = kXor << 10 | 31;  // within each 32 lanes, whatever the wave size
  value = bit_cast<float>(__builtin_amdgcn_ds_swizzle(bit_cast<int>(value), kPattern));
#elif !defined(__HIPCC__)
  value = __shfl_xor_sync(0xffffffff, value, kXor);
#endif
  return value;
}

// The `value` of lane kSource in each aligned group of kLanes, which is at most 32.
template <int kLanes, int kSource>
CONV_DEVICE float broadcast(float value) {
#if defined(__HIP_DEVICE_COMPILE__)
  constexpr int kPattern = kSource << 5 | (32 - kLanes);
  value = bit_cast<float>(__builtin_amdgcn_ds_swizzle(bit_cast<int>(value), kPattern));
#elif !defined(__HIPCC__)
  value = __shfl_sync(0xffffffff, value, kSource, kLanes);
#endif
  return value;
}

// Whether a condition holds in all of an aligned group of 32 lanes. A wider wave may say no for the
// sake of its other group.
CONV_DEVICE bool all_lanes(bool condition) {
#if defined(__HIPCC__)
  return __all(condition);
#else
  return __all_sync(0xffffffff, condition);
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

// Products of small 16-bit matrices, whose elements are spread over a warp as PTX's ldmatrix and
// mma.m16n8k16 define. All 32 lanes call these, and only where Device::has_tensor_cores.
#if defined(CONV_EMULATED)
using emulator::TensorCores;
#else
struct TensorCores {
  // Four matrices of 8 x 8 from shared memory. Each lane names one row.
  template <bool kTransposed>
  static CONV_DEVICE void load(uint32_t (&to)[4], [[maybe_unused]] const void* row) {
    to[0] = to[1] = to[2] = to[3] = 0;
#if CONV_AMPERE
#define CONV_LDMATRIX(form)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                       \
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))                \
               : "memory")
    if constexpr (kTransposed) CONV_LDMATRIX(".trans");
    if constexpr (!kTransposed) CONV_LDMATRIX("");
#endif
  }

  // Adds `a` (16 x 16) times `b` (16 x 8, in two words) to `sums`.
  template <typename T>
  static CONV_DEVICE void multiply_add([[maybe_unused]] const uint32_t (&a)[4],
                                       [[maybe_unused]] const uint32_t* b,
                                       [[maybe_unused]] float (&sums)[4]) {
#if CONV_AMPERE
#define CONV_MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (std::is_same_v<T, Half>) CONV_MMA("f16");
    if constexpr (!std::is_same_v<T, Half>) CONV_MMA("bf16");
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

// Brings an address into L2. It may precede pdl_wait, as the previous kernel's writes go through L2
// too. One address from all of a grid's threads is slower than no prefetch.
CONV_DEVICE void prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if (address) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// The capability that the loaded code of `kernel` was compiled for, such as 90. That is below the
// card's where the driver has compiled old PTX for it. It is 0 on AMD.
inline int compiled_capability([[maybe_unused]] const void* kernel) {
#if defined(__NVCC__)
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess ? attributes.ptxVersion : 0;
#elif defined(CONV_EMULATED)
  return 90;
#else
  return 0;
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
