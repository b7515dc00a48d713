// Backward. A tile recomputes the sums of its own positions and of the history's length after them,
// which is all that its part of `dx` depends on.
//
// Each task sums the filter's gradient over its part, and a second pass adds the parts in order.
#pragma once

#include "worker.h"

namespace causal_conv1d::cpu::CONV_LEVEL {

class BackwardWorker : Worker {
 public:
  // `partials` is (part, channel, tap), with the bias as one more tap.
  BackwardWorker(const Conv& conv, const Plan& plan, const Gradients& gradients,
                 const View& partials)
      : Worker(conv, plan),
        gradients_(gradients),
        partials_(partials),
        dsum_buffer_(tile_floats()),
        track_buffer_((plan.span + plan.halo) * plan.group + filter_pitch()),
        dfilter_(filter_floats()) {}

  void run(int64_t task) {
    const int64_t block = task % plan_.blocks, part = task / plan_.blocks;
    begin_block(block);
    dsums_ = tile_in(dsum_buffer_, block);
    std::fill(dfilter_.begin(), dfilter_.end(), 0.0);
    for_each_span(conv_, plan_, task, [&](const Span& span, const Span& next) {
      aim_prefetchers(span, next);
      write_gradients(span);
    });
    store(summed_dfilter(), partials_, part, 0, conv_.filter.width + 1);
  }

  void add_parts(int64_t block) {
    const int width = conv_.filter.width;
    begin_block(block);
    std::fill(dfilter_.begin(), dfilter_.end(), 0.0);
    for (int64_t part = 0; part < plan_.parts; ++part) {
      load(filter_, partials_, part, 0, width + 1);
      for (size_t at = 0; at < dfilter_.size(); ++at) dfilter_[at] += filter_.data[at];
    }
    std::copy(dfilter_.begin(), dfilter_.end(), filter_.data);
    store(filter_, gradients_.dweight, 0, 0, width);
    if (gradients_.dbias) store(filter_.from(width), gradients_.dbias, 0, 0, 1);
  }

 private:
  static constexpr int kPiece = 16 * kLanes;  // floats between two steps of the prefetchers

  void aim_prefetchers(const Span& span, const Span& next) {
    const int steps = inputs_.tracks() * (span.length * plan_.group / kPiece) + 1;
    Prefetcher* prefetcher = prefetchers_;
    for (const View* view : {&conv_.x, &gradients_.dout, &gradients_.dx}) {
      prefetcher++->aim(*view, next.sequence.batch, next.block * plan_.block, next.column(),
                        channels_in(next.block), next.length, steps);
    }
  }

  // The inputs' gradients take the place of the inputs in the tile.
  void write_gradients(const Span& span) {
    const Sequence& sequence = span.sequence;
    if (sequence.status == Status::kLive) {
      const bool with_state = gradients_.dinitial && span.begin == 0;
      const int reach =
          static_cast<int>(std::min<int64_t>(span.length + history_, sequence.length - span.begin));
      load_inputs(inputs_.from(-history_), sequence, span.begin - history_, history_ + reach);
      if (with_state) clear(dsums_.from(-plan_.halo), plan_.halo);
      load(dsums_, gradients_.dout, sequence.batch, span.column(), reach);
      const int32_t* ids = load_ids(span, reach);
      for (int track = 0; track < inputs_.tracks(); ++track) {
        find_dsums(track, ids, reach, span.length + history_);
        add_dfilter(track, ids, span.length * plan_.group);
        find_dinputs(track, ids, with_state ? -plan_.halo : 0, span.length);
      }
      if (gradients_.dfinal) add_dfinal(span, with_state ? -history_ : 0);
      if (with_state) store(inputs_.from(-history_), gradients_.dinitial, span.index, 0, history_);
    } else {
      clear(inputs_, span.length);
    }
    store(inputs_, gradients_.dx, sequence.batch, span.column(), span.length);
  }

  // Turns `reach` positions of `dout` into the gradients of the sums, with zeros on to `end`.
  void find_dsums(int track, const int32_t* ids, int reach, int end) {
    float* dsums = dsums_.track(track);
    const int count = reach * plan_.group;
    float* sums = track_buffer_.data() + filter_pitch();
    for (int at = 0; at < count; at += kPiece) {
      for (Prefetcher& prefetcher : prefetchers_) prefetcher.step();
      if (conv_.filter.activation == Activation::kIdentity) continue;
      const int piece = std::min(kPiece, count - at);
      convolve(taps_of(track, ids), bias_of(track), inputs_.track(track), sums, at, at + piece);
      deactivate_all(conv_.filter.activation, sums + at, dsums + at, piece);
    }
    clear_padding(ids, dsums, count);
    for (int at = count; at <= end * plan_.group; at += kLanes) write(dsums + at, Vector{});
  }

