#include "kernel.h"

#include <cstdlib>
#include <cstring>
#include <memory>

#include "fault.h"

namespace amd {
namespace {

constexpr int kPoison = 0xff;  // NaN in every float type
// Inputs that a descriptor may ask for. Those for scratch are left unset.
constexpr u32 kScratchBuffer = 1 << 0, kArgumentPointer = 1 << 3, kFlatScratch = 1 << 5;

using Buffer = std::unique_ptr<std::byte, decltype([](void* bytes) { std::free(bytes); })>;

u32 hidden_argument(const std::string& kind, const Launch& launch) {
  if (kind.starts_with("hidden_block_count_")) return launch.grid[kind.back() - 'x'];
  if (kind.starts_with("hidden_group_size_")) return kind.back() == 'x' ? launch.threads : 1;
  return 0;
}

Buffer pack_arguments(const KernelCode& code, const Launch& launch) {
  // The compiler merges loads, counting on the segment's padding.
  const size_t size = code.descriptor.argument_bytes + 64;
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, size) != 0) throw std::bad_alloc();
  Buffer buffer(static_cast<std::byte*>(std::memset(memory, 0, size)));
  void** given = launch.arguments;
  for (const auto& [offset, bytes, kind] : code.arguments) {
    const u64 hidden = hidden_argument(kind, launch);
    std::memcpy(buffer.get() + offset, kind.starts_with("hidden_") ? &hidden : *given++, bytes);
  }
  return buffer;
}

void place_inputs(Wave& wave, const Descriptor& descriptor, const std::byte* arguments,
                  const std::array<u32, 3>& block) {
  wave.write_scalar(Operand::scalar(descriptor.inputs & kScratchBuffer ? 4 : 0),
                    reinterpret_cast<u64>(arguments));
  if (card().generation >= 12) {
    wave.scalars[kTtmp + 9] = block[0];
    wave.scalars[kTtmp + 7] = pack(block[1], block[2]);
    return;
  }
  for (int axis = 0, index = descriptor.user_registers; axis < 3; ++axis) {
    if (descriptor.block_id_axes >> axis & 1) wave.scalars[index++] = block[axis];
  }
}

// The threads from `first` on, with every other register unset.
void start_wave(Wave& wave, const Footprint& block, int first) {
  std::memset(wave.vectors, kPoison, block.vector_registers * sizeof(wave.vectors[0]));
  std::memset(wave.scalars, kPoison, sizeof(wave.scalars));
  wave.size = card().wave_size();
  wave.next = 0;
  wave.loads.reset();
  wave.state = Wave::State::kRunning;
  wave.scalars[kNull] = wave.scalars[kScc] = 0;
  wave.set_mask(kExec, low_bits(block.threads - first));
  for (int lane = 0; lane < wave.size; ++lane) wave.vectors[0][lane] = first + lane;
}

u64 in_order(u64 n, u64 count) { return card().last_first ? count - 1 - n : n; }

void run_block(Program& program, std::span<Wave> waves) {
  for (size_t running = waves.size(); running > 0;) {
    for (size_t n = 0; n < waves.size(); ++n) {
      Wave& wave = waves[in_order(n, waves.size())];
      if (wave.state == Wave::State::kEnded) continue;
      program.run(wave);
      running -= wave.state == Wave::State::kEnded;
    }
  }
}

void check_needs(const Descriptor& descriptor) {
  if (descriptor.inputs & ~(kScratchBuffer | kArgumentPointer | kFlatScratch))
    throw Fault("it asks for its queue or its dispatch packet");
  if (descriptor.is_wave32 != (card().wave_size() == 32)) throw Fault("it has another wave size");
}

}  // namespace

Footprint footprint(const KernelCode& code, int threads, int dynamic_lds_bytes) {
  constexpr int kRegistersInGranule = 8;
  return {threads, kRegistersInGranule * (code.descriptor.vector_granules + 1),
          code.scalar_registers, static_cast<int>(code.descriptor.lds_bytes) + dynamic_lds_bytes};
}

void run_grid(const KernelCode& code, Program& program, const Launch& launch) {
  check_needs(code.descriptor);
  const Footprint block = footprint(code, launch.threads, launch.dynamic_lds_bytes);
  const Buffer arguments = pack_arguments(code, launch);
  std::vector<std::byte> lds(block.lds_bytes);
  const int wave_count = card().waves_per_block(block.threads);
  const auto waves = std::make_unique_for_overwrite<Wave[]>(wave_count);
  const auto [width, height, depth] = launch.grid;
  const u64 blocks = u64{width} * height * depth;
  for (u64 n = 0; n < blocks; ++n) {
    const u64 index = in_order(n, blocks);
    const std::array<u32, 3> id = {u32(index % width), u32(index / width % height),
                                   u32(index / width / height)};
    std::ranges::fill(lds, std::byte{kPoison});
    for (int i = 0; i < wave_count; ++i) {
      start_wave(waves[i], block, i * card().wave_size());
      place_inputs(waves[i], code.descriptor, arguments.get(), id);
      waves[i].lds = lds;
    }
    try {
      run_block(program, {waves.get(), static_cast<size_t>(wave_count)});
    } catch (const Fault& fault) {
      throw Fault(fault.what(), "\nin block ", index, " of ", blocks);
    }
  }
}

}  // namespace amd
