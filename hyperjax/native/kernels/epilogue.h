// Batch norm's scale and shift, a residual and ReLU, in one pass.
#pragma once

#include "simd.h"
#include "threads.h"

namespace hyperjax {

// y · scale + shift + residual, and then ReLU. The residual has the layout of the images.
struct Epilogue {
  const float* scale = nullptr;  // Without it, there is nothing to do.
  const float* shift = nullptr;
  const float* residual = nullptr;
  bool relu = false;

  // For the pixel at `offset`. `from` may be `to`.
  void apply(const float* from, float* to, Index offset, Index channels) const;
  void apply_to_all(const Threads& threads, const float* from, float* to, Index pixels,
                    Index channels) const;
};

}  // namespace hyperjax
