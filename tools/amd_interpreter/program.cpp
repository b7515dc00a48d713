#include "program.h"

#include <iomanip>
#include <optional>
#include <set>

#include "card.h"
#include "decode.h"
#include "fault.h"

namespace amd {
namespace {

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

// Waits, hints and cache controls. Here every instruction completes before the next begins, and a
// barrier is all in its wait.
bool has_no_effect(std::string_view text) {
  return starts_with_any(
      text, {"s_wait", "s_nop", "v_nop", "s_delay_alu", "s_clause", "s_setprio", "s_inst_prefetch",
             "s_set_inst_prefetch", "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)", "s_barrier_signal -1",
             "buffer_gl0_inv", "global_inv", "global_wb"});
}

int slots_of(std::string_view text) {
  if (starts_with_any(text, {"v_exp_", "v_rcp_", "v_rsq_", "v_s_"})) return 4;
  return text.starts_with("v_");
}

// How many global loads a wait leaves in flight, if it waits for any.
std::optional<int> loads_left_by(const std::string& text) {
  if (const size_t at = text.find("vmcnt("); at != text.npos) return std::stoi(text.substr(at + 6));
  if (!text.starts_with("s_wait_loadcnt")) return {};
  return Instruction(text).operands.at(0).integer >> (text.contains("dscnt") ? 8 : 0);
}

}  // namespace

// A line is such as "\ts_mov_b32 s0, 0    // 000000001A00: BE800080".
Program::Program(const std::string& listing) {
  std::istringstream text(listing);
  for (std::string line; std::getline(text, line);) {
    const size_t comment = line.find("//");
    if (comment == line.npos) continue;
    lines_.push_back({line.substr(1, line.find_last_not_of(' ', comment - 1)),
                      std::stoull(line.substr(comment + 2), nullptr, 16)});
  }
  std::set<std::string> names;
  std::string unknown;
  for (Line& line : lines_) {
    try {
      line.step = decode(line);
      line.slots = slots_of(line.text);
    } catch (Unknown) {
      if (names.insert(Instruction(line.text).name).second) unknown += "\n  " + line.text;
    }
  }
  if (!unknown.empty()) throw Fault("unknown instructions:", unknown);
}

Step Program::decode(const Line& line) {
  const std::string& text = line.text;
  if (const auto left = loads_left_by(text))
    return [this, left](Wave& wave) { counts_.stalls += wave.loads.wait(*left); };
  if (has_no_effect(text)) return [](Wave&) {};
  if (const size_t gap = text.find(" :: "); gap != text.npos)
    return decode_dual(Instruction(text.substr(0, gap)), Instruction(text.substr(gap + 4)));
  Instruction instruction(text);
  Step step = decode_control(instruction, line.address);
  if (!step) {
    std::string& name = instruction.name;
    const bool is_shuffle = starts_with_any(name, {"ds_bpermute", "ds_swizzle"});
    step = is_shuffle                   ? decode_cross_lane(instruction)
           : name.starts_with("s_load") ? decode_memory(instruction)
           : remove_prefix(name, "s_")  ? decode_scalar(instruction)
           : remove_prefix(name, "v_")  ? decode_vector(instruction)
                                        : decode_memory(instruction);
  }
  if (instruction.has_modifiers()) throw Unknown{};
  const bool is_access = starts_with_any(text, {"global_", "flat_"});
  return is_access ? counted_access(step, text.contains("_load_")) : step;
}

Step Program::counted_access(Step access, bool loads) {
  return [=, this, queues_stores = card().is_cdna()](Wave& wave) {
    access(wave);
    ++counts_.accesses;
    if (loads) wave.loads.add_load();
    if (!loads && queues_stores) wave.loads.add_store();
  };
}

// Empty for any other instruction.
Step Program::decode_control(const Instruction& instruction, u64 address) const {
  static const std::map<std::string, bool (*)(const Wave&)> branches = {
      {"s_branch", [](const Wave&) { return true; }},
      {"s_cbranch_scc0", [](const Wave& wave) { return wave.scalars[kScc] == 0; }},
      {"s_cbranch_scc1", [](const Wave& wave) { return wave.scalars[kScc] != 0; }},
      {"s_cbranch_vccz", [](const Wave& wave) { return wave.mask(kVcc) == 0; }},
      {"s_cbranch_vccnz", [](const Wave& wave) { return wave.mask(kVcc) != 0; }},
      {"s_cbranch_execz", [](const Wave& wave) { return wave.exec() == 0; }},
      {"s_cbranch_execnz", [](const Wave& wave) { return wave.exec() != 0; }},
  };
  const std::string& name = instruction.name;
  if (name == "s_endpgm") return [](Wave& wave) { wave.state = Wave::State::kEnded; };
  if (name == "s_barrier" || name == "s_barrier_wait")
    return [](Wave& wave) { wave.state = Wave::State::kAtBarrier; };
  const auto branch = branches.find(name);
  if (branch == branches.end()) return {};
  // The distance is in words, from the next instruction.
  const u64 goal = address + 4 + 4 * static_cast<i16>(instruction.operands.at(0).integer);
  const auto line = std::ranges::lower_bound(lines_, goal, {}, &Line::address);
  if (line == lines_.end() || line->address != goal) throw Unknown{};
  return [is_taken = branch->second, target = line - lines_.begin()](Wave& wave) {
    if (is_taken(wave)) wave.next = target;
  };
}

void Program::run(Wave& wave) {
  for (wave.state = Wave::State::kRunning; wave.state == Wave::State::kRunning;) {
    Line& line = lines_.at(wave.next++);
    ++line.count;
    counts_.slots += line.slots;
    wave.loads.pass(line.slots);
    try {
      line.step(wave);
    } catch (const Fault& fault) {
      throw Fault(fault.what(), "\nat ", line.text);
    }
  }
}

void Program::reset_counts() {
  for (Line& line : lines_) line.count = 0;
  counts_ = {};
}

void Program::print_counts(std::ostream& out) const {
  for (const Line& line : lines_) out << std::setw(10) << line.count << "  " << line.text << '\n';
}

}  // namespace amd
