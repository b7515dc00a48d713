// The ops: each checks its tensors, allocates its result and calls the linked backend.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

namespace causal_conv1d::ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

Tensor forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
               const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
               const OptionalTensor& initial_states, const OptionalTensor& final_states_out,
               int64_t activation, int64_t dilation);

void backward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
              const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
              const OptionalTensor& initial_states, const Tensor& dout,
              const OptionalTensor& dfinal_states, const Tensor& dx, const Tensor& dweight,
              const OptionalTensor& dbias, const OptionalTensor& dinitial_states,
              int64_t activation, int64_t dilation);

Tensor update(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
              const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
              const OptionalTensor& conv_state_indices, int64_t activation, int64_t dilation);

Tensor prefill(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
               const OptionalTensor& bias, const Tensor& cu_seqlens,
               const OptionalTensor& conv_state_indices, const OptionalTensor& has_initial_state,
               int64_t activation, int64_t dilation);

Tensor varlen_states(const Tensor& x, const Tensor& cu_seqlens, int64_t state_len);

}  // namespace causal_conv1d::ops
