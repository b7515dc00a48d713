// Copies a `dout` of any strides into the layout of `dx`. A block owns a square tile and transposes
// it through shared memory, so that both its loads and its stores are coalesced where `dout` has
// the opposite layout. Reads and writes each element once.
#include "../common/launch.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kTileSize = kCopyTileSize;
constexpr int kRowsPerStep = kThreads / kTileSize, kSteps = kTileSize / kRowsPerStep;

// The copy is contiguous along the inner axis, and a transposed source along the outer one.
struct Args {
  View source, copy;  // with the outer axis for channels, and the inner one for time
  int64_t outer_size, inner_size;
  FastDivmod outer_tiles, inner_tiles;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) copy_dout_kernel(const Args args) {
  // The extra word in each row avoids bank conflicts.
  __shared__ T tile[kTileSize][kTileSize + 4 / sizeof(T)];
  const uint32_t tile_row = args.inner_tiles.quotient(blockIdx.x);
  const int64_t batch = args.outer_tiles.quotient(tile_row);
  const int64_t outer = int64_t{args.outer_tiles.remainder(tile_row)} * kTileSize;
  const int64_t inner = int64_t{args.inner_tiles.remainder(blockIdx.x)} * kTileSize;
  const int outer_count = static_cast<int>(min(args.outer_size - outer, int64_t{kTileSize}));
  const int inner_count = static_cast<int>(min(args.inner_size - inner, int64_t{kTileSize}));
  const int lane = threadIdx.x % kTileSize, row = threadIdx.x / kTileSize;
  pdl_wait();

  Vec<T, 1> elements[kSteps] = {};
  const T* source = args.source.at<T>(batch, outer + lane, inner + row);
#pragma unroll
  for (int i = 0; i < kSteps; ++i, source += kRowsPerStep * args.source.time_stride) {
    if (lane < outer_count && row + i * kRowsPerStep < inner_count)
      elements[i] = Vec<T, 1>::load(source);
  }
#pragma unroll
  for (int i = 0; i < kSteps; ++i) elements[i].store(&tile[lane][row + i * kRowsPerStep]);
  __syncthreads();

  T* target = args.copy.at<T>(batch, outer + row, inner + lane);
#pragma unroll
  for (int i = 0; i < kSteps; ++i, target += kRowsPerStep * args.copy.channel_stride) {
    if (lane < inner_count && row + i * kRowsPerStep < outer_count)
      Vec<T, 1>::load(&tile[row + i * kRowsPerStep][lane]).store(target);
  }
}

}  // namespace

template <>
void launch(const CopyDout& plan, const Call& call, const Workspace& workspace) {
  Args args = {plan.source, call.gradients.dout, call.conv.channels, call.conv.length};
  if (call.gradients.dx.time_stride != 1) {
    std::swap(args.source.channel_stride, args.source.time_stride);
    std::swap(args.copy.channel_stride, args.copy.time_stride);
    std::swap(args.outer_size, args.inner_size);
  }
  args.outer_tiles = FastDivmod(plan.tiles_in(args.outer_size));
  args.inner_tiles = FastDivmod(plan.tiles_in(args.inner_size));
  launch_instance(plan, args, workspace, CONV_INSTANCES(copy_dout_kernel));
}

}  // namespace causal_conv1d::gpu
