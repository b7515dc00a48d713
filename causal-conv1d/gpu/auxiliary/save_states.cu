// Moves the last inputs of each sequence into its state, for any strides and dtypes. A thread owns
// one channel of one sequence, and moves an element at a time.
#include "../common/indexing.h"
#include "../common/launch.h"
#include "../fusion/hooks.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View final_states;
  ItemGrid grid;
  FusionArgs fusion;
};

template <typename T, Fusion kFusion = Fusion::kNone>
__global__ void __launch_bounds__(kThreads) save_states_kernel(const Args args) {
  pdl_wait();
  const Conv& conv = args.conv;
  if (conv.cu_seqlens) pdl_launch_dependents();  // hides the launch of check_offsets
  const ItemCell cell = cell_in(args.grid, blockIdx.x);
  if (cell.item >= conv.sequences) return;
  const Sequence sequence = sequence_at(conv, cell.item);
  // In place, an empty sequence leaves its slot alone, even one that `has_initial_state` hides.
  const bool keeps_slot = sequence.length == 0 && args.final_states.data == conv.states.values.data;
  if (sequence.status == Status::kLive && !keeps_slot)
    save_state<kFusion, T>(conv, args.fusion, args.final_states, sequence, cell.group);
}

}  // namespace

template <>
void launch(const SaveStates& plan, const Call& call, const Workspace& workspace) {
  const Args args = {call.conv, call.final_states, plan.grid, FusionArgs(call)};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return save_states_kernel<decltype(type), keys...>;
  });
}

}  // namespace causal_conv1d::gpu
