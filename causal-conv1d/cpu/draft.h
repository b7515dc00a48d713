// Draft tokens. A task owns one group of channels of every sequence. It stages a sequence's history
// and all its tokens before it writes anything, so the output may be `x` itself.
#pragma once

#include "worker.h"

namespace causal_conv1d::cpu::CONV_ISA {

class DraftWorker : Worker {
 public:
  DraftWorker(const Conv& conv, const Plan& plan, const Drafts& drafts, const View& out)
      : Worker(conv, plan),
        drafts_(drafts),
        out_(out),
        path_buffer_(drafts.parents ? tile_floats() : 0),
        output_buffer_(plan.block_groups * kLanes) {}

  void run(const Block& block) {
    begin_block(block);
    if (drafts_.parents) path_ = tile_in(path_buffer_, block);
    output_ = {output_buffer_.data(), kLanes, kLanes, block.first_channel, block.channels};
    for (int64_t index = 0; index < sequences_with_padding(conv_); ++index) {
      const DraftSequence sequence = DraftIndices(conv_, drafts_, index).sequence(conv_, drafts_);
      if (sequence.length == 0 || is_kept(sequence.status, conv_.keeps_padding)) continue;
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
    load(inputs_.from(-history_), pool, sequence.slot, sequence.history_column, history_);
    load(inputs_, conv_.x, sequence.batch, sequence.begin, sequence.length);
    const int first_kept = dropped_inputs(drafts_, sequence) - history_;
    store(inputs_.from(first_kept), pool, sequence.slot, 0, sequence.length - first_kept);

    for (int token = 0; token < sequence.length; ++token) {
      const FloatTile path = drafts_.parents ? gather_path(sequence, token) : inputs_.from(token);
      for (int group = 0; group < path.groups(); ++group) {
        convolve(taps_of(group, nullptr), bias_of(group), path.group(group), output_.group(group),
                 0, kLanes);
      }
      activate_all(conv_.filter.activation, output_.data, output_.channels);
      store(output_, out_, sequence.batch, sequence.begin + token, 1);
      if (sequence.window_row >= 0 && history_ > 0) write_window(sequence, token, path);
    }
  }

  // A tile whose token 0 is `position`, with its ancestors and the history before it.
  FloatTile gather_path(const DraftSequence& sequence, int position) {
    for (int lag = 0; lag <= history_; ++lag) {
      for (int group = 0; group < path_.groups(); ++group)
        write(path_.from(-lag).group(group), read(inputs_.from(position).group(group)));
      position = position_before(drafts_, sequence, position);
    }
    return path_;
  }

  void write_window(const DraftSequence& sequence, int token, const FloatTile& path) {
    store(path.from(1 - history_), windows_at(drafts_.windows, token), sequence.window_row, 0,
          history_);
  }

  const Drafts& drafts_;
  const View& out_;
  AlignedFloats path_buffer_, output_buffer_;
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
