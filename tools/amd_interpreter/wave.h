// A wave's registers, and how an operand reads and writes them.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "counts.h"
#include "numbers.h"

namespace amd {

constexpr int kMostLanes = 64;

template <typename T>
using Lanes = std::array<T, kMostLanes>;

template <typename Body>
void for_each_lane(u64 mask, Body body) {
  for (; mask; mask &= mask - 1) body(std::countr_zero(mask));
}

constexpr int kLastInlineInteger = 64;

inline u64 wide_constant(const Operand& source, bool is_signed) {
  if (source.kind == Operand::Kind::kAperture) return kLdsAperture;
  if (source.kind == Operand::Kind::kFloat) return bits_of(double{source.real});
  const bool is_literal = source.integer > kLastInlineInteger;  // of 32 bits
  return is_literal && is_signed ? sign_extended(source.integer, 32) : source.integer;
}

inline u32 narrow_constant(const Operand& source, bool is_half) {
  if (source.kind == Operand::Kind::kAperture) return kLdsAperture >> 32;
  if (source.kind != Operand::Kind::kFloat) return source.integer;
  return is_half ? bits_of(static_cast<f16>(source.real)) : bits_of(source.real);
}

// Takes the operand's bits out of each word, and applies its modifiers.
inline void modify(Lanes<u32>& words, const Operand& source, u32 sign) {
  if (source.width < 32) {
    for (u32& word : words) word = bit_field(word, source.shift, source.width);
  }
  if (source.is_half) {
    for (u32& word : words) word = bits_of<f32>(std::bit_cast<f16>(static_cast<u16>(word)));
  }
  if (source.negate) {
    for (u32& word : words) word ^= sign;
  }
}

struct Wave {
  using Kind = Operand::Kind;
  enum class State { kRunning, kAtBarrier, kEnded };

  // Holds one result of an instruction that has two, until the other has read its sources.
  static constexpr int kSpareRegister = 512;

  alignas(64) Lanes<u32> vectors[kSpareRegister + 1];
  u32 scalars[kScc + 1];
  int next;  // instruction
  State state;
  std::span<std::byte> lds;
  Counts counts;

  // A bit for each lane, from one scalar register or two.
  u64 mask(int index) const {
    return card.wave_size == 32 ? scalars[index] : read_scalar<u64>(Operand::scalar(index));
  }
  u64 exec() const { return mask(kExec); }

  void set_mask(int index, u64 mask) {
    if (card.wave_size == 32) write_scalar<u32>(Operand::scalar(index), mask);
    if (card.wave_size == 64) write_scalar<u64>(Operand::scalar(index), mask);
  }

  // An operand that is the same in every lane. A bool is a register that isn't 0.
  template <typename T>
  T read_scalar(const Operand& source) const {
    if constexpr (std::is_same_v<T, bool>) {
      return scalars[source.index] != 0;
    } else if constexpr (sizeof(T) == 8) {
      if (source.kind != Kind::kScalar) return wide_constant(source, std::is_signed_v<T>);
      return source.index == kNull ? 0
                                   : scalars[source.index] | u64{scalars[source.index + 1]} << 32;
    } else {
      return std::bit_cast<T>(static_cast<Bits<T>>(scalar_word(source, sizeof(T) == 2)));
    }
  }

  template <typename T>
  void write_scalar(const Operand& target, T value) {
    if (target.index == kNull) return;
    if constexpr (std::is_same_v<T, bool>) {
      scalars[target.index] = value;
    } else {
      scalars[target.index] = bits_of(value);
      if constexpr (sizeof(T) == 8) scalars[target.index + 1] = bits_of(value) >> 32;
    }
  }

  // Any operand, where bools are a lane mask. Inlined in each instruction, it would slow the build.
  template <typename T>
  [[gnu::noinline]] Lanes<T> read(const Operand& source) const {
    Lanes<T> values;
    if constexpr (std::is_same_v<T, bool>) {
      const u64 bits = source.kind == Kind::kScalar ? mask(source.index) : source.integer;
      for (int lane = 0; lane < kMostLanes; ++lane) values[lane] = bits >> lane & 1;
    } else if constexpr (sizeof(T) == 8) {
      if (source.kind != Kind::kVector) return values.fill(read_scalar<T>(source)), values;
      const Lanes<u32>&low = vectors[source.index], &high = vectors[source.index + 1];
      for (int lane = 0; lane < kMostLanes; ++lane)
        values[lane] = low[lane] | u64{high[lane]} << 32;
    } else {
      Lanes<u32> words;
      if (source.kind == Kind::kVector) {
        words = vectors[source.index];
      } else {
        words.fill(scalar_word(source, sizeof(T) == 2 || source.is_half));
      }
      modify(words, source, u32{1} << (8 * sizeof(T) - 1));
      for (int lane = 0; lane < kMostLanes; ++lane)
        values[lane] = std::bit_cast<T>(static_cast<Bits<T>>(words[lane]));
    }
    return values;
  }

  // Lanes that are off keep their values, and get 0 in a mask.
  template <typename T>
  [[gnu::noinline]] void write(const Operand& target, const Lanes<T>& values) {
    if constexpr (std::is_same_v<T, bool>) {
      u64 bits = 0;
      for (int lane = 0; lane < kMostLanes; ++lane) bits |= u64{values[lane]} << lane;
      set_mask(target.index, bits & exec());
    } else if (target.kind == Kind::kScalar) {
      write_scalar(target, values[0]);
    } else {
      Lanes<u32>& low = vectors[target.index];
      Lanes<u32> words;
      for (int lane = 0; lane < kMostLanes; ++lane) words[lane] = bits_of(values[lane]);
      if (target.width < 32) {
        const u32 field = low_bits(target.width) << target.shift;
        const u32 kept = target.keeps_rest ? ~field : 0;
        for (int lane = 0; lane < kMostLanes; ++lane)
          words[lane] = (words[lane] << target.shift & field) | (low[lane] & kept);
      }
      write_words(low, words);
      if constexpr (sizeof(T) == 8) {
        for (int lane = 0; lane < kMostLanes; ++lane) words[lane] = bits_of(values[lane]) >> 32;
        write_words(vectors[target.index + 1], words);
      }
    }
  }

 private:
  u32 scalar_word(const Operand& source, bool is_half) const {
    return source.kind == Kind::kScalar ? scalars[source.index] : narrow_constant(source, is_half);
  }

  void write_words(Lanes<u32>& target, const Lanes<u32>& words) const {
    if (exec() == low_bits(card.wave_size)) {
      target = words;
    } else {
      for_each_lane(exec(), [&](int lane) { target[lane] = words[lane]; });
    }
  }
};

// An instruction, decoded and ready to run.
using Step = std::function<void(Wave&)>;

}  // namespace amd
