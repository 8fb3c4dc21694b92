// What may lie between a layer's product and its activation: dropout, and then LayerNorm as flax defines it by default.
#pragma once

#include "routines.h"
#include "simd.h"

namespace jaxrl {
namespace {

constexpr float kEpsilon = 1e-6f;

// Both ways. A value that is dropped gives 0, even if it is NaN.
void Drop(const float* mask, float* values, long size) {
  ForVectors(
      0, size, [&](long i, long count) __attribute__((always_inline)) {
        const Vector factor = Load(mask + i, count);
        Store(values + i, factor != 0 ? factor * Load(values + i, count) : Vector{}, count);
      });
}

// Two means over each row of a tile. `add(first, second, row, column, count)` adds one vector's terms to their sums.
template <typename Add>
JAXRL_INLINE void RowMeans(long rows, long width, float* firsts, float* seconds, Add add) {
  static_assert(kTileRows % 4 == 0);
  for (long row = 0; row < rows; row += 4) {
    Quad folded[2][4] = {};
    JAXRL_UNROLL for (long i = 0; i < 4; ++i) {
      if (row + i == rows) break;
      Vector first{}, second{};
      ForVectors(
          0, width, [&](long j, long count) __attribute__((always_inline)) { add(first, second, row + i, j, count); });
      folded[0][i] = Fold(first), folded[1][i] = Fold(second);
    }
    Store(firsts + row, Totals(folded[0]) / static_cast<float>(width));
    Store(seconds + row, Totals(folded[1]) / static_cast<float>(width));
  }
}

// In place, on a tile that begins at `row`.
void Normalize(const LayerNorm norm, long row, long rows, long width, float* tile) {
  float means[kTileRows], squares[kTileRows];
  RowMeans(
      rows, width, means,
      squares, [=](Vector & first, Vector & second, long i, long j, long count) __attribute__((always_inline)) {
        const Vector x = Load(tile + i * width + j, count);
        first += x, second += x * x;
      });
  float* inverse_stds = norm.inverse_stds ? norm.inverse_stds + row : squares;
  ForVectors(
      0, rows, [&](long i, long count) __attribute__((always_inline)) {
        const Vector mean = Load(means + i, count), variance = Load(squares + i, count) - mean * mean;
        Store(inverse_stds + i, 1 / Sqrt(AtLeast(variance, Vector{}) + kEpsilon), count);
      });
  for (long i = 0; i < rows; ++i, tile += width) {
    const float mean = means[i], inverse_std = inverse_stds[i];
    ForVectors(
        0, width, [&](long j, long count) __attribute__((always_inline)) {
          const Vector x = (Load(tile + j, count) - mean) * inverse_std;
          if (norm.standardized) Store(norm.standardized + (row + i) * width + j, x, count);
          Store(tile + j, x * Load(norm.scales + j, count) + Load(norm.shifts + j, count), count);
        });
  }
}

// In place, from the cotangents of its outputs to those of its inputs. Adds to `of_scales`, unless that is null.
void PullBack(const LayerNorm norm, long row, long rows, long width, float* tile, float* of_scales) {
  float means[kTileRows], covariances[kTileRows];
  const float* standardized = norm.standardized + row * width;
  RowMeans(
      rows, width, means,
      covariances, [=](Vector & first, Vector & second, long i, long j, long count) __attribute__((always_inline)) {
        const Vector g = Load(tile + i * width + j, count), scale = Load(norm.scales + j, count);
        const Vector product = g * Load(standardized + i * width + j, count);
        first += g * scale, second += product * scale;
        if (of_scales) Store(of_scales + j, Load(of_scales + j, count) + product, count);
      });
  for (long i = 0; i < rows; ++i, tile += width, standardized += width) {
    const float mean = means[i], covariance = covariances[i], inverse_std = norm.inverse_stds[row + i];
    ForVectors(
        0, width, [&](long j, long count) __attribute__((always_inline)) {
          const Vector centered = Load(tile + j, count) * Load(norm.scales + j, count) - mean;
          Store(tile + j, (centered - Load(standardized + j, count) * covariance) * inverse_std, count);
        });
  }
}

}  // namespace
}  // namespace jaxrl