  // A tile's sums are float32. Their total is double, or a long sequence would lose digits.
  void add_dfilter(int track, const int32_t* ids, int count) {
    const Taps taps = taps_of(track, ids);
    const float *dsums = dsums_.track(track), *inputs = inputs_.track(track);
    float* sums = track_buffer_.data();
    for (int tap = 0, offset = taps.first; tap < taps.width; ++tap, offset += taps.step) {
      write(sums + tap * kLanes, ids ? correlate<true>(taps, dsums, inputs, offset, count)
                                     : correlate<false>(taps, dsums, inputs, offset, count));
    }
    write(sums + taps.width * kLanes, total(dsums, count));
    double* totals = dfilter_.data() + track * filter_pitch();
    for (int at = 0; at < filter_pitch(); ++at) totals[at] += sums[at];
  }

  // The same filter, run backward in time.
  void find_dinputs(int track, const int32_t* ids, int begin, int end) {
    Taps taps = taps_of(track, ids);
    taps.first = -taps.first;
    taps.step = -taps.step;
    convolve(taps, Vector{}, dsums_.track(track), inputs_.track(track), begin * plan_.group,
             end * plan_.group);
  }

  // The final state is a copy of the last inputs. `first` is the first position of the tile to get
  // it.
  void add_dfinal(const Span& span, int first) {
    const int64_t state_begin = span.sequence.length - history_;
    const int64_t begin = std::max(span.begin + first, state_begin);
    if (begin >= span.begin + span.length) return;
    const int count = static_cast<int>(span.begin + span.length - begin);
    load(dsums_, gradients_.dfinal, span.index, begin - state_begin, count);
    clear_other_ids(dsums_, span.sequence, begin, count);
    for (int track = 0; track < inputs_.tracks(); ++track) {
      float* dinputs = inputs_.from(begin - span.begin).track(track);
      for (int at = 0; at < count * plan_.group; ++at) dinputs[at] += dsums_.track(track)[at];
    }
  }

  // Overwrites the filter. Along time, a channel's gradient is spread over the lanes.
  Tile summed_dfilter() {
    if (plan_.group > 1) {
      std::copy(dfilter_.begin(), dfilter_.end(), filter_.data);
      return filter_;
    }
    const double* lanes = dfilter_.data();
    for (int track = 0; track < filter_.channels; ++track) {
      for (int tap = 0; tap <= conv_.filter.width; ++tap, lanes += kLanes) {
        filter_.track(track)[tap] = static_cast<float>(std::accumulate(lanes, lanes + kLanes, 0.0));
      }
    }
    return filter_;
  }

  const Gradients& gradients_;
  const View& partials_;
  Tile dsums_ = {};
  Prefetcher prefetchers_[3];
  Buffer dsum_buffer_;
  Buffer track_buffer_;
  std::vector<double> dfilter_;  // laid out as `filter_`
};

inline void backward(const Conv& conv, const Gradients& gradients, Context& context) {
  constexpr int kWidestBlock = 256;
  constexpr int kTokensForEachPartial =
      64;  // keeps the partial sums near 3% of a 16-bit `x`, or less
  const int columns = conv.filter.width + 1;
  // Vectors across channels suit either layout; those along time suit only one.
  const View& layout = gradients.dout.channel_stride == 1 ? gradients.dout : conv.x;
  const Plan plan = make_plan(conv, layout, kLanes, kWidestBlock, kTokensForEachPartial * columns);
  const int64_t part_floats = conv.channels * columns;
  const View partials = {context.scratch(plan.parts * part_floats * sizeof(float)), part_floats, 1,
                         conv.channels, DType::kFloat32};
  context.parallel_for(plan.tasks(), plan.grain, [&](int64_t begin, int64_t end) {
    BackwardWorker worker(conv, plan, gradients, partials);
    for (int64_t task = begin; task < end; ++task) worker.run(task);
  });
  context.parallel_for(plan.blocks, plan.grain, [&](int64_t begin, int64_t end) {
    BackwardWorker worker(conv, plan, gradients, partials);
    for (int64_t block = begin; block < end; ++block) worker.add_parts(block);
  });
}

}  // namespace causal_conv1d::cpu::CONV_LEVEL
