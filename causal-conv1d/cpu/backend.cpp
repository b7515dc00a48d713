// The CPU backend: checks the index values, then runs the kernels of the best instruction set.
#include <cstdlib>
#include <string>
#include <unordered_map>

#include "isa.h"

namespace causal_conv1d {
namespace {

// ATEN_CPU_CAPABILITY caps the instruction set, as it does for torch's own kernels.
const cpu::Kernels& choose_kernels() {
#if defined(__x86_64__)
  const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string limit = setting ? setting : "";
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") &&
                            __builtin_cpu_supports("avx512vl");
    return has_avx512 && limit != "avx2" ? cpu::kAvx512 : cpu::kAvx2;
  }
#endif
  return cpu::kBaseline;
}

const cpu::Kernels& kernels() {
  static const cpu::Kernels& chosen = choose_kernels();
  return chosen;
}

void check_indices(const Conv& conv) {
  for (int64_t index = 0; conv.cu_seqlens && index <= conv.sequences; ++index) {
    const int64_t offset = conv.cu_seqlens(index);
    require(index == 0 ? offset == 0 : offset >= conv.cu_seqlens(index - 1));
    require(offset <= conv.length);
  }
  for (int64_t index = 0; conv.states.slot_of && index < conv.sequences; ++index)
    require(slot_status(conv.states.slot_of(index), conv.states) != Status::kBadSlot);
}

// After check_indices.
void check_drafts(const Conv& conv, const Drafts& drafts) {
  const DraftFinder finder(conv, drafts);
  for (uint32_t index = 0; index < conv.sequences; ++index) {
    const DraftSequence sequence = finder(index);
    if (sequence.length == 0 || sequence.status == Status::kPadding) continue;
    require(sequence.status == Status::kLive && !DraftTree(drafts).has_wrong_parent(sequence));
  }
}

void fill_parents(const Conv& conv, const DraftTree& tree) {
  for (uint32_t batch = 0; tree.has_links() && batch < conv.batch_size; ++batch) {
    if (sequence_at(conv, batch).status != Status::kLive) continue;
    for (int token = 0; token < conv.length; ++token) tree.fill_parent(batch, token);
  }
}

// The kernels compare `seq_idx` a vector at a time, so they need it as contiguous int32. Other ids
// are renumbered, since a cast could make two different 64-bit ids equal.
Conv with_int32_ids(Conv conv, Context& context) {
  const IndexView given = conv.seq_idx;
  if (!given || (given.type == IndexType::kInt32 && given.time_stride == 1)) return conv;
  auto* ids =
      static_cast<int32_t*>(context.scratch(conv.batch_size * conv.length * sizeof(int32_t)));
  conv.seq_idx = {ids, conv.length, 1, IndexType::kInt32};
  for (int64_t batch = 0; batch < conv.batch_size; ++batch) {
    std::unordered_map<int64_t, int32_t> numbers;
    int32_t number = 0;
    for (int64_t token = 0; token < conv.length; ++token) {
      const int64_t id = given(batch, token);
      if (token == 0 || id != given(batch, token - 1)) {
        number = id < 0 ? -1 : numbers.try_emplace(id, numbers.size()).first->second;
      }
      *ids++ = number;
    }
  }
  return conv;
}

Conv for_kernels(const Conv& given, const View& final_states, Context& context) {
  Conv conv = with_int32_ids(given, context);
  if (!conv.seq_idx || !final_states) return conv;
  auto* lengths = static_cast<int64_t*>(context.scratch(conv.batch_size * sizeof(int64_t)));
  conv.unpadded_lengths = lengths;
  for (int64_t batch = 0; batch < conv.batch_size; ++batch) {
    int64_t length = conv.length;
    while (length > 0 && conv.seq_idx(batch, length - 1) < 0) --length;
    lengths[batch] = length;
  }
  return conv;
}

void run_forward(const Conv& conv, const View& out, const cpu::StateOutput& state_output,
                 Context& context) {
  check_indices(conv);
  if (conv.channels > 0)
    kernels().forward(for_kernels(conv, state_output.states, context), out, state_output, context);
}

}  // namespace

bool forward(const Conv& conv, const Outputs& outputs, const View& final_states, Context& context) {
  if (outputs.fusion != Fusion::kNone) return false;
  run_forward(conv, outputs.parts[0].view, {final_states, false}, context);
  return true;
}

bool backward(const Conv& conv, const Outputs& outputs, const Gradients& gradients,
              Context& context) {
  if (outputs.fusion != Fusion::kNone) return false;
  check_indices(conv);
  if (conv.channels > 0)
    kernels().backward(for_kernels(conv, gradients.dfinal, context), gradients, context);
  return true;
}

bool update(const Conv& conv, const Outputs& outputs, Context& context) {
  const View& out = outputs.parts[0].view;
  if (outputs.fusion != Fusion::kNone) return false;
  if (!out || out.data != conv.x.data) {
    run_forward(conv, out, {conv.states.values, true}, context);
    return true;
  }
  // In place, a forward would read tokens that it has overwritten. The draft kernel stages them all
  // first, and a chain of drafts equals an update where the slot holds just the history.
  constexpr int kMostStagedTokens = 64;  // a longer call gets a forward and a copy
  const bool is_chain = conv.states.columns == conv.filter.history() &&
                        !conv.states.ring_position && conv.length <= kMostStagedTokens &&
                        conv.sequences <= kMaxDraftSize;
  return is_chain && draft(conv, {}, outputs, context);
}

bool draft(const Conv& conv, const Drafts& drafts, const Outputs& outputs, Context& context) {
  if (outputs.fusion != Fusion::kNone) return false;
  check_indices(conv);
  check_drafts(conv, drafts);
  fill_parents(conv, DraftTree(drafts));
  if (conv.x) kernels().draft(conv, drafts, outputs.parts[0].view, context);
  return true;
}

}  // namespace causal_conv1d
