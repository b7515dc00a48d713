// Schemas and registration. Autograd and fakes are added in Python.
#include <torch/csrc/stable/library.h>

#include "ops.h"
#include "registration.h"
#include "routes.h"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  library.def(
      "forward(Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, "
      "Tensor? initial_states, Tensor(a!)? final_states_out, int activation, int dilation) "
      "-> Tensor");
  library.def(
      "backward(Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, "
      "Tensor? initial_states, Tensor dout, Tensor? dfinal_states, Tensor(a!) dx, "
      "Tensor(b!) dweight, Tensor(c!)? dbias, Tensor(d!)? dinitial_states, int activation, "
      "int dilation) -> ()");
  library.def(
      "update(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, "
      "Tensor? cache_seqlens, Tensor? conv_state_indices, int activation, int dilation) -> Tensor");
  library.def(
      "prefill(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, Tensor cu_seqlens, "
      "Tensor? conv_state_indices, Tensor? has_initial_state, int activation, int dilation) "
      "-> Tensor");
  library.def("varlen_states(Tensor x, Tensor cu_seqlens, int state_len) -> Tensor");
  library.def("force_route(str settings) -> str");
  library.def("record_routes(bool begins) -> str");
}

// These take no tensor to dispatch on.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  library.impl("force_route", TORCH_BOX(&causal_conv1d::ops::Routes::force));
  library.impl("record_routes", TORCH_BOX(&causal_conv1d::ops::Routes::record));
}

// ROCm tensors dispatch on the CUDA key.
#if defined(CUDA_KERNEL) || defined(ROCM_KERNEL)
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
#else
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CPU, library) {
#endif
  library.impl("forward", TORCH_BOX(&causal_conv1d::ops::forward));
  library.impl("backward", TORCH_BOX(&causal_conv1d::ops::backward));
  library.impl("update", TORCH_BOX(&causal_conv1d::ops::update));
  library.impl("prefill", TORCH_BOX(&causal_conv1d::ops::prefill));
  library.impl("varlen_states", TORCH_BOX(&causal_conv1d::ops::varlen_states));
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
