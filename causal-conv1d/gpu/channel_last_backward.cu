// Reads `x` and `dout` once and writes `dx` once. A walk runs kTaps - 1 rows past its end, since
// their outputs depend on its last inputs. channel_last.h says which thread owns what.
#include "channel_last.h"
#include "filter_gradient.h"
#include "kernels.h"

namespace causal_conv1d::gpu {
namespace {

// A thread takes every `items`-th walk.
struct Plan {
  WalkGrid grid;
  uint32_t walks = 0, items = 0;

  // False where there would be too many walks.
  bool cut(const Conv& conv, int rows, int walks_each) {
    grid.cut(conv, rows);
    if (grid.walks(conv) > WalkGrid::kMostWalks) return false;
    walks = static_cast<uint32_t>(grid.walks(conv));
    items = ceil_div(walks, walks_each);
    return true;
  }
};

struct Args {
  Conv conv;
  View dout;
  View dx;
  View dfinal, dinitial;  // optional
  WindowLayout layout;
  TapMasks masks;
  Plan plan;
  FilterGradient filter_gradient;
};

template <typename Shape, int kTaps, int kChannels>
CONV_DEVICE void walk_backward(const Args& args, GradientWindow<kTaps, kChannels>& window,
                               const Sequence& sequence, int64_t channel, int64_t first, int rows) {
  using T = typename Shape::T;
  using Row = typename Shape::Row;
  constexpr int kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  RowCursor dx = rows_of<T>(args.dx, conv, sequence, channel, first);
  if (sequence.status != Status::kLive) return fill_rows<T, kChannels>(dx, rows, 0.0f);

  const int steps = rows + kDelay, dilation = conv.filter.dilation;
  const int64_t remaining = sequence.length - first;
  const int outputs =
      remaining >= steps * dilation
          ? steps
          : args.plan.grid.dilation.quotient(static_cast<int>(remaining) + dilation - 1);
  RowStream<Shape, 2> stream({rows_of<T>(conv.x, conv, sequence, channel, first),
                              rows_of<T>(args.dout, conv, sequence, channel, first)},
                             outputs);
  TapMaskReader reader(args.masks, args.layout.taps, sequence.row, first);
  begin_walk<Shape>(window, conv, args.layout, sequence, channel, first);
  window.clear_dinputs();

  // Stores the gradient of the input `row` rows into the chunk at `done`.
  const int history = conv.filter.history();
  const bool fills_dinitial = first == 0 && args.dinitial;
  int done = 0;
  const auto put = [&](int row, const float (&gradients)[kChannels]) {
    const int position = done + row;
    if (position >= 0) {
      Row::round(gradients).store(dx[row]);
    } else if (fills_dinitial && position >= -history) {
      Row::round(gradients).store(args.dinitial.at<T>(sequence.slot, channel, history + position));
    }
  };

  const TapMask taps = plain_taps<kTaps>(args.layout);
  for (; done < outputs; done += kChunkRows, dx.advance(kChunkRows)) {
    const EightMasks masks = reader.next();
    auto chunk = stream.next();
    if (done + kChunkRows <= outputs && masks.bytes == EightMasks::all(taps).bytes &&
        !(done == 0 && fills_dinitial)) {
      with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
        for (int row = 0; row < kChunkRows; ++row) {
          window.push(chunk.rows[row][0]);
          window.step(activation, taps, chunk.rows[row][1],
                      row < kChunkRows - kDelay || done + row < rows);
          if (row >= kDelay || done > 0)
            Row::round(window.finished_dinput()).store(dx[row - kDelay]);
        }
      });
    } else {
#pragma unroll 1
      for (int row = 0; row < min(outputs - done, kChunkRows); ++row, chunk.drop_first()) {
        window.push(chunk.rows[0][0]);
        window.step(conv.filter.activation, masks[row], chunk.rows[0][1], done + row < rows);
        put(row - kDelay, window.finished_dinput());
      }
    }
  }
  if (outputs == steps) return;

  // The sequence has ended, so the gradients in the window lack only the final state's.
  Row dfinal[kDelay] = {};
#pragma unroll
  for (int age = 0; age < kDelay; ++age) {
    if (args.dfinal && age < history)
      dfinal[age] = Row::load(args.dfinal.at<T>(sequence.slot, channel, history - 1 - age));
  }
#pragma unroll
  for (int age = 0; age < kDelay; ++age) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) window.dinputs[age][c] += dfinal[age][c];
    if (outputs - 1 - age < rows) put(outputs - 1 - age - done, window.dinputs[age]);
  }
}

