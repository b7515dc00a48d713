// A block's sum, right or with one planted fault, to show that the emulator still sees each kind.
#include <cuda_runtime.h>

#include <string_view>
#include <vector>

// `fault` is a key of FAULTS in tools/tests/test_emulate.py.
template <int kThreads>
__global__ void sum(const float* inputs, float* total, std::string_view fault) {
  using emulator::AsyncCopy;
  alignas(8) __shared__ float values[kThreads];
  const int thread = threadIdx.x;
  const int index = thread + (fault == "past the end") - (fault == "before the start");
  if (fault == "misaligned vector") {
    const uint2 pair = *reinterpret_cast<const uint2*>(inputs + 1);
    values[thread] = __uint_as_float(pair.x);
  }
  if (fault == "misaligned copy") AsyncCopy::start<8>(values, inputs + 1);
  if (fault != "unset shared" || blockIdx.x == 0)
    AsyncCopy::start<4>(&values[thread], &inputs[index]);
  AsyncCopy::commit_group();
  if (fault != "no wait") AsyncCopy::wait<0>();
  if (fault != "no barrier") __syncthreads();
  if (thread != 0) return;
  const float* volatile first = values;
  for (int i = 0; i < kThreads + (fault == "past shared"); ++i) *total += first[i];
}

extern "C" __attribute__((visibility("default"))) int sums_right(const char* fault) {
  constexpr int kThreads = 128, kBlocks = 2;
  std::vector<float> values(kThreads);
  for (int i = 0; i < kThreads; ++i) values[i] = i;
  float total = 0;
  emulator::launch(kBlocks, kThreads, [&] { sum<kThreads>(values.data(), &total, fault); });
  return total == kBlocks * kThreads * (kThreads - 1) / 2;
}
