// A convolution as a matrix product for each point of a tile and each product of an algebra.
#pragma once

#include <vector>

#include "filters.h"
#include "threads.h"
#include "tiles.h"

namespace hyperjax {

// Exchanging `source` and `target`, with transposed filters, gives the gradient of the input.
struct Convolution {
  Tiles source, target;
  Filters filters;

  // Why the three do not fit together, or null if they do. Every kernel needs them to.
  const char* mismatch() const;
  // The floats in the filters' matrices, and where they begin in
  // (point, product, output panel, input, kPanel).
  Index matrices_size() const { return matrix_offset(source.points(), 0, 0); }
  Index matrix_offset(Index point, Index product, Index panel) const {
    const Index matrix = (point * source.products() + product) * target.panels() + panel;
    return matrix * panel_size();
  }
  Index panel_size() const {
    return round_up(source.channels, filters.is_plain() ? kPanel : 1) * kPanel;
  }
};

// All the matrices of a kernel, which lie in `scratch` and live as long as its arrays. And the
// transpose of that: from their gradients to a packed kernel.
const float* transform_filters(const Threads& threads, const Convolution& convolution,
                               const float* kernel, Scratch& scratch);
void transform_filters_back(const Convolution& convolution, const float* matrices, Scratch& scratch,
                            float* packed);

// Transformed tiles and transformed filters are each several times the size of their arrays, so
// only one of the two is written to memory. The other is made and used within the cache.
struct Schedule {
  // If true, all threads share some tiles, and each transforms its own filters. If false, they
  // share the filters, and each takes its own tiles from pixels to pixels.
  bool shares_tiles;
  Index tiles;  // That are multiplied at a time.
};

Schedule choose_schedule(const Convolution& convolution, bool for_kernel_gradient);

// Writes every pixel of the batch's images in `target`.
void convolve(const Threads& threads, const Convolution& convolution, Schedule schedule,
              const float* source, const float* kernel, const Epilogue& epilogue, float* target);

// Some images of a batch, in one layout.
struct Pass {
  Convolution convolution;
  Schedule schedule;
};

inline Pass whole_batch(const Convolution& convolution, bool for_kernel_gradient) {
  return {convolution, choose_schedule(convolution, for_kernel_gradient)};
}

// The sum over the passes, whose packed kernels must be alike. `target` holds the gradient of the
// convolution's result.
void kernel_gradient(const Threads& threads, const std::vector<Pass>& passes, const float* source,
                     const float* target, KernelGradient gradient);

}  // namespace hyperjax
