#include "card.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "fault.h"

namespace amd {
namespace {

// clang-format off
constexpr Card kCards[] = {
    //                                    units      memory     L2    LDS             registers
    {"gfx90a",  "Instinct MI210",    9,  104, 1700, 1600, 4096, 8192,  64,  64,  512,  512,  8},
    {"gfx942",  "Instinct MI300X",   9,  304, 2100, 1300, 8192, 4096,  64,  64,  512,  512,  8},
    {"gfx950",  "Instinct MI355X",   9,  256, 2400, 2000, 8192, 4096, 160, 160, 1280,  512,  8},
    {"gfx1100", "Radeon RX 7900 XTX", 11, 48, 2500, 1250,  384, 6144, 128,  64,  512, 1536, 24},
    {"gfx1151", "Radeon 8060S",       11, 20, 2900, 1000,  256, 2048, 128,  64,  512, 1536, 24},
    {"gfx1201", "Radeon RX 9070 XT",  12, 32, 2970, 1258,  256, 8192, 128,  64,  512, 1536, 24},
};
// clang-format on

int round_up(int value, int granule) { return (value + granule - 1) / granule * granule; }

Card chosen_card() {
  const char* text = std::getenv("EMULATED_GPU");
  char arch[16] = "";
  int units = 0, order = 1;
  if (text) std::sscanf(text, "%15[^,],%d,%d", arch, &units, &order);
  for (Card card : kCards) {
    if (card.arch != arch) continue;
    if (units > 0) card.compute_units = units;
    card.last_first = order < 0;
    return card;
  }
  throw Fault("EMULATED_GPU names no card that the interpreter knows: ", arch);
}

}  // namespace

int Card::blocks_per_unit(const Footprint& block) const {
  constexpr int kCdnaScalarRegisters = 800;  // RDNA gives every wave a full set
  int waves = std::min(most_waves_per_simd(),
                       simd_registers / round_up(block.vector_registers, register_granule));
  if (is_cdna()) waves = std::min(waves, kCdnaScalarRegisters / block.scalar_registers);
  const int blocks = waves * kSimdsPerUnit / waves_per_block(block.threads);
  if (block.lds_bytes == 0) return blocks;
  return std::min(blocks, unit_lds_kib * 1024 / round_up(block.lds_bytes, lds_granule));
}

const Card& card() {
  static const Card chosen = chosen_card();
  return chosen;
}

}  // namespace amd
