// Runs the CPU backend on seeded problems, with no torch, and writes each result to standard output
// as a dtype, a size and its bytes. tools/check_cpu.py compares one processor with another.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "backend.h"

namespace {

using namespace causal_conv1d;

constexpr int kDraftTokens = 7;

class Problem final : public Context {
 public:
  explicit Problem(unsigned seed) : random_(seed) {}

  void run() {
    Conv conv;
    const bool varlen = pick({0, 0, 1});
    conv.batch_size = varlen ? 1 : pick({1, 3});
    conv.sequences = conv.states.slots = varlen ? 3 : conv.batch_size;
    const int64_t channels = conv.channels = pick({5, 16, 64});
    const int64_t length = conv.length = pick({1, kDraftTokens, 70, 700});
    const int width = pick({1, 2, 3, 4, 7});
    conv.filter = {tensor(1, channels, width), tensor(1, channels, 1), width, pick({1, 1, 3}),
                   static_cast<Activation>(pick({0, 1, 1, 2}))};
    const int64_t history = conv.states.columns = conv.filter.history();
    conv.states.values = tensor(conv.sequences, channels, history);
    conv.x = tensor(conv.batch_size, channels, length);

    int64_t offsets[] = {0, length / 3, length / 3, length - length / 8};
    std::vector<int32_t> ids(length);
    for (int64_t time = 0; time < length; ++time) ids[time] = (time / 45 + 1) % 4 - 1;
    if (varlen) conv.cu_seqlens = {offsets, 1, 0, IndexType::kInt64};
    if (!varlen && pick({0, 1})) conv.seq_idx = {ids.data(), 0, 1, IndexType::kInt32};

    const View out = tensor(conv.batch_size, channels, length, &conv.x);
    forward(conv, one_output(conv, out), tensor(conv.sequences, channels, history), *this);
    backward(conv, one_output(conv, out),
             {out, tensor(conv.sequences, channels, history),
              tensor(conv.batch_size, channels, length, &conv.x), tensor(1, channels, width),
              tensor(1, channels, 1), tensor(conv.sequences, channels, history)},
             *this);
    conv.seq_idx = {};
    update(conv, one_output(conv, tensor(conv.batch_size, channels, length, &conv.x)), *this);
    if (length <= kDraftTokens) {
      conv.states.columns = history + length - 1;
      conv.states.values = tensor(conv.sequences, channels, conv.states.columns);
      const View drafted = tensor(conv.batch_size, channels, length, &conv.x);
      if (!draft(conv, {}, one_output(conv, drafted), *this)) std::abort();
    }

    for (const auto& [view, bytes] : tensors_) {
      const int64_t header[] = {static_cast<int64_t>(view.dtype), bytes};
      std::fwrite(header, sizeof header, 1, stdout);
      std::fwrite(view.data, 1, bytes, stdout);
    }
  }

  void* scratch(size_t bytes) override { return memory_.emplace_back(bytes).data(); }
  void parallel_for(int64_t count, int64_t,
                    const std::function<void(int64_t, int64_t)>& body) override {
    body(0, count);
  }

 private:
  int pick(std::initializer_list<int> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  // Values of either sign and of size 1/4 to 1, in any dtype and layout, or in those of `like`.
  View tensor(int64_t batch_size, int64_t channels, int64_t length, const View* like = nullptr) {
    const int64_t count = batch_size * channels * length;
    if (count == 0) return {};
    const DType dtype = like ? like->dtype : static_cast<DType>(pick({0, 1, 2}));
    const bool channel_last = like ? like->channel_stride == 1 : pick({0, 1});
    const int size = size_of(dtype), fraction_bits[] = {23, 10, 7};
    const int fraction = fraction_bits[static_cast<int>(dtype)];
    const uint32_t sign = 1u << (8 * size - 1), quarter = sign / 2 - (3u << fraction);
    char* data = static_cast<char*>(scratch(count * size));
    for (int64_t at = 0; at < count; ++at) {
      const uint32_t bits = quarter + (random_() & (sign | ((2u << fraction) - 1)));
      std::memcpy(data + at * size, &bits, size);
    }
    const View view = {data, channels * length, channel_last ? 1 : length,
                       channel_last ? channels : 1, dtype};
    return tensors_.emplace_back(view, count * size).first;
  }

  std::mt19937 random_;
  std::deque<std::vector<char>> memory_;
  std::vector<std::pair<View, int64_t>> tensors_;
};

}  // namespace

int main() {
  for (unsigned seed = 0; seed < 300; ++seed) Problem(seed).run();
}
