// The build sets JAXRL_LANES, and JAXRL_ROUTINES to the name of the table.
#include "routines.h"

#include "activations.h"
#include "batch_norm.h"
#include "blocks.h"
#include "layer_norm.h"
#include "matmul.h"
#include "recurrent.h"

namespace jaxrl {
namespace {

// Neighbouring layers use different halves of the scratch space.
float* Tile(const Mlp& mlp, float* scratch, int layer) {
  long widest = 0;
  for (int i = 1; i <= mlp.layers; ++i) widest = mlp.widths[i] > widest ? mlp.widths[i] : widest;
  return scratch + layer % 2 * kTileRows * widest;
}

void Forward(const Mlp& mlp, long begin, long end, float* scratch) {
  for (long row = begin; row < end; row += kTileRows) {
    const long rows = Min(kTileRows, end - row);
    const float* x = mlp.inputs + row * mlp.widths[0];
    for (int i = 0; i < mlp.layers; ++i) {
      const long in = mlp.widths[i], out = mlp.widths[i + 1];
      float* y = mlp.outputs[i] ? mlp.outputs[i] + row * out : Tile(mlp, scratch, i);
      Multiply({rows, out, in, {x, in, 1}, {mlp.weights[i], out, 1}, {mlp.biases[i], 0, 1}, y, out});
      if (mlp.masks[i]) Drop(mlp.masks[i] + row * out, y, rows * out);
      if (mlp.norms[i].scales) Normalize(mlp.norms[i], row, rows, out, y);
      if (i < mlp.activated)
        Activate(mlp.activation, y, mlp.slopes[i] ? mlp.slopes[i] + row * out : nullptr, rows * out);
      x = y;
    }
  }
}

// Adds x^T g to the [in, out] sums, or with `is_first` sets them to it.
void WeightGradient(Matrix x, Matrix g, long rows, long in, long out, float* sums, bool is_first) {
  if (out >= kLanes || out >= in) {
    return Multiply({in, out, rows, x.Transposed(), g, {is_first ? nullptr : sums, out, 1}, sums, out});
  }
  // A head has too few outputs to fill the lanes, so they run along its inputs.
  alignas(64) float transposed[kLanes * kDepth];
  for (long begin = 0; begin < in; begin += kDepth) {
    const long count = Min(kDepth, in - begin);
    Multiply({out, count, rows, g.Transposed(), x.From(0, begin), {}, transposed, kDepth});
    for (long j = 0; j < out; ++j) {
      for (long i = 0; i < count; ++i) {
        float& sum = sums[(begin + i) * out + j];
        sum = transposed[j * kDepth + i] + (is_first ? 0.0f : sum);
      }
    }
  }
}

// Does the columns from `column` in groups of kCount values of type V, and returns the first that is left.
template <typename V, int kCount>
JAXRL_INLINE long ColumnSums(Matrix g, long rows, long out, float* sums, bool is_first, long column) {
  constexpr long kStep = sizeof(V) / 4;
  for (; column + kCount * kStep <= out; column += kCount * kStep) {
    V totals[kCount];  // Several, so that an addition need not wait for the one before.
    JAXRL_UNROLL for (int j = 0; j < kCount; ++j) totals[j] = is_first ? V{} : Load<V>(sums + column + j * kStep);
    for (long i = 0; i < rows; ++i) {
      JAXRL_UNROLL for (int j = 0; j < kCount; ++j) totals[j] += Load<V>(g.From(i, column + j * kStep).data);
    }
    JAXRL_UNROLL for (int j = 0; j < kCount; ++j) Store(sums + column + j * kStep, totals[j]);
  }
  return column;
}

void BiasGradient(Matrix g, long rows, long out, float* sums, bool is_first) {
  long column = ColumnSums<Vector, 8>(g, rows, out, sums, is_first, 0);
  column = ColumnSums<Vector, 4>(g, rows, out, sums, is_first, column);
  column = ColumnSums<Vector, 1>(g, rows, out, sums, is_first, column);
  column = ColumnSums<float, 2>(g, rows, out, sums, is_first, column);
  ColumnSums<float, 1>(g, rows, out, sums, is_first, column);
}

void Backward(const Mlp& mlp, const float* cotangents, const Gradients& wanted, long begin, long end, float* scratch) {
  for (long row = begin; row < end; row += kTileRows) {
    const long rows = Min(kTileRows, end - row);
    const bool is_first = row == begin && !wanted.accumulates;
    const float* g = cotangents + row * mlp.widths[mlp.layers];
    for (int i = mlp.layers - 1; i >= 0; --i) {
      const long in = mlp.widths[i], out = mlp.widths[i + 1];
      if (i < mlp.activated) {
        float* tile = Tile(mlp, scratch, i);
        PullBack(mlp.activation, g, (mlp.slopes[i] ? mlp.slopes[i] : mlp.outputs[i]) + row * out, tile, rows * out);
        if (wanted.scales[i]) {
          if (is_first) __builtin_memset(wanted.scales[i], 0, 4 * out);
          BiasGradient({tile, out, 1}, rows, out, wanted.shifts[i], is_first);
        }
        if (mlp.norms[i].scales) PullBack(mlp.norms[i], row, rows, out, tile, wanted.scales[i]);
        if (mlp.masks[i]) Drop(mlp.masks[i] + row * out, tile, rows * out);
        g = tile;
      }
      if (wanted.weights[i]) {
        const float* x = (i ? mlp.outputs[i - 1] : mlp.inputs) + row * in;
        WeightGradient({x, in, 1}, {g, out, 1}, rows, in, out, wanted.weights[i], is_first);
        BiasGradient({g, out, 1}, rows, out, wanted.biases[i], is_first);
      }
      if (i == 0 && !wanted.inputs) break;
      float* below = i ? Tile(mlp, scratch, i - 1) : wanted.inputs + row * in;
      Multiply({rows, in, out, {g, out, 1}, {mlp.weights[i], 1, out}, {}, below, in});
      g = below;
    }
  }
}

void ComputeBlock(const Mlp& layer, long rows, const float* cotangents, const Gradients& wanted, Block block,
                  float* scratch) {
  const long in = layer.widths[0], out = layer.widths[1];
  const Matrix x{layer.inputs, in, 1}, weights{layer.weights[0], out, 1}, g{cotangents, out, 1};
  if (block.of == Block::kInputs) {
    MultiplyBlock({rows, in, out, g, weights.Transposed(), {}, wanted.inputs, in}, block, scratch);
  } else if (block.of == Block::kWeights) {
    MultiplyBlock({in, out, rows, x.Transposed(), g, {}, wanted.weights[0], out}, block, scratch);
    if (block.row == 0)
      BiasGradient(g.From(0, block.column), rows, block.columns, wanted.biases[0] + block.column, true);
  } else {
    MultiplyBlock({rows, out, in, x, weights, {layer.biases[0], 0, 1}, layer.outputs[0], out}, block, scratch);
    for (long i = 0, at = block.row * out + block.column; layer.activated && i < block.rows; ++i, at += out) {
      Activate(layer.activation, layer.outputs[0] + at, layer.slopes[0] ? layer.slopes[0] + at : nullptr,
               block.columns);
    }
  }
}

void Add(float* sums, const float* terms, long size) {
  ForVectors(
      0, size, [&](long i, long count) __attribute__((always_inline)) {
        Store(sums + i, Load(sums + i, count) + Load(terms + i, count), count);
      });
}

float SumOfSquares(const float* values, long size) {
  Vector sums[4] = {};  // Several, so that an addition need not wait for the one before.
  long i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    JAXRL_UNROLL for (int j = 0; j < 4; ++j) sums[j] += Load(values + i + j * kLanes) * Load(values + i + j * kLanes);
  }
  ForVectors(
      i, size, [&](long k, long count) __attribute__((always_inline)) {
        sums[0] += Load(values + k, count) * Load(values + k, count);
      });
  const Quad total = Fold((sums[0] + sums[1]) + (sums[2] + sums[3]));
  return (total[0] + total[1]) + (total[2] + total[3]);
}

void Adam(const AdamStep& shared, const AdamLeaf& arrays, long begin, long end) {
  const AdamStep step = shared;  // Copies, which the stores cannot alias.
  const AdamLeaf leaf = arrays;
  const float rate = *leaf.rate * step.first_correction;
  ForVectors(
      begin, end, [&](long i, long count) __attribute__((always_inline)) {
        const Vector g = step.clip_scale * Load(leaf.gradients + i, count);
        const Vector first = step.b1 * Load(leaf.first + i, count) + step.one_minus_b1 * g;
        const Vector second = step.b2 * Load(leaf.second + i, count) + step.one_minus_b2 * (g * g);
        const Vector direction = first / (Sqrt(step.second_correction * second) + step.epsilon);
        Store(leaf.new_parameters + i, Load(leaf.parameters + i, count) - rate * direction, count);
        Store(leaf.new_first + i, first, count);
        Store(leaf.new_second + i, second, count);
      });
}

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// Threefry-2x32 with 20 rounds (Salmon et al., 2011), from the counters in `y` to pairs of words.
template <int kCount>
JAXRL_INLINE void Hash(Words key0, Words key1, Words (&x)[kCount], Words (&y)[kCount]) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const Words schedule[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDAu};
  JAXRL_UNROLL for (int i = 0; i < kCount; ++i) x[i] = key0, y[i] += key1;
  JAXRL_UNROLL for (uint32_t round = 0; round < 20; ++round) {
    const uint32_t bits = kRotations[round % 8], block = round / 4 + 1;
    JAXRL_UNROLL for (int i = 0; i < kCount; ++i) {
      x[i] += y[i];
      y[i] = (y[i] << bits | y[i] >> (32 - bits)) ^ x[i];
      if (round % 4 == 3) x[i] += schedule[block % 3], y[i] += schedule[(block + 1) % 3] + block;
    }
  }
}

