#include "channel_sums.h"

#include <algorithm>

namespace hyperjax {
namespace {

// A task writes a huge page, so that threads do not wait for each other's faults.
constexpr Index kFloatsInTask = 1 << 19, kLeastTasks = 4;

void add_pixel(const float* __restrict values, const float* __restrict factors, Index channels,
               float* __restrict sums, float* __restrict products) {
  for (Index i = 0; i < channels; ++i) {
    sums[i] += values[i];
    products[i] += values[i] * factors[i];
  }
}

void let_through(const float* __restrict values, const float* __restrict gate, Index channels,
                 float* __restrict gated) {
  for (Index i = 0; i < channels; ++i) {
    const float value = values[i];  // Read in any case, or the loop would not be vectorised.
    gated[i] = gate[i] > 0 ? value : 0;
  }
}

}  // namespace

void sum_channels(const Threads& threads, const ChannelSums& arrays, float* sums, float* gated) {
  const Index pixels = arrays.pixels, channels = arrays.channels, parts = arrays.parts;
  assert(arrays.batch > 0 && pixels > 0 && channels > 0 && parts > 0);
  assert(arrays.values && arrays.factors && sums && !arrays.gate == !gated);
  const Index count = arrays.batch * parts;
  const Index run = std::min(divide_up(kFloatsInTask, divide_up(pixels, parts) * channels),
                             divide_up(count, kLeastTasks));
  threads.for_each_run(count, run, [&](Index index) {
    const Index image = index / parts, part = index % parts;
    float* own = sums + index * 2 * channels;
    std::fill_n(own, 2 * channels, 0.f);
    for (Index pixel = pixels * part / parts; pixel < pixels * (part + 1) / parts; ++pixel) {
      const Index at = (image * pixels + pixel) * channels;
      if (gated) let_through(arrays.values + at, arrays.gate + at, channels, gated + at);
      add_pixel((gated ? gated : arrays.values) + at, arrays.factors + at, channels, own,
                own + channels);
    }
  });
}

}  // namespace hyperjax
