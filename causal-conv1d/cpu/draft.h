// Draft tokens. A task owns one group of channels of every sequence. It stages a sequence's history
// and all its tokens before it writes anything, so the output may be `x` itself.
#pragma once

#include "worker.h"

namespace causal_conv1d::cpu::CONV_ISA {

class DraftWorker : Worker {
 public:
  DraftWorker(const Conv& conv, const Plan& plan, const Drafts& drafts, const View& out)
      : Worker(conv, plan),
        finder_(conv, drafts),
        tree_(drafts),
        windows_(drafts.windows),
        out_(out) {}

  void run(const Block& block) {
    begin_block(block);
    if (!tree_.is_chain()) path_ = tile_in(path_buffer_, block);
    output_ = {output_buffer_.data(), kLanes, kLanes, block.first_channel, block.channels};
    for (uint32_t index = 0; index < sequences_with_padding(conv_); ++index) {
      const DraftSequence sequence = finder_(index);
      if (sequence.length == 0 || skips_output(sequence.status, conv_.keeps_padding)) continue;
      sequence.status == Status::kLive ? write_live(sequence) : write_padding(sequence);
    }
  }

 private:
  void write_padding(const DraftSequence& sequence) {
    clear(output_, 1);
    for (int token = 0; token < sequence.length; ++token)
      store(output_, out_, sequence.batch, sequence.begin + token, 1);
  }

  void write_live(const DraftSequence& sequence) {
    const View& pool = conv_.states.values;
    load(inputs_.from(-history_), pool, sequence.slot, sequence.read_column, history_);
    load(inputs_, conv_.x, sequence.batch, sequence.begin, sequence.length);
    const int first_column = std::max(sequence.write_column, 0);
    const int first_kept = first_column - sequence.write_column - history_;
    store(inputs_.from(first_kept), pool, sequence.slot, first_column,
          sequence.length - first_kept);

    for (int token = 0; token < sequence.length; ++token) {
      const FloatTile path = tree_.is_chain() ? inputs_.from(token) : gather_path(sequence, token);
      for (int group = 0; group < path.groups(); ++group) {
        convolve(taps_of(group, nullptr), bias_of(group), path.group(group), output_.group(group),
                 0, kLanes);
      }
      activate_all(conv_.filter.activation, output_.data, output_.channels);
      store(output_, out_, sequence.batch, sequence.begin + token, 1);
      if (sequence.window_row >= 0 && history_ > 0)
        store(path.from(1 - history_), windows_at(windows_, token), sequence.window_row, 0,
              history_);
    }
  }

  // A tile whose token 0 is `position`, with its ancestors and the history before it.
  FloatTile gather_path(const DraftSequence& sequence, int position) {
    for (int lag = 0; lag <= history_; ++lag) {
      for (int group = 0; group < path_.groups(); ++group)
        write(path_.from(-lag).group(group), read(inputs_.from(position).group(group)));
      position = tree_.before(sequence, position);
    }
    return path_;
  }

  const DraftFinder finder_;
  const DraftTree tree_;
  const Windows& windows_;
  const View& out_;
  AlignedFloats path_buffer_{tree_.is_chain() ? 0 : tile_floats()};
  AlignedFloats output_buffer_{plan_.block_groups * kLanes};
  FloatTile path_ = {}, output_ = {};
};

inline void draft(const Conv& conv, const Drafts& drafts, const View& out, Context& context) {
  int64_t longest = 0;
  for (int64_t index = 0; index < conv.sequences; ++index)
    longest = std::max(longest, sequence_at(conv, index).length);
  const Plan plan = draft_plan(conv, static_cast<int>(longest), kLanes);
  context.parallel_for(plan.tasks(), plan.grain, [&](int64_t begin, int64_t end) {
    DraftWorker worker(conv, plan, drafts, out);
    for_each_block(conv, plan, begin, end, [&](const Block& block) { worker.run(block); });
  });
}

}  // namespace causal_conv1d::cpu::CONV_ISA
