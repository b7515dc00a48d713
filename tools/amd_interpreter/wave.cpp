#include "wave.h"

namespace amd {
namespace {

using Kind = Operand::Kind;

constexpr int kLastInlineInteger = 64;

u64 wide_constant(const Operand& source, bool is_signed) {
  if (source.kind == Kind::kAperture) return kLdsAperture;
  if (source.kind == Kind::kFloat) return bits_of(double{source.real});
  const bool is_literal = source.integer > kLastInlineInteger;  // of 32 bits
  return is_literal && is_signed ? sign_extended(source.integer, 32) : source.integer;
}

u32 narrow_constant(const Operand& source, bool is_half) {
  if (source.kind == Kind::kAperture) return kLdsAperture >> 32;
  if (source.kind != Kind::kFloat) return source.integer;
  return is_half ? bits_of(static_cast<f16>(source.real)) : bits_of(source.real);
}

u32 scalar_word(const Wave& wave, const Operand& source, bool is_half) {
  return source.kind == Kind::kScalar ? wave.scalars[source.index]
                                      : narrow_constant(source, is_half);
}

// Takes the operand's bits out of each word, and applies its modifiers.
void modify(Lanes<u32>& words, const Operand& source, u32 sign) {
  if (source.width < 32) {
    const int above = 32 - source.shift - source.width, below = 32 - source.width;
    for (u32& word : words) {
      word = source.sign_extend ? static_cast<i32>(word << above) >> below : word << above >> below;
    }
  }
  if (source.is_half) {
    for (u32& word : words) word = bits_of<f32>(std::bit_cast<f16>(static_cast<u16>(word)));
  }
  if (source.absolute || source.negate) {
    for (u32& word : words) word = (word & ~(source.absolute * sign)) ^ source.negate * sign;
  }
}

void write_words(Lanes<u32>& target, const Lanes<u32>& words, const Wave& wave) {
  const u64 exec = wave.exec();
  if (exec == low_bits(wave.size)) {
    target = words;
  } else {
    for_each_lane(exec, [&](int lane) { target[lane] = words[lane]; });
  }
}

}  // namespace

u64 Wave::mask(int index) const {
  return size == 32 ? scalars[index] : read_scalar<u64>(Operand::scalar(index));
}

void Wave::set_mask(int index, u64 mask) {
  if (size == 32) write_scalar<u32>(Operand::scalar(index), mask);
  if (size == 64) write_scalar<u64>(Operand::scalar(index), mask);
}

template <typename T>
T Wave::read_scalar(const Operand& source) const {
  if constexpr (std::is_same_v<T, bool>) {
    return scalars[source.index] != 0;
  } else if constexpr (sizeof(T) == 8) {
    if (source.kind != Kind::kScalar) return wide_constant(source, std::is_signed_v<T>);
    return source.index == kNull ? 0 : scalars[source.index] | u64{scalars[source.index + 1]} << 32;
  } else {
    return std::bit_cast<T>(static_cast<Bits<T>>(scalar_word(*this, source, sizeof(T) == 2)));
  }
}

template <typename T>
void Wave::write_scalar(const Operand& target, T value) {
  if (target.index == kNull) return;
  if constexpr (std::is_same_v<T, bool>) {
    scalars[target.index] = value;
  } else {
    scalars[target.index] = bits_of(value);
    if constexpr (sizeof(T) == 8) scalars[target.index + 1] = bits_of(value) >> 32;
  }
}

template <typename T>
Lanes<T> Wave::read(const Operand& source) const {
  Lanes<T> values;
  if constexpr (std::is_same_v<T, bool>) {
    const u64 bits = source.kind == Kind::kScalar ? mask(source.index) : source.integer;
    for (int lane = 0; lane < kMostLanes; ++lane) values[lane] = bits >> lane & 1;
  } else if constexpr (sizeof(T) == 8) {
    if (source.kind != Kind::kVector) return values.fill(read_scalar<T>(source)), values;
    const Lanes<u32>&low = vectors[source.index], &high = vectors[source.index + 1];
    for (int lane = 0; lane < kMostLanes; ++lane) values[lane] = low[lane] | u64{high[lane]} << 32;
  } else {
    Lanes<u32> words;
    if (source.kind == Kind::kVector) {
      words = vectors[source.index];
    } else {
      words.fill(scalar_word(*this, source, sizeof(T) == 2 || source.is_half));
    }
    modify(words, source, u32{1} << (8 * sizeof(T) - 1));
    for (int lane = 0; lane < kMostLanes; ++lane)
      values[lane] = std::bit_cast<T>(static_cast<Bits<T>>(words[lane]));
  }
  return values;
}

template <typename T>
void Wave::write(const Operand& target, const Lanes<T>& values) {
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
    write_words(low, words, *this);
    if constexpr (sizeof(T) == 8) {
      for (int lane = 0; lane < kMostLanes; ++lane) words[lane] = bits_of(values[lane]) >> 32;
      write_words(vectors[target.index + 1], words, *this);
    }
  }
}

#define INSTANTIATE(T)                                 \
  template T Wave::read_scalar(const Operand&) const;  \
  template void Wave::write_scalar(const Operand&, T); \
  template Lanes<T> Wave::read(const Operand&) const;  \
  template void Wave::write(const Operand&, const Lanes<T>&);
INSTANTIATE(bool)
INSTANTIATE(u16)
INSTANTIATE(i16)
INSTANTIATE(f16)
INSTANTIATE(u32)
INSTANTIATE(i32)
INSTANTIATE(f32)
INSTANTIATE(u64)
INSTANTIATE(i64)

}  // namespace amd
