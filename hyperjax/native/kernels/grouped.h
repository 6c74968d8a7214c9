// A convolution of many thin groups, such as a depthwise one. Each lane of a vector is a group.
#pragma once

#include "axes.h"
#include "threads.h"

namespace hyperjax {

// Images are (batch, depth, height, width, channels, groups), and the kernel is (taps, inputs,
// outputs, groups). The input's gradient is another such convolution.
struct Grouped {
  Index batch;
  Axes axes;
  Index inputs, outputs;  // Real channels in a group.
  Index groups;

  Index taps() const { return axes[0].window * axes[1].window * axes[2].window; }
  Index output_pixels() const {
    return batch * axes[0].outputs * axes[1].outputs * axes[2].outputs;
  }
};

void convolve_groups(const Threads& threads, const Grouped& conv, const float* source,
                     const float* kernel, float* target);

// `target` holds the gradient of the convolution's result.
void groups_kernel_gradient(const Threads& threads, const Grouped& conv, const float* source,
                            const float* target, float* gradient);

}  // namespace hyperjax
