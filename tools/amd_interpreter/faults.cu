// A block's sum, right or with one planted fault, to show that the interpreter sees each kind.
// Prints "right" or "wrong", given the fault's number.
#include <hip/hip_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>

// In the order of FAULTS in tools/tests/test_run_amd.py.
enum Fault { kNone, kWave32, kWave64, kNoBarrier, kUnsetLds, kPastLds, kPast, kBefore, kUnknown };

constexpr int kThreads = 128, kBlocks = 2;

template <Fault kFault>
__global__ void sum(const float* values, float* totals) {
  __shared__ float sums[kThreads / 32];
  const int thread = threadIdx.x;
  const int lanes = kFault == kWave32 ? 32 : kFault == kWave64 ? 64 : warpSize;
  float value = values[thread + (kFault == kPast) - (kFault == kBefore)];
  if (kFault == kUnknown) value = __builtin_amdgcn_sinf(value);
  for (int step = 1; step < warpSize; step *= 2) value += __shfl_xor(value, step);
  if (thread % lanes == 0 && (kFault != kUnsetLds || blockIdx.x == 0)) sums[thread / lanes] = value;
  if (kFault != kNoBarrier) __syncthreads();
  if (thread != 0) return;
  // The block's size is not a constant, so the compiler can't see past the array's end.
  const int waves = blockDim.x / lanes + (kFault == kPastLds ? kThreads / 32 : 0);
  float total = 0;
  for (int wave = 0; wave < waves; ++wave) total += sums[wave];
  totals[blockIdx.x] = total;
}

float* floats(int count) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, count * sizeof(float)) != 0) std::abort();
  return static_cast<float*>(memory);
}

int main(int, char** words) {
  void (*kernels[])(const float*, float*) = {sum<kNone>,      sum<kWave32>,   sum<kWave64>,
                                             sum<kNoBarrier>, sum<kUnsetLds>, sum<kPastLds>,
                                             sum<kPast>,      sum<kBefore>,   sum<kUnknown>};
  float *values = floats(kThreads), *totals = floats(kBlocks);
  std::iota(values, values + kThreads, 0.0f);
  void* arguments[] = {&values, &totals};
  const auto kernel = reinterpret_cast<const void*>(kernels[std::atoi(words[1])]);
  if (hipLaunchKernel(kernel, kBlocks, kThreads, arguments, 0, nullptr) != hipSuccess) return 1;
  std::puts(totals[0] + totals[1] == kBlocks * kThreads * (kThreads - 1) / 2 ? "right" : "wrong");
}
