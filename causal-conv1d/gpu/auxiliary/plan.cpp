#include "plan.h"

#include "../occupancy.h"

namespace causal_conv1d::gpu {

CopyDout CopyDout::plan(const Call& call) {
  const Conv& conv = call.conv;
  const View& dx = call.gradients.dx;
  CopyDout launch;
  launch.keys = {conv.x.dtype};
  launch.source = call.gradients.dout;
  launch.to_channel_last = dx.time_stride != 1;
  launch.copy = {reinterpret_cast<void*>(kMaxVecBytes), conv.channels * conv.length, conv.length, 1,
                 conv.x.dtype};
  if (launch.to_channel_last) {
    launch.copy.channel_stride = 1;
    launch.copy.time_stride = conv.channels;
  } else if (conv.batch_size > 1 && dx.channel_stride > dx.batch_stride) {
    // The channel-first kernels need their tensors' axes in one order.
    launch.copy.batch_stride = conv.length;
    launch.copy.channel_stride = token_count(conv);
  }
  if (conv.batch_size == 1) launch.copy.batch_stride = 0;
  const int64_t channel_tiles = ceil_div(conv.channels, kCopyTileSize);
  const int64_t token_tiles = ceil_div(conv.length, kCopyTileSize);
  launch.channel_tiles = FastDivmod(channel_tiles);
  launch.token_tiles = FastDivmod(token_tiles);
  launch.blocks = conv.batch_size * channel_tiles * token_tiles;
  launch.scratch_bytes = element_count(conv) * size_of(conv.x.dtype);
  return launch;
}

MakeTapMasks MakeTapMasks::plan(const Conv& conv, int spacing, bool is_reach) {
  const TapMasks masks = {nullptr, ceil_div(conv.length, spacing), spacing};
  const int64_t bytes = conv.batch_size * spacing * masks.phase_size + 2 * TapMasks::kMargin;
  return {{{conv.x.dtype, is_reach}, ceil_div(token_count(conv), kThreads)}, masks, bytes};
}

RepairOffsets RepairOffsets::plan(const Conv& conv) {
  const int64_t bytes = (2 * conv.sequences + 1) * sizeof(int64_t);
  return {{conv.x.dtype, /*blocks=*/1}, conv.cu_seqlens, conv.states, bytes};
}

void RepairOffsets::redirect(Conv& conv, void* scratch) {
  conv.cu_seqlens = {scratch, 1, 0, IndexType::kInt64};
  conv.states.slot_of = {static_cast<int64_t*>(scratch) + conv.sequences + 1, 1, 0,
                         IndexType::kInt64};
  conv.states.pad_slot = -1;
}

CheckOffsets CheckOffsets::plan(const Conv& conv) {
  return {{conv.x.dtype, ceil_div(conv.sequences + 1, kThreads)}};
}

FindUnpaddedLengths FindUnpaddedLengths::plan(const Conv& conv) {
  const int64_t bytes = conv.batch_size * sizeof(int64_t);
  return {{conv.x.dtype, /*blocks=*/conv.batch_size}, bytes};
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

SaveStates SaveStates::plan(const Conv& conv, Fusion fusion) {
  const Keys keys = {conv.x.dtype, traits_of(fusion).has_prologue ? fusion : Fusion::kNone};
  const ItemGrid grid(conv.channels, kThreads);
  return {{keys, grid.blocks(conv.sequences)}, grid};
}

}  // namespace causal_conv1d::gpu
