// The types that instructions work on, by their names in the ISA, and arithmetic that C++ lacks.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <tuple>
#include <type_traits>

namespace amd {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f16 = _Float16;
using f32 = float;

// The unsigned integer of T's size. A bool is one bit of a lane mask, or SCC.
template <typename T>
using Bits = std::tuple_element_t<std::countr_zero(sizeof(T)), std::tuple<uint8_t, u16, u32, u64>>;

template <typename T>
constexpr Bits<T> bits_of(T value) {
  return std::bit_cast<Bits<T>>(value);
}

// A result, and the carry or other flag that comes with it.
template <typename T>
struct Flagged {
  T value;
  bool flag;
};

template <typename T>
constexpr bool kIsFlagged = requires { &T::flag; };

// A 32-bit sum with its carry, or a difference with its borrow.
inline Flagged<u32> carrying(u64 value) { return {static_cast<u32>(value), value >> 32 != 0}; }

constexpr u64 low_bits(int count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

constexpr i64 sign_extended(u64 value, int bits) {
  return static_cast<i64>(value << (64 - bits)) >> (64 - bits);
}

// Sign-extended where T is signed.
template <typename T>
constexpr T bit_field(T value, int offset, int width) {
  if (width == 0) return 0;
  if (std::is_signed_v<T>) return sign_extended(value >> offset, std::min(width, 64));
  return (value >> offset) & low_bits(width);
}

// It gives -1 where no bit is set.
template <typename T>
i32 trailing_zeros(T value) {
  return value ? std::countr_zero(value) : -1;
}

inline u32 pack(u16 low, u16 high) { return low | u32{high} << 16; }

// Truncates and saturates. NaN gives 0.
inline u32 to_unsigned(f32 value) {
  return value != value ? 0 : std::clamp<double>(value, 0, UINT32_MAX);
}

inline u16 to_bfloat16(f32 value) {
  const u32 bits = bits_of(value);
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The transcendental unit has no subnormals.
inline f32 flushed(f32 value) {
  return std::abs(value) < std::numeric_limits<f32>::min() ? std::copysign(0.0f, value) : value;
}

}  // namespace amd
