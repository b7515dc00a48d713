// What a launch costs: its vector instructions, its accesses to global memory, and its stalls.
#pragma once

#include <algorithm>
#include <deque>

#include "../emulator/card.h"
#include "instruction.h"

namespace amd {

using emulator::card;

// What one instruction adds.
struct Cost {
  int slots;  // one of the transcendental unit's instructions counts as 4
  bool is_access, is_load;
  size_t loads_left = SIZE_MAX;  // in flight, after a wait

  explicit Cost(const std::string& text)
      : slots(starts_with_any(text, {"v_exp_", "v_rcp_", "v_rsq_", "v_s_"}) ? 4 : text[0] == 'v'),
        is_access(starts_with_any(text, {"global_load", "global_store", "flat_"})),
        is_load(is_access && text.contains("_load_")) {
    if (const size_t at = text.find("vmcnt("); at != text.npos)
      loads_left = std::stoi(text.substr(at + 6));
    if (text.starts_with("s_wait_loadcnt"))
      loads_left = Instruction(text).operands.at(0).integer >> (text.contains("dscnt") ? 8 : 0);
  }
};

// One wave's counts. A stall is a wait for a load that is too young to have arrived. A kernel that
// prefetches, or issues its loads together, has few.
struct Counts {
  // In the wave's own slots. Memory takes longer, and other waves fill the rest.
  static constexpr int kLatency = 100;

  uint64_t slots = 0, accesses = 0, stalls = 0;
  std::deque<uint64_t> arrivals;  // of the accesses in flight

  uint64_t now() const { return slots + stalls * kLatency; }

  void operator+=(const Counts& other) {
    slots += other.slots, accesses += other.accesses, stalls += other.stalls;
  }

  void add(const Cost& cost) {
    slots += cost.slots;
    accesses += cost.is_access;
    // CDNA's stores take their place in the same queue.
    if (cost.is_load || (cost.is_access && card.is_cdna()))
      arrivals.push_back(now() + cost.is_load * kLatency);
    // One stall is long enough for all the younger loads too.
    for (; arrivals.size() > cost.loads_left; arrivals.pop_front()) stalls += arrivals[0] > now();
  }
};

}  // namespace amd
