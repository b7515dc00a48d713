// Prints how many elements the CPU plan gives the busiest thread, for 1 to 64 threads. It computes
// nothing, so it serves any instruction set on any machine. tools/tests/test_cpu_plan.py runs it.
//
// Arguments: forward|backward cf|cl LANES CHANNELS WIDTH DILATION LENGTH...
// Equal lengths make a batch, and unequal ones a varlen batch.
#include <cstdio>
#include <string>
#include <vector>

#include "cpu/plan.h"

using namespace causal_conv1d;
using namespace causal_conv1d::cpu;

namespace {

// Torch's parallel_for gives each thread one range, of the same rounded-up length.
int64_t busiest_load(const Conv& conv, const Plan& plan, int threads) {
  const int64_t used = std::min<int64_t>(threads, divide_up(plan.tasks(), plan.grain));
  const int64_t range = divide_up(plan.tasks(), used);
  int64_t busiest = 0;
  for (int64_t begin = 0; begin < plan.tasks(); begin += range) {
    int64_t load = 0;
    const int64_t end = std::min(begin + range, plan.tasks());
    for_each_block(conv, plan, begin, end, [&](const Block& block) {
      for_each_tile(conv, plan, block, [&](const Tile& tile, const Tile&) {
        load += int64_t{tile.length} * block.channels;
      });
    });
    busiest = std::max(busiest, load);
  }
  return busiest;
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  std::vector<int64_t> offsets = {0};
  bool is_varlen = false;
  for (size_t at = 6; at < words.size(); ++at) {
    offsets.push_back(offsets.back() + std::stoll(words[at]));
    is_varlen |= words[at] != words[6];
  }

  Conv conv;
  conv.channels = std::stoll(words[3]);
  conv.filter.width = std::stoi(words[4]);
  conv.filter.dilation = std::stoi(words[5]);
  conv.sequences = offsets.size() - 1;
  conv.batch_size = is_varlen ? 1 : conv.sequences;
  conv.length = offsets.back() / conv.batch_size;
  if (is_varlen) conv.cu_seqlens = {offsets.data(), 1, 0, IndexType::kInt64};
  conv.x.channel_stride = words[1] == "cl" ? 1 : conv.length;
  conv.x.time_stride = words[1] == "cl" ? conv.channels : 1;

  const int lanes = std::stoi(words[2]);
  const Plan plan =
      words[0] == "forward" ? forward_plan(conv, lanes) : backward_plan(conv, conv.x, lanes);
  for (int threads = 1; threads <= 64; ++threads) {
    std::printf("%lld\n", static_cast<long long>(busiest_load(conv, plan, threads)));
  }
}
