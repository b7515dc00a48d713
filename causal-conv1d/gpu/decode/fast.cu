// A thread owns up to four channels of one batch entry, and holds their whole state in registers.
// The state is read once and written once, as are `x` and `out`. The first loads are all issued
// before any store. No token is read after its output is written, so `out` may be `x`.
//
// A thread moves so few bytes that its instructions set the speed. So every size is a template
// parameter, and the arguments are few.
#include "../../index_words.h"
#include "../common/columns.h"
#include "../common/launch.h"
#include "../fusion/hooks.h"
#include "plan.h"

namespace causal_conv1d::gpu {
namespace {

// A view whose type and channel stride the kernel knows.
struct Tensor {
  void* data;
  int64_t batch_stride, time_stride;

  CONV_INLINE explicit Tensor(const View& view)
      : data(view.data), batch_stride(view.batch_stride), time_stride(view.time_stride) {}

  template <typename T>
  CONV_DEVICE T* entry(int64_t batch) const {
    return static_cast<T*>(data) + batch * batch_stride;
  }
};

struct Args {
  FastDivmod blocks_per_entry;
  uint32_t channels;
  int length;
  Activation activation;
  Tensor x, out, pool;
  const void *weight, *bias;
  IndexWords slot_of;
  int64_t slots, pad_slot;
  bool keeps_padding;
  IndexView ring_position;
  FusionArgs fusion;
};

template <typename T, int kWidth, int kColumns, Pool kPool, Float32 kFloat32, bool kOneToken,
          Fusion kFusion = Fusion::kNone, bool kOneChannel = false>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, (kFastDecodeMinBlocks<kOneToken, kFusion>))
    fast_decode_kernel(const Args args) {
  using Stored = std::conditional_t<(kFloat32 & kFloat32Pool) != 0, float, T>;
  using Weight = std::conditional_t<(kFloat32 & kFloat32Filter) != 0, float, T>;
  constexpr int kChannels =
      kOneChannel ? 1 : fast_decode_channels(kPool, kColumns, sizeof(Stored), kFusion);
  constexpr int kInFlight = kOneToken ? 1 : kTokensInFlight;
  using Token = Vec<T, kChannels>;
  using Hooks = FusionHooks<kFusion, T, kChannels>;
  using Slices = typename Hooks::Slices;
  using State = RegisterState<Stored, kColumns, kChannels, kPool>;
  const uint32_t batch = args.blocks_per_entry.quotient(blockIdx.x);
  const uint32_t channel =
      (args.blocks_per_entry.remainder(blockIdx.x) * kThreads + threadIdx.x) * kChannels;
  if (channel >= args.channels) return;
  const int length = kOneToken ? 1 : args.length;
  const Hooks hooks(args.fusion, channel);
  const T* x = args.x.entry<T>(batch) + channel;
  const Tensor& part = hooks.own_part(args.out);
  T* out = part.entry<T>(batch) + channel;
  const auto store_output = [&](const Slices& token, const float (&values)[kChannels]) {
    hooks.epilogue(token.of, Token::round(values)).store(out);
    out += part.time_stride;
  };
  pdl_wait();
  pdl_launch_dependents();

  Slices tokens[kInFlight];
  const auto load_tokens = [&](int count) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, x += args.x.time_stride) {
      if (i == 0 || i < count) tokens[i] = hooks.load(x);
    }
  };
  load_tokens(length);
  const bool is_ring = !kOneToken && args.ring_position;
  const int64_t position = is_ring ? args.ring_position(batch) : 0;
  int64_t slot = batch;
  if (args.slot_of) {
    slot = args.slot_of.load(batch).value();
    const Status status = slot_status(slot, args.slots, args.pad_slot);
    if (status != Status::kLive) {
      if (skips_output(status, args.keeps_padding)) return;
      x = args.x.entry<T>(batch) + channel;
      return put_skipped_outputs<kChannels>(status, length, [&](const auto& values) {
        store_output(hooks.load(x), values);
        x += args.x.time_stride;
      });
    }
  }
  Stored* stored = args.pool.entry<Stored>(slot) + State::offset_of(channel);
  const auto filter = RawFilter<Weight, kWidth, kChannels>::load(args.weight, args.bias, channel);
  State state(stored, args.pool.time_stride);
  end_loads();
  const int oldest = is_ring ? static_cast<int>(floor_modulo(position, kColumns)) : 0;
  state.rotate(oldest);

  with_silu_or_identity<!kOneToken>(hooks.compiled(args.activation), [&](Activation activation) {
#pragma unroll 1
    for (int left = length;; load_tokens(left -= kInFlight)) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Token token = hooks.prologue(tokens[i].of);
        float outputs[kChannels];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          float sum = filter.bias[c];
#pragma unroll
          for (int tap = 0; tap < kWidth; ++tap) {
            // The newest tap reads the token, and the others the state's last columns.
            const int column = kColumns - kWidth + 1 + tap;
            const float input = column < kColumns ? state.columns[column][c] : token[c];
            sum = fmaf(filter.weight[c * kWidth + tap], input, sum);
          }
          outputs[c] = activate<Math>(activation, sum);
        }
        store_output(tokens[i], outputs);
        state.push(token);
        if (left == i + 1) return;
      }
    }
  });
  if (is_ring) state.rotate(kColumns - (oldest + length % kColumns) % kColumns);
  state.store(stored, args.pool.time_stride);
}

}  // namespace

template <>
void launch(const FastDecode& plan, const Call& call, const Workspace& workspace) {
  const Conv& conv = call.conv;
  const Args args = {plan.blocks_per_sequence,
                     static_cast<uint32_t>(conv.channels),
                     static_cast<int>(conv.length),
                     conv.filter.activation,
                     Tensor(conv.x),
                     Tensor(call.out),
                     Tensor(conv.states.values),
                     conv.filter.weight.data,
                     conv.filter.bias.data,
                     IndexWords(conv.states.slot_of),
                     conv.states.slots,
                     conv.states.pad_slot,
                     conv.keeps_padding,
                     conv.states.ring_position,
                     FusionArgs(call)};
  // Between a projection and a recurrence, PDL makes a layer slower, however late the kernel
  // releases its dependents. It gains only back to back.
  Workspace without_pdl = workspace;
  without_pdl.uses_pdl = false;
  launch_instance(plan, args, without_pdl, CONV_INSTANCES(fast_decode_kernel));
}

}  // namespace causal_conv1d::gpu
