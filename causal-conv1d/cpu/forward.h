// Forward, decode and prefill. A task owns the outputs of one group of channels over one span of
// the tokens (see plan.h), and reads each input about once.
//
// Contiguous, unmasked tokens take the fast path, straight from `x` to the output. The rest (the
// start of a sequence, changing `seq_idx`, other strides) is staged: loaded as float32 along with
// its history, convolved in place and stored.
//
// Only a sequence's first tile reads its state. The task that owns that tile also writes the new
// state, so the old and new states may be the same memory without a race.
#pragma once

#include "decode.h"
#include "fast_path.h"
#include "worker.h"

namespace causal_conv1d::cpu::CONV_ISA {

class ForwardWorker : Worker {
 public:
  ForwardWorker(const Conv& conv, const Plan& plan, const View& out,
                const StateOutput& state_output)
      : Worker(conv, plan), out_(out), state_output_(state_output) {}

  void run(const Block& block) {
    begin_block(block);
    for_each_tile(conv_, plan_, block, [&](const Tile& tile, const Tile& next) {
      if (out_ && tile.length > 0) write_outputs(tile, next);
      if (state_output_.states && tile.begin == 0) write_state(unpadded(conv_, tile.sequence));
    });
  }

 private:
  void write_outputs(const Tile& tile, const Tile& next) {
    if (skips_output(tile.sequence.status, conv_.keeps_padding)) return;
    if (tile.sequence.status != Status::kLive) {
      clear(inputs_, tile.length);
      return store(inputs_, out_, tile.sequence.batch, tile.begin_in_x(), tile.length);
    }
    const int32_t* ids = load_ids(tile, tile.length);
    if (!ids && is_fast_decode(tile.sequence)) return write_decode(tile.sequence, next);
    const int staged = ids ? tile.length : tile.length - fast_path_length(tile);
    if (staged > 0) write_staged(tile, ids, staged);
    if (staged < tile.length) write_fast(tile, staged);
  }

  // How many tokens at the end of a tile can take the fast path. Their taps must all lie in `x`.
  int fast_path_length(const Tile& tile) const {
    const int length = tile.length - (tile.begin == 0 ? std::min(history_, tile.length) : 0);
    if (plan_.group_channels == 1) {
      return conv_.x.time_stride == 1 && out_.time_stride == 1 ? length / kLanes * kLanes : 0;
    }
    const bool contiguous = conv_.x.channel_stride == 1 && out_.channel_stride == 1;
    return contiguous && inputs_.channels % kLanes == 0 ? length : 0;
  }

  void write_staged(const Tile& tile, const int32_t* ids, int length) {
    const FloatTile outputs = inputs_.from(-plan_.halo);
    const int count = length * plan_.group_channels;
    load_inputs(inputs_.from(-history_), tile.sequence, tile.begin - history_, history_ + length);
    for (int group = 0; group < inputs_.groups(); ++group) {
      convolve(taps_of(group, ids), bias_of(group), inputs_.group(group), outputs.group(group), 0,
               count);
    }
    for (int group = 0; group < inputs_.groups(); ++group) {
      activate_all(conv_.filter.activation, outputs.group(group), count);
      clear_padding(ids, outputs.group(group), count);
    }
    store(outputs, out_, tile.sequence.batch, tile.begin_in_x(), length);
  }

  void write_fast(const Tile& tile, int first) {
    constexpr int kBytesAhead = 2048, kTokensAhead = 3;
    const View& x = conv_.x;
    const bool along_time = plan_.group_channels == 1;
    const auto ahead = [&](const View& view) {
      return along_time ? kBytesAhead : kTokensAhead * view.time_stride * size_of(view.dtype);
    };
    Run run = {filter_.data,       along_time ? 0 : filter_.pitch,
               conv_.filter.width, conv_.filter.dilation * x.time_stride,
               ahead(x),           ahead(out_)};
    const int length = tile.length - first;
    const int runs = along_time ? inputs_.channels : length;
    const int count = along_time ? length : inputs_.channels;
    const int64_t batch = tile.sequence.batch;
    int64_t channel = inputs_.first_channel, token = tile.begin_in_x() + first;
    with_element_type(x.dtype, [&](auto element) {
      with_activation(conv_.filter.activation, [&](auto activation) {
        using T = decltype(element);
        for (int index = 0; index < runs; ++index, ++(along_time ? channel : token)) {
          if (along_time) run.filter = filter_.group(index);
          convolve_run<decltype(activation)::value>(run, x.at<T>(batch, channel, token),
                                                    out_.at<T>(batch, channel, token), count);
        }
      });
    });
  }

