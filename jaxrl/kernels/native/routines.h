// The single-threaded arithmetic. routines.cc is compiled once for each instruction set, and fills one table each time.
#pragma once

#include <stdint.h>

namespace jaxrl {

constexpr int kMaxLayers = 16;
constexpr long kTileRows = 96;    // The rows that pass through all layers together, so that they stay in the cache.
constexpr long kStripRows = 8;    // The same for the steps of batch normalisation.
constexpr long kBlockSide = 256;  // Of the blocks in which a large layer's products are made.

// In the order of ACTIVATIONS in mlp.py.
enum class Activation { kElu, kGelu, kLeakyRelu, kRelu, kSilu, kTanh, kCount };

struct LayerNorm {
  const float *scales, *shifts;        // Null for a layer that has none.
  float *standardized, *inverse_stds;  // What the backward pass needs. Null if they are not kept.
};

// Layer i maps widths[i] to widths[i + 1] values. The first `activated` layers end in the activation, and may have
// dropout and LayerNorm before it.
struct Mlp {
  int layers, activated;
  Activation activation;
  long widths[kMaxLayers + 1];
  const float* inputs;
  const float* weights[kMaxLayers];
  const float* biases[kMaxLayers];
  const float* masks[kMaxLayers];  // Dropout's factor for each value. Null without dropout.
  LayerNorm norms[kMaxLayers];
  float* outputs[kMaxLayers];  // Null for a hidden layer whose outputs are not kept.
  float* slopes[kMaxLayers];   // The activation's derivatives. Null if they follow from its outputs, or are not kept.
};

// Those that are null are not wanted.
struct Gradients {
  float* inputs;
  float* weights[kMaxLayers];
  float* biases[kMaxLayers];
  float* scales[kMaxLayers];
  float* shifts[kMaxLayers];
  bool accumulates;  // Adds to the gradients of the parameters, instead of setting them.
};

// A block of a large layer's outputs, or of the gradient of its weights or of its inputs.
struct Block {
  enum Of { kOutputs, kWeights, kInputs } of;
  long row, rows, column, columns;
};

struct BatchNorm {
  long rows, width;
  Activation activation;  // kCount for none.
  const float *inputs, *scales, *shifts, *means, *inverse_stds;
};

// A GRU or an LSTM of `size` units, on [steps, rows, ...] arrays. An LSTM's states are its cell and its output.
struct Recurrence {
  bool is_lstm;
  long steps, rows, size, width;  // The width is that of all gates.
  const float *projected, *resets, *weights, *biases, *initial[2];
  float* states[2];
  float *products, *starts[2];  // What the backward pass needs. Null if they are not kept.

  // Scratch space holds one step of a tile, and then the weights, with their rows or their columns padded.
  __attribute__((always_inline)) long TileRoom() const { return kTileRows * (width + 2 * size); }
  long Room() const { return TileRoom() + (size + 64) * width; }
};

// The cotangents of the states are given, and the others are set.
struct RecurrenceGradients {
  const float* states[2];
  float *projected, *products, *initial[2];
};

struct AdamStep {
  float clip_scale, b1, one_minus_b1, b2, one_minus_b2, epsilon;
  float first_correction, second_correction;  // The reciprocals of the moments' bias corrections.
};

// Each output may be its input.
struct AdamLeaf {
  const float *gradients, *parameters, *first, *second;
  float *new_parameters, *new_first, *new_second;
  const float* rate;
};

// Hashes the counters 0 to `per_key` - 1 under each key, a pair of words.
struct Draws {
  const uint32_t* keys;
  long per_key;
  bool keeps_pairs;  // As new keys. Otherwise a result is the XOR of its two words.
  uint32_t* results;
};

// An MLP's `scratch` has room for two tiles of the widest layer.
struct Routines {
  void (*forward)(const Mlp&, long begin, long end, float* scratch);
  // The gradients of the parameters are sums over these rows.
  void (*backward)(const Mlp&, const float* cotangents, const Gradients&, long begin, long end, float* scratch);
  // The cotangents are those from before the activation. `scratch` has room for two blocks.
  void (*block)(const Mlp& layer, long rows, const float* cotangents, const Gradients&, Block, float* scratch);
  void (*pull_back)(Activation, const float* cotangents, const float* kept, float* results, long size);
  // `sums` are two rows, and `scratch` has room for a strip.
  void (*sum_moments)(const float* values, long width, long begin, long end, float* sums);
  void (*normalize_batch)(const BatchNorm&, long begin, long end, float* outputs);
  void (*sum_cotangents)(const BatchNorm&, const float* cotangents, long begin, long end, float* of_inputs, float* sums,
                         float* scratch);
  void (*pull_back_batch)(const BatchNorm&, const float* cotangents, const float* sums, long begin, long end,
                          float* of_inputs);
  void (*recurrent_forward)(const Recurrence&, long begin, long end, float* scratch);
  void (*recurrent_backward)(const Recurrence&, const RecurrenceGradients&, long begin, long end, float* scratch);
  void (*add)(float* sums, const float* terms, long size);
  float (*sum_of_squares)(const float* values, long size);
  void (*adam)(const AdamStep&, const AdamLeaf&, long begin, long end);
  void (*threefry)(const Draws&, long begin, long end);
};

extern const Routines kBaseline, kAvx2, kAvx512;

}  // namespace jaxrl
