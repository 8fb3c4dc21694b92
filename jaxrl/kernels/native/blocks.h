// One block of a large product, of up to kBlockSide rows and columns. `scratch` has room for two such blocks.
#pragma once

#include "matmul.h"
#include "routines.h"

namespace jaxrl {
namespace {

// The left factor is copied a part at a time, since its own rows would compete for few sets of the cache.
constexpr long kCopyStride = kBlockSide + 16;
static_assert(kDepth <= kBlockSide);

constexpr int kSparseVectors = 8;
constexpr long kSparseWidth = kSparseVectors * kLanes, kSparseDepth = 64;  // A panel stays in the first cache.

// Whether it pays to skip the left factor's zeros, as a ReLU leaves them. Either way gives the same numbers.
bool IsSparse(const Product p) {
  if (kLanes < 8 || p.rows < 64 || p.columns % kSparseWidth || p.depth % kSparseDepth) return false;
  long zeros = 0;
  for (long i = 0; i < 256; ++i) zeros += p.a(i % p.rows, i * 37 % p.depth) == 0;
  return zeros > 100;
}

// For each row, a bit for each of its terms that is not 0. The terms are transposed.
void FindTerms(const float* terms, long rows, uint64_t* masks) {
  using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
  ForVectors(
      0, rows, [&](long i, long count) __attribute__((always_inline)) {
        Bits low{}, high{};
        for (long k = 0; k < 32; ++k) {
          low |= (Bits)(Load(terms + k * kCopyStride + i, count) != 0) & (1u << k);
          high |= (Bits)(Load(terms + (k + 32) * kCopyStride + i, count) != 0) & (1u << k);
        }
        for (long lane = 0; lane < count; ++lane) masks[i + lane] = low[lane] | uint64_t{high[lane]} << 32;
      });
}

bool IsFinite(const float* panel) {
  Vector zeros[4] = {};
  for (long i = 0; i < kSparseDepth * kSparseWidth; i += 4 * kLanes) {
    JAXRL_UNROLL for (int j = 0; j < 4; ++j) zeros[j] += 0 * Load(panel + i + j * kLanes);
  }
  const Quad total = Fold(zeros[0] + zeros[1] + zeros[2] + zeros[3]);
  return total[0] + total[1] + total[2] + total[3] == 0;
}

// With `transposes`, C gets the transpose of the result.
void MultiplySparse(const Product p, bool transposes, float* scratch) {
  float *terms = scratch, *results = scratch + kSparseDepth * kCopyStride;
  alignas(64) float panel[kSparseDepth * kSparseWidth];
  uint64_t masks[kBlockSide];
  for (long k = 0; k < p.depth; k += kSparseDepth) {
    Pack(p.a.From(0, k).Transposed(), kSparseDepth, p.rows, terms, kCopyStride);
    FindTerms(terms, p.rows, masks);
    for (long j = 0; j < p.columns; j += kSparseWidth) {
      Pack(p.b.From(k, j), kSparseDepth, kSparseWidth, panel, kSparseWidth);
      const uint64_t unskipped = IsFinite(panel) ? 0 : ~uint64_t{0};  // 0 times infinity is NaN.
      for (long i = 0; i < p.rows; ++i) {
        float* c = results + j * p.rows + i * kSparseWidth;
        const float* start = k ? c : p.start.data ? p.start.From(i, j).data : nullptr;
        Vector sums[kSparseVectors];
        JAXRL_UNROLL for (int v = 0; v < kSparseVectors; ++v) sums[v] = start ? Load(start + v * kLanes) : Vector{};
        for (uint64_t left = masks[i] | unskipped; left; left &= left - 1) {
          const long term = __builtin_ctzll(left);
          const Vector factor = Splat(terms[term * kCopyStride + i]);
          const float* b = panel + term * kSparseWidth;
          asm("" : "+r"(b));  // Keeps the compiler from indexed addresses, which are slower.
          JAXRL_UNROLL for (int v = 0; v < kSparseVectors; ++v) sums[v] += factor * Load(b + v * kLanes);
        }
        JAXRL_UNROLL for (int v = 0; v < kSparseVectors; ++v) Store(c + v * kLanes, sums[v]);
      }
    }
  }
  for (long j = 0; j < p.columns; j += kSparseWidth) {
    const Matrix done{results + j * p.rows, kSparseWidth, 1};
    if (!transposes) Pack(done, p.rows, kSparseWidth, p.c + j, p.c_stride);
    for (long i = 0; transposes && i < p.rows; i += 32) {  // By way of the panel, so that C gets whole cache lines.
      const long count = Min(32, p.rows - i);
      Pack(done.From(i, 0).Transposed(), kSparseWidth, count, panel, 32);
      Pack({panel, 32, 1}, kSparseWidth, count, p.c + j * p.c_stride + i, p.c_stride);
    }
  }
}

void MultiplyBlock(const Product whole, Block block, float* scratch) {
  Product p = whole.From(block.row, block.column);
  p.rows = block.rows, p.columns = block.columns;
  if (IsSparse(p)) return MultiplySparse(p, false, scratch);
  const Product flipped{p.columns, p.rows, p.depth, p.b.Transposed(), p.a.Transposed(), {}, p.c, p.c_stride};
  if (!p.start.data && IsSparse(flipped)) return MultiplySparse(flipped, true, scratch);
  for (long k = 0; k < p.depth; k += kDepth) {
    const long depth = Min(kDepth, p.depth - k);
    Pack(p.a.From(0, k), p.rows, depth, scratch, kCopyStride);
    const Matrix start = k ? Matrix{p.c, p.c_stride, 1} : p.start;
    Multiply({p.rows, p.columns, depth, {scratch, kCopyStride, 1}, p.b.From(k, 0), start, p.c, p.c_stride});
  }
}

}  // namespace
}  // namespace jaxrl
