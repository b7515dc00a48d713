// A wave's registers, and how an operand reads and writes them.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "counts.h"
#include "numbers.h"

namespace amd {

constexpr int kMostLanes = 64;
constexpr int kLastInlineInteger = 64;

template <typename T>
using Lanes = std::array<T, kMostLanes>;

auto lanes_of(auto value_of) {
  Lanes<decltype(value_of(0))> values;
  for (int lane = 0; lane < kMostLanes; ++lane) values[lane] = value_of(lane);
  return values;
}

auto broadcast(auto value) {
  return lanes_of([=](int) { return value; });
}

void for_each_lane(u64 mask, auto body) {
  for (; mask; mask &= mask - 1) body(std::countr_zero(mask));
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

  // An operand that is the same in every lane. A bool is SCC.
  template <typename T>
  T read_scalar(const Operand& source) const {
    const Bits<T> bits = sizeof(T) == 8 ? scalar_pair(source, std::is_signed_v<T>)
                                        : scalar_word(source, sizeof(T) == 2);
    return std::bit_cast<T>(bits);
  }

  template <typename T>
  void write_scalar(const Operand& target, T value) {
    if (target.index == kNull) return;
    scalars[target.index] = bits_of(value);
    if constexpr (sizeof(T) == 8) scalars[target.index + 1] = bits_of(value) >> 32;
  }

  // Any operand, where bools are a lane mask. Inlined in each instruction, it would slow the build.
  template <typename T>
  [[gnu::noinline]] Lanes<T> read(const Operand& source) const {
    if constexpr (std::is_same_v<T, bool>) {
      const u64 bits = source.kind == Kind::kScalar ? mask(source.index) : source.integer;
      return lanes_of([&](int lane) -> T { return bits >> lane & 1; });
    } else if constexpr (sizeof(T) == 8) {
      if (source.kind != Kind::kVector) return broadcast(read_scalar<T>(source));
      const Lanes<u32>&low = vectors[source.index], &high = vectors[source.index + 1];
      return lanes_of([&](int lane) -> T { return low[lane] | u64{high[lane]} << 32; });
    } else {
      Lanes<u32> words = source.kind == Kind::kVector
                             ? vectors[source.index]
                             : broadcast(scalar_word(source, sizeof(T) == 2 || source.is_half));
      // Takes the operand's bits out of each word, and applies its modifiers.
      if (source.width < 32)
        for (u32& word : words) word = bit_field(word, source.shift, source.width);
      if (source.is_half)
        for (u32& word : words) word = bits_of<f32>(std::bit_cast<f16, u16>(word));
      const u32 flip = u32{source.negate} << (8 * sizeof(T) - 1);
      return lanes_of([&](int lane) { return std::bit_cast<T, Bits<T>>(words[lane] ^ flip); });
    }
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
      const u32 field = low_bits(target.width) << target.shift;
      const u32 kept = target.keeps_rest ? ~field : 0;
      Lanes<u32>& low = vectors[target.index];
      write_words(low, [&](int lane) -> u32 {
        return (bits_of(values[lane]) << target.shift & field) | (low[lane] & kept);
      });
      const auto high = [&](int lane) -> u32 { return u64{bits_of(values[lane])} >> 32; };
      if (sizeof(T) == 8) write_words(vectors[target.index + 1], high);
    }
  }

 private:
  u32 scalar_word(const Operand& source, bool is_half) const {
    if (source.kind == Kind::kScalar) return scalars[source.index];
    if (source.kind == Kind::kAperture) return kLdsAperture >> 32;
    if (source.kind != Kind::kFloat) return source.integer;
    return is_half ? bits_of(static_cast<f16>(source.real)) : bits_of(source.real);
  }

  u64 scalar_pair(const Operand& source, bool is_signed) const {
    const int at = source.index;
    if (source.kind == Kind::kScalar)
      return at == kNull ? 0 : scalars[at] | u64{scalars[at + 1]} << 32;
    if (source.kind == Kind::kAperture) return kLdsAperture;
    if (source.kind == Kind::kFloat) return bits_of(double{source.real});
    const bool is_literal = source.integer > kLastInlineInteger;  // of 32 bits
    return is_literal && is_signed ? sign_extended(source.integer, 32) : source.integer;
  }

  void write_words(Lanes<u32>& target, auto word_of) const {
    if (exec() == low_bits(card.wave_size)) {
      target = lanes_of(word_of);
    } else {
      for_each_lane(exec(), [&](int lane) { target[lane] = word_of(lane); });
    }
  }
};

// An instruction, decoded and ready to run.
using Step = std::function<void(Wave&)>;

}  // namespace amd
