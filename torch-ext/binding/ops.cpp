// The native ops. Each takes the fields of its call in _core/calls.py, checks them all, and only
// then runs or declines. A refusal says nothing, as Python explains it. One that returns a list
// declines with an empty one.
#include <torch/csrc/stable/library.h>

#include "outputs.h"
#include "registration.h"

namespace causal_conv1d::ops {
namespace {

using OptionalSizes = std::optional<Sizes>;
using torch::headeronly::ScalarType;

#define FILTER "Tensor weight, Tensor? bias, "
#define OPTIONS "int activation, int dilation"
#define CONV \
  "Tensor x, " FILTER "Tensor? seq_idx, Tensor? cu_seqlens, Tensor? initial_states, " OPTIONS
#define POOL "Tensor x, Tensor(a!) conv_state, " FILTER
#define UPDATE POOL "Tensor? cache_seqlens, Tensor? conv_state_indices, " OPTIONS
// An absent list is cheaper to pass than an empty one, and a default cheaper still.
#define FUSION \
  ", int fusion=0, int[]? sizes=None, int[]? head_sizes=None, float eps=0.) -> Tensor[]"
#define OUTPUTS ", Tensor(d!)[]? outs" FUSION

// The two plain ops save an eager call the microsecond that the other options cost to pass.
constexpr char kPlainForward[] = "plain_forward(" CONV ", Tensor(a!)? final_states_out) -> Tensor";
Tensor plain_forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                     const OptionalTensor& initial_states, int64_t activation, int64_t dilation,
                     const OptionalTensor& final_states_out) {
  Arguments arguments(x);
  Conv conv = describe_conv(arguments, weight, bias, activation, dilation, Fusion::kNone);
  const Argument& initial =
      describe_sequences(conv, arguments, seq_idx, cu_seqlens, initial_states);
  const View final_states =
      arguments.written(final_states_out, states_shape(conv), {&initial}).view();

  TorchContext context(arguments.x);
  Tensor out = context.empty_like(arguments.x);
  causal_conv1d::forward(conv, one_output(conv, Argument(out).view()), final_states, context);
  return out;
}

constexpr char kPlainUpdate[] = "plain_update(" UPDATE ") -> Tensor";
Tensor plain_update(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
                    const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
                    const OptionalTensor& slots, int64_t activation, int64_t dilation) {
  Arguments arguments(x);
  Conv conv = describe_conv(arguments, weight, bias, activation, dilation, Fusion::kNone);
  conv.states.ring_position = arguments.read(cache_seqlens, {conv.sequences}).indices();
  describe_pool(conv, arguments, conv_state, slots);

  TorchContext context(arguments.x);
  Tensor out = context.empty_like(arguments.x);
  causal_conv1d::update(conv, one_output(conv, Argument(out).view()), context);
  return out;
}

int32_t torch_dtype(ScalarType type) {
  if (type == ScalarType::BFloat16) return aoti_torch_dtype_bfloat16();
  if (type == ScalarType::Half) return aoti_torch_dtype_float16();
  require(type == ScalarType::Float);
  return aoti_torch_dtype_float32();
}

// With `final_dtype`, new final states follow the outputs.
constexpr char kForward[] =
    "forward(" CONV ", Tensor(a!)? final_states_out, ScalarType? final_dtype" OUTPUTS;
Tensors forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                const OptionalTensor& initial_states, int64_t activation, int64_t dilation,
                const OptionalTensor& final_states_out, std::optional<ScalarType> final_dtype,
                std::optional<Tensors> outs, int64_t fusion, OptionalSizes sizes,
                OptionalSizes head_sizes, double eps) {
  Arguments arguments(x);
  Conv conv = describe_conv(arguments, weight, bias, activation, dilation, fusion_of(fusion));
  const Argument& initial =
      describe_sequences(conv, arguments, seq_idx, cu_seqlens, initial_states);
  View final_states = arguments.written(final_states_out, states_shape(conv), {&initial}).view();
  Outputs outputs = describe_outputs(conv, fusion_of(fusion), sizes, head_sizes, eps);

  OptionalTensor made_states;
  Tensors results =
      run_into(std::move(outs), /*may_be_x=*/false, arguments, conv, outputs, [&](auto& context) {
        if (final_dtype) made_states = new_states(conv, torch_dtype(*final_dtype), context);
        if (final_dtype) final_states = Argument(*made_states).view();
        return causal_conv1d::forward(conv, outputs, final_states, context);
      });
  if (made_states && !results.empty()) results.push_back(std::move(*made_states));
  return results;
}

