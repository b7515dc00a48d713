// The card that the runtime stands in for.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace amd {

// EMULATED_GPU is "wave size, compute units, order".
struct Card {
  int wave_size = 64, compute_units = 1;
  int order = 1;  // -1 runs the last block first, and in it the last wave

  Card() {
    if (const char* text = std::getenv("EMULATED_GPU"))
      std::sscanf(text, "%d,%d,%d", &wave_size, &compute_units, &order);
  }
  bool is_cdna() const { return wave_size == 64; }
  long nth(long n, long count) const { return order < 0 ? count - 1 - n : n; }
};

inline const Card card;

}  // namespace amd
