// A block's sum, right or with one planted fault, to show that the emulator still sees each kind.
#include <cuda_runtime.h>

#include <vector>

// In the order of FAULTS in tools/tests/test_emulate.py.
enum Fault {
  kNone,
  kNoBarrier,
  kNoWait,
  kUnsetShared,
  kPastShared,
  kPast,
  kBefore,
  kMisaligned,
  kMisalignedCopy
};

struct Args {
  const float* values;
  float* total;
  Fault fault;
};

template <int kThreads>
__global__ void sum(const Args args) {
  using emulator::AsyncCopy;
  alignas(8) __shared__ float values[kThreads];
  const Fault fault = args.fault;
  const int thread = threadIdx.x;
  const float* source = args.values + thread + (fault == kPast) - (fault == kBefore);
  if (fault == kMisaligned) {
    const uint2 pair = *reinterpret_cast<const uint2*>(args.values + 1);
    values[thread] = __uint_as_float(pair.x);
  }
  if (fault == kMisalignedCopy) AsyncCopy::start<8>(values, args.values + 1);
  if (fault != kUnsetShared || blockIdx.x == 0) AsyncCopy::start<4>(&values[thread], source);
  AsyncCopy::commit_group();
  if (fault != kNoWait) AsyncCopy::wait<0>();
  if (fault != kNoBarrier) __syncthreads();
  if (thread != 0) return;
  const float* volatile first = values;
  for (int i = 0; i < kThreads + (fault == kPastShared); ++i) *args.total += first[i];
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
