// A kernel's instructions, decoded, and how often each has run.
#pragma once

#include <set>

#include "decode.h"

namespace amd {

// Waits, hints and cache controls. Here every instruction completes before the next begins, and a
// barrier is all in its wait.
inline bool has_no_effect(std::string_view text) {
  return starts_with_any(
      text, {"s_wait", "s_nop", "v_nop", "s_delay_alu", "s_clause", "s_setprio", "s_inst_prefetch",
             "s_set_inst_prefetch", "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)", "s_barrier_signal -1",
             "buffer_gl0_inv", "global_inv", "global_wb"});
}

struct Program {
  struct Line {
    std::string text;
    u64 address;
    Cost cost{text};
    Step step;
    u64 count = 0;
  };

  std::vector<Line> lines;

  // Throws a fault that names every instruction in `listing` which the interpreter lacks.
  void read(std::istream& listing) {
    // A line is such as "\ts_mov_b32 s0, 0    // 000000001A00: BE800080".
    for (std::string line; std::getline(listing, line);) {
      const size_t comment = line.find("//");
      if (comment == line.npos) continue;
      lines.push_back({line.substr(1, line.find_last_not_of(' ', comment - 1)),
                       std::stoull(line.substr(comment + 2), nullptr, 16)});
    }
    std::set<std::string> names;
    std::string unknown;
    for (Line& line : lines) {
      try {
        line.step = decode(line.text, line.address);
      } catch (Unknown) {
        if (names.insert(Instruction(line.text).name).second) unknown += "\n  " + line.text;
      }
    }
    if (!unknown.empty()) throw Fault("unknown instructions:", unknown);
  }

  // Until the wave comes to a barrier or ends.
  void run(Wave& wave) {
    for (wave.state = Wave::State::kRunning; wave.state == Wave::State::kRunning;) {
      Line& line = lines.at(wave.next++);
      ++line.count;
      wave.counts.add(line.cost);
      try {
        line.step(wave);
      } catch (const Fault& fault) {
        throw Fault(fault.what(), "\nat ", line.text);
      }
    }
  }

 private:
  Step decode(const std::string& text, u64 address) const {
    if (has_no_effect(text)) return [](Wave&) {};
    if (const size_t gap = text.find(" :: "); gap != text.npos)
      return decode_dual(Instruction(text.substr(0, gap)), Instruction(text.substr(gap + 4)));
    Instruction instruction(text);
    std::string& name = instruction.name;
    if (name == "s_endpgm") return [](Wave& wave) { wave.state = Wave::State::kEnded; };
    if (name == "s_barrier" || name == "s_barrier_wait")
      return [](Wave& wave) { wave.state = Wave::State::kAtBarrier; };
    if (name == "s_code_end" || name == "v_illegal")
      return [](Wave&) { throw Fault("a wave ran into the padding after its kernel"); };
    const Step step = name.contains("branch") ? decode_branch(instruction, address)
                      : starts_with_any(name, {"ds_bpermute", "ds_swizzle"})
                          ? decode_cross_lane(instruction)
                      : name.starts_with("s_load") ? decode_memory(instruction)
                      : remove_prefix(name, "s_")  ? decode_scalar(instruction)
                      : remove_prefix(name, "v_")  ? decode_vector(instruction)
                                                   : decode_memory(instruction);
    if (instruction.has_modifiers()) throw Unknown{};
    return step;
  }

  Step decode_branch(const Instruction& instruction, u64 address) const {
    static const std::map<std::string, bool (*)(const Wave&)> branches = {
        {"s_branch", [](const Wave&) { return true; }},
        {"s_cbranch_scc0", [](const Wave& wave) { return wave.scalars[kScc] == 0; }},
        {"s_cbranch_scc1", [](const Wave& wave) { return wave.scalars[kScc] != 0; }},
        {"s_cbranch_vccz", [](const Wave& wave) { return wave.mask(kVcc) == 0; }},
        {"s_cbranch_vccnz", [](const Wave& wave) { return wave.mask(kVcc) != 0; }},
        {"s_cbranch_execz", [](const Wave& wave) { return wave.exec() == 0; }},
        {"s_cbranch_execnz", [](const Wave& wave) { return wave.exec() != 0; }},
    };
    const auto branch = branches.find(instruction.name);
    // The distance is in words, from the next instruction.
    const u64 goal = address + 4 + 4 * static_cast<i16>(instruction.operands.at(0).integer);
    const auto line = std::ranges::lower_bound(lines, goal, {}, &Line::address);
    if (branch == branches.end() || line == lines.end() || line->address != goal) throw Unknown{};
    return [is_taken = branch->second, target = line - lines.begin()](Wave& wave) {
      if (is_taken(wave)) wave.next = target;
    };
  }
};

}  // namespace amd
