#include "plan.h"

#include "../occupancy.h"

namespace causal_conv1d::gpu {

CopyDout CopyDout::plan(const Call& call) {
  const Conv& conv = call.conv;
  const View& dx = call.gradients.dx;
  CopyDout launch;
  launch.keys = {conv.x.dtype};
  launch.source = call.gradients.dout;
  launch.copy = {reinterpret_cast<void*>(kMaxVecBytes), conv.channels * conv.length, conv.length, 1,
                 conv.x.dtype};
  if (dx.time_stride != 1) {
    launch.copy.channel_stride = 1;
    launch.copy.time_stride = conv.channels;
  } else if (conv.batch_size > 1 && dx.channel_stride > dx.batch_stride) {
    // The channel-first kernels need their tensors' axes in one order.
    launch.copy.batch_stride = conv.length;
    launch.copy.channel_stride = token_count(conv);
  }
  if (conv.batch_size == 1) launch.copy.batch_stride = 0;
  launch.blocks = conv.batch_size * tiles_in(conv.channels) * tiles_in(conv.length);
  launch.scratch_bytes = element_count(conv) * size_of(conv.x.dtype);
  return launch;
}

ReduceFilterGradient ReduceFilterGradient::plan(const Conv& conv, int64_t bands, const Card& card) {
  const int64_t sums = (conv.filter.width + 1) * conv.channels;
  ReduceFilterGradient launch;
  launch.keys = {conv.x.dtype};
  const int64_t resident_threads =
      int64_t{card.sm_count} * resident_blocks(launch, card) * kThreads;
  // Threads share a sum until they half fill the card, or each can load its part at once.
  const int64_t sharing =
      std::min(ceil_div(bands, kPartialSumsInFlight), resident_threads / (2 * sums));
  launch.bands = bands;
  launch.column_bits = kThreadBits - ceil_log2(sharing, kThreads / 2);
  launch.blocks = ceil_div(sums, 1 << launch.column_bits);
  launch.scratch_bytes = bands * sums * sizeof(float);
  return launch;
}

StateGradients StateGradients::plan(const Conv& conv) {
  Filter filter = conv.filter;
  // With no tokens only the history matters, and two dilated taps can replace a wider filter.
  if (token_count(conv) == 0 && filter.width > 2) {
    filter.dilation = filter.history();
    filter.width = 2;
  }
  const Keys keys = {conv.x.dtype, stencil_for(filter.width)};
  const ItemGrid grid(conv.channels, kThreads);
  return {{keys, grid.blocks(2 * conv.sequences * filter.dilation)}, filter, grid};
}

}  // namespace causal_conv1d::gpu
