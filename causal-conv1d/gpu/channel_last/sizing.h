// What the channel-last plans share: how many channels a thread takes, and what a grid costs.
#pragma once

#include "../occupancy.h"

namespace causal_conv1d::gpu {

// A thread's limit. More of a token costs more in registers than it saves in instructions.
inline int channels_in_8_bytes(const Conv& conv) { return 8 / size_of(conv.x.dtype); }

// The most channels for each thread, up to `channels`, that the alignment of all `views` allows.
inline int aligned_channels(const Conv& conv, std::initializer_list<View> views, int channels) {
  for (const View& view : views) {
    while (conv.channels % channels != 0 || !vectorizes_channels(view, channels)) channels /= 2;
  }
  return channels;
}

inline int64_t threads_to_fill(const Card& card) {
  return int64_t{card.sm_count} * card.fill_threads;
}

// A tiny input takes as long as one thread does, so there a thread gets fewer `channels`.
inline int channels_that_fill(const Conv& conv, int channels, int fewest, const Card& card) {
  const int64_t chunks = conv.batch_size * conv.channels * ceil_div(conv.length, kChunkTokens);
  while (channels > fewest && chunks / channels < threads_to_fill(card)) channels /= 2;
  return channels;
}

// How many channels a thread takes: at most `wanted`, or the count that a fusion is compiled for. A
// fused call whose layout forbids that gets fewer, finds no instance, and is declined.
inline int thread_channels(const Call& call, std::initializer_list<View> views, int wanted) {
  if (call.is_fused()) wanted = traits_of(call.fusion()).channels;
  return fits_parts(call, wanted) ? aligned_channels(call.conv, views, wanted) : 1;
}

// A thread steps from token to token with a 32-bit count of bytes.
inline bool has_32_bit_steps(const Conv& conv, std::initializer_list<View> views) {
  return std::all_of(views.begin(), views.end(), [&](const View& view) {
    return view.time_stride <= INT32_MAX / size_of(view.dtype) / conv.filter.dilation;
  });
}

inline Varlen varlen_of(const Conv& conv) {
  return conv.seq_idx ? Varlen::kSeqIdx : conv.cu_seqlens ? Varlen::kCuSeqlens : Varlen::kNone;
}

// The fast kernels count in 32 bits, read `seq_idx` as contiguous int32, and need 2 to 8 taps.
inline bool fits_fast_kernels(const Conv& conv) {
  const IndexView& ids = conv.seq_idx;
  if (ids && (ids.type != IndexType::kInt32 || ids.time_stride != 1)) return false;
  if (ids && ids.batch_stride * (conv.batch_size - 1) > INT32_MAX) return false;
  if (conv.cu_seqlens && conv.sequences >= kMaxSharedOffsets) return false;
  return conv.filter.width > 1 && conv.filter.width <= kLargeStencil &&
         element_count(conv) <= INT32_MAX;
}

// Whether a sector of `result` can hold the end of one token and the start of the next.
inline bool straddles_sectors(const View& result, const Card& card) {
  return result.time_stride * size_of(result.dtype) % card.sector_bytes != 0;
}

// A backward block is a few tiles deep, and adds up their sums for the filter. Where two blocks
// would each write part of a sector, which is slow, it is wider and so has fewer edges.
inline int backward_block_width(const Call& call, const Card& card) {
  const View& dx = call.gradients.dx;
  if (!straddles_sectors(dx, card))
    return std::max(card.backward_block_width, traits_of(call.fusion()).lanes);
  return dx.time_stride * size_of(dx.dtype) % 8 == 0 ? kThreads / 2 : kThreads;
}

// How long the card takes over a grid, in halves of the time that a block needs on a full SM. A
// last wave that is part full saves only half of what it lacks.
inline int64_t grid_time(int64_t blocks, const Card& card, int blocks_per_sm) {
  const int64_t each = ceil_div(blocks, card.sm_count);
  return 2 * (each + 1) + (each > blocks_per_sm ? floor_modulo(-each, blocks_per_sm) : 0);
}

}  // namespace causal_conv1d::gpu
