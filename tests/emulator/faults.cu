// A block's sum, right or with one planted fault, to show that the emulator still sees each kind.
#include <cuda_runtime.h>

#include <vector>

// In the order of FAULTS in scripts/tests/test_emulate.py.
enum Fault { kNone, kWaveSize, kNoBarrier, kUnsetShared, kPastShared, kPast, kBefore, kMisaligned };

struct Args {
  const float* values;
  float* total;
  Fault fault;
};

template <int kThreads>
__global__ void sum(const Args args) {
  __shared__ float sums[kThreads / 32];
  const Fault fault = args.fault;
  const int thread = threadIdx.x;
  float value = args.values[thread + (fault == kPast) - (fault == kBefore)];
  if (fault == kMisaligned) {
    const uint2 pair = *reinterpret_cast<const uint2*>(args.values + 1);
    value = __uint_as_float(pair.x);
  }
  for (int step = 1; step < 32; step *= 2) {
    value += __shfl_sync(~0u, value, thread % 32 ^ step, fault == kWaveSize ? warpSize : 32);
  }
  if (thread % 32 == 0 && (fault != kUnsetShared || blockIdx.x == 0)) sums[thread / 32] = value;
  if (fault != kNoBarrier) __syncthreads();
  if (thread != 0) return;
  const float* volatile first = sums;
  for (int i = 0; i < kThreads / 32 + (fault == kPastShared); ++i) *args.total += first[i];
}

extern "C" __attribute__((visibility("default"))) bool sums_right(Fault fault) {
  constexpr int kThreads = 128, kBlocks = 2;
  std::vector<float> values(kThreads);
  for (int i = 0; i < kThreads; ++i) values[i] = i;
  float total = 0;
  Args args = {values.data(), &total, fault};
  void* pointers[] = {&args};
  cudaLaunchKernel(sum<kThreads>, kBlocks, kThreads, pointers, 0, nullptr);
  return total == kBlocks * kThreads * (kThreads - 1) / 2;
}
