// Where a convolution reads its input. All images have three spatial axes, some of length 1.
#pragma once

#include <array>

#include "simd.h"

namespace hyperjax {

// As `Axis` in ops/geometry.py.
struct Axis {
  static constexpr Index kPadding = -1, kHole = -2;

  Index size = 1, outputs = 1, window = 1, stride = 1;
  Index padding = 0;  // Before the first pixel.
  Index dilation = 1, input_dilation = 1;

  // The pixel that a tap of an output reads, or why there is none.
  Index pixel(Index output, Index tap) const {
    Index place = output * stride + tap * dilation - padding;
    if (input_dilation > 1) {
      if (place % input_dilation) return kHole;
      place /= input_dilation;
    }
    return 0 <= place && place < size ? place : kPadding;
  }
};

// Depth, down and across.
using Axes = std::array<Axis, 3>;

}  // namespace hyperjax
