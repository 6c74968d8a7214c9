// Keeps an outlier within the outputs whose window holds it.
//
// In a tile of more than two outputs, each output is a sum over all the tile's pixels, in which
// those outside its window cancel, but for their rounding errors. That is harmless while the
// pixels are of one order of magnitude. The other images take tiles in which nothing must cancel.
#pragma once

#include <vector>

#include "axes.h"
#include "convolution.h"

namespace hyperjax {

// Gives each image of `source` to one of two layouts of a convolution. In `local`, an output reads
// nothing outside its window. An image's pass depends on that image alone, and a pass's schedule on
// the size of the whole batch, so no image changes another's bits. `axes` lead from the source to
// the target.
std::vector<Pass> divide_images(const Threads& threads, const Axes& axes, const Convolution& fast,
                                const Convolution& local, const float* source,
                                bool for_kernel_gradient);

}  // namespace hyperjax
