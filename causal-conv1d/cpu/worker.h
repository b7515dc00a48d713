// What one thread holds in either pass: a block's filter, and a tile of its inputs and their ids.
#pragma once

#include "tile.h"
#include "track.h"

namespace causal_conv1d::cpu::CONV_LEVEL {

class Worker {
 protected:
  Worker(const Conv& conv, const Plan& plan)
      : conv_(conv),
        plan_(plan),
        history_(conv.filter.history()),
        // An odd number of vectors spreads the tracks over the cache's sets.
        pitch_(((plan.span + 2 * plan.halo) * plan.group + kLanes) | kLanes),
        input_buffer_(tile_floats()),
        filter_buffer_(filter_floats()),
        id_buffer_(conv.seq_idx ? pitch_ : 0) {}

  int tile_floats() const { return plan_.block / plan_.group * pitch_; }
  int filter_floats() const { return plan_.block / plan_.group * filter_pitch(); }
  int filter_pitch() const { return (conv_.filter.width + 1) * kLanes; }

  Tile tile_in(Buffer& buffer, int64_t block) const {
    return {buffer.data() + plan_.halo * plan_.group, pitch_, plan_.group, block * plan_.block,
            channels_in(block)};
  }

  int channels_in(int64_t block) const {
    return static_cast<int>(std::min<int64_t>(plan_.block, conv_.channels - block * plan_.block));
  }

  // Each track of `filter_` gets a vector for each tap, then one for the bias.
  void begin_block(int64_t block) {
    const Filter& filter = conv_.filter;
    inputs_ = tile_in(input_buffer_, block);
    filter_ = {filter_buffer_.data(), filter_pitch(), plan_.group, inputs_.first_channel,
               inputs_.channels};
    if (!filter.weight) return;
    load(filter_, filter.weight, 0, 0, filter.width);
    if (filter.bias) {
      load(filter_.from(filter.width), filter.bias, 0, 0, 1);
    } else {
      clear(filter_.from(filter.width), 1);
    }
    for (int track = 0; plan_.group == 1 && track < filter_.channels; ++track) {
      float* values = filter_.track(track);
      for (int tap = filter.width; tap >= 0; --tap)
        write(values + tap * kLanes, splat(values[tap]));
    }
  }

  Taps taps_of(int track, const int32_t* ids) const {
    return {filter_.track(track), conv_.filter.width, -history_ * plan_.group,
            conv_.filter.dilation * plan_.group, ids};
  }

  Vector bias_of(int track) const {
    return read(filter_.track(track) + conv_.filter.width * kLanes);
  }

  // Fills `tile` with `count` inputs from position `begin`, which is negative in the state.
  void load_inputs(const Tile& tile, const Sequence& sequence, int64_t begin, int count) const {
    const int old = static_cast<int>(std::clamp<int64_t>(-begin, 0, count));
    const States& states = conv_.states;
    if (old == 0 || !sequence.has_state) {
      clear(tile, old);
    } else if (states.columns <= kMaxDenseColumns && sequence.oldest_column == 0) {
      // A short state is quicker to load whole. The extra columns land in the halo.
      load(tile.from(-begin - states.columns), states.values, sequence.slot, 0,
           static_cast<int>(states.columns));
    } else {
      const int64_t column = sequence.state_column(begin, states.columns);
      const int unwrapped = static_cast<int>(std::min<int64_t>(old, states.columns - column));
      load(tile, states.values, sequence.slot, column, unwrapped);
      load(tile.from(unwrapped), states.values, sequence.slot, 0, old - unwrapped);
    }
    load(tile.from(old), conv_.x, sequence.batch, sequence.begin + begin + old, count - old);
  }

  // The ids of a span's history and of `count` positions, laid out as a track. Null where they are
  // all one sequence's.
  const int32_t* load_ids(const Span& span, int count) {
    if (!conv_.seq_idx) return nullptr;
    const int32_t* row = static_cast<const int32_t*>(conv_.seq_idx.data) +
                         span.sequence.batch * conv_.seq_idx.batch_stride + span.begin;
    const int first = -static_cast<int>(std::min<int64_t>(history_, span.begin));
    int32_t differences = 0;
    for (int position = first; position < count; ++position) differences |= row[position] ^ row[0];
    if (differences == 0 && row[0] >= 0) return nullptr;

    int32_t* ids = id_buffer_.data() + plan_.halo * plan_.group;
    std::fill(ids - history_ * plan_.group, ids + first * plan_.group, row[first]);
    if (plan_.group == 1) {
      std::copy(row + first, row + count, ids + first);
    } else {
      for (int at = first; at < count; ++at) write(ids + at * kLanes, Ints{} + row[at]);
    }
    return ids;
  }

  // Zeroes what a final state leaves out, in a tile of `count` positions from `begin`.
  void clear_other_ids(const Tile& tile, const Sequence& sequence, int64_t begin, int count) const {
    for (int position = 0; conv_.seq_idx && position < count; ++position) {
      if (same_id(conv_, sequence.batch, begin + position, sequence.length - 1)) continue;
      for (int track = 0; track < tile.tracks(); ++track) {
        std::fill_n(tile.from(position).track(track), tile.group, 0.0f);
      }
    }
  }

  const Conv& conv_;
  const Plan& plan_;
  const int history_;
  Tile inputs_ = {};
  Tile filter_ = {};

 private:
  const int pitch_;
  Buffer input_buffer_;
  Buffer filter_buffer_;
  std::vector<int32_t> id_buffer_;
};

}  // namespace causal_conv1d::cpu::CONV_LEVEL
