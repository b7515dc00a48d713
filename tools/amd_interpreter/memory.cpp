// Loads and stores, of host memory and LDS. Each is checked, and completes at once. There is no
// scratch, since no kernel may use any.
#include <cstring>
#include <utility>

#include "allocations.h"
#include "decode.h"

namespace amd {
namespace {

// What one lane moves.
struct Format {
  int bytes;
  bool is_signed = false;
  bool is_half = false;  // it takes half of a register, and a load keeps the other half
  bool is_high = false;

  int words() const { return (bytes + 3) / 4; }
};

// Given what follows "load_" or "store_".
Format format_of(std::string name) {
  static const std::map<std::string, Format> formats = {
      {"byte", {1}},        {"b8", {1}},       {"ubyte", {1}},        {"u8", {1}},
      {"short", {2}},       {"b16", {2}},      {"ushort", {2}},       {"u16", {2}},
      {"sbyte", {1, true}}, {"i8", {1, true}}, {"sshort", {2, true}}, {"i16", {2, true}},
      {"dword", {4}},       {"b32", {4}},      {"dwordx2", {8}},      {"b64", {8}},
      {"dwordx3", {12}},    {"b96", {12}},     {"dwordx4", {16}},     {"b128", {16}},
      {"dwordx8", {32}},    {"b256", {32}},    {"dwordx16", {64}},    {"b512", {64}},
  };
  const bool is_high = remove_prefix(name, "d16_hi_") || remove_suffix(name, "_d16_hi");
  const bool is_half = is_high || remove_prefix(name, "d16_") || remove_suffix(name, "_d16");
  const auto found = formats.find(name);
  if (found == formats.end()) throw Unknown{};
  return {found->second.bytes, found->second.is_signed, is_half, is_high};
}

// A constant size lets the compiler copy without a call.
void copy(void* target, const void* source, int bytes) {
  if (bytes == 4) {
    std::memcpy(target, source, 4);
  } else {
    std::memcpy(target, source, bytes);
  }
}

u32 load_word(const std::byte* source, const Format& format) {
  u32 word = 0;
  copy(&word, source, std::min(format.bytes, 4));
  return format.is_signed ? sign_extended(word, 8 * format.bytes) : word;
}

void load(Wave& wave, int lane, int first, std::byte* source, const Format& format) {
  for (int i = 0; i < format.words(); ++i) {
    u32& target = wave.vectors[first + i][lane];
    const u32 word = load_word(source + 4 * i, format);
    target = format.is_high ? pack(target, word) : format.is_half ? pack(word, target >> 16) : word;
  }
}

void store(Wave& wave, int lane, int first, std::byte* target, const Format& format) {
  for (int i = 0; i < format.words(); ++i) {
    const u32 word = wave.vectors[first + i][lane] >> (format.is_high ? 16 : 0);
    copy(target + 4 * i, &word, std::min(format.bytes, 4));
  }
}

std::byte* in_lds(const Wave& wave, u32 address, int bytes) {
  if (u64{address} + bytes > wave.lds.size())
    throw Fault("an access outside LDS: ", bytes, " bytes at ", address, " of ", wave.lds.size());
  return &wave.lds[address];
}

// Neighbouring lanes mostly share an allocation, so `known` holds the last one found.
std::byte* in_host(u64 address, int bytes, Allocation& known) {
  if (!known.holds(address, bytes)) known = allocation_before(address);
  if (!known.holds(address, bytes)) {
    throw Fault("an access outside every tensor: ", bytes, " bytes at ", address - known.begin,
                " from the start of an allocation of ", known.size);
  }
  return reinterpret_cast<std::byte*>(address);
}

Step decode_scalar_load(Instruction& instruction, const Format& format) {
  const auto [target, base, offset] = sources_of<3>(instruction, 0);
  return [=, more = instruction.take_number("offset")](Wave& wave) {
    const i64 added = offset.is_register() ? wave.read_scalar<u32>(offset) : offset.integer;
    const u64 address = (wave.read_scalar<u64>(base) + added + more) & -std::min(format.bytes, 4);
    // The compiler reads whole words, so the last may end past a tensor's last element.
    Allocation known;
    const std::byte* source = in_host(address, std::max(format.bytes - 3, 1), known);
    for (int i = 0; i < format.words(); ++i)
      wave.scalars[target.index + i] = load_word(source + 4 * i, format);
  };
}

// The address is 64 bits for each lane, or a scalar base and 32 bits for each lane.
Step decode_global(Instruction& instruction, const Format& format, bool stores, bool is_flat) {
  if (is_flat) instruction.operands.emplace_back();
  const auto [first, second, base] = sources_of<3>(instruction, 0);
  const Operand address = stores ? first : second, data = stores ? second : first;
  for (auto cache_policy : {"glc", "slc", "dlc", "nt", "sc0", "sc1", "th", "scope"})
    instruction.take(cache_policy);
  return [=, offset = instruction.take_number("offset")](Wave& wave) {
    const Lanes<u64> starts = wave.read<u64>(address);
    const u64 lane_bits = low_bits(base.is_register() ? 32 : 64);
    const u64 added = offset + (base.is_register() ? wave.read_scalar<u64>(base) : 0);
    Allocation known;
    for_each_lane(wave.exec(), [&](int lane) {
      const u64 at = (starts[lane] & lane_bits) + added;
      std::byte* memory = is_flat && at >> 32 == kLdsAperture >> 32
                              ? in_lds(wave, at, format.bytes)
                              : in_host(at, format.bytes, known);
      (stores ? store : load)(wave, lane, data.index, memory, format);
    });
  };
}

// One access for each lane, or two whose offsets count in elements or in 64s of them.
Step decode_lds(Instruction& instruction, std::string name, bool stores) {
  const bool is_strided = remove_prefix(name, "2st64") || remove_prefix(name, "_2addr_stride64");
  const bool is_double = is_strided || remove_prefix(name, "2") || remove_prefix(name, "_2addr");
  remove_prefix(name, "_");
  const Format format = format_of(name);
  const std::vector<Operand>& operands = instruction.operands;
  const int unit = format.bytes * (is_strided ? 64 : 1);
  const int offsets[] = {
      is_double ? instruction.take_number("offset0") * unit : instruction.take_number("offset"),
      instruction.take_number("offset1") * unit};
  const int registers[] = {operands.at(stores ? 1 : 0).index,
                           stores ? operands.back().index : operands[0].index + format.words()};
  return [=, address = operands.at(stores ? 0 : 1).index](Wave& wave) {
    for_each_lane(wave.exec(), [&](int lane) {
      const u32 start = wave.vectors[address][lane];
      for (int i = 0; i <= is_double; ++i) {
        std::byte* memory = in_lds(wave, start + offsets[i], format.bytes);
        (stores ? store : load)(wave, lane, registers[i], memory, format);
      }
    });
  };
}

// The one atomic: __syncthreads_or uses it.
Step decode_lds_or(Instruction& instruction) {
  const auto [address, data] = sources_of<2>(instruction, 0);
  return [=, offset = instruction.take_number("offset")](Wave& wave) {
    for_each_lane(wave.exec(), [&](int lane) {
      std::byte* memory = in_lds(wave, wave.vectors[address.index][lane] + offset, 4);
      const u32 word = load_word(memory, {4}) | wave.vectors[data.index][lane];
      copy(memory, &word, 4);
    });
  };
}

}  // namespace

Step decode_memory(Instruction& instruction) {
  std::string name = instruction.name;
  if (name == "ds_or_b32") return decode_lds_or(instruction);
  if (remove_prefix(name, "s_load_")) return decode_scalar_load(instruction, format_of(name));
  if (remove_prefix(name, "ds_read") || remove_prefix(name, "ds_load"))
    return decode_lds(instruction, name, false);
  if (remove_prefix(name, "ds_write") || remove_prefix(name, "ds_store"))
    return decode_lds(instruction, name, true);
  const bool is_flat = remove_prefix(name, "flat_");
  if (!is_flat && !remove_prefix(name, "global_")) throw Unknown{};
  const bool stores = remove_prefix(name, "store_");
  if (!stores && !remove_prefix(name, "load_")) throw Unknown{};
  return decode_global(instruction, format_of(name), stores, is_flat);
}

}  // namespace amd
