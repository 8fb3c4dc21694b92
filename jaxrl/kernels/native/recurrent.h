// GRU and LSTM cells over sequences, as recurrent.py defines them.
#pragma once

#include "activations.h"
#include "matmul.h"

namespace jaxrl {
namespace {

JAXRL_INLINE Vector Sigmoid(Vector x) { return 0.5f + 0.5f * Tanh(0.5f * x); }

// One step of a vector of units. The backward pass computes the gates again, which costs about what storing them would.
struct Gru {
  static constexpr int kStates = 1, kGates = 3;
  Vector reset, update, recurrent, candidate, gap, states[kStates];

  JAXRL_INLINE Gru(const Vector* starts, const Vector* projected, const Vector* products)
      : reset(Sigmoid(projected[0] + products[0])),
        update(Sigmoid(projected[1] + products[1])),
        recurrent(products[2]),
        candidate(Tanh(projected[2] + reset * recurrent)),
        gap(starts[0] - candidate),
        states{candidate + update * gap} {}

  // Turns the cotangents of the states into those of the starts, but for what passes through the products.
  JAXRL_INLINE void PullBack(Vector* of_states, Vector* of_projected, Vector* of_products) const {
    const Vector g = of_states[0];
    of_projected[2] = g * (1 - update) * (1 - candidate * candidate);
    of_products[2] = of_projected[2] * reset;
    of_products[1] = of_projected[1] = g * gap * (update * (1 - update));
    of_products[0] = of_projected[0] = of_products[2] * recurrent * (1 - reset);
    of_states[0] = g * update;
  }
};

struct Lstm {
  static constexpr int kStates = 2, kGates = 4;
  Vector input, forget, candidate, output, kept, cell, squashed, states[kStates];

  JAXRL_INLINE Lstm(const Vector* starts, const Vector* projected, const Vector* products)
      : input(Sigmoid(projected[0] + products[0])),
        forget(Sigmoid(projected[1] + products[1])),
        candidate(Tanh(projected[2] + products[2])),
        output(Sigmoid(projected[3] + products[3])),
        kept(forget * starts[0]),
        cell(kept + input * candidate),
        squashed(Tanh(cell)),
        states{cell, output * squashed} {}

  JAXRL_INLINE void PullBack(Vector* of_states, Vector* of_projected, Vector* of_products) const {
    const Vector g = of_states[0] + of_states[1] * output * (1 - squashed * squashed);
    of_products[0] = of_projected[0] = g * candidate * (input * (1 - input));
    of_products[1] = of_projected[1] = g * kept * (1 - forget);
    of_products[2] = of_projected[2] = g * input * (1 - candidate * candidate);
    of_products[3] = of_projected[3] = of_states[1] * states[1] * (1 - output);
    of_states[0] = g * forget, of_states[1] = Vector{};
  }
};

// Arrays from one row on.
struct Row {
  const float *starts[2], *projected, *products;

  template <typename Cell>
  JAXRL_INLINE Cell Step(long size, long unit, long count) const {
    Vector before[Cell::kStates], inputs[Cell::kGates], recurrent[Cell::kGates];
    JAXRL_UNROLL for (int s = 0; s < Cell::kStates; ++s) before[s] = Load(starts[s] + unit, count);
    JAXRL_UNROLL for (int g = 0; g < Cell::kGates; ++g) {
      inputs[g] = Load(projected + g * size + unit, count), recurrent[g] = Load(products + g * size + unit, count);
    }
    return Cell(before, inputs, recurrent);
  }
};

// A right factor that serves every step, and so is laid out in panels only once.
class Panels {
 public:
  Panels(Matrix b, long depth, long columns, float* room) : b_(b), depth_(depth), columns_(columns), room_(room) {
    for (long j = 0; room && j < columns; j += kPanelWidth) {
      Pack(b.From(0, j), depth, Min(kPanelWidth, columns - j), room + j * depth, kPanelWidth);
    }
  }

  // C = start + A B, where the rows of A and C are contiguous.
  void Multiply(long rows, const float* a, Matrix start, float* c) const {
    const Product whole{rows, columns_, depth_, {a, depth_, 1}, b_, start, c, columns_};
    if (!room_) return jaxrl::Multiply(whole);
    for (long j = 0; j < columns_; j += kPanelWidth) {
      Product panel = whole.From(0, j);
      panel.columns = Min(kPanelWidth, panel.columns), panel.b = {room_ + j * depth_, kPanelWidth, 1};
      jaxrl::Multiply(panel);
    }
  }

