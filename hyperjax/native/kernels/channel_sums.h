// What batch norm adds up: its moments, and the gradients of its scale and its shift.
#pragma once

#include "simd.h"
#include "threads.h"

namespace hyperjax {

// The arrays are (batch, pixels, channels).
struct ChannelSums {
  Index batch, pixels, channels;
  Index parts;  // Of each image's pixels. Short sums keep the rounding small.
  const float *values, *factors;
  // A ReLU's result. Where that is not positive, the value counts as zero.
  const float* gate = nullptr;
};

// `sums` is (batch, parts, 2, channels): those of the values, and of the values times the factors.
// With a gate, the values that were counted go to `gated`.
void sum_channels(const Threads& threads, const ChannelSums& arrays, float* sums, float* gated);

}  // namespace hyperjax
