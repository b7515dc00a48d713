// Forward, update and prefill. Plain stretches go straight from `x` to the output. The rest (the
// start of a sequence, changing ids, odd strides) is loaded into a tile with its history, convolved
// in place and stored.
//
// Only a sequence's first tile reads its state, so the task that owns that tile also writes the new
// state, which may then be the same memory.
#pragma once

#include "direct.h"
#include "step.h"
#include "worker.h"

namespace causal_conv1d::cpu::CONV_LEVEL {

class ForwardWorker : Worker {
 public:
  ForwardWorker(const Conv& conv, const Plan& plan, const View& out, const Destination& destination)
      : Worker(conv, plan), out_(out), destination_(destination) {}

  void run(int64_t task) {
    begin_block(task % plan_.blocks);
    for_each_span(conv_, plan_, task, [&](const Span& span, const Span& next) {
      if (out_ && span.length > 0) write_outputs(span, next);
      if (destination_.states && span.begin == 0) write_state(span.sequence);
    });
  }

 private:
  void write_outputs(const Span& span, const Span& next) {
    if (span.sequence.status != Status::kLive) {
      clear(inputs_, span.length);
      return store(inputs_, out_, span.sequence.batch, span.column(), span.length);
    }
    const int32_t* ids = load_ids(span, span.length);
    if (!ids && is_step(span.sequence)) return write_step(span.sequence, next);
    const int staged = ids ? span.length : span.length - direct_length(span);
    if (staged > 0) write_staged(span, ids, staged);
    if (staged < span.length) write_direct(span, staged);
  }

  // How many positions at the end of a span need no tile.
  int direct_length(const Span& span) const {
    const int length = span.length - (span.begin == 0 ? std::min(history_, span.length) : 0);
    if (plan_.group == 1) {
      return conv_.x.time_stride == 1 && out_.time_stride == 1 ? length / kLanes * kLanes : 0;
    }
    const bool contiguous = conv_.x.channel_stride == 1 && out_.channel_stride == 1;
    return contiguous && inputs_.channels % kLanes == 0 ? length : 0;
  }

  void write_staged(const Span& span, const int32_t* ids, int length) {
    const Tile outputs = inputs_.from(-plan_.halo);
    const int count = length * plan_.group;
    load_inputs(inputs_.from(-history_), span.sequence, span.begin - history_, history_ + length);
    for (int track = 0; track < inputs_.tracks(); ++track) {
      convolve(taps_of(track, ids), bias_of(track), inputs_.track(track), outputs.track(track), 0,
               count);
    }
    for (int track = 0; track < inputs_.tracks(); ++track) {
      activate_all(conv_.filter.activation, outputs.track(track), count);
      clear_padding(ids, outputs.track(track), count);
    }
    store(outputs, out_, span.sequence.batch, span.column(), length);
  }

  void write_direct(const Span& span, int first) {
    constexpr int kBytesAhead = 2048, kPositionsAhead = 3;
    const View& x = conv_.x;
    const bool along_time = plan_.group == 1;
    const auto ahead = [&](const View& view) {
      return along_time ? kBytesAhead : kPositionsAhead * view.time_stride * size_of(view.dtype);
    };
    Line line = {filter_.data,       along_time ? 0 : filter_.pitch,
                 conv_.filter.width, conv_.filter.dilation * x.time_stride,
                 ahead(x),           ahead(out_)};
    const int length = span.length - first;
    const int lines = along_time ? inputs_.channels : length;
    const int count = along_time ? length : inputs_.channels;
    const int64_t row = span.sequence.batch;
    int64_t channel = inputs_.first_channel, time = span.column() + first;
    with_element_type(x.dtype, [&](auto element) {
      with_activation(conv_.filter.activation, [&](auto activation) {
        using T = decltype(element);
        for (int index = 0; index < lines; ++index, ++(along_time ? channel : time)) {
          if (along_time) line.filter = filter_.track(index);
          convolve_line<decltype(activation)::value>(line, x.at<T>(row, channel, time),
                                                     out_.at<T>(row, channel, time), count);
        }
      });
    });
  }

  bool is_step(const Sequence& sequence) const {
    const States& states = conv_.states;
    return sequence.length == 1 && sequence.has_state && sequence.oldest_column == 0 &&
           states.columns >= 2 && states.columns <= kMaxDenseColumns &&
           (states.values.channel_stride == 1 || is_dense(states.values, states.columns)) &&
           conv_.filter.dilation == 1 && plan_.group == kLanes && inputs_.channels % kLanes == 0;
  }

  void write_step(const Sequence& sequence, const Span& next) {
    const View& states = conv_.states.values;
    const int64_t channel = inputs_.first_channel;
    const int64_t next_slot = next.sequence.has_state ? next.sequence.slot : sequence.slot;
    const int64_t bytes_ahead =
        states.offset(next_slot - sequence.slot, next.block * plan_.block - channel, 0) *
        size_of(states.dtype);
    const Tile token = {inputs_.data, kLanes, kLanes, channel, inputs_.channels};
    load(token, conv_.x, sequence.batch, sequence.begin, 1);
    with_element_type(states.dtype, [&](auto element) {
      with_few_columns(conv_.states.columns, [&](auto columns) {
        using T = decltype(element);
        const auto convolve = states.channel_stride == 1 ? convolve_step<columns, false, T>
                                                         : convolve_step<columns, true, T>;
        convolve(token, filter_, conv_.filter.width, states.at<T>(sequence.slot, channel, 0),
                 states.time_stride, bytes_ahead);
      });
    });
    activate_all(conv_.filter.activation, token.data, token.channels);
    store(token, out_, sequence.batch, sequence.begin, 1);
  }

  // From left to right, so that a shifting state is read before it is overwritten.
  void write_state(const Sequence& sequence) {
    if (sequence.status != Status::kLive || (destination_.is_pool && sequence.length == 0)) return;
    const int64_t columns = conv_.states.columns;
    const bool is_ring = static_cast<bool>(conv_.states.ring_position);
    int64_t begin = sequence.length - (is_ring ? std::min(columns, sequence.length) : columns);
    int64_t column = is_ring ? (sequence.oldest_column + begin) % columns : 0;
    if (begin < 0 && destination_.is_pool && sequence.has_state &&
        shift_columns(inputs_, destination_.states, sequence.slot, columns, sequence.length)) {
      column = -std::exchange(begin, 0);
    }
    while (begin < sequence.length) {
      const int count = static_cast<int>(
          std::min({int64_t{plan_.span}, sequence.length - begin, columns - column}));
      load_inputs(inputs_, sequence, begin, count);
      clear_other_ids(inputs_, sequence, begin, count);
      store(inputs_, destination_.states, sequence.slot, column, count);
      begin += count;
      column = column + count == columns ? 0 : column + count;
    }
  }

  const View& out_;
  const Destination& destination_;
};

inline void forward(const Conv& conv, const View& out, const Destination& destination,
                    Context& context) {
  constexpr int kWidestBlock = 512;
  constexpr int kShortestPart = 64;  // repays loading the filter
  const Plan plan = make_plan(conv, conv.x, kLanes, kWidestBlock, kShortestPart);
  context.parallel_for(plan.tasks(), plan.grain, [&](int64_t begin, int64_t end) {
    ForwardWorker worker(conv, plan, out, destination);
    for (int64_t task = begin; task < end; ++task) worker.run(task);
  });
}

}  // namespace causal_conv1d::cpu::CONV_LEVEL
