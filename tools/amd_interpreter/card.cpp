#include "card.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "fault.h"

namespace amd {
namespace {

// clang-format off
constexpr Card kCards[] = {
    //             units  LDS             registers
    {"gfx90a",   9, 104,  64,  64,  512,  512,  8},  // Instinct MI210
    {"gfx942",   9, 304,  64,  64,  512,  512,  8},  // Instinct MI300X
    {"gfx950",   9, 256, 160, 160, 1280,  512,  8},  // Instinct MI355X
    {"gfx1100", 11,  48, 128,  64,  512, 1536, 24},  // Radeon RX 7900 XTX
    {"gfx1151", 11,  20, 128,  64,  512, 1536, 24},  // Radeon 8060S
    {"gfx1201", 12,  32, 128,  64,  512, 1536, 24},  // Radeon RX 9070 XT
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
