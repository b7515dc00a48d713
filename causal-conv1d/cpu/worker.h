// What a thread holds in both passes: one block's filter, and one tile's inputs and `seq_idx`.
#pragma once

#include "arithmetic.h"

namespace causal_conv1d::cpu::CONV_ISA {

class Worker {
 protected:
  Worker(const Conv& conv, const Plan& plan) : conv_(conv), plan_(plan) {}

  int tile_floats() const { return plan_.block_groups * pitch_; }
  int filter_floats() const { return plan_.block_groups * filter_pitch(); }
  int filter_pitch() const { return (conv_.filter.width + 1) * kLanes; }

  FloatTile tile_in(AlignedFloats& buffer, const Block& block) const {
    return {buffer.data() + plan_.halo * plan_.group_channels, pitch_, plan_.group_channels,
            block.first_channel, block.channels};
  }

  // Loads the block's filter. Each group gets a vector for each tap, then one for the bias.
  void begin_block(const Block& block) {
    const Filter& filter = conv_.filter;
    inputs_ = tile_in(input_buffer_, block);
    filter_ = {filter_buffer_.data(), filter_pitch(), plan_.group_channels, inputs_.first_channel,
               inputs_.channels};
    if (!filter.weight) return;
    load(filter_, filter.weight, 0, 0, filter.width);
    if (filter.bias) {
      load(filter_.from(filter.width), filter.bias, 0, 0, 1);
    } else {
      clear(filter_.from(filter.width), 1);
    }
    for (int group = 0; plan_.group_channels == 1 && group < filter_.channels; ++group) {
      float* values = filter_.group(group);
      for (int tap = filter.width; tap >= 0; --tap)
        write(values + tap * kLanes, splat(values[tap]));
    }
  }

  Taps taps_of(int group, const int32_t* ids) const {
    return {filter_.group(group), conv_.filter.width, -history_ * plan_.group_channels,
            conv_.filter.dilation * plan_.group_channels, ids};
  }

  Vector bias_of(int group) const {
    return read(filter_.group(group) + conv_.filter.width * kLanes);
  }

  // Fills `tile` with `count` inputs from token `begin`. Negative tokens come from the state.
  void load_inputs(const FloatTile& tile, const Sequence& sequence, int64_t begin,
                   int count) const {
    const int old = static_cast<int>(std::clamp<int64_t>(-begin, 0, count));
    const States& states = conv_.states;
    if (old == 0 || !sequence.has_state) {
      clear(tile, old);
    } else if (states.columns <= kMaxTransposedColumns && sequence.oldest_column == 0) {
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

  // The `seq_idx` of a tile's history and of `count` tokens, laid out like one group of the inputs.
  // Null where no tap needs a mask: the ids are all equal, and not padding.
  const int32_t* load_ids(const Tile& tile, int count) {
    if (!conv_.seq_idx) return nullptr;
    const int32_t* given = static_cast<const int32_t*>(conv_.seq_idx.data) +
                           tile.sequence.batch * conv_.seq_idx.batch_stride + tile.begin;
    const int first = -static_cast<int>(std::min<int64_t>(history_, tile.begin));
    int32_t differences = 0;
    for (int token = first; token < count; ++token) differences |= given[token] ^ given[0];
    if (differences == 0 && given[0] >= 0) return nullptr;

    int32_t* ids = id_buffer_.data() + plan_.halo * plan_.group_channels;
    std::fill(ids - history_ * plan_.group_channels, ids + first * plan_.group_channels,
              given[first]);
    if (plan_.group_channels == 1) {
      std::copy(given + first, given + count, ids + first);
    } else {
      for (int at = first; at < count; ++at) write(ids + at * kLanes, Ints{} + given[at]);
    }
    return ids;
  }

  // A final state keeps only the tokens with the last id of the unpadded `sequence`. Zeroes the
  // others, among `count` tokens from `begin`.
  void clear_other_ids(const FloatTile& tile, const Sequence& sequence, int64_t begin,
                       int count) const {
    for (int token = 0; conv_.seq_idx && token < count; ++token) {
      if (reaches_final_state(conv_, sequence, begin + token)) continue;
      for (int group = 0; group < tile.groups(); ++group) {
        std::fill_n(tile.from(token).group(group), tile.group_channels, 0.0f);
      }
    }
  }

  const Conv& conv_;
  const Plan& plan_;
  const int history_ = conv_.filter.history();
  FloatTile inputs_ = {};
  FloatTile filter_ = {};

 private:
  // An odd number of vectors keeps the groups from mapping to the same cache sets.
  const int pitch_ =
      ((plan_.tile_tokens + 2 * plan_.halo) * plan_.group_channels + kLanes) | kLanes;
  AlignedFloats input_buffer_{tile_floats()};
  AlignedFloats filter_buffer_{filter_floats()};
  std::vector<int32_t> id_buffer_ = std::vector<int32_t>(conv_.seq_idx ? pitch_ : 0);
};

}  // namespace causal_conv1d::cpu::CONV_ISA
