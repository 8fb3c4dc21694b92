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

// In place, on a tile that begins at `row`. All statistics come first, so that no row waits for its square root.
void Normalize(const LayerNorm norm, long row, long rows, long width, float* tile) {
  float means[kTileRows], own_inverse_stds[kTileRows];
  float* inverse_stds = norm.inverse_stds ? norm.inverse_stds + row : own_inverse_stds;
  for (long i = 0; i < rows; ++i) {
    Vector sums{}, squares{};
    ForVectors(
        0, width, [&](long j, long count) __attribute__((always_inline)) {
          const Vector x = Load(tile + i * width + j, count);
          sums += x, squares += x * x;
        });
    means[i] = Sum(sums) / width;
    const float variance = Sum(squares) / width - means[i] * means[i];
    inverse_stds[i] = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + kEpsilon);
  }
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
  for (long i = 0; i < rows; ++i) {
    Vector sums{}, products{};
    ForVectors(
        0, width, [&](long j, long count) __attribute__((always_inline)) {
          const Vector g = Load(tile + i * width + j, count), scale = Load(norm.scales + j, count);
          const Vector product = g * Load(standardized + i * width + j, count);
          sums += g * scale, products += product * scale;
          if (of_scales) Store(of_scales + j, Load(of_scales + j, count) + product, count);
        });
    means[i] = Sum(sums) / width, covariances[i] = Sum(products) / width;
  }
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
