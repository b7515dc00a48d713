// Schemas and registration. Autograd and fakes are added in Python.
#include <torch/csrc/stable/library.h>

#include "ops.h"
#include "registration.h"
#include "routes.h"

#define CONV_TENSORS                                                                     \
  "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, Tensor? " \
  "initial_states, "
#define POOL_TENSORS "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, "
#define OPTIONS "int activation, int dilation"
#define FUSION ", int fusion, int[] sizes, int[] head_sizes, float eps"

#define FORWARD CONV_TENSORS "Tensor(a!)? final_states_out, " OPTIONS
#define GRADIENTS                                                                 \
  "Tensor? dfinal_states, Tensor(a!) dx, Tensor(b!) dweight, Tensor(c!)? dbias, " \
  "Tensor(d!)? dinitial_states, " OPTIONS
#define UPDATE POOL_TENSORS "Tensor? cache_seqlens, Tensor? conv_state_indices, " OPTIONS
#define SEQUENCES "Tensor cu_seqlens, Tensor? conv_state_indices, Tensor? has_initial_state, "
#define PREFILL POOL_TENSORS SEQUENCES OPTIONS
#define DRAFT                                                                                 \
  POOL_TENSORS                                                                                \
  "Tensor? cu_seqlens, Tensor? conv_state_indices, Tensor? counts, Tensor? parents, "         \
  "Tensor? first_child, Tensor? next_sibling, Tensor(b!)? parents_out, Tensor(c!)? windows, " \
  "Tensor? window_indices, " OPTIONS ", bool history_at_front"
#define OUTPUTS ", int pad_slot_id, Tensor(d!)[] outs" FUSION ") -> Tensor[]"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  library.def("forward(" FORWARD ") -> Tensor");
  library.def("backward(" CONV_TENSORS "Tensor dout, " GRADIENTS ") -> ()");
  library.def("update(" UPDATE ") -> Tensor");
  library.def("prefill(" PREFILL ") -> Tensor");
  library.def("draft(" DRAFT ") -> Tensor");
  library.def("fused_forward(" FORWARD FUSION ") -> Tensor[]");
  library.def("fused_backward(" CONV_TENSORS "Tensor[] douts, " GRADIENTS FUSION ") -> bool");
  library.def("try_update(" UPDATE OUTPUTS);
  library.def("try_prefill(" PREFILL OUTPUTS);
  library.def("try_draft(" DRAFT OUTPUTS);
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
  library.impl("draft", TORCH_BOX(&causal_conv1d::ops::draft));
  library.impl("fused_forward", TORCH_BOX(&causal_conv1d::ops::fused_forward));
  library.impl("fused_backward", TORCH_BOX(&causal_conv1d::ops::fused_backward));
  library.impl("try_update", TORCH_BOX(&causal_conv1d::ops::try_update));
  library.impl("try_prefill", TORCH_BOX(&causal_conv1d::ops::try_prefill));
  library.impl("try_draft", TORCH_BOX(&causal_conv1d::ops::try_draft));
  library.impl("varlen_states", TORCH_BOX(&causal_conv1d::ops::varlen_states));
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
