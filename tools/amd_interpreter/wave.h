// A wave's registers, and how an operand reads and writes them.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "instruction.h"
#include "load_queue.h"
#include "numbers.h"

namespace amd {

constexpr int kMostLanes = 64;

template <typename T>
using Lanes = std::array<T, kMostLanes>;

struct Wave {
  enum class State { kRunning, kAtBarrier, kEnded };

  // Holds one result of an instruction that has two, until the other has read its sources.
  static constexpr int kSpareRegister = 512;

  alignas(64) Lanes<u32> vectors[kSpareRegister + 1];
  u32 scalars[kScc + 1];
  int size;  // 32 or 64 lanes
  int next;  // instruction
  State state;
  std::span<std::byte> lds;
  LoadQueue loads;

  // A bit for each lane, from one scalar register or two.
  u64 mask(int index) const;
  void set_mask(int index, u64 mask);
  u64 exec() const { return mask(kExec); }

  // An operand that is the same in every lane. A bool is a register that isn't 0.
  template <typename T>
  T read_scalar(const Operand& source) const;
  template <typename T>
  void write_scalar(const Operand& target, T value);

  // Any operand. Bools are a lane mask. Lanes that are off keep their values, and get 0 in a mask.
  template <typename T>
  Lanes<T> read(const Operand& source) const;
  template <typename T>
  void write(const Operand& target, const Lanes<T>& values);
};

// An instruction, decoded and ready to run.
using Step = std::function<void(Wave&)>;

template <typename Body>
void for_each_lane(u64 mask, Body body) {
  for (; mask; mask &= mask - 1) body(std::countr_zero(mask));
}

}  // namespace amd
