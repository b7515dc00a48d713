// Draft tokens with any history and any mix of types. A thread owns one channel of one sequence,
// and loads each input again wherever it is needed. It writes the slot last, as the outputs and the
// windows read it.
#include "../common/element.h"
#include "../common/launch.h"
#include "links.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  FastDivmod blocks_per_sequence;
  Conv conv;
  DraftFinder finder;
  DraftTree tree;
  Windows windows;
  View out;
};

CONV_DEVICE int ancestor(const DraftTree& tree, const DraftSequence& sequence, int position,
                         int lag) {
#pragma unroll 1
  for (; !tree.is_chain() && position > 0 && lag > 0; --lag)
    position = tree.before(sequence, position);
  return position - lag;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) general_draft_kernel(const Args args) {
  const Conv& conv = args.conv;
  const DraftTree& tree = args.tree;
  const Filter& filter = conv.filter;
  const View& pool = conv.states.values;
  const int64_t channel =
      int64_t{args.blocks_per_sequence.remainder(blockIdx.x)} * kThreads + threadIdx.x;
  pdl_wait();

  auto indices = args.finder.locate(args.blocks_per_sequence.quotient(blockIdx.x));
  indices.load();
  DraftSequence sequence = args.finder.find(indices);
  if (sequence.length == 0) return;
  args.finder.sequences().check_offsets(sequence, indices);
  if (skips_output(sequence.status, conv.keeps_padding)) return;
  if (sequence.status == Status::kLive && tree.has_wrong_parent(sequence))
    sequence.status = Status::kBadSlot;
  if (sequence.status == Status::kLive) fill_parents(tree, sequence);
  if (channel >= conv.channels) return;

  T* out = args.out.at<T>(sequence.batch, channel, sequence.begin);
  const auto put = [&](const float (&output)[1]) {
    Vec<T, 1>::round(output).store(out);
    out += args.out.time_stride;
  };
  if (sequence.status != Status::kLive)
    return put_skipped_outputs<1>(sequence.status, sequence.length, put);

  const int history = filter.history();
  const auto input = [&](int position) {
    if (position < 0)
      return load(pool, sequence.slot, channel, int64_t{sequence.read_column} + history + position);
    return Vec<T, 1>::load(conv.x.at<T>(sequence.batch, channel, sequence.begin + position))[0];
  };
  const float bias = filter.bias ? load(filter.bias, 0, channel, 0) : 0.0f;
#pragma unroll 1
  for (int token = 0; token < sequence.length; ++token) {
    float sum = bias;
#pragma unroll 1
    for (int tap = 0; tap < filter.width; ++tap) {
      const int position = ancestor(tree, sequence, token, history - tap * filter.dilation);
      sum = fmaf(load(filter.weight, 0, channel, tap), input(position), sum);
    }
    put({activate<Math>(filter.activation, sum)});
    if (sequence.window_row < 0) continue;
#pragma unroll 1
    for (int column = history - 1, position = token; column >= 0; --column) {
      store(windows_at(args.windows, token), sequence.window_row, channel, column, input(position));
      position = tree.before(sequence, position);
    }
  }
  // As memmove does, this reads each column of the history before it overwrites it.
  const bool moves_up = sequence.write_column > static_cast<int>(sequence.read_column);
  const int first = max(-sequence.write_column, 0), last = history + sequence.length - 1;
#pragma unroll 1
  for (int turn = first; turn <= last; ++turn) {
    const int i = moves_up ? first + last - turn : turn;
    store(pool, sequence.slot, channel, sequence.write_column + i, input(i - history));
  }
}

}  // namespace

template <>
void launch(const GeneralDraft& plan, const Call& call, const Workspace& workspace) {
  const Args args = {plan.blocks_per_sequence, call.conv,           {call.conv, call.drafts},
                     DraftTree(call.drafts),   call.drafts.windows, call.out};
  launch_instance(plan, args, workspace, CONV_INSTANCES(general_draft_kernel));
}

}  // namespace causal_conv1d::gpu
