// The GPU backend: which kernel serves which call.
#include <utility>

#include "auxiliary/filter_gradient.h"
#include "kernels.h"

namespace causal_conv1d {
namespace {

enum class Path { kChannelLast, kChannelFirst, kStaged, kTiled };

// Below this length, whole rows share a cache sector and it is better to walk across channels.
constexpr int kShortestChannelFirst = 4;

// Walks also beat the tiled kernels on ragged sequences up to these average lengths (H200).
constexpr int kBriefRaggedForward = 4, kBriefRaggedBackward = 12;

// From this length, a staged forward is the fastest for a sparse filter (H100, H200).
constexpr int kLongStagedRow = 2048;

Path choose_path(const Conv& conv, const View& result, const Gradients& gradients) {
  const View& dout = gradients.dout;
  const auto views = {conv.x, result, dout};
  if (result.time_stride != 1 || conv.length < kShortestChannelFirst) {
    return gpu::suits_channel_last(conv, views) ? Path::kChannelLast : Path::kTiled;
  }
  // The span kernels step over every lag up to the oldest, where the staged ones take each tap.
  const bool can_stage = gpu::suits_staged(conv, views);
  const bool is_sparse = can_stage && conv.filter.history() >= gpu::kMaxWindow;
  if (is_sparse && !dout && conv.length >= kLongStagedRow) return Path::kStaged;
  if (!gpu::has_varlen_states(conv) && gpu::suits_channel_first(conv, views))
    return Path::kChannelFirst;
  const int brief = dout ? kBriefRaggedBackward : kBriefRaggedForward;
  if (conv.cu_seqlens && conv.length <= brief * conv.sequences &&
      gpu::suits_channel_last(conv, views))
    return Path::kChannelLast;
  return can_stage ? Path::kStaged : Path::kTiled;
}

enum class UpdatePath { kPlain, kPacked, kStrided, kGeneral, kForward };

// An update's thread takes its tokens in turn. A forward takes them side by side but may need a
// second launch for the states. It gains little where the channels alone fill the card, or where
// the state is longer than the call (H100, H200).
int most_update_tokens(const Conv& conv, const View& out, const Context& context) {
  constexpr int kChannelsThatFill = 1024;  // a compute unit
  constexpr int kUsually = gpu::kMostGatheredTokens, kScattered = 32, kSideBySide = 64;
  const bool fills = gpu::lines_of_unit(conv, context) >= kChannelsThatFill;
  const bool has_long_state = conv.states.columns >= conv.length;
  if (out.channel_stride == 1) return fills || has_long_state ? kSideBySide : kUsually;
  return has_long_state ? kScattered : kUsually;
}

UpdatePath choose_update_path(const Conv& conv, const View& out, const Context& context) {
  constexpr int kMostGeneralTaps = 32, kMostScatteredTokens = 8;
  const int64_t tokens = conv.length;
  if (conv.cu_seqlens || tokens > most_update_tokens(conv, out, context))
    return UpdatePath::kForward;
  if (gpu::suits_plain_update(conv, out)) return UpdatePath::kPlain;
  // A packed update scatters channel-first tokens, and a pair of float32 states that is longer than
  // a sector. It also turns a whole ring around (H100, H200).
  const View& state = conv.states.values;
  const bool is_long = conv.states.columns > 4,
             is_ring = static_cast<bool>(conv.states.ring_position);
  const bool scatters =
      (out.time_stride == 1 && tokens > 3) ||
      (is_long && !is_ring && state.dtype == DType::kFloat32 && state.time_stride == 1);
  const bool turns_much = is_long && is_ring && tokens <= 2;
  const bool can_pack = gpu::suits_packed_update(conv);
  if (can_pack && !scatters && !turns_much) return UpdatePath::kPacked;
  if (gpu::suits_strided_update(conv)) return UpdatePath::kStrided;
  if (can_pack && tokens <= kMostScatteredTokens) return UpdatePath::kPacked;
  return tokens == 1 || tokens * conv.filter.width <= kMostGeneralTaps ? UpdatePath::kGeneral
                                                                       : UpdatePath::kForward;
}

// With no inputs the filter has no gradient, and the final state's passes to the initial state.
void empty_backward(Conv conv, const Gradients& gradients, Context& context) {
  gpu::FilterGradient(conv, gradients, 0, context).finish(context);
  // Only the history matters, and two taps are few enough for any kernel.
  if (conv.filter.width > 2) {
    conv.filter.dilation = conv.filter.history();
    conv.filter.width = 2;
  }
  gpu::state_gradients(conv, gradients, context);
}

}  // namespace

void forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  View unsaved = final_states;
  // A kernel can fill final states only where they are apart from those that it reads.
  const auto hand_over = [&] {
    return gpu::overlaps_states(conv, final_states) ? View{} : std::exchange(unsaved, {});
  };
  if (out) {
    switch (choose_path(conv, out, {})) {
      case Path::kChannelLast:
        if (!gpu::suits_dense_forward(conv, final_states, context))
          return gpu::channel_last_forward(conv, out, final_states, context);
        gpu::dense_forward(conv, out, hand_over(), context);
        break;
      case Path::kChannelFirst:
        gpu::channel_first_forward(conv, out, context);
        break;
      case Path::kStaged:
        gpu::staged_forward(conv, out, context);
        break;
      case Path::kTiled:
        gpu::tiled_forward(conv, out, context);
        break;
    }
  }
  // A later launch may overwrite the states that were read above.
  gpu::save_states(conv, unsaved, context);
}

void backward(const Conv& conv, const Gradients& gradients, Context& context) {
  if (conv.channels == 0) return;
  if (!gradients.dx) return empty_backward(conv, gradients, context);
  switch (choose_path(conv, gradients.dx, gradients)) {
    case Path::kChannelLast:
      return (gpu::suits_dense_backward(conv, gradients, context)
                  ? gpu::dense_backward
                  : gpu::channel_last_backward)(conv, gradients, context);
    case Path::kChannelFirst:
      return gpu::channel_first_backward(conv, gradients, context);
    case Path::kStaged:
      gpu::staged_backward(conv, gradients, context);
      break;
    case Path::kTiled:
      return gpu::tiled_backward(conv, gradients, context);
  }
  gpu::state_gradients(conv, gradients, context);
}

void update(const Conv& conv, const View& out, Context& context) {
  if (!out) return;
  switch (choose_update_path(conv, out, context)) {
    case UpdatePath::kPlain:
      return gpu::plain_update(conv, out, context);
    case UpdatePath::kPacked:
      return gpu::packed_update(conv, out, context);
    case UpdatePath::kStrided:
      return gpu::strided_update(conv, out, context);
    case UpdatePath::kGeneral:
      return gpu::save_states(conv, conv.states.values, context, out);
    case UpdatePath::kForward:
      return forward(conv, out, conv.states.values, context);
  }
}

void last_inputs(const Conv& conv, const View& final_states, Context& context) {
  gpu::save_states(conv, final_states, context);
}

}  // namespace causal_conv1d