// Returns dx and dweight, then dbias if there is a bias, then dinitial_states if that is wanted.
constexpr char kBackward[] =
    "backward(" CONV
    ", Tensor[] douts, Tensor? dfinal_states, bool with_dinitial, Tensor(a!)? dx" FUSION;
Tensors backward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                 const OptionalTensor& initial_states, int64_t activation, int64_t dilation,
                 const Tensors& douts, const OptionalTensor& dfinal_states, bool with_dinitial,
                 const OptionalTensor& dx, int64_t fusion, OptionalSizes sizes,
                 OptionalSizes head_sizes, double eps) {
  Arguments arguments(x);
  Conv conv = describe_conv(arguments, weight, bias, activation, dilation, fusion_of(fusion));
  const Argument& initial =
      describe_sequences(conv, arguments, seq_idx, cu_seqlens, initial_states);
  Outputs outputs = describe_outputs(conv, fusion_of(fusion), sizes, head_sizes, eps);
  describe_parts(conv, outputs, arguments.x, douts,
                 [&](const Tensor& dout, Sizes shape) -> const Argument& {
                   return arguments.read(dout, shape);
                 });
  Gradients gradients;
  gradients.dout = outputs.parts[0].view;
  gradients.dfinal = arguments.read(dfinal_states, states_shape(conv)).view();
  require(!dx || arguments.written(*dx, arguments.x.sizes).dtype == arguments.x.dtype);
  if (!may_have_kernel(conv, outputs)) return {};

  TorchContext context(arguments.x);
  Tensors results;
  const auto add = [&](Tensor result) { return Argument(results.emplace_back(std::move(result))); };
  gradients.dx = add(dx ? *dx : context.empty_like(arguments.x)).view();
  gradients.dweight = add(context.empty_like(Argument(weight))).view(kFilterAxes);
  if (bias) gradients.dbias = add(context.empty_like(Argument(*bias))).view(kFilterAxes);
  if (with_dinitial)
    gradients.dinitial =
        add(new_states(conv, (initial ? initial : arguments.x).dtype, context)).view();
  if (!causal_conv1d::backward(conv, outputs, gradients, context)) results.clear();
  return results;
}

constexpr char kUpdate[] = "update(" UPDATE ", int pad_slot_id" OUTPUTS;
Tensors update(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
               const OptionalTensor& bias, const OptionalTensor& cache_seqlens,
               const OptionalTensor& slots, int64_t activation, int64_t dilation,
               int64_t pad_slot_id, std::optional<Tensors> outs, int64_t fusion,
               OptionalSizes sizes, OptionalSizes head_sizes, double eps) {
  Arguments arguments(x);
  Conv conv = describe_conv(arguments, weight, bias, activation, dilation, fusion_of(fusion));
  conv.states.ring_position = arguments.read(cache_seqlens, {conv.sequences}).indices();
  describe_pool(conv, arguments, conv_state, slots);
  Outputs outputs = describe_outputs(conv, fusion_of(fusion), sizes, head_sizes, eps);
  return run_on_pool(
      pad_slot_id, std::move(outs), /*may_be_x=*/true, arguments, conv, outputs,
      [&](Context& context) { return causal_conv1d::update(conv, outputs, context); });
}

constexpr char kPrefill[] =
    "prefill(" POOL
    "Tensor cu_seqlens, Tensor? conv_state_indices, Tensor? has_initial_state, " OPTIONS
    ", int pad_slot_id" OUTPUTS;
Tensors prefill(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
                const OptionalTensor& bias, const Tensor& cu_seqlens, const OptionalTensor& slots,
                const OptionalTensor& has_initial_state, int64_t activation, int64_t dilation,
                int64_t pad_slot_id, std::optional<Tensors> outs, int64_t fusion,
                OptionalSizes sizes, OptionalSizes head_sizes, double eps) {
  Arguments arguments(x);
  require(arguments.x.rank() == 3);
  Conv conv = describe_conv(arguments, weight, bias, activation, dilation, fusion_of(fusion));
  cut_into_sequences(conv, arguments, cu_seqlens);
  conv.states.has_values = arguments.read(has_initial_state, {conv.sequences}).flags();
  describe_pool(conv, arguments, conv_state, slots);
  Outputs outputs = describe_outputs(conv, fusion_of(fusion), sizes, head_sizes, eps);
  return run_on_pool(
      pad_slot_id, std::move(outs), /*may_be_x=*/false, arguments, conv, outputs,
      [&](Context& context) { return causal_conv1d::update(conv, outputs, context); });
}

