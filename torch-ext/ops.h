// The ops: each checks its tensors, allocates its result and calls the linked backend.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "errors.h"

namespace causal_conv1d::ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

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

Tensor draft(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
             const OptionalTensor& bias, const OptionalTensor& cu_seqlens,
             const OptionalTensor& conv_state_indices, const OptionalTensor& counts,
             const OptionalTensor& parents, const OptionalTensor& first_child,
             const OptionalTensor& next_sibling, const OptionalTensor& parents_out,
             const OptionalTensor& windows, const OptionalTensor& window_indices,
             int64_t activation, int64_t dilation, bool history_at_front);

Tensor varlen_states(const Tensor& x, const Tensor& cu_seqlens, int64_t state_len);

// The same with a fusion. Where no kernel serves the call, they decline: they write nothing, and
// return no tensor or false.
Tensors fused_forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                      const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                      const OptionalTensor& initial_states, const OptionalTensor& final_states_out,
                      int64_t activation, int64_t dilation, int64_t fusion, Sizes sizes,
                      Sizes head_sizes, double eps);

bool fused_backward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                    const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                    const OptionalTensor& initial_states, const Tensors& douts,
                    const OptionalTensor& dfinal_states, const Tensor& dx, const Tensor& dweight,
                    const OptionalTensor& dbias, const OptionalTensor& dinitial_states,
                    int64_t activation, int64_t dilation, int64_t fusion, Sizes sizes,
                    Sizes head_sizes, double eps);

// The ops on a pool decline likewise. Their fusion may be none, and `outs` empty for new outputs.
Tensors try_update(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
                   const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
                   const OptionalTensor& conv_state_indices, int64_t activation, int64_t dilation,
                   int64_t pad_slot_id, Tensors outs, int64_t fusion, Sizes sizes, Sizes head_sizes,
                   double eps);

Tensors try_prefill(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
                    const OptionalTensor& bias, const Tensor& cu_seqlens,
                    const OptionalTensor& conv_state_indices,
                    const OptionalTensor& has_initial_state, int64_t activation, int64_t dilation,
                    int64_t pad_slot_id, Tensors outs, int64_t fusion, Sizes sizes,
                    Sizes head_sizes, double eps);

Tensors try_draft(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
                  const OptionalTensor& bias, const OptionalTensor& cu_seqlens,
                  const OptionalTensor& conv_state_indices, const OptionalTensor& counts,
                  const OptionalTensor& parents, const OptionalTensor& first_child,
                  const OptionalTensor& next_sibling, const OptionalTensor& parents_out,
                  const OptionalTensor& windows, const OptionalTensor& window_indices,
                  int64_t activation, int64_t dilation, bool history_at_front, int64_t pad_slot_id,
                  Tensors outs, int64_t fusion, Sizes sizes, Sizes head_sizes, double eps);

}  // namespace causal_conv1d::ops
