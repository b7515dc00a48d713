// The card that the runtime stands in for, as HIP would describe it.
#pragma once

#include <string_view>

namespace amd {

// What a block of a kernel holds while it runs.
struct Footprint {
  int threads, vector_registers, scalar_registers, lds_bytes;
};

struct Card {
  // On RDNA, HIP's compute unit is a workgroup processor: a pair of what AMD's data sheets count.
  static constexpr int kSimdsPerUnit = 4;

  std::string_view arch;
  int generation;  // 9 is CDNA
  int compute_units;
  int unit_lds_kib, block_lds_kib, lds_granule;
  int simd_registers, register_granule;  // vector registers for each lane
  bool last_first = false;               // the order of blocks, and of the waves in a block

  bool is_cdna() const { return generation == 9; }
  int wave_size() const { return is_cdna() ? 64 : 32; }
  int most_waves_per_simd() const { return is_cdna() ? 8 : 16; }
  int waves_per_block(int threads) const { return (threads + wave_size() - 1) / wave_size(); }
  int blocks_per_unit(const Footprint& block) const;
};

// The one that EMULATED_GPU names: "architecture,compute units,order". 0 units are as many as the
// real card has, and an order of -1 runs the last first.
const Card& card();

}  // namespace amd