constexpr char kDraft[] =
    "draft(" POOL
    "Tensor? cu_seqlens, Tensor? conv_state_indices, Tensor? counts, Tensor? parents, "
    "Tensor? first_child, Tensor? next_sibling, Tensor(b!)? parents_out, Tensor(c!)? windows, "
    "Tensor? window_indices, " OPTIONS ", bool history_at_front, int pad_slot_id" OUTPUTS;
Tensors draft(const Tensor& x, const Tensor& conv_state, const Tensor& weight,
              const OptionalTensor& bias, const OptionalTensor& cu_seqlens,
              const OptionalTensor& slots, const OptionalTensor& counts,
              const OptionalTensor& parents, const OptionalTensor& first_child,
              const OptionalTensor& next_sibling, const OptionalTensor& parents_out,
              const OptionalTensor& windows, const OptionalTensor& window_indices,
              int64_t activation, int64_t dilation, bool history_at_front, int64_t pad_slot_id,
              std::optional<Tensors> outs, int64_t fusion, OptionalSizes sizes,
              OptionalSizes head_sizes, double eps) {
  Arguments arguments(x);
  require(arguments.x.rank() == 3 && (windows || !window_indices));
  if (first_child || next_sibling || parents_out)
    require(first_child && next_sibling && parents_out && !parents && !cu_seqlens);
  Conv conv = describe_conv(arguments, weight, bias, activation, dilation, fusion_of(fusion));
  if (cu_seqlens) cut_into_sequences(conv, arguments, *cu_seqlens);
  const int64_t tokens[] = {conv.batch_size, conv.length};
  Drafts drafts = {history_at_front, arguments.read(counts, {conv.sequences}).indices(),
                   arguments.read(parents, tokens).indices(),
                   arguments.read(first_child, tokens).indices(),
                   arguments.read(next_sibling, tokens).indices()};
  const IndexView rows = arguments.read(window_indices, {conv.sequences}).indices();
  describe_pool(conv, arguments, conv_state, slots);
  if (parents_out) drafts.parents = arguments.written(*parents_out, tokens).indices();
  if (windows) drafts.windows = describe_windows(conv, arguments, *windows, rows, !drafts.parents);
  require(std::max({conv.length, conv.sequences, history_at_front ? 0 : conv.states.columns}) <=
          kMaxDraftSize);
  require(!keeps_every_token(drafts) || cu_seqlens || conv.length <= spare_columns(conv) + 1);
  Outputs outputs = describe_outputs(conv, fusion_of(fusion), sizes, head_sizes, eps);
  return run_on_pool(
      pad_slot_id, std::move(outs), /*may_be_x=*/true, arguments, conv, outputs,
      [&](Context& context) { return causal_conv1d::draft(conv, drafts, outputs, context); });
}

constexpr char kVarlenStates[] =
    "varlen_states(Tensor x, Tensor cu_seqlens, int state_len) -> Tensor";
Tensor varlen_states(const Tensor& x, const Tensor& cu_seqlens, int64_t state_len) {
  Arguments arguments(x);
  require(arguments.x.rank() == 2 && state_len >= 0);
  Conv conv;
  conv.x = arguments.x.view({ViewAxes::kNone, 1, 0});
  conv.batch_size = 1;
  conv.length = arguments.x.sizes[0];
  conv.channels = arguments.x.sizes[1];
  cut_into_sequences(conv, arguments, cu_seqlens);
  conv.states.slots = conv.sequences;
  conv.states.columns = state_len;

  TorchContext context(arguments.x);
  Tensor states = new_states(conv, arguments.x.dtype, context);
  causal_conv1d::forward(conv, Outputs{}, Argument(states).view(), context);
  return states;
}

}  // namespace

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  for (const char* schema :
       {kPlainForward, kPlainUpdate, kForward, kBackward, kUpdate, kPrefill, kDraft, kVarlenStates})
    library.def(schema);
  library.def("force_route(str settings) -> str");
  library.def("record_routes(bool begins) -> str");
}

// ROCm tensors dispatch on the CUDA key.
#if defined(CUDA_KERNEL) || defined(ROCM_KERNEL)
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
#else
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CPU, library) {
#endif
  library.impl("plain_forward", TORCH_BOX(&plain_forward));
  library.impl("plain_update", TORCH_BOX(&plain_update));
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
  library.impl("update", TORCH_BOX(&update));
  library.impl("prefill", TORCH_BOX(&prefill));
  library.impl("draft", TORCH_BOX(&draft));
  library.impl("varlen_states", TORCH_BOX(&varlen_states));
}

// These take no tensor to dispatch on.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  library.impl("force_route", TORCH_BOX(&RouteSwitches::force));
  library.impl("record_routes", TORCH_BOX(&RouteSwitches::record));
}

}  // namespace causal_conv1d::ops

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
