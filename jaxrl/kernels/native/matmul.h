// Matrix products for operands that fit in the cache. A row's result does not depend on the rows beside it.
#pragma once

#include "simd.h"

namespace jaxrl {
namespace {

// A block of kBlockRows x kBlockVectors sums, and one row of B, fill the vector registers.
#if defined(__aarch64__) || JAXRL_LANES == 16
constexpr int kBlockVectors = 4;
#else
constexpr int kBlockVectors = 2;
#endif
constexpr int kBlockRows = 6;
constexpr long kPanelWidth = kBlockVectors * kLanes;
constexpr long kDepth = 256;  // The terms that one pass adds up.
constexpr long kNarrow = 4;   // Up to this many columns would leave most lanes empty.

struct Matrix {
  const float* data;
  long row_stride, column_stride;

  float operator()(long row, long column) const { return data[row * row_stride + column * column_stride]; }
  Matrix From(long row, long column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix Transposed() const { return {data, column_stride, row_stride}; }
};

// C = start + A B, where A is [rows, depth]. A bias is a `start` with a row stride of 0; without data it is zero.
struct Product {
  long rows, columns, depth;
  Matrix a, b, start;
  float* c;
  long c_stride;

  Product From(long row, long column) const {
    const Matrix shifted = start.data ? start.From(row, column) : start;
    return {
        rows - row, columns - column, depth, a.From(row, 0), b.From(0, column), shifted, c + row * c_stride + column,
        c_stride};
  }
};

// Copies a matrix, one of whose strides is 1, into rows that are `stride` apart.
JAXRL_INLINE void Pack(Matrix from, long rows, long columns, float* to, long stride) {
  if (from.column_stride == 1) {
    for (long i = 0; i < rows; ++i) {
      ForVectors(
          0, columns, [&](long j, long count) __attribute__((always_inline)) {
            Store(to + i * stride + j, Load(from.From(i, j).data, count), count);
          });
    }
    return;
  }
  const long whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (long j = 0; j < whole_columns; j += 4) {
    for (long i = 0; i < whole_rows; i += 4) {
      Quad square[4];
      JAXRL_UNROLL for (int k = 0; k < 4; ++k) square[k] = Load<Quad>(from.data + i + (j + k) * from.column_stride);
      Transpose(square);
      JAXRL_UNROLL for (int k = 0; k < 4; ++k) Store(to + (i + k) * stride + j, square[k]);
    }
  }
  if (whole_rows == rows && whole_columns == columns) return;
  for (long j = 0; j < columns; ++j) {
    for (long i = j < whole_columns ? whole_rows : 0; i < rows; ++i) to[i * stride + j] = from(i, j);
  }
}

// Goes down the rows from `row` to `end` in blocks, and returns the first that is left. B's rows must be whole vectors.
template <int kRows, int kVectors, bool kPartial>
JAXRL_INLINE long Blocks(const Product p, long row, long end) {
  const long count = kPartial ? p.columns : kLanes;
  for (; row + kRows <= end; row += kRows) {
    Vector sums[kRows][kVectors];
    JAXRL_UNROLL for (int i = 0; i < kRows; ++i) {
      JAXRL_UNROLL for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = p.start.data ? Load(p.start.data + (row + i) * p.start.row_stride + j * kLanes, count) : Vector{};
      }
    }
    const Matrix a = p.a.From(row, 0);
    for (long k = 0; k < p.depth; ++k) {
      Vector b[kVectors];
      JAXRL_UNROLL for (int j = 0; j < kVectors; ++j) b[j] = Load(p.b.data + k * p.b.row_stride + j * kLanes);
      JAXRL_UNROLL for (int i = 0; i < kRows; ++i) {
        const Vector factor = Splat(a(i, k));
        JAXRL_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * b[j];
      }
    }
    JAXRL_UNROLL for (int i = 0; i < kRows; ++i) {
      JAXRL_UNROLL for (int j = 0; j < kVectors; ++j)
          Store(p.c + (row + i) * p.c_stride + j * kLanes, sums[i][j], count);
    }
  }
  return row;
}

// The first kVectors vectors of columns.
template <int kVectors, bool kPartial = false>
__attribute__((noinline)) void Panel(Product p) {
  constexpr long kWidth = kVectors * kLanes;
  alignas(64) float packed[kDepth * kWidth];
  // Rows that lie far apart compete for few sets of the cache.
  const bool is_spread = p.b.row_stride > kPanelWidth && p.depth * p.b.row_stride > 8192 && p.rows > 2 * kBlockRows;
  if (kPartial || is_spread || p.b.column_stride != 1) {
    if (kPartial) __builtin_memset(packed, 0, 4 * p.depth * kWidth);
    Pack(p.b, p.depth, kPartial ? p.columns : kWidth, packed, kWidth);
    p.b = {packed, kWidth, 1};
  }
  // A block of 2 takes as long as one of 4, so 8 rows go as 4 and 4.
  long row = Blocks<kBlockRows, kVectors, kPartial>(p, 0, p.rows % kBlockRows == 2 ? p.rows - 8 : p.rows);
  row = Blocks<4, kVectors, kPartial>(p, row, p.rows);
  row = Blocks<2, kVectors, kPartial>(p, row, p.rows);
  Blocks<1, kVectors, kPartial>(p, row, p.rows);
}

// Dot products, for few columns. A's rows must be contiguous.
void Narrow(const Product p) {
  alignas(64) float columns[kNarrow * kDepth];
  Pack(p.b.Transposed(), p.columns, p.depth, columns, kDepth);
  for (long row = 0; row < p.rows; row += 4) {
    const long count = Min(4, p.rows - row);
    const float* rows[4];
    JAXRL_UNROLL for (int i = 0; i < 4; ++i) rows[i] = p.a.From(row + Min(i, count - 1), 0).data;
    for (long j = 0; j < p.columns; ++j) {
      Vector sums[4] = {};
      ForVectors(
          0, p.depth, [&](long k, long lanes) __attribute__((always_inline)) {
            const Vector b = Load(columns + j * kDepth + k, lanes);
            JAXRL_UNROLL for (int i = 0; i < 4; ++i) sums[i] += Load(rows[i] + k, lanes) * b;
          });
      const Quad folded[4] = {Fold(sums[0]), Fold(sums[1]), Fold(sums[2]), Fold(sums[3])}, totals = Totals(folded);
      for (long i = 0; i < count; ++i) {
        p.c[(row + i) * p.c_stride + j] = totals[i] + (p.start.data ? p.start(row + i, j) : 0.0f);
      }
    }
  }
}

void Multiply(Product p) {
  for (long depth = p.depth;; p.a = p.a.From(0, kDepth), p.b = p.b.From(kDepth, 0)) {
    p.depth = Min(depth, kDepth);
    if (p.columns <= kNarrow && p.a.column_stride == 1) {
      Narrow(p);
    } else {
      long j = 0;
      for (; j + kPanelWidth <= p.columns; j += kPanelWidth) Panel<kBlockVectors>(p.From(0, j));
      if (kBlockVectors > 2 && j + 2 * kLanes <= p.columns) Panel<2>(p.From(0, j)), j += 2 * kLanes;
      if (j + kLanes <= p.columns) Panel<1>(p.From(0, j)), j += kLanes;
      if (j < p.columns) Panel<1, true>(p.From(0, j));
    }
    if ((depth -= kDepth) <= 0) return;
    p.start = {p.c, p.c_stride, 1};
  }
}

}  // namespace
}  // namespace jaxrl