template <typename T, int kTaps, int kChannels>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 3) channel_last_backward_kernel(const Args args) {
  const Plan& plan = args.plan;
  const WalkGrid& grid = plan.grid;
  const ItemPlace place = grid.place(blockIdx.x);
  const int64_t channel = place.channel * kChannels;
  wait_for_earlier_kernels();

  GradientWindow<kTaps, kChannels> window = {};
#pragma unroll 1
  for (uint32_t walk = place.item; place.item < plan.items && walk < plan.walks;
       walk += plan.items) {
    grid.walk(args.conv, walk, [&](const Sequence& sequence, int64_t first, int rows) {
      walk_backward<RowShape<T, kChannels>>(args, window, sequence, channel, first, rows);
    });
  }
  args.filter_gradient.put_shared({grid.bits, kThreadBits}, place.layer, channel, args.layout.taps,
                                  window.dfilter);
}

// How long the card takes over `blocks`, in halves of the time that one needs on a full compute
// unit. A last wave that is part full saves only half of what it lacks.
int64_t time_for(int64_t blocks, int units, int resident_each) {
  const int64_t each = ceil_div(blocks, units);
  return 2 * (each + 1) + (each > resident_each ? floor_modulo(-each, resident_each) : 0);
}

// A walk pays for its beginning and a few extra rows, and a block for its partial sums. But the
// longer they are, the longer the card idles behind the last. Takes the length that costs least,
// among those whose steps are whole chunks. The figures were measured on an H100 and an H200.
Plan cheapest_plan(const Conv& conv, const View& dx, int taps, int channels, int resident_blocks,
                   const Context& context) {
  constexpr int kSectorBytes = 32;
  const int units = compute_units(context), element_bytes = size_of(conv.x.dtype);
  // A block is a few walks deep and adds up their sums, unless its edges would then split sectors.
  const int widest_block = dx.time_stride * element_bytes % kSectorBytes ? kThreads : kThreads / 4;
  Plan plan = {WalkGrid(conv, conv.channels / channels, widest_block)}, best = plan;
  int64_t least_cost = INT64_MAX;
  const auto consider = [&](int rows, int walks_each, int extra_rows) {
    if (!plan.cut(conv, rows, walks_each)) return;
    const int64_t cost = time_for(plan.grid.blocks(plan.items), units, resident_blocks / units) *
                         (rows * walks_each + extra_rows);
    if (cost < least_cost) best = plan, least_cost = cost;
  };

  const bool is_narrow = element_bytes == 2 && channels < 4;
  for (int steps = kChunkRows; steps <= (is_narrow ? 256 : 128); steps += kChunkRows)
    consider(steps - (taps - 1), 1, 8 + 2 * taps);
  // Walks this short find their extra rows still in the cache, where a neighbour has left them.
  if (!is_narrow && taps == 4 && !conv.cu_seqlens && has_cycles_to_spare(conv.x.dtype, context))
    consider(4 * kChunkRows - (taps - 1), 3, 4);
  return best;
}

// Whether the walks can do the work of state_gradients.
bool walks_serve_states(const Conv& conv, const Gradients& gradients, int channels) {
  const auto suits = [&](const View& view) { return !view || moves_like_x(conv, view, channels); };
  return !conv.seq_idx && !conv.cu_seqlens && conv.filter.dilation == 1 &&
         suits(gradients.dfinal) && suits(gradients.dinitial);
}

template <typename T, int kTaps, int kChannels>
void launch_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  constexpr auto kKernel = channel_last_backward_kernel<T, kTaps, kChannels>;
  const Plan plan = cheapest_plan(conv, gradients.dx, kTaps, kChannels,
                                  resident_blocks<kKernel>(context), context);
  const FilterGradient filter_gradient(conv, gradients, plan.grid.layers(plan.items), context);
  const bool serves_states = walks_serve_states(conv, gradients, kChannels);
  const Args args = {conv,
                     gradients.dout,
                     gradients.dx,
                     serves_states ? gradients.dfinal : View{},
                     serves_states ? gradients.dinitial : View{},
                     {conv, kChannels},
                     walk_masks(conv, context),
                     plan,
                     filter_gradient};
  launch<kKernel>(plan.grid.blocks(plan.items), args, context);
  filter_gradient.finish(context);
  if (!serves_states) state_gradients(conv, gradients, context);
}

template <typename T, int kTaps>
void launch_widest(const Conv& conv, const Gradients& gradients, Context& context) {
  // Where the rows in flight take registers too, a thread has room for fewer weights.
  constexpr int kMost = kMostChannels<T, kTaps, (kVendorHasAsyncCopy ? 16 : 8)>;
  int channels = channels_that_fill(conv, kMost, context);
  for (const View& view : {conv.x, gradients.dout, gradients.dx})
    channels = aligned_channels(conv, view, channels);
  with_at_least<1, std::min<int>(2, kMost), kMost>(channels, [&](auto constant) {
    launch_backward<T, kTaps, constant>(conv, gradients, context);
  });
}

}  // namespace

void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_window(conv, [&](auto type, auto taps) {
    launch_widest<typename decltype(type)::Type, taps>(conv, gradients, context);
  });
}

}  // namespace causal_conv1d::gpu
