// Moves the last inputs of each sequence into its state, for any strides and dtypes. A thread owns
// one channel of one sequence. For an update of a few tokens it first computes their outputs.
#include "../common/element.h"
#include "../common/launch.h"
#include "../kernels.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View target;
  View out;
  ItemGrid grid;
};

__global__ void __launch_bounds__(kThreads) save_states_kernel(const Args args) {
  pdl_wait();
  const Conv& conv = args.conv;
  const ItemPlace place = args.grid.place(blockIdx.x);
  const int64_t index = place.item, channel = place.channel;
  if (index >= conv.sequences) return;
  const Sequence sequence = sequence_at(conv, index);
  const bool is_live = sequence.status == Status::kLive;

  for (int64_t position = 0; args.out && position < sequence.length; ++position) {
    const float output =
        is_live ? activate<Math>(conv.filter.activation, sum_at(conv, sequence, channel, position))
                : skipped_output(sequence.status);
    store(args.out, sequence.batch, channel, sequence.begin + position, output);
  }
  if (is_live) finish_state(conv, args.target, sequence, channel);
}

}  // namespace

void save_states(const Conv& conv, const View& target, Context& context, const View& out) {
  if (!target && !out) return;
  const ItemGrid grid(conv.channels, kThreads);
  launch<save_states_kernel>(grid.blocks(conv.sequences), Args{conv, target, out, grid}, context);
}

}  // namespace causal_conv1d::gpu
