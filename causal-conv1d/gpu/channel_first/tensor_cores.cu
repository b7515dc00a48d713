// A warp owns a band of tiles of one channel. It takes a tile as a matrix of 16 rows, and
// multiplies that by the filter's Toeplitz matrix, 16 inputs by 8 outputs at a time. Each tensor
// moves once, plus a history around each tile.
//
// The matrices have zeros, which would spread a NaN or an infinity. So a sum that comes out as NaN
// is worked out again, tap by tap.
#include "../common/lanes.h"
#include "wide_thread.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kRowTokens = kRowVecs * 8, kWarps = kThreads / kLaneGroup;

// A row's last block of 16 sticks out by one vector.
template <typename T, int kReach, int kHalo>
using WarpThread = WideThread<T, 16 * kReach, kLaneGroup, kWarps * kMatrixVecs, kHalo + 1>;

// The next tile's copy can't start until this one has been consumed, but it can come as far as L2.
template <typename T, typename Thread>
CONV_DEVICE void prefetch_after(const WideTile<T>& tile, const Thread& thread, const View& view) {
  if (tile.index + 1 == thread.band_end) return;
  const WideTile<T> next = thread.tile(tile.index + 1);
  const int token = max(next.first + thread.lane * (kMatrixVecs * 8 / kLaneGroup), 0);
  if (token < next.end) prefetch(view.at<T>(next.batch, thread.channel, 0) + token);
}

// A warp's filter and results, in shared memory.
template <typename T, int kReach>
struct alignas(kMaxVecBytes) Convolution {
  T results[kMatrixVecs * 8];
  float padded_weights[16 * (kReach + 2)];  // by lag, with a block of zeros on either side

  CONV_DEVICE float* weights() { return padded_weights + 16; }

  CONV_DEVICE void clear_missing_taps(int lane, int width) {
#pragma unroll 1
    for (int lag = lane - 16; lag < 16 * (kReach + 1); lag += kLaneGroup) {
      if (lag < 0 || lag >= width) weights()[lag] = 0.0f;
    }
  }

  // A result's sum is `initial` plus every `weights[lag] * values[kSign * lag]`.
  template <int kSign>
  CONV_DEVICE void compute(int lane, const Filter& filter, const T* values, float initial,
                           Activation activation) {
    constexpr int kSpan = kRowVecs / 2, kFirstLag = kSign < 0 ? 16 * kReach : 0;
    const int row = lane / 4, column = lane % 4 * 2;  // of this thread's first sum
    const T* rows = values - kFirstLag + lane % 16 * kRowTokens + lane / 16 * 8;
    const float* band = weights() + kFirstLag + kSign * (column - row);
    float sums[kRowVecs][4];
#pragma unroll
    for (int i = 0; i < kRowVecs * 4; ++i) sums[i / 4][i % 4] = initial;
    // A weight of another type is cut into three bfloat16 terms, which hold it exactly. A term has
    // the bits that are in `upto` and not in `done`.
    uint32_t done = 0, upto = filter.weight.dtype == kDTypeOf<T> ? ~0u : 0xffff0000u;
#pragma unroll 1
    for (; done != ~0u; done = upto, upto |= upto >> 8) {
      const auto term = [&](int offset) {
        const uint32_t bits = __float_as_uint(band[kSign * offset]);
        return __uint_as_float(bits & upto) - __uint_as_float(bits & done);
      };
      uint32_t blocks[kReach + kSpan + 1][4], taps[2 * kReach + 3];
#pragma unroll
      for (int i = 0; i < 2 * kReach + 3; ++i)
        taps[i] = round_pair<T>(term(8 * i - 8), term(8 * i - 7));
#pragma unroll
      for (int step = -kSpan; step <= kReach; ++step) {
        TensorCores::load<false>(blocks[step + kSpan], rows + 16 * (step + kSpan));
#pragma unroll
        for (int i = 0; i < kRowVecs && step >= 0; ++i)
          TensorCores::multiply_add<T>(blocks[step + i / 2], taps + 2 * step + 1 - i % 2, sums[i]);
      }
    }

    const auto place_of = [&](int i) {
      return (row + i % 4 / 2 * 8) * kRowTokens + i / 4 * 8 + column + i % 2;
    };
    float total = 0.0f;
    with_silu_or_identity(activation, [&](Activation constant) {
#pragma unroll
      for (int i = 0; i < kRowVecs * 4; i += 2) {
        const float* pair = sums[i / 4] + i % 4;
        const auto output = [&](int j) { return activate<Math>(constant, pair[j]); };
        Vec<T, 2>::round_each(output).store(results + place_of(i));
        total += pair[0] + pair[1];
      }
    });
#pragma unroll 1
    for (int i = 0; total != total && i < kRowVecs * 4; ++i) {
      float sum = initial;
#pragma unroll 1
      for (int lag = filter.width - 1; lag >= 0; --lag)
        sum = fmaf(weights()[lag], Vec<T, 1>::load(values + place_of(i) + kSign * lag)[0], sum);
      Vec<T, 1>::round({activate<Math>(activation, sum)}).store(results + place_of(i));
    }
  }

