// Plans a model's forward and backward in bfloat16, and has hook.h print their main launches.
//
//   calls ROUTE BATCH CHANNELS LENGTH WIDTH SEQUENCES [bias] [silu] [seq_idx] [cu_seqlens] [split]
#include <set>

#include "gpu/plan.h"

using namespace causal_conv1d;
using namespace causal_conv1d::gpu;

int main(int count, char** words) {
  const int64_t batch = atoi(words[2]), channels = atoi(words[3]), length = atoi(words[4]);
  const int width = atoi(words[5]);
  const std::set<std::string> options(words + 7, words + count);
  char* address = reinterpret_cast<char*>(1LL << 40);  // of the indices, as in warps.py
  const IndexView indices = {address, options.count("cu_seqlens") ? 1 : 0, 1};
  const auto tensor = [&](auto... strides) {
    return View{address += 1LL << 40, strides..., DType::kBFloat16};
  };
  const auto tokens = [&](int64_t size) { return tensor(batch > 1 ? length * size : 0, 1, size); };
  const auto part = [&](int64_t size, int head) { return Part{tokens(size), size, head}; };

  const View weight = tensor(0, width, 1), bias = options.count("bias") ? tensor(0, 1, 0) : View{};
  Conv conv = {tokens(channels), batch, channels, length, batch, {weight, bias, width}};
  conv.states.columns = width - 1;
  if (options.count("silu")) conv.filter.activation = Activation::kSilu;
  if (options.count("seq_idx")) conv.seq_idx = indices;
  if (options.count("cu_seqlens")) conv.cu_seqlens = indices, conv.sequences = atoi(words[6]);
  const Part q = part(channels / 4, 128), k = part(channels / 4, 128), v = part(channels / 2, 0);
  const Outputs parts = options.count("split") ? Outputs{Fusion::kSplit, {q, k, v}, 3} : Outputs{};
  const View out = parts.part_count ? q.view : tokens(channels);

  Device any = {};
  any.code_capability = INT32_MAX;  // the route lowers it to its card's
  const auto plan = [&](const Call& call) { return make_forced_plan(call, any, words[1]).main; };
  const Call forward = {Op::kForward, conv, out, {}, {}, parts};
  launch(std::get<ChannelLastFastForward>(plan(forward).value()), forward, {});
  const Call backward = {Op::kBackward, conv, {}, {}, {out, {}, tokens(channels), weight, bias},
                         parts};
  launch(std::get<ChannelLastFastBackward>(plan(backward).value()), backward, {});
}
