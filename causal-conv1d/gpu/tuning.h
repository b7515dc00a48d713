// Every constant that was measured, on an H100 and an H200, and what differs on other cards.
#pragma once

#include "../problem.h"
#include "device.h"

namespace causal_conv1d::gpu {

// Compiled into the kernels ----------------------------------------------------------------------

// Threads in every block: whole warps or wavefronts on any card.
constexpr int kThreadBits = 7;
constexpr int kThreads = 1 << kThreadBits;

// Channel-last. Short tiles keep concurrent accesses close in memory, and shorten the tail where
// the last blocks run alone. Long tiles save instructions.
constexpr int kChunkTokens = 8;     // tokens that a thread prefetches, and unrolls, at a time
constexpr int kPipelineStages = 2;  // chunks in flight with cp.async
// Tokens in a tile of the fast forward: as a rule, in float32 at 4 taps, and of a small input.
constexpr int kTileTokens = 16, kFloatTileTokens = 8, kShortTileTokens = 4;

// Channel-first.
constexpr int kVecsInFlight = 4;    // of a forward thread
constexpr int kFastThreadVecs = 3;  // a forward thread's work on the fast path, else one per tap
constexpr int kRoundsInFlight = 4;  // of the backward, with cp.async

// Wide, channel-first: a thread's most vectors of a tile. Shared memory is scarce on AMD's cards.
constexpr int kWideForwardVecs = kBuiltForAmd ? 4 : 8, kWideBackwardVecs = kBuiltForAmd ? 2 : 4;
constexpr int kMinChannelLanes = 8;
constexpr int kPiecesInFlight = 16;  // of a tensor that is aligned unlike the result

// Staged.
constexpr int kLaneQuads = 8;  // loads in flight, for each tensor
constexpr int kLaneBatch = 4;  // results that a thread computes before it stores any

// Generic.
constexpr int kGenericForwardFloats = 5120, kGenericBackwardFloats = 10240;  // of shared memory
constexpr int kMaxGenericChannels = 16;                                      // of a block
// Outputs that a thread computes together. It is odd, to avoid bank conflicts between threads.
constexpr int kSlide = 7;
constexpr int kMaxSlidDilation = 16;
constexpr int kGenericLoadsInFlight = 8;

// Decode.
constexpr int kTokensInFlight = 4;
constexpr int kMaxStagedOutputs = 24;  // the longest output that goes through shared memory

// The auxiliary kernels, and the sums over a block.
constexpr int kPartialSumsInFlight = 16, kStateColumnsInFlight = 4, kIndicesInFlight = 8;
constexpr int kCopyTileSize = 64;  // channels, and tokens
constexpr int kFoldBits = 3;       // a thread first adds up 2^kFoldBits terms of a long sum

// NVIDIA's launch bounds, in blocks for each SM. They cap a kernel's registers at what its main
// loop needs. Otherwise its rare branches would set the count, and lower the occupancy.
CONV_INLINE constexpr int fast_forward_min_blocks(int taps, int channels, bool is_varlen,
                                                  bool has_offsets, Fusion fusion, int capability) {
  const bool is_fused = fusion != Fusion::kNone;
  if (taps == 8) return channels == 4 ? 3 : 4;
  if (is_fused && capability != 90) return 4;  // Other cards spill with Hopper's bounds.
  // With no bound, which is 0, ptxas orders the tokens so as to save registers, which is faster.
  if (channels == 4) return 0;
  if (traits_of(fusion).slices > 1) return has_offsets ? 5 : 4;
  return (is_varlen || is_fused ? 6 : 8) - (capability != 90);
}
CONV_INLINE constexpr int channel_last_forward_min_blocks(Fusion fusion) {
  return fusion == Fusion::kNone ? 5 : 4;
}
constexpr int kChannelLastBackwardMinBlocks = 3;
// The fast backward's 7 taps of four channels need more registers. Except in code for 9.0, so do
// its fusions with a norm or with 7 taps.
CONV_INLINE constexpr int fast_backward_min_blocks(int width, int channels, Fusion fusion,
                                                   int capability) {
  const bool is_tight = traits_of(fusion).lanes > 1 || (fusion != Fusion::kNone && width > 4);
  return width * channels > 16 || (is_tight && capability != 90) ? 2 : 3;
}
// The wide kernels' windows grow with their weights, and SiLU's backward has a second one.
CONV_INLINE constexpr int wide_forward_min_blocks(int taps, int channels) {
  return taps * channels > 32 ? 3 : 4;
}
CONV_INLINE constexpr int wide_backward_min_blocks(DType dtype, int taps, int channels,
                                                   Activation activation, int capability) {
  const bool is_small = dtype != DType::kFloat32 && taps * channels <= 32;
  return is_small && activation == Activation::kIdentity && capability == 90 ? 3 : 2;
}
constexpr int kChannelFirstBackwardMinBlocks = 8;  // on the fast path
template <int kTaps>
constexpr int kWindowForwardMinBlocks = kTaps <= 16 ? 7 : 5;
template <int kTaps>
constexpr int kWindowBackwardMinBlocks = kTaps <= 10   ? 5
                                         : kTaps <= 16 ? 4
                                                       : 3;
template <int kReach>  // with Hopper's bounds, other cards spill
constexpr int kTensorCoreForwardMinBlocks = kReach <= 8 && kCodeCapability == 90 ? 5 : 4;
template <int kReach>
constexpr int kTensorCoreBackwardMinBlocks = kReach > 8              ? 2
                                             : kCodeCapability == 90 ? 4
                                                                     : 3;
// 0 sets no bound. The fused multi-token kernels need one, or ptxas spills to fit more.
template <bool kOneToken, Fusion kFusion>
constexpr int kFastDecodeMinBlocks = kOneToken || kFusion == Fusion::kNone ? 0 : 3;
// With 8, Hopper runs vLLM's batch of 64 chains of 8192 channels in one wave. Other cards
// spill with that bound, and with none.
template <bool kIsUnfusedChainOfFourTaps>
constexpr int kFastDraftMinBlocks = kCodeCapability != 90       ? 4
                                    : kIsUnfusedChainOfFourTaps ? 8
                                                                : 0;
constexpr int kStagedForwardMinBlocks = kCodeCapability == 80 ? 4 : 0;  // with none, 8.0 spills
template <int kWeights>
constexpr int kGeneralDecodeMinBlocks = kWeights == 4 ? 12 : 8;

// Read by the plan -------------------------------------------------------------------------------

// The blocks that an SM holds at once, by the compiler's report for bfloat16. Plans read them
// through occupancy.h, which lowers them for the other NVIDIA cards.
struct ResidentBlocks {
  int channel_last_forward;
  int channel_last_backward[2];   // up to 8 weights a thread, and more
  int channel_first_backward[2];  // 4 and 8 taps
  int staged_forward, staged_backward;
  int generic_backward;
  int filter_gradient;
};

// The defaults are Hopper's. A "wave" is as many blocks as the card runs at once.
struct Tuning {
  // The card.
  int sector_bytes = 32;  // the least that memory writes without reading first
  int cache_line_bytes = 128;
  // From this many elements of bandwidth for each SM cycle, instructions limit the backward: a
  // little as on an H200, or by far as on a B200.
  int issue_bound_elements = 8, starved_elements = 12;
  // An input with fewer threads than this for each SM gets smaller tiles. 0 turns that off.
  int fill_threads = kThreads;
  ResidentBlocks resident = {5, {4, 3}, {8, 6}, 7, 4, 5, 12};

