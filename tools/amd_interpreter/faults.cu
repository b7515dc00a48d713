// Kernels with planted faults, to show that the checks of AMD's code see each kind. Given a fault's
// number, the program takes a block's sum with that fault, and prints "right" or "wrong".
#include <hip/hip_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>

// In the order of FAULTS in tools/tests/test_run_amd.py.
enum Fault { kNone, kWave32, kWave64, kNoBarrier, kUnsetLds, kPastLds, kPast, kBefore, kUnknown };

constexpr int kThreads = 128, kBlocks = 2;

struct Args {
  float *values, *totals;
};

template <Fault kFault>
__global__ void sum(const Args args) {
  __shared__ float sums[kThreads / 32];
  const int thread = threadIdx.x;
  const int lanes = kFault == kWave32 ? 32 : kFault == kWave64 ? 64 : warpSize;
  float value = args.values[thread + (kFault == kPast) - (kFault == kBefore)];
  if (kFault == kUnknown) value = __builtin_amdgcn_sinf(value);
  for (int step = 1; step < warpSize; step *= 2) value += __shfl_xor(value, step);
  if (thread % lanes == 0 && (kFault != kUnsetLds || blockIdx.x == 0)) sums[thread / lanes] = value;
  if (kFault != kNoBarrier) __syncthreads();
  if (thread != 0) return;
  // The block's size is not a constant, so the compiler can't see past the array's end.
  const int waves = blockDim.x / lanes + (kFault == kPastLds ? kThreads / 32 : 0);
  float total = 0;
  for (int wave = 0; wave < waves; ++wave) total += sums[wave];
  args.totals[blockIdx.x] = total;
}

__global__ void indexes_an_array(uint4* spans) {
  uint4& span = spans[threadIdx.x];
  volatile unsigned table[64];
  table[span.x] = span.y;
  span.z = table[span.z + span.w];
}

__global__ __launch_bounds__(1024) void spills(volatile unsigned* words) {
  unsigned held[300];
#pragma unroll
  for (int i = 0; i < 300; ++i) held[i] = words[threadIdx.x];
#pragma unroll
  for (int i = 0; i < 300; ++i) words[threadIdx.x] = held[i];
}

// Kernels whose waves one resource limits.
#define HUNGRY(registers, bytes)                                                              \
  extern "C" __global__ __launch_bounds__(kThreads) void hungry_##registers##_##bytes(Args) { \
    __shared__ char lds[bytes];                                                               \
    asm volatile("" ::"v"(lds + threadIdx.x) : "v" #registers);                               \
  }
HUNGRY(16, 4) HUNGRY(100, 4) HUNGRY(130, 4) HUNGRY(200, 4) HUNGRY(16, 15360) HUNGRY(16, 30720);

float* floats(int count) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, count * sizeof(float)) != 0) std::abort();
  return static_cast<float*>(memory);
}

int main(int, char** words) {
  void (*kernels[])(Args) = {sum<kNone>,      sum<kWave32>,   sum<kWave64>,
                             sum<kNoBarrier>, sum<kUnsetLds>, sum<kPastLds>,
                             sum<kPast>,      sum<kBefore>,   sum<kUnknown>};
  float *values = floats(kThreads), *totals = floats(kBlocks);
  std::iota(values, values + kThreads, 0.0f);
  Args args = {values, totals};
  void* arguments[] = {&args};
  const auto kernel = reinterpret_cast<const void*>(kernels[std::atoi(words[1])]);
  if (hipLaunchKernel(kernel, kBlocks, kThreads, arguments, 0, nullptr) != hipSuccess) return 1;
  std::puts(totals[0] + totals[1] == kBlocks * kThreads * (kThreads - 1) / 2 ? "right" : "wrong");
}
