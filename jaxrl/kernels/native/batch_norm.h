// Batch normalisation, as batch_norm.py defines it. Each pass covers a range of rows, and its sums are over those.
#pragma once

#include "activations.h"

namespace jaxrl {
namespace {

// Calls `body(column, count, from, to)` for one vector of columns in a few rows, whose sums can so stay in registers.
// Its places begin at `from`, are a row apart, and end before `to`.
template <typename Body>
JAXRL_INLINE void ForStrips(long width, long begin, long end, Body body) {
  for (long row = begin; row < end; row += kStripRows) {
    ForVectors(
        0, width, [&](long j, long count) __attribute__((always_inline)) {
          body(j, count, row * width + j, Min(row + kStripRows, end) * width);
        });
  }
}

// Of the values less their first row, which keeps the variance from cancelling, and of the squares of that.
void SumMoments(const float* values, long width, long begin, long end, float* sums) {
  __builtin_memset(sums, 0, 8 * width);
  ForStrips(
      width, begin, end, [=](long j, long count, long from, long to) __attribute__((always_inline)) {
        const Vector pivot = Load(values + j, count);
        Vector first{}, second{};
        for (long i = from; i < to; i += width) {
          const Vector x = Load(values + i, count) - pivot;
          first += x, second += x * x;
        }
        Store(sums + j, Load(sums + j, count) + first, count);
        Store(sums + width + j, Load(sums + width + j, count) + second, count);
      });
}

// The outputs of a few rows, and any slopes, go to the start of their arrays.
void NormalizeStrip(const BatchNorm norm, long row, long rows, float* outputs, float* slopes) {
  const float* inputs = norm.inputs + row * norm.width;
  ForStrips(
      norm.width, 0, rows, [=](long j, long count, long from, long to) __attribute__((always_inline)) {
        const Vector mean = Load(norm.means + j, count), shift = Load(norm.shifts + j, count);
        const Vector gain = Load(norm.inverse_stds + j, count) * Load(norm.scales + j, count);
        for (long i = from; i < to; i += norm.width) {
          Store(outputs + i, (Load(inputs + i, count) - mean) * gain + shift, count);
        }
      });
  if (norm.activation != Activation::kCount) Activate(norm.activation, outputs, slopes, rows * norm.width);
}

void NormalizeBatch(const BatchNorm& norm, long begin, long end, float* outputs) {
  for (long row = begin; row < end; row += kStripRows) {
    NormalizeStrip(norm, row, Min(kStripRows, end - row), outputs + row * norm.width, nullptr);
  }
}

// The first backward pass. `of_inputs` gets the cotangents from before the activation, if there is one. The sums are
// the gradients of the shifts and of the scales.
void SumCotangents(const BatchNorm& shared, const float* cotangents, long begin, long end, float* of_inputs,
                   float* sums, float* scratch) {
  const BatchNorm norm = shared;  // A copy, which the stores cannot alias.
  const long width = norm.width;
  __builtin_memset(sums, 0, 8 * width);
  for (long row = begin; row < end; row += kStripRows) {
    const long rows = Min(kStripRows, end - row);
    const float *inputs = norm.inputs + row * width, *g = cotangents + row * width;
    if (norm.activation != Activation::kCount) {
      NormalizeStrip(norm, row, rows, scratch, scratch);  // Any slopes replace the outputs.
      PullBack(norm.activation, g, scratch, of_inputs + row * width, rows * width);
      g = of_inputs + row * width;
    }
    ForStrips(
        width, 0, rows, [=](long j, long count, long from, long to) __attribute__((always_inline)) {
          const Vector mean = Load(norm.means + j, count);
          Vector first{}, second{};
          for (long i = from; i < to; i += width) {
            first += Load(g + i, count), second += Load(g + i, count) * (Load(inputs + i, count) - mean);
          }
          Store(sums + j, Load(sums + j, count) + first, count);
          Store(sums + width + j, Load(sums + width + j, count) + second * Load(norm.inverse_stds + j, count), count);
        });
  }
}

// The second, given the whole batch's sums. They are null if the statistics are not the batch's.
void PullBackBatch(const BatchNorm& shared, const float* cotangents, const float* sums, long begin, long end,
                   float* of_inputs) {
  const BatchNorm norm = shared;
  const float share = 1.0f / norm.rows, *g = norm.activation == Activation::kCount ? cotangents : of_inputs;
  ForStrips(
      norm.width, begin, end, [=](long j, long count, long from, long to) __attribute__((always_inline)) {
        const Vector mean = Load(norm.means + j, count), inverse_std = Load(norm.inverse_stds + j, count);
        const Vector gain = inverse_std * Load(norm.scales + j, count);
        const Vector offset = sums ? share * Load(sums + j, count) : Vector{};
        const Vector slope = sums ? share * inverse_std * Load(sums + norm.width + j, count) : Vector{};
        for (long i = from; i < to; i += norm.width) {
          const Vector shared_part = sums ? offset + slope * (Load(norm.inputs + i, count) - mean) : Vector{};
          Store(of_inputs + i, (Load(g + i, count) - shared_part) * gain, count);
        }
      });
}

}  // namespace
}  // namespace jaxrl