  bool is_fast_decode(const Sequence& sequence) const {
    const States& states = conv_.states;
    return sequence.length == 1 && sequence.has_state && sequence.oldest_column == 0 &&
           states.columns >= 2 && states.columns <= kMaxTransposedColumns &&
           (states.values.channel_stride == 1 ||
            is_contiguous_matrix(states.values, states.columns)) &&
           conv_.filter.dilation == 1 && plan_.group_channels == kLanes &&
           inputs_.channels % kLanes == 0;
  }

  void write_decode(const Sequence& sequence, const Tile& next) {
    const View& states = conv_.states.values;
    const int64_t channel = inputs_.first_channel;
    const int64_t next_slot = next.sequence.has_state ? next.sequence.slot : sequence.slot;
    const int64_t bytes_ahead =
        states.offset(next_slot - sequence.slot, next.block.first_channel - channel, 0) *
        size_of(states.dtype);
    const FloatTile values = {inputs_.data, kLanes, kLanes, channel, inputs_.channels};
    load(values, conv_.x, sequence.batch, sequence.begin, 1);
    with_element_type(states.dtype, [&](auto element) {
      with_few_columns(conv_.states.columns, [&](auto columns) {
        using T = decltype(element);
        const auto convolve = states.channel_stride == 1 ? convolve_decode<columns, false, T>
                                                         : convolve_decode<columns, true, T>;
        convolve(values, filter_, conv_.filter.width, states.at<T>(sequence.slot, channel, 0),
                 states.time_stride, bytes_ahead);
      });
    });
    activate_all(conv_.filter.activation, values.data, values.channels);
    store(values, out_, sequence.batch, sequence.begin, 1);
  }

  // Oldest column first, so that a state that shifts in place is read before it is overwritten.
  void write_state(const Sequence& sequence) {
    if (sequence.status != Status::kLive || (state_output_.is_pool && sequence.length == 0)) return;
    const int64_t columns = conv_.states.columns;
    const bool is_ring = static_cast<bool>(conv_.states.ring_position);
    int64_t begin = sequence.length - (is_ring ? std::min(columns, sequence.length) : columns);
    int64_t column = is_ring ? (sequence.oldest_column + begin) % columns : 0;
    if (begin < 0 && state_output_.is_pool && sequence.has_state &&
        shift_columns(inputs_, state_output_.states, sequence.slot, columns, sequence.length)) {
      column = -std::exchange(begin, 0);
    }
    while (begin < sequence.length) {
      const int count = static_cast<int>(
          std::min({int64_t{plan_.tile_tokens}, sequence.length - begin, columns - column}));
      load_inputs(inputs_, sequence, begin, count);
      clear_other_ids(inputs_, sequence, begin, count);
      store(inputs_, state_output_.states, sequence.slot, column, count);
      begin += count;
      column = column + count == columns ? 0 : column + count;
    }
  }

  const View& out_;
  const StateOutput& state_output_;
};

inline void forward(const Conv& conv, const View& out, const StateOutput& state_output,
                    Context& context) {
  const Plan plan = forward_plan(conv, kLanes);
  context.parallel_for(plan.tasks(), plan.grain, [&](int64_t begin, int64_t end) {
    ForwardWorker worker(conv, plan, out, state_output);
    for_each_block(conv, plan, begin, end, [&](const Block& block) { worker.run(block); });
  });
}

}  // namespace causal_conv1d::cpu::CONV_ISA