  CONV_DEVICE void store(int lane, const WideTile<T>& tile, int end) const {
#pragma unroll 1
    for (int i = lane * 8, count = end - tile.first; i < count; i += kLaneGroup * 8)
      store_vec(tile.result + i, {-tile.first - i, count - i}, Vec<T, 8>::load(results + i));
  }
};

template <typename T, int kReach>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kTensorCoreForwardMinBlocks<kReach>)
    tensor_core_forward_kernel(const WideArgs args) {
  using Thread = WarpThread<T, kReach, 0>;
  __shared__ typename Thread::Staged x;
  __shared__ Convolution<T, kReach> convolutions[kWarps];
  const Filter& filter = args.conv.filter;
  Thread thread = {args};
  auto& own = convolutions[thread.channel_in_block];
  T* inputs = thread.part_of(x);
  own.clear_missing_taps(thread.lane, filter.width);
  const auto convolve = [&](const WideTile<T>& tile) {
    prefetch_after(tile, thread, args.conv.x);
    own.template compute<-1>(opaque(thread.lane), filter, inputs, thread.bias, filter.activation);
  };
  const auto store_out = [&](const WideTile<T>& tile) { own.store(thread.lane, tile, tile.end); };
  pdl_wait();
  thread.template run<false>(own.weights(), inputs, nullptr, convolve, store_out);
}

// Adds the matrix of `x`, transposed, times that of `dout`. Element (m, n) of `dweight[step]` is a
// part of the gradient at the lag 16 step + n - m. Every row of `dbias` gets the sums of `dout`.
template <typename T, int kSteps>
CONV_DEVICE void add_to_filter(int lane, const T* inputs, const T* douts,
                               float (&dweight)[kSteps][4], float (&dbias)[4]) {
  uint32_t columns[kRowVecs / 2 + 1][4], block[4];
#pragma unroll
  for (int i = 0; i <= kRowVecs / 2; ++i)
    TensorCores::load<true>(columns[i], douts + lane % 16 * kRowTokens + lane / 16 * 8 + 16 * i);
  const auto multiply_add = [&](int vec, float (&sums)[4]) {
    if (vec >= 0 && vec < kRowVecs)
      TensorCores::multiply_add<T>(block, columns[vec / 2] + vec % 2 * 2, sums);
  };
  const T* rows = inputs + (lane % 8 + lane / 16 * 8) * kRowTokens + lane / 8 % 2 * 8;
#pragma unroll
  for (int first = 2 - 2 * kSteps; first < kRowVecs; ++first) {
    TensorCores::load<true>(block, rows + 8 * first);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) multiply_add(first + 2 * step, dweight[step]);
  }
  block[0] = block[1] = block[2] = block[3] = round_pair<T>(1.0f, 1.0f);
#pragma unroll
  for (int vec = 0; vec < kRowVecs; ++vec) multiply_add(vec, dbias);
}

