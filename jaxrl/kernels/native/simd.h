// Vectors of JAXRL_LANES floats, in the extension that GCC and Clang lower to any instruction set.
//
// All that is compiled for an instruction set has internal linkage and uses no standard templates. Otherwise the linker
// could pick an AVX-512 copy of a function for every caller.
#pragma once

namespace jaxrl {
namespace {

constexpr long kLanes = JAXRL_LANES;
using Vector = float __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

#define JAXRL_INLINE inline __attribute__((always_inline))
#define JAXRL_UNROLL _Pragma("GCC unroll 16")

constexpr long Min(long a, long b) { return a < b ? a : b; }

JAXRL_INLINE Vector Splat(float value) { return value - Vector{}; }

template <typename V = Vector>
JAXRL_INLINE V Load(const float* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof(V));
  return vector;
}

template <typename V>
JAXRL_INLINE void Store(void* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof(V));
}

// The first `count` lanes; a load sets the others to 0. A `memcpy` of them takes longer than a narrow layer's row does.
#if defined(__AVX512F__) && JAXRL_LANES == 16
JAXRL_INLINE Vector LoadPart(const float* from, long count) {
  return __builtin_ia32_loadups512_mask(from, Vector{}, (1 << count) - 1);
}
JAXRL_INLINE void StorePart(float* to, Vector x, long count) {
  __builtin_ia32_storeups512_mask(to, x, (1 << count) - 1);
}
#elif defined(__AVX2__) && JAXRL_LANES == 8
JAXRL_INLINE auto FirstLanes(long count) { return Vector{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<float>(count); }
JAXRL_INLINE Vector LoadPart(const float* from, long count) {
  return __builtin_ia32_maskloadps256(reinterpret_cast<const Vector*>(from), FirstLanes(count));
}
JAXRL_INLINE void StorePart(float* to, Vector x, long count) {
  __builtin_ia32_maskstoreps256(reinterpret_cast<Vector*>(to), FirstLanes(count), x);
}
#else
JAXRL_INLINE Vector LoadPart(const float* from, long count) {
  Vector x{};
  JAXRL_UNROLL for (long i = 0; i < kLanes - 1; ++i) {
    if (i < count) x[i] = from[i];
  }
  return x;
}
JAXRL_INLINE void StorePart(float* to, Vector x, long count) {
  JAXRL_UNROLL for (long i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = x[i];
  }
}
#endif

JAXRL_INLINE Vector Load(const float* from, long count) { return count == kLanes ? Load(from) : LoadPart(from, count); }
JAXRL_INLINE void Store(float* to, Vector x, long count) { count == kLanes ? Store(to, x) : StorePart(to, x, count); }

// Calls `body(offset, count)` for each vector of a range. Only the last may have fewer than kLanes values.
template <typename Body>
JAXRL_INLINE void ForVectors(long begin, long end, Body body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, kLanes);
  if (begin < end) body(begin, end - begin);
}

// A NaN in `x` stays, in both. GCC does not find x86's own instructions for these.
#if (defined(__AVX2__) && JAXRL_LANES == 8) || (defined(__AVX512F__) && JAXRL_LANES == 16)
JAXRL_INLINE Vector AtLeast(Vector x, Vector low) {
  asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(low));
  return x;
}
JAXRL_INLINE Vector AtMost(Vector x, Vector high) {
  asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(high));
  return x;
}
#else
JAXRL_INLINE Vector AtLeast(Vector x, Vector low) { return low > x ? low : x; }
JAXRL_INLINE Vector AtMost(Vector x, Vector high) { return high < x ? high : x; }
#endif

JAXRL_INLINE Vector Sqrt(Vector x) {
  float lanes[kLanes];
  Store(lanes, x);
  _Pragma("omp simd") for (long i = 0; i < kLanes; ++i) lanes[i] = __builtin_sqrtf(lanes[i]);
  return Load(lanes);
}

JAXRL_INLINE Quad Fold(Vector x) {
  const union {
    Vector whole;
    Quad quads[kLanes / 4];
  } parts{x};
  Quad sum = parts.quads[0];
  JAXRL_UNROLL for (long i = 1; i < kLanes / 4; ++i) sum += parts.quads[i];
  return sum;
}

// Four lanes of `a` and `b` joined.
template <int... kLane>
JAXRL_INLINE Quad Pick(Quad a, Quad b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  using Lanes = int __attribute__((vector_size(16)));
  return __builtin_shuffle(a, b, Lanes{kLane...});
#endif
}

JAXRL_INLINE void Transpose(Quad (&rows)[4]) {
  const Quad p = Pick<0, 4, 1, 5>(rows[0], rows[1]), q = Pick<0, 4, 1, 5>(rows[2], rows[3]);
  const Quad r = Pick<2, 6, 3, 7>(rows[0], rows[1]), s = Pick<2, 6, 3, 7>(rows[2], rows[3]);
  rows[0] = Pick<0, 1, 4, 5>(p, q), rows[1] = Pick<2, 3, 6, 7>(p, q);
  rows[2] = Pick<0, 1, 4, 5>(r, s), rows[3] = Pick<2, 3, 6, 7>(r, s);
}

// The sum of each one's lanes.
JAXRL_INLINE Quad Totals(const Quad* four) {
  Quad square[4] = {four[0], four[1], four[2], four[3]};
  Transpose(square);
  return (square[0] + square[1]) + (square[2] + square[3]);
}

}  // namespace
}  // namespace jaxrl
