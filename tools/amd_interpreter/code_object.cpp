#include "code_object.h"

#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

#include "card.h"
#include "fault.h"

namespace amd {
namespace {

using Kernels = std::map<std::string, KernelCode>;

template <typename T>
T take(const char*& bytes) {
  T value;
  std::memcpy(&value, std::exchange(bytes, bytes + sizeof(T)), sizeof(T));
  return value;
}

// The format is that of clang-offload-bundler.
std::string_view code_for_card(const char* bundle) {
  constexpr std::string_view kMagic = "__CLANG_OFFLOAD_BUNDLE__";
  if (std::string_view(bundle, kMagic.size()) != kMagic) throw Fault("the code is compressed");
  const char* at = bundle + kMagic.size();
  for (auto entries = take<uint64_t>(at); entries > 0; --entries) {
    const auto offset = take<uint64_t>(at), size = take<uint64_t>(at), length = take<uint64_t>(at);
    const std::string_view target(std::exchange(at, at + length), length);
    if (target.ends_with(card().arch)) return {bundle + offset, size};
  }
  throw Fault("the library has no code for ", card().arch);
}

std::istringstream output_of(const std::string& tool, std::string_view code) {
  const int file = memfd_create("code object", 0);
  const std::string command = "\"$AMD_LLVM\"/" + tool + " /dev/fd/" + std::to_string(file);
  FILE* pipe = write(file, code.data(), code.size()) == std::ssize(code)
                   ? popen(command.c_str(), "r")
                   : nullptr;
  std::string output;
  char block[1 << 14];
  while (const size_t count = pipe ? std::fread(block, 1, sizeof(block), pipe) : 0)
    output.append(block, count);
  close(file);
  if (!pipe || pclose(pipe) != 0) throw Fault("cannot run ", command);
  return std::istringstream(std::move(output));
}

// The notes are YAML with sorted keys, so that a kernel's ends with .wavefront_size or later, and
// an argument's with .value_kind.
Kernels read_notes(std::string_view code) {
  Kernels kernels;
  KernelCode kernel;
  Argument argument;
  std::string symbol;
  std::istringstream notes = output_of("llvm-readelf --notes", code);
  for (std::string key; notes >> key;) {
    if (key == ".offset:") notes >> argument.offset;
    if (key == ".size:") notes >> argument.size;
    if (key == ".value_kind:" && notes >> argument.kind) kernel.arguments.push_back(argument);
    if (key == ".sgpr_count:") notes >> kernel.scalar_registers;
    if (key == ".max_flat_workgroup_size:") notes >> kernel.most_threads;
    if (key == ".name:") notes >> symbol;
    if (key == ".wavefront_size:") kernels[symbol] = std::exchange(kernel, {});
  }
  return kernels;
}

// Returns where each kernel's instructions end, before the padding.
std::map<std::string, uint64_t> read_symbols(std::string_view code, Kernels& kernels) {
  std::map<std::string, uint64_t> ends;
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(code.data());
  const std::span sections(reinterpret_cast<const Elf64_Shdr*>(&code[header.e_shoff]),
                           header.e_shnum);
  for (const Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(&code[table.sh_offset]);
    for (const Elf64_Sym& symbol : std::span(symbols, table.sh_size / sizeof(Elf64_Sym))) {
      const std::string name = &code[sections[table.sh_link].sh_offset + symbol.st_name];
      if (kernels.contains(name)) ends[name] = symbol.st_value + symbol.st_size;
      if (!name.ends_with(".kd")) continue;
      const Elf64_Shdr& section = sections[symbol.st_shndx];
      const char* bytes = &code[symbol.st_value - section.sh_addr + section.sh_offset];
      kernels.at(name.substr(0, name.size() - 3)).descriptor = take<Descriptor>(bytes);
    }
  }
  return ends;
}

}  // namespace

Kernels read_kernels(const char* fat_binary) {
  const std::string_view code = code_for_card(fat_binary);
  Kernels kernels = read_notes(code);
  const auto ends = read_symbols(code, kernels);
  std::istringstream listing = output_of("llvm-objdump --disassemble", code);
  std::string name;
  for (std::string line; std::getline(listing, line);) {
    if (line.ends_with(">:")) {
      const size_t begin = line.find('<') + 1;
      name = line.substr(begin, line.size() - 2 - begin);
    } else if (const size_t comment = line.find("//");
               comment != line.npos && ends.contains(name)) {
      if (std::strtoull(&line[comment + 2], nullptr, 16) < ends.at(name))
        kernels.at(name).listing += line + '\n';
    }
  }
  return kernels;
}

}  // namespace amd
