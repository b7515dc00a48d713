// The GPU backend with no kernels, for planner.py: a call is only planned and recorded.
#include "gpu/backend.cu"

template <typename Kernel>
void causal_conv1d::gpu::launch(const Kernel&, const Call&, const Workspace&) {}

// The tests force a card, whose figures replace these.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "no error"; }
