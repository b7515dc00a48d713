// The GPU backend with no kernels, for planner.py: a call is only planned and recorded.
#include "gpu/backend.cu"

template <typename Kernel>
void causal_conv1d::gpu::launch(const Kernel&, const Call&, const Workspace&) {}

// The tests force a card, whose figures replace these. Its capability is 9.0 unless they say.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor
               ? 9
               : attribute != cudaDevAttrComputeCapabilityMinor;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "no error"; }
