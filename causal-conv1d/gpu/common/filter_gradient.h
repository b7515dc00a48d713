// Where a backward puts the gradients of the weights and the bias.
//
// A band is the tokens of a channel that one block sums over. Each band's partial sums go to
// scratch, for auxiliary/filter_gradient.cu to add up. With no atomics, every run is the same.
#pragma once

#include "block_reduce.h"
#include "filter.h"
#include "indexing.h"
#include "launch.h"

namespace causal_conv1d::gpu {

// A term is a tap of the weights or, after the last tap, the bias.
struct FilterGradient {
  View dweight;
  View dbias;
  int64_t channels;
  int width;
  int64_t bands;
  float* partial_sums;  // (band, term, channel). A single band writes the totals instead.

  FilterGradient(const Call& call, int64_t bands, const Workspace& workspace)
      : dweight(call.gradients.dweight),
        dbias(call.gradients.dbias),
        channels(call.conv.channels),
        width(call.conv.filter.width),
        bands(bands),
        partial_sums(workspace.partial_sums) {}

  CONV_DEVICE void store_total(int64_t channel, int term, float sum) const {
    if (term < width) store(dweight, 0, channel, term, sum);
    if (term == width && dbias) store(dbias, 0, channel, 0, sum);
  }

  template <int kChannels>
  CONV_DEVICE void store_band(int64_t band, int64_t channel, int term,
                              const float (&sums)[kChannels]) const {
    if (bands > 1)
      return Vec<float, kChannels>::round(sums).store(
          partial_sums + (band * (width + 1) + term) * channels + channel);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) store_total(channel + c, term, sums[c]);
  }

  // Adds up the sums of the threads that share a band of these channels, and stores them. The rows
  // of `sums` are a stencil's weights by lag, and then the bias. The whole block calls it.
  template <typename Owner = void, typename Row, int kRows>
  CONV_DEVICE void reduce_and_store(ThreadGroup group, int64_t band, int64_t channel, TapMask taps,
                                    const Row (&sums)[kRows]) const {
    constexpr int kChannels = sizeof(Row) / sizeof(float);
    float values[kRows][kChannels];
#pragma unroll
    for (int i = 0; i < kRows * kChannels; ++i)
      values[i / kChannels][i % kChannels] = sums[i / kChannels][i % kChannels];
    block_reduce<Owner>(group, values, [&](int lag, const float (&totals)[kChannels]) {
      const bool is_bias = lag == kRows - 1;
      if (band < bands && channel < channels && (is_bias || has_tap(taps, lag)))
        store_band(band, channel, is_bias ? width : __popc(taps >> lag) - 1, totals);
    });
  }

  template <int kRows>
  CONV_DEVICE void reduce_and_store(const ChannelGrid& grid, TapMask taps,
                                    const float (&sums)[kRows][1]) const {
    reduce_and_store({0, grid.lane_bits}, band_in(grid), channel_in(grid), taps, sums);
  }
};

}  // namespace causal_conv1d::gpu
