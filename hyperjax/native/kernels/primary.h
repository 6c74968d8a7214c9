// QCN's primary-capsule stage, relu(convolution + bias) times a dense matrix, without the feature
// map in memory.
#pragma once

#include <vector>

#include "convolution.h"
#include "threads.h"

namespace hyperjax {

// Images that are read as if folding.py had copied them, which would take six times their memory.
// A folded pixel's channel c lies shifts[c] floats after the start of the pixel in the same place.
struct Unfolded {
  const float* values;
  Index image_size, row_size, pixel_size;
  std::vector<Index> shifts;
};

struct Primary {
  Convolution convolution;  // Of real numbers, to the feature map.
  Index outputs;            // A multiple of kLine.
  Unfolded images;
  const float* kernel;
  const float* bias;
  const float* dense;  // (height, width, features, outputs)

  // Why the kernels cannot take this, or null if they can.
  const char* mismatch() const;
};

struct PrimaryGradients {
  float* kernel;
  float* bias;
  float* dense;
};

// `result` and `gradient` are (batch, outputs).
void dense_primary(const Threads& threads, const Primary& stage, float* result);
void dense_primary_gradients(const Threads& threads, const Primary& stage, const float* gradient,
                             PrimaryGradients gradients);

}  // namespace hyperjax
