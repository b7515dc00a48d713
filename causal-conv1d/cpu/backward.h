// Backward. A task owns `dx` for one group of channels over one span of the tokens (see plan.h),
// and that span's partial sums of `dweight` and `dbias`. A second pass adds the spans in order,
// so no atomics are needed and the result is deterministic.
//
// A "sum" is an output before its activation, and `dsums` are the gradients of the sums. A token's
// `dx` depends on the dsums of the `history` tokens after it, so a tile recomputes those as well.
#pragma once

#include "worker.h"

namespace causal_conv1d::cpu::CONV_ISA {

class BackwardWorker : Worker {
 public:
  // `partials` is (span, channel, tap), with the bias as one more tap.
  BackwardWorker(const Conv& conv, const Plan& plan, const Gradients& gradients,
                 const View& partials)
      : Worker(conv, plan), gradients_(gradients), partials_(partials) {}

  void run(const Block& block) {
    begin_block(block);
    dsums_ = tile_in(dsum_buffer_, block);
    std::fill(dfilter_.begin(), dfilter_.end(), 0.0);
    for_each_tile(conv_, plan_, block, [&](const Tile& tile, const Tile& next) {
      aim_prefetchers(tile, next);
      write_gradients(tile);
    });
    store(summed_dfilter(), partials_, block.span, 0, conv_.filter.width + 1);
  }

  void add_spans(const Block& block) {
    const int width = conv_.filter.width;
    begin_block(block);
    std::fill(dfilter_.begin(), dfilter_.end(), 0.0);
    for (int64_t span = 0; span < plan_.spans; ++span) {
      load(filter_, partials_, span, 0, width + 1);
      for (size_t at = 0; at < dfilter_.size(); ++at) dfilter_[at] += filter_.data[at];
    }
    std::copy(dfilter_.begin(), dfilter_.end(), filter_.data);
    store(filter_, gradients_.dweight, 0, 0, width);
    if (gradients_.dbias) store(filter_.from(width), gradients_.dbias, 0, 0, 1);
  }

 private:
  static constexpr int kChunk = 16 * kLanes;  // floats between two steps of the prefetchers

  void aim_prefetchers(const Tile& tile, const Tile& next) {
    const int steps = inputs_.groups() * (tile.length * plan_.group_channels / kChunk) + 1;
    Prefetcher* prefetcher = prefetchers_;
    for (const View* view : {&conv_.x, &gradients_.dout, &gradients_.dx}) {
      prefetcher++->aim(*view, next.sequence.batch, next.block.first_channel, next.begin_in_x(),
                        next.block.channels, next.length, steps);
    }
  }

  // `dx` overwrites the inputs in `inputs_`, and is stored from there.
  void write_gradients(const Tile& tile) {
    const Sequence& sequence = tile.sequence;
    if (sequence.status == Status::kLive) {
      const bool with_state = gradients_.dinitial && tile.begin == 0;
      const int reach =
          static_cast<int>(std::min<int64_t>(tile.length + history_, sequence.length - tile.begin));
      load_inputs(inputs_.from(-history_), sequence, tile.begin - history_, history_ + reach);
      if (with_state) clear(dsums_.from(-plan_.halo), plan_.halo);
      load(dsums_, gradients_.dout, sequence.batch, tile.begin_in_x(), reach);
      const int32_t* ids = load_ids(tile, reach);
      for (int group = 0; group < inputs_.groups(); ++group) {
        find_dsums(group, ids, reach, tile.length + history_);
        add_dfilter(group, ids, tile.length * plan_.group_channels);
        find_dinputs(group, ids, with_state ? -plan_.halo : 0, tile.length);
      }
      if (gradients_.dfinal) add_dfinal(tile, with_state ? -history_ : 0);
      if (with_state) store(inputs_.from(-history_), gradients_.dinitial, tile.index, 0, history_);
    } else {
      clear(inputs_, tile.length);
    }
    store(inputs_, gradients_.dx, sequence.batch, tile.begin_in_x(), tile.length);
  }

  // Turns `reach` tokens of `dout` into dsums, and fills the tokens from there to `end` with zeros.
  void find_dsums(int group, const int32_t* ids, int reach, int end) {
    float* dsums = dsums_.group(group);
    const int count = reach * plan_.group_channels;
    float* sums = group_buffer_.data() + filter_pitch();
    for (int at = 0; at < count; at += kChunk) {
      for (Prefetcher& prefetcher : prefetchers_) prefetcher.step();
      if (conv_.filter.activation == Activation::kIdentity) continue;
      const int chunk = std::min(kChunk, count - at);
      convolve(taps_of(group, ids), bias_of(group), inputs_.group(group), sums, at, at + chunk);
      activation_backward(conv_.filter.activation, sums + at, dsums + at, chunk);
    }
    clear_padding(ids, dsums, count);
    for (int at = count; at <= end * plan_.group_channels; at += kLanes)
      write(dsums + at, Vector{});
  }