  // The choice of kernel.
  int min_channel_first_tokens = 4;  // shorter sequences share a sector with the next channel's
  // The channel-last kernels also take channel-first sequences that average no more tokens.
  int brief_forward_tokens = 4, brief_backward_tokens = 12;
  int min_staged_tokens = 128;  // on average: below it, beginning a tile is most of the work
  // A sequence's tokens times the taps. Tensor cores take a whole tile, however little is in it.
  int min_tensor_core_products = 8192;
  int min_copied_dout_extent = 32;  // tokens and channels, for a copy into the layout of `dx`
  // A decode thread takes its tokens serially, and a forward in parallel but perhaps in two
  // launches. So decode keeps longer calls where channels alone fill the card or the state is long.
  int max_decode_tokens = kMaxStagedOutputs;
  int max_busy_decode_tokens = 64, max_long_state_tokens = 32;
  int busy_decode_channels = 1024;  // for each SM

  // Channel-last: the most channels or weights of a thread. More cost more in registers than they
  // save in instructions, except where they share the work on boundaries or a long history.
  int fast_forward_channels = 2, large_forward_channels = 4;
  int forward_weights = 16, backward_weights = 16;

  // The fast forward. With fewer elements for each of `fill_threads`, it takes short tiles, and a
  // varlen call fewer channels.
  int long_tile_elements = 96, large_varlen_elements = 512;
  int max_overlap_percent = 25;  // of a sequence, that its last tile may compute again

  // A few packed samples, as in fine-tuning. With `cu_seqlens` and fewer elements for each of
  // `fill_threads`, the fast backward takes 2 channels, so that more warps hide its searches.
  int small_offsets_elements = 384;