 private:
  Matrix b_;
  long depth_, columns_;
  float* room_;
};

void CopyUnlessReset(const float* resets, const float* from, float* to, long rows, long size) {
  for (long i = 0; i < rows; ++i, from += size, to += size) {
    const bool is_reset = resets[i] != 0;
    ForVectors(
        0, size, [&](long j, long count) __attribute__((always_inline)) {
          Store(to + j, is_reset ? Vector{} : Load(from + j, count), count);
        });
  }
}

template <typename Cell>
void Unroll(const Recurrence r, long begin, long end, float* scratch) {
  const long size = r.size, width = Cell::kGates * size;
  const Panels weights({r.weights, width, 1}, size, width, r.steps > 1 ? scratch + r.TileRoom() : nullptr);
  for (long row = begin; row < end; row += kTileRows) {
    const long rows = Min(kTileRows, end - row);
    for (long step = 0, at = row; step < r.steps; ++step, at += r.rows) {
      float *products = r.products ? r.products + at * width : scratch, *starts[2] = {};
      for (int s = 0; s < Cell::kStates; ++s) {
        starts[s] = r.products ? r.starts[s] + at * size : scratch + rows * (width + s * size);
        const float* last = step ? r.states[s] + (at - r.rows) * size : r.initial[s] + row * size;
        CopyUnlessReset(r.resets + at, last, starts[s], rows, size);
      }
      weights.Multiply(rows, starts[Cell::kStates - 1], {r.biases, 0, 1}, products);
      for (long i = 0; i < rows; ++i) {
        const Row own{{starts[0] + i * size, starts[Cell::kStates - 1] + i * size},
                      r.projected + (at + i) * width,
                      products + i * width};
        ForVectors(
            0, size, [&](long j, long count) __attribute__((always_inline)) {
              const Cell cell = own.Step<Cell>(size, j, count);
              JAXRL_UNROLL for (int s = 0; s < Cell::kStates; ++s) {
                Store(r.states[s] + (at + i) * size + j, cell.states[s], count);
              }
            });
      }
    }
  }
}

// The gradients of the initial states carry the cotangents from step to step.
template <typename Cell>
void PullBack(const Recurrence r, const RecurrenceGradients of, long begin, long end, float* scratch) {
  const long size = r.size, width = Cell::kGates * size;
  const Panels transposed({r.weights, 1, width}, width, size, r.steps > 1 ? scratch : nullptr);
  for (long row = begin; row < end; row += kTileRows) {
    const long rows = Min(kTileRows, end - row);
    float* carried[2] = {of.initial[0] + row * size, of.initial[Cell::kStates - 1] + row * size};
    for (int s = 0; s < Cell::kStates; ++s) __builtin_memset(carried[s], 0, 4 * rows * size);
    for (long at = (r.steps - 1) * r.rows + row; at >= 0; at -= r.rows) {
      for (long i = 0; i < rows; ++i) {
        const long state = (at + i) * size, gates = (at + i) * width;
        const Row own{
            {r.starts[0] + state, r.starts[Cell::kStates - 1] + state}, r.projected + gates, r.products + gates};
        ForVectors(
            0, size, [&](long j, long count) __attribute__((always_inline)) {
              Vector of_states[Cell::kStates], of_projected[Cell::kGates], of_products[Cell::kGates];
              JAXRL_UNROLL for (int s = 0; s < Cell::kStates; ++s) {
                of_states[s] = Load(carried[s] + i * size + j, count) + Load(of.states[s] + state + j, count);
              }
              own.Step<Cell>(size, j, count).PullBack(of_states, of_projected, of_products);
              JAXRL_UNROLL for (int s = 0; s < Cell::kStates; ++s)
                  Store(carried[s] + i * size + j, of_states[s], count);
              JAXRL_UNROLL for (int g = 0; g < Cell::kGates; ++g) {
                Store(of.projected + gates + g * size + j, of_projected[g], count);
                Store(of.products + gates + g * size + j, of_products[g], count);
              }
            });
      }
      transposed.Multiply(rows, of.products + at * width, {carried[1], size, 1}, carried[1]);
      for (int s = 0; s < Cell::kStates; ++s) CopyUnlessReset(r.resets + at, carried[s], carried[s], rows, size);
    }
  }
}

void RecurrentForward(const Recurrence& r, long begin, long end, float* scratch) {
  r.is_lstm ? Unroll<Lstm>(r, begin, end, scratch) : Unroll<Gru>(r, begin, end, scratch);
}

void RecurrentBackward(const Recurrence& r, const RecurrenceGradients& of, long begin, long end, float* scratch) {
  r.is_lstm ? PullBack<Lstm>(r, of, begin, end, scratch) : PullBack<Gru>(r, of, begin, end, scratch);
}

}  // namespace
}  // namespace jaxrl
