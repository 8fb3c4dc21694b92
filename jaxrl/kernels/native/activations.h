// The activations and their derivatives, as jax.nn defines them by default.
#pragma once

#include "routines.h"
#include "simd.h"

namespace jaxrl {
namespace {

constexpr float kLeak = 0.01f;

// A minimax rational function on [-9, 9], beyond which tanh rounds to 1. The relative error is below 4e-7.
JAXRL_INLINE Vector Tanh(Vector x) {
  x = AtMost(AtLeast(x, Splat(-9)), Splat(9));
  const Vector s = x * x;
  const Vector p = 1 + s * (1.338398048e-1f + s * (3.498996324e-3f + s * (2.066126670e-5f + s * 1.341982777e-8f)));
  const Vector q = 1 + s * (4.671730196e-1f + s * (2.589020731e-2f + s * (3.291038780e-4f + s * 7.804731743e-7f)));
  return AtMost(AtLeast(x * p / q, Splat(-1)), Splat(1));
}

JAXRL_INLINE Vector Elu(Vector x) {
  const Vector t = Tanh(0.5f * x);
  return x > 0 ? x : 2 * t / (1 - t);  // exp(x) - 1, with no cancellation near 0.
}

template <typename Function>
JAXRL_INLINE void Map(float* values, long size, Function function) {
  long done = 0;
  // Several vectors at once, since each is a long chain of dependent operations.
  for (; done + 4 * kLanes <= size; done += 4 * kLanes) {
    JAXRL_UNROLL for (long i = 0; i < 4; ++i)
        Store(values + done + i * kLanes, function(Load(values + done + i * kLanes)));
  }
  ForVectors(
      done, size, [&](long i, long count) __attribute__((always_inline)) {
        Store(values + i, function(Load(values + i, count)), count);
      });
}

// x (1 + tanh(x (a + b x^2))) / 2, which is the form of both GELU and SiLU.
void Gate(float* values, float* slopes, long size, float a, float b) {
  ForVectors(
      0, size, [&](long i, long count) __attribute__((always_inline)) {
        const Vector x = Load(values + i, count), bend = b != 0 ? b * x * x : Vector{};  // Not 0 times infinity.
        const Vector t = Tanh(x * (a + bend)), gate = 0.5f + 0.5f * t;
        Store(values + i, x * gate, count);
        if (slopes) Store(slopes + i, gate + x * (gate * (1 - t)) * (a + 3 * bend), count);
      });
}

void Activate(Activation activation, float* values, float* slopes, long size) {
  switch (activation) {
    case Activation::kElu:
      return Map(values, size, [](Vector x) { return Elu(x); });
    case Activation::kGelu:
      return Gate(values, slopes, size, 0.7978845608f, 0.7978845608f * 0.044715f);
    case Activation::kLeakyRelu:
      return Map(values, size, [](Vector x) { return AtLeast(x, kLeak * x); });
    case Activation::kRelu:
      return Map(values, size, [](Vector x) { return AtLeast(x, Vector{}); });
    case Activation::kSilu:
      return Gate(values, slopes, size, 0.5f, 0.0f);
    default:
      return Map(values, size, [](Vector x) { return Tanh(x); });
  }
}

// From the cotangents of an activation's outputs to those of its inputs. `kept` are its slopes, or else its outputs.
void PullBack(Activation activation, const float* cotangents, const float* kept, float* results, long size) {
  const auto map = [&](auto function) __attribute__((always_inline)) {
    ForVectors(
        0, size, [&](long i, long count) __attribute__((always_inline)) {
          Store(results + i, function(Load(cotangents + i, count), Load(kept + i, count)), count);
        });
  };
  switch (activation) {
    case Activation::kElu:
      return map([](Vector g, Vector y) { return y > 0 ? g : g * (y + 1); });
    case Activation::kLeakyRelu:
      return map([](Vector g, Vector y) { return y >= 0 ? g : kLeak * g; });
    case Activation::kRelu:
      return map([](Vector g, Vector y) { return y > 0 ? g : Vector{}; });
    case Activation::kTanh:
      return map([](Vector g, Vector y) { return g * (1 - y * y); });
    default:
      return map([](Vector g, Vector slope) { return g * slope; });
  }
}

}  // namespace
}  // namespace jaxrl