  // The fast backward: a tile's steps, which are its tokens and the halo after them.
  int backward_steps = 24, float_backward_steps = 16;
  int issue_bound_steps = 32, issue_bound_varlen_steps = 40;
  int starved_steps = 96, starved_lfm3_steps = 48;
  int narrow_backward_steps = 48;  // under 8 bytes a token, beginning a tile costs more
  int transposed_dout_steps = 32;
  int max_whole_sequence = 128;      // tokens that stay in one tile
  int backward_thread_steps = 96;    // over all of a thread's tiles, to amortise its partial sums
  int max_small_thread_steps = 200;  // where a small input is spread over one wave
  int backward_block_width = 32;     // threads across channels; the rest stack tiles
  int min_backward_block_width = 8;
  int min_tapered_waves = 3, tapered_waves = 2;
  int min_tapered_rounds = 2, max_tapered_rounds = 4;  // unless instructions are the limit
  int narrow_block_percent = 25;  // extra time, if a block is narrower than a cache line
  int channel_step_bytes = 4;     // a channel's arithmetic in a step, as bytes that take as long
  int block_start_steps = 12;     // what beginning a block costs
  int second_launch_cost = 1536;  // of adding up partial sums, in the units of Tiler::cost

  // The other channel-last kernels: tokens in a thread tile.
  int forward_tile_tokens = 24, varlen_tile_tokens = 32, narrow_tile_tokens = 48;
  int small_forward_blocks = 2;  // for each SM, where the input is too small for such tiles
  int max_backward_steps = 128, max_narrow_backward_steps = 256;
  int tile_start_steps = 8;  // what beginning a backward tile costs, besides its filter

  // Wide filters, channel-last: tokens in a tile, and what beginning one costs.
  int wide_forward_windows = 8;  // the most, in lengths of its window
  int max_wide_backward_tokens = 512, max_whole_wide_tokens = 64;
  int wide_forward_start_tokens = 16, wide_backward_start_tokens = 24;

  // Channel-first.
  int channel_first_fill_blocks = 8;  // for each SM, before a forward thread takes more vectors
  int short_sequence_lanes = 4;       // that a forward keeps, so that their loads still coalesce
  // A long band amortises its setup, and a short one shortens the tail of the last wave.
  int max_band_rounds = 16;
  int second_launch_rounds = 3, float_second_launch_rounds = 7;  // what it costs, in rounds
  int short_sequence_vecs = 8;  // below it, a channel has no more lanes than a sequence has vectors
  int short_window_vecs = 48;   // above it, twice the least lanes keep their stores in whole lines
  // A backward through a longer history is left to the generic kernel, on chunks this short.
  int chunk_histories = 4, max_chunk_history = 16;

  // Tiles for each block.
  int window_forward_tiles = 2, wide_band_tiles = 8;
  int wide_fill_blocks = 3;  // a block takes fewer where an SM would otherwise have under this many
  int staged_forward_tiles = 2, staged_backward_tiles = 16, masked_staged_backward_tiles = 2;
  int staged_waves = 2;            // a block takes fewer where the grid would otherwise be smaller
  int generic_backward_waves = 4;  // few, to keep the partial sums small

  // Channels on an SM for each of `fill_threads`, before a decode thread takes more than one.
  int fast_decode_fills = 8, general_decode_fills = 4;
  // Where GeneralDecode's `stages_output` and `block_writes_state` repay their barrier: from so
  // many tokens or columns, or from so many elements on an SM for each of `fill_threads`.
  int staged_output_tokens = 9, staged_output_fills = 8;
  int block_write_columns = 17, block_write_fills = 16;
  int block_write_bytes = 10;  // of a channel's shifting state, at least
  int block_write_ring_tokens = 4, block_write_ring_ratio = 6;  // columns for each token, at most
};

// All that a plan knows besides its call.
struct Card : Device, Tuning {};

// What differs from Hopper is not measured, and follows from the cards' documented sizes. The
// benchmarks' suite `tuning` times the choices that only a card can settle.
inline Card with_tuning(const Device& device) {
  Card card = {device, Tuning()};
  if (device.family != Family::kHopper) {  // no PDL hides a second launch
    card.second_launch_cost *= 2;
    card.second_launch_rounds *= 2;
    card.float_second_launch_rounds *= 2;
  }
  if (device.is_amd()) {
    card.sector_bytes = 64;     // L2 has lines of 128 bytes, and writes them to memory in halves
    card.backward_weights = 8;  // without cp.async, the prefetched tokens take registers too
  }
  // Instinct cards. A compute unit has four SIMDs for wavefronts of 64, and 64 KiB of LDS before
  // gfx950.
  if (device.family == Family::kCdna) {
    card.issue_bound_elements = 0;  // always
    card.fill_threads = 4 * 64;
    card.resident = {4, {8, 4}, {8, 5}, 4, 1, 1, 12};  // on gfx942
    card.backward_block_width = 64;                    // so that a wavefront stays in one tile
  }
  // Radeon cards. What HIP counts as an SM is a pair of compute units, with four SIMDs for
  // wavefronts of 32 and 128 KiB of LDS. They have issue slots to spare.
  if (device.family == Family::kRdna) {
    card.fill_threads = 4 * 32;
    card.resident = {8, {12, 8}, {16, 10}, 8, 3, 3, 16};  // on gfx1201
  }
  return card;
}

}  // namespace causal_conv1d::gpu