// A band's gradient at one lag, token by token. It stops at a NaN, which nothing would change.
template <typename Thread>
CONV_DEVICE float serial_dweight(const Thread& thread, int lag) {
  float sum = 0.0f;
  for (int index = thread.band_begin; index < thread.band_end; ++index) {
    const auto tile = thread.tile(index);
    const Sequence sequence = sequence_at(thread.conv, tile.batch);
#pragma unroll 1
    for (int t = max(tile.first, 0); t < tile.end && sum == sum; ++t) {
      sum = fmaf(input_at(thread.conv, sequence, thread.channel, t - lag),
                 load(thread.args.gradients.dout, tile.batch, thread.channel, t), sum);
    }
  }
  return sum;
}

// Without an activation, so that the dsums are `dout` and have its type.
template <typename T, int kReach>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kTensorCoreBackwardMinBlocks<kReach>)
    tensor_core_backward_kernel(const WideArgs args) {
  using Thread = WarpThread<T, kReach, 2 * kReach>;
  __shared__ union {
    struct {
      typename Thread::Staged x, dout;
      Convolution<T, kReach> convolutions[kWarps];
    } tile;
    float dweight[kWarps][8][16 * (kReach + 1) + 4];  // by n and 16 step + 15 - m, and padded
  } shared;
  const Filter& filter = args.conv.filter;
  Thread thread = {args};
  const int lane = thread.lane;
  auto& own = shared.tile.convolutions[thread.channel_in_block];
  T *inputs = thread.part_of(shared.tile.x), *douts = thread.part_of(shared.tile.dout);
  own.clear_missing_taps(lane, filter.width);
  float dweight[kReach + 1][4] = {}, dbias[4] = {};
  const auto multiply = [&](const WideTile<T>& tile) {
    prefetch_after(tile, thread, args.conv.x);
    prefetch_after(tile, thread, args.gradients.dout);
    add_to_filter(opaque(lane), inputs, douts, dweight, dbias);
    own.template compute<1>(opaque(lane), filter, douts, 0.0f, Activation::kIdentity);
    thread.store_state_gradients(tile, own.weights(),
                                 [&](int i) { return Vec<T, 1>::load(douts + i)[0]; });
  };
  const auto store_dx = [&](const WideTile<T>& tile) {
    own.store(lane, tile, thread.vector_end(tile));
  };
  pdl_wait();
  pdl_launch_dependents();
  thread.template run<true>(own.weights(), inputs, douts, multiply, store_dx);

  auto& table = shared.dweight[thread.channel_in_block];
#pragma unroll
  for (int i = 0; i < 4 * (kReach + 1); ++i)
    table[lane % 4 * 2 + i % 2][i / 4 * 16 + 15 - lane / 4 - i % 4 / 2 * 8] = dweight[i / 4][i % 4];
  const float bias_total = scattered_total<4>({dbias[0] + dbias[1]});
  __syncthreads();
#pragma unroll 1
  for (int lag = lane - 1; lag < filter.width; lag += kLaneGroup) {  // -1 is the bias
    float sum = lag < 0 ? bias_total : 0.0f;
#pragma unroll
    for (int n = 0; n < 8 && lag >= 0; ++n) sum += table[n][lag + 15 - n];
    if (lag >= 0 && sum != sum) sum = serial_dweight(thread, lag);
    args.filter_gradient.store_band(band_in(args.plan.grid), thread.channel, filter.width - 1 - lag,
                                    {sum});
  }
}

}  // namespace

template <>
void launch(const TensorCore<false>& plan, const Call& call, const Workspace& workspace) {
  launch_wide(plan, call, workspace, CONV_INSTANCES(tensor_core_forward_kernel));
}

template <>
void launch(const TensorCore<true>& plan, const Call& call, const Workspace& workspace) {
  launch_wide(plan, call, workspace, CONV_INSTANCES(tensor_core_backward_kernel));
}

}  // namespace causal_conv1d::gpu
