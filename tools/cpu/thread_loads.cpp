// Fails unless the CPU plan shares each call evenly among 1 to 64 threads. It computes nothing, so
// it covers every instruction set on any machine. tools/tests/test_sources.py runs it.
#include <cmath>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

#include "cpu/plan.h"

using namespace causal_conv1d;
using namespace causal_conv1d::cpu;
using Lengths = std::vector<int64_t>;

void check_plan(const Conv& conv, const Plan& plan) {
  const int64_t tasks = plan.tasks(), elements = conv.batch_size * conv.channels * conv.length;
  for (int64_t threads = 1; threads <= 64; ++threads) {
    // Torch's parallel_for gives each thread one range, of the same rounded-up length.
    const int64_t range = divide_up(tasks, std::min(threads, divide_up(tasks, plan.grain)));
    int64_t busiest = 0, total = 0;
    for (int64_t begin = 0; begin < tasks; begin += range) {
      const int64_t before = total;
      for_each_block(conv, plan, begin, std::min(begin + range, tasks), [&](const Block& block) {
        for_each_tile(conv, plan, block, [&](const Tile& tile, const Tile&) {
          total += int64_t{tile.length} * block.channels;
        });
      });
      busiest = std::max(busiest, total - before);
    }
    // Waking a thread costs about 16,384 elements, so a finer share would gain nothing.
    if (total == elements && busiest <= 1.25 * elements / threads + 16384) continue;
    std::cout << conv.channels << " channels of length " << conv.length << ": one of " << threads
              << " threads gets " << busiest << " of " << total << " elements\n";
    std::exit(1);
  }
}

// Equal lengths make a batch, and unequal ones a varlen batch.
void check(int channels, int width, int dilation, const Lengths& lengths, int layouts = 2) {
  Lengths offsets = {0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
  const bool is_varlen = lengths != Lengths(lengths.size(), lengths[0]);
  Conv conv;
  conv.channels = channels, conv.filter.width = width, conv.filter.dilation = dilation;
  conv.sequences = lengths.size();
  conv.batch_size = is_varlen ? 1 : conv.sequences;
  conv.length = offsets.back() / conv.batch_size;
  if (is_varlen) conv.cu_seqlens = {offsets.data(), 1, 0, IndexType::kInt64};
  for (int channel_last = 0; channel_last < layouts; ++channel_last) {
    conv.x.channel_stride = channel_last ? 1 : conv.length;
    conv.x.time_stride = channel_last ? channels : 1;
    for (const int lanes : {4, 8, 16}) {
      check_plan(conv, forward_plan(conv, lanes));
      check_plan(conv, backward_plan(conv, conv.x, lanes));
    }
  }
}

int main() {
  check(256, 4, 1, {4096});                      // two tiles of tokens
  check(1536, 4, 1, {300});                      // one short sequence
  check(768, 4, 1, {2049});                      // a token past a tile
  check(4096, 4, 1, {896});                      // a model's prefill
  check(1792, 4, 1, Lengths(4, 2048));           // a training batch
  check(1, 7, 1, {3'000'001});                   // one long signal
  check(24, 3, 1, Lengths(3, 50'000));           // few channels
  check(4096, 200, 1, {4096});                   // a wide filter
  check(256, 200, 1, {4096}, 1);                 // Channel-last, it has fewer tasks than threads.
  check(2048, 5, 256, Lengths(3, 3000));         // a long history
  check(8192, 4, 1, Lengths(100, 1));            // decode
  check(8192, 4, 1, Lengths(33, 5));             // a few draft tokens
  check(2048, 4, 1, {40, 0, 9000, 17, 300, 1});  // one long sequence among short ones
  std::mt19937 random;
  const auto draw = [&](int low, int high) {
    return std::exp2(low + (high - low) * 0x1p-32 * random());
  };
  for (int call = 0; call < 40; ++call) {
    Lengths lengths(draw(0, 5));
    for (int64_t& length : lengths) length = call % 2 && lengths[0] ? lengths[0] : draw(5, 14);
    check(draw(0, 13), draw(1, 3), call % 3 ? 1 : 3, lengths);
  }
}
