// Runs a grid: one block at a time, and in it one wave at a time, as far as its next barrier. Waves
// thus drift as far apart as they may, and a missing barrier shows in one order or the other.
#pragma once

#include <cstring>
#include <fstream>

#include "program.h"

namespace amd {

// It has one argument, and its grid and blocks have one axis.
struct Kernel {
  static constexpr int kPoison = 0xff;  // NaN in every float type

  std::string symbol, name;
  int argument_bytes, segment_bytes, lds_bytes, most_threads, vector_registers;
  int pointer_register, block_register;  // for the argument's address and the block's number
  double waves_per_simd;
  Program program;

  // From the file that kernels.py wrote.
  void read(const std::string& folder) {
    std::ifstream file(folder + "/" + symbol);
    if (!std::getline(file, name)) throw Fault(folder, " has no kernel ", symbol);
    file >> argument_bytes >> segment_bytes >> lds_bytes >> most_threads >> vector_registers;
    file >> pointer_register >> block_register >> waves_per_simd;
    program.read(file);
  }

  // Returns the sum of all waves' counts.
  Counts run(u32 blocks, u16 threads, const void* argument) {
    std::byte* segment = new_segment(blocks, threads, argument);
    std::vector<std::byte> lds(lds_bytes);
    std::vector<Wave> waves((threads + card.wave_size - 1) / card.wave_size);
    Counts total;
    for (u32 n = 0; n < blocks; ++n) {
      const u32 block = card.nth(n, blocks);
      std::ranges::fill(lds, std::byte{kPoison});
      for (size_t i = 0; i < waves.size(); ++i) {
        start_wave(waves[i], i * card.wave_size, threads);
        waves[i].write_scalar(Operand::scalar(pointer_register), reinterpret_cast<u64>(segment));
        waves[i].scalars[block_register] = block;
        waves[i].lds = lds;
      }
      try {
        run_block(waves, total);
      } catch (const Fault& fault) {
        throw Fault(fault.what(), "\nin block ", block, " of ", blocks);
      }
    }
    std::free(segment);
    return total;
  }

 private:
  // The argument, and after it the hidden ones that give the sizes of the grid and of a block.
  std::byte* new_segment(u32 blocks, u16 threads, const void* argument) const {
    const struct {
      u32 grid[3];
      u16 block[3];
    } hidden = {{blocks, 1, 1}, {threads, 1, 1}};
    const size_t size = segment_bytes + 64;  // The compiler merges loads, counting on padding.
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, size) != 0) throw std::bad_alloc();
    auto* segment = static_cast<std::byte*>(std::memset(memory, 0, size));
    std::memcpy(segment, argument, argument_bytes);
    std::memcpy(segment + (argument_bytes + 7) / 8 * 8, &hidden, sizeof hidden);
    return segment;
  }

  // The threads from `first` on, with every other register unset.
  void start_wave(Wave& wave, int first, int threads) const {
    std::memset(wave.vectors, kPoison, vector_registers * sizeof(wave.vectors[0]));
    std::memset(wave.scalars, kPoison, sizeof(wave.scalars));
    wave.next = 0;
    wave.counts = {};
    wave.state = Wave::State::kRunning;
    wave.scalars[kNull] = wave.scalars[kScc] = 0;
    wave.set_mask(kExec, low_bits(threads - first));
    for (int lane = 0; lane < card.wave_size; ++lane) wave.vectors[0][lane] = first + lane;
  }

  void run_block(std::vector<Wave>& waves, Counts& total) {
    for (size_t running = waves.size(); running > 0;) {
      for (size_t n = 0; n < waves.size(); ++n) {
        Wave& wave = waves[card.nth(n, waves.size())];
        if (wave.state == Wave::State::kEnded) continue;
        program.run(wave);
        running -= wave.state == Wave::State::kEnded;
      }
    }
    for (const Wave& wave : waves) total += wave.counts;
  }
};

}  // namespace amd
