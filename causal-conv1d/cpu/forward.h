// Forward, update and prefill. Each tile is loaded with its history, convolved in place and stored.
//
// Only a sequence's first tile reads its state, so the task that owns that tile also writes the new
// state, which may then be the same memory.
#pragma once

#include "worker.h"

namespace causal_conv1d::cpu::CONV_LEVEL {

class ForwardWorker : Worker {
 public:
  ForwardWorker(const Conv& conv, const Plan& plan, const View& out, const Destination& destination)
      : Worker(conv, plan), out_(out), destination_(destination) {}

  void run(int64_t task) {
    begin_block(task % plan_.blocks);
    for_each_span(conv_, plan_, task / plan_.blocks, [&](const Span& span) {
      if (out_ && span.length > 0) write_outputs(span);
      if (destination_.states && span.begin == 0) write_state(span.sequence);
    });
  }

 private:
  void write_outputs(const Span& span) {
    const Tile outputs = inputs_.from(-plan_.halo);
    if (span.sequence.status == Status::kLive) {
      load_inputs(inputs_.from(-history_), span.sequence, span.begin - history_,
                  history_ + span.length);
      const int32_t* ids = load_ids(span, span.length);
      const int count = span.length * plan_.group;
      for (int track = 0; track < inputs_.tracks(); ++track) {
        float* values = outputs.track(track);
        convolve(taps_of(track, ids), bias_of(track), inputs_.track(track), values, 0, count);
        apply_activation<false>(conv_.filter.activation, values, nullptr, count);
        clear_padding(ids, values, count);
      }
    } else {
      clear(outputs, span.length);
    }
    store(outputs, out_, span.sequence.row, span.column(), span.length);
  }

  // From left to right, so that a shifting state is read before it is overwritten.
  void write_state(const Sequence& sequence) {
    if (sequence.status != Status::kLive || (destination_.is_pool && sequence.length == 0)) return;
    const int64_t columns = conv_.states.columns;
    const bool is_ring = static_cast<bool>(conv_.states.ring_position);
    int64_t begin = sequence.length - (is_ring ? std::min(columns, sequence.length) : columns);
    int64_t column = is_ring ? (sequence.oldest_column + begin) % columns : 0;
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
  constexpr int kShortestPart = 64;  // repays loading the filter
  const Plan plan = make_plan(conv, kLanes, kShortestPart);
  context.parallel_for(plan.tasks(), plan.grain, [&](int64_t begin, int64_t end) {
    ForwardWorker worker(conv, plan, out, destination);
    for (int64_t task = begin; task < end; ++task) worker.run(task);
  });
}

}  // namespace causal_conv1d::cpu::CONV_LEVEL
