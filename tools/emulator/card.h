// The card that the emulator or the AMD interpreter stands in for.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace emulator {

// EMULATED_GPU is "wave size, SMs, order".
struct Card {
  int wave_size = 32, sm_count = 2;
  int order = 1;  // -1 runs the last block first, and in it the last thread or wave

  Card() {
    if (const char* text = std::getenv("EMULATED_GPU"))
      std::sscanf(text, "%d,%d,%d", &wave_size, &sm_count, &order);
  }
  bool is_cdna() const { return wave_size == 64; }
  long nth(long n, long count) const { return order < 0 ? count - 1 - n : n; }
};

inline const Card card;

}  // namespace emulator