void Threefry(const Draws& draws, long begin, long end) {
  constexpr int kCount = 4;  // Several vectors at once, since each is a long chain of dependent operations.
  Words lanes{};
  JAXRL_UNROLL for (long i = 0; i < kLanes; ++i) lanes[i] = i;
  for (long key = begin / draws.per_key, counter = begin % draws.per_key; begin < end; begin += kLanes) {
    // A long draw from one key, such as a dropout mask, needs no work lane by lane.
    while (!draws.keeps_pairs && Min(end - begin, draws.per_key - counter) > kCount * kLanes) {
      Words x[kCount], y[kCount];
      JAXRL_UNROLL for (int i = 0; i < kCount; ++i) y[i] = lanes + static_cast<uint32_t>(counter + i * kLanes);
      Hash(draws.keys[2 * key] + Words{}, draws.keys[2 * key + 1] + Words{}, x, y);
      JAXRL_UNROLL for (int i = 0; i < kCount; ++i) Store(draws.results + begin + i * kLanes, x[i] ^ y[i]);
      begin += kCount * kLanes, counter += kCount * kLanes;
    }
    const long count = Min(kLanes, end - begin);
    Words key0{}, key1{}, x[1], y[1] = {};
    JAXRL_UNROLL for (long i = 0; i < kLanes; ++i) {
      if (i == count) break;
      key0[i] = draws.keys[2 * key], key1[i] = draws.keys[2 * key + 1], y[0][i] = counter;
      if (++counter == draws.per_key) counter = 0, ++key;
    }
    Hash(key0, key1, x, y);
    for (long i = 0; i < count; ++i) {
      if (draws.keeps_pairs) {
        draws.results[2 * (begin + i)] = x[0][i], draws.results[2 * (begin + i) + 1] = y[0][i];
      } else {
        draws.results[begin + i] = x[0][i] ^ y[0][i];
      }
    }
  }
}

}  // namespace

const Routines JAXRL_ROUTINES = {
    Forward,       Backward,         ComputeBlock,      PullBack, SumMoments,   NormalizeBatch, SumCotangents,
    PullBackBatch, RecurrentForward, RecurrentBackward, Add,      SumOfSquares, Adam,           Threefry};

}  // namespace jaxrl