  // Sums in float32 within a tile and in double across tiles, or long sequences would lose digits.
  void add_dfilter(int group, const int32_t* ids, int count) {
    const Taps taps = taps_of(group, ids);
    const float *dsums = dsums_.group(group), *inputs = inputs_.group(group);
    float* sums = group_buffer_.data();
    for (int tap = 0, offset = taps.first; tap < taps.width; ++tap, offset += taps.step) {
      write(sums + tap * kLanes, ids ? correlate<true>(taps, dsums, inputs, offset, count)
                                     : correlate<false>(taps, dsums, inputs, offset, count));
    }
    write(sums + taps.width * kLanes, total(dsums, count));
    double* totals = dfilter_.data() + group * filter_pitch();
    for (int at = 0; at < filter_pitch(); ++at) totals[at] += sums[at];
  }

  // `dx` is the dsums convolved with the same filter, reversed in time.
  void find_dinputs(int group, const int32_t* ids, int begin, int end) {
    Taps taps = taps_of(group, ids);
    taps.first = -taps.first;
    taps.step = -taps.step;
    convolve(taps, Vector{}, dsums_.group(group), inputs_.group(group),
             begin * plan_.group_channels, end * plan_.group_channels);
  }

  // The final state is a copy of the last inputs, so its gradient adds to theirs. `first` is
  // negative where the tile also owns `dinitial`, which a short sequence's final state reaches.
  void add_dfinal(const Tile& tile, int first) {
    const Sequence sequence = unpadded(conv_, tile.sequence);
    const int64_t state_begin = sequence.length - history_;
    const int64_t begin = std::max(tile.begin + first, state_begin);
    const int64_t end = std::min(tile.begin + tile.length, sequence.length);
    if (begin >= end) return;
    const int count = static_cast<int>(end - begin);
    load(dsums_, gradients_.dfinal, tile.index, begin - state_begin, count);
    clear_other_ids(dsums_, sequence, begin, count);
    for (int group = 0; group < inputs_.groups(); ++group) {
      float* dinputs = inputs_.from(begin - tile.begin).group(group);
      for (int at = 0; at < count * plan_.group_channels; ++at)
        dinputs[at] += dsums_.group(group)[at];
    }
  }

  // Returns `dfilter_` as float32, in the filter's buffer. Where vectors run along time, it first
  // adds up each channel's lanes.
  FloatTile summed_dfilter() {
    if (plan_.group_channels > 1) {
      std::copy(dfilter_.begin(), dfilter_.end(), filter_.data);
      return filter_;
    }
    const double* lanes = dfilter_.data();
    for (int group = 0; group < filter_.channels; ++group) {
      for (int tap = 0; tap <= conv_.filter.width; ++tap, lanes += kLanes) {
        filter_.group(group)[tap] = static_cast<float>(std::accumulate(lanes, lanes + kLanes, 0.0));
      }
    }
    return filter_;
  }

  const Gradients& gradients_;
  const View& partials_;
  FloatTile dsums_ = {};
  Prefetcher prefetchers_[3];
  AlignedFloats dsum_buffer_{tile_floats()};
  AlignedFloats group_buffer_{(plan_.tile_tokens + plan_.halo) * plan_.group_channels +
                              filter_pitch()};
  std::vector<double> dfilter_ = std::vector<double>(filter_floats());  // laid out as `filter_`
};

inline void backward(const Conv& conv, const Gradients& gradients, Context& context) {
  const Plan plan = backward_plan(conv, gradients.dout, kLanes);
  const int columns = conv.filter.width + 1;
  const int64_t span_floats = conv.channels * columns;
  const View partials = {context.scratch(plan.spans * span_floats * sizeof(float)), span_floats, 1,
                         conv.channels, DType::kFloat32};
  context.parallel_for(plan.tasks(), plan.grain, [&](int64_t begin, int64_t end) {
    BackwardWorker worker(conv, plan, gradients, partials);
    for_each_block(conv, plan, begin, end, [&](const Block& block) { worker.run(block); });
  });
  const int64_t grain = divide_up(kElementsWorthAThread, plan.spans * columns * kLanes);
  context.parallel_for(plan.groups, grain, [&](int64_t begin, int64_t end) {
    BackwardWorker worker(conv, plan, gradients, partials);
    for_each_block(conv, plan, begin, end, [&](const Block& block) { worker.add_spans(block); });
  });
}

}  // namespace causal_conv1d::cpu::CONV_ISA
