// Turns a contiguous (channel, column) matrix of kLanes channels into a vector for each column, and
// back, in registers.
#pragma once

#include "vector.h"

namespace causal_conv1d::cpu::CONV_ISA {

constexpr std::make_integer_sequence<int, kLanes> kEachLane;

inline bool is_contiguous_matrix(const View& view, int64_t columns) {
  return view.time_stride == 1 && view.channel_stride == columns;
}

// Calls `body` with `columns` as a constant. False if that many are not transposed in registers.
template <int kCandidate = 2, typename Body>
inline bool with_few_columns(int64_t columns, Body&& body) {
  if constexpr (kCandidate > kMaxTransposedColumns) {
    return false;
  } else {
    if (columns != kCandidate) return with_few_columns<kCandidate + 1>(columns, body);
    body(std::integral_constant<int, kCandidate>());
    return true;
  }
}

// Vector `kIndex` of the transpose of a matrix with `kRows` rows, held in up to four vectors.
template <int kRows, int kColumns, int kIndex, int... kLane>
inline Vector transposed(const Vector* matrix, std::integer_sequence<int, kLane...>) {
  constexpr int kFrom[] = {(kIndex * kLanes + kLane) % kRows * kColumns +
                           (kIndex * kLanes + kLane) / kRows...};
  const Vector low = shuffle<kFrom[kLane] % (2 * kLanes)...>(matrix[0], matrix[1]);
  const Vector high = shuffle<kFrom[kLane] % (2 * kLanes)...>(matrix[2], matrix[3]);
  return shuffle<(kFrom[kLane] < 2 * kLanes ? kLane : kLanes + kLane)...>(low, high);
}

template <int kRows, int kColumns, int... kIndex>
inline void transpose(const Vector* matrix, Vector* result, std::integer_sequence<int, kIndex...>) {
  ((result[kIndex] = transposed<kRows, kColumns, kIndex>(matrix, kEachLane)), ...);
}

// Within each four lanes, alternates between `a` and `b`, from their lane `kFirst`.
template <int kFirst, int... kLane>
inline Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane / 4 * 4 + kFirst + kLane % 4 / 2 + kLane % 2 * kLanes)...>(a, b);
}

// Four columns are the common case. Shuffles within 128 bits do most of the work, as AVX2 is slow
// at shuffles across them.
inline void transpose_four_columns(const Vector* matrix, Vector* columns) {
  const Vector pairs[] = {interleave<0>(matrix[0], matrix[2], kEachLane),
                          interleave<0>(matrix[1], matrix[3], kEachLane),
                          interleave<2>(matrix[0], matrix[2], kEachLane),
                          interleave<2>(matrix[1], matrix[3], kEachLane)};
  for (int column = 0; column < 4; ++column) {
    const Vector a = pairs[column / 2 * 2], b = pairs[column / 2 * 2 + 1];
    const Vector mixed[kMaxTransposedColumns] = {column % 2 ? interleave<2>(a, b, kEachLane)
                                                            : interleave<0>(a, b, kEachLane)};
    columns[column] = transposed<kLanes / 4, 4, 0>(mixed, kEachLane);
  }
}

template <int kColumns, typename T>
inline void widen_columns(const T* elements, Vector* columns) {
  Vector matrix[kMaxTransposedColumns] = {};
  for (int at = 0; at < kColumns; ++at) matrix[at] = widen(elements + at * kLanes);
  if constexpr (kColumns == 4) return transpose_four_columns(matrix, columns);
  transpose<kLanes, kColumns>(matrix, columns, std::make_integer_sequence<int, kColumns>());
}

template <int kColumns, typename T>
inline void narrow_columns(T* elements, const Vector* columns) {
  Vector matrix[kMaxTransposedColumns] = {}, rows[kColumns];
  for (int at = 0; at < kColumns; ++at) matrix[at] = columns[at];
  transpose<kColumns, kLanes>(matrix, rows, std::make_integer_sequence<int, kColumns>());
  for (int at = 0; at < kColumns; ++at) narrow(elements + at * kLanes, rows[at]);
}

}  // namespace causal_conv1d::cpu::CONV_ISA
