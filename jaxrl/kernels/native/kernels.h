// The kernels: the routines, on work that is divided by its shape alone, so that no result depends on the threads.
#pragma once

#include <vector>

#include "routines.h"

namespace jaxrl {

// False if this CPU lacks the named instruction set.
bool UseInstructionSet(const char* name);

void Forward(const Mlp& mlp, long rows);
void Backward(const Mlp& mlp, long rows, const float* cotangents, const Gradients& wanted);

// A convolution is one dense layer whose rows are the windows of [count, height, width, channels] images.
struct Windows {
  long count, height, width, channels, side, stride;

  long Down() const { return (height - side) / stride + 1; }
  long Across() const { return (width - side) / stride + 1; }
  long PerImage() const { return Down() * Across(); }
};

void Forward(const Mlp& layer, const Windows& windows);
void Backward(const Mlp& layer, const Windows& windows, const float* cotangents, const Gradients& wanted);

void Moments(const float* values, long rows, long width, float* means, float* variances);

// A `BatchNorm` whose inverse standard deviations are yet to be computed.
struct Normalization : BatchNorm {
  const float* variances;
  float epsilon;
  bool are_own;  // Whether the statistics are those of the inputs.
};

void Forward(Normalization norm, float* outputs);
void Backward(Normalization norm, const float* cotangents, float* of_inputs, float* of_scales, float* of_shifts);

void Forward(const Recurrence& recurrence);
void Backward(const Recurrence& recurrence, const RecurrenceGradients& gradients);

struct SizedLeaf : AdamLeaf {
  long size;
};

float GradientNorm(const std::vector<SizedLeaf>& leaves);
void Adam(const AdamStep& step, const std::vector<SizedLeaf>& leaves);

void Threefry(const Draws& draws, long keys);

}  // namespace jaxrl
