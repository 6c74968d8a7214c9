#include "outliers.h"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace hyperjax {
namespace {

// A tile may hold values this many times the largest in each of its windows. It is `_MOST_RATIO` in
// ops/winograd.py.
constexpr float kMostRatio = 16;
constexpr Index kFloatsInTask = 1 << 17, kPixelsInTask = 1 << 15;

// The largest absolute value, or NaN. The bits of such floats are in their order, with NaN last.
float magnitude(const float* values, Index count) {
  std::int32_t largest = 0;
  for (Index i = 0; i < count; ++i) {
    std::int32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    largest = std::max(largest, bits & std::numeric_limits<std::int32_t>::max());
  }
  float result;
  std::memcpy(&result, &largest, sizeof result);
  return result;
}

class Inspector {
 public:
  // `image` has the magnitude of each pixel.
  Inspector(const Axes& axes, const Convolution& conv, const float* image)
      : axes_(axes), from_(conv.source), to_(conv.target), image_(image) {}

  bool has_outlier() const {
    const float largest = magnitude(image_, from_.pixels());
    if (!(largest <= std::numeric_limits<float>::max())) return true;
    const auto is_small = [least = largest / kMostRatio](float x) { return x < least; };
    if (std::count_if(image_, image_ + from_.pixels(), is_small) == 0) return false;
    for (Index tile = 0; tile < from_.in_image(); ++tile) {
      if (!is_even(from_.coordinates(tile))) return true;
    }
    return false;
  }

 private:
  using Point = std::array<Index, 3>;

  // Whether a tile's values are of the order of magnitude of each window that it serves.
  bool is_even(Point tile) const {
    float largest = 0;
    all_pixels(from_, tile, [&](Point pixel) {
      largest = std::max(largest, at(pixel));
      return true;
    });
    const float least = largest / kMostRatio;
    return largest == 0 || all_pixels(to_, tile, [&](Point output) {
             return window_reaches(output, least) || is_between_windows(output);
           });
  }

  bool window_reaches(Point output, float least) const {
    const auto& [depth, down, across] = axes_;
    for (Index i = 0; i < depth.window; ++i) {
      const Index plane = depth.pixel(output[0], i);
      for (Index j = 0; plane >= 0 && j < down.window; ++j) {
        const Index row = down.pixel(output[1], j);
        for (Index k = 0; row >= 0 && k < across.window; ++k) {
          const Index column = across.pixel(output[2], k);
          if (column >= 0 && at({plane, row, column}) >= least) return true;
        }
      }
    }
    return false;
  }

  // A transposed convolution may leave such outputs. No product reaches them.
  bool is_between_windows(Point output) const {
    for (int i = 0; i < 3; ++i) {
      Index tap = 0;
      while (tap < axes_[i].window && axes_[i].pixel(output[i], tap) == Axis::kHole) ++tap;
      if (tap == axes_[i].window) return true;
    }
    return false;
  }

  template <class Test>
  static bool all_pixels(const Tiles& tiles, Point tile, Test test) {
    const auto& [depth, down, across] = tiles.grids;
    const Range planes = depth.slots(tile[0]), rows = down.slots(tile[1]);
    const Range columns = across.slots(tile[2]);
    for (Index i = planes.begin; i < planes.end; ++i) {
      for (Index j = rows.begin; j < rows.end; ++j) {
        Point pixel{depth.pixel(tile[0], i), down.pixel(tile[1], j),
                    across.pixel(tile[2], columns.begin)};
        for (Index k = 0; k < columns.size(); ++k, pixel[2] += across.pitch) {
          if (!test(pixel)) return false;
        }
      }
    }
    return true;
  }

  float at(Point pixel) const {
    return image_[(pixel[0] * axes_[1].size + pixel[1]) * axes_[2].size + pixel[2]];
  }

  const Axes& axes_;
  const Tiles &from_, &to_;
  const float* image_;
};

// Not of bool, whose elements two threads could not write at once.
std::vector<char> find_outliers(const Threads& threads, const Axes& axes, const Convolution& conv,
                                const float* source) {
  const Tiles& tiles = conv.source;
  const Index pixels = tiles.pixels(), channels = tiles.pixel_size();
  const auto scratch = Scratch::for_call();
  float* magnitudes = scratch->take(tiles.batch * pixels);
  threads.for_each_run(tiles.batch * pixels, divide_up(kFloatsInTask, channels), [&](Index pixel) {
    magnitudes[pixel] = magnitude(source + pixel * channels, channels);
  });
  std::vector<char> found(tiles.batch);
  threads.for_each_run(tiles.batch, divide_up(kPixelsInTask, pixels), [&](Index image) {
    found[image] = Inspector(axes, conv, magnitudes + image * pixels).has_outlier();
  });
  return found;
}

}  // namespace

std::vector<Pass> divide_images(const Threads& threads, const Axes& axes, const Convolution& fast,
                                const Convolution& local, const float* source,
                                bool for_kernel_gradient) {
  assert(!fast.mismatch() && !local.mismatch() &&
         fast.filters.packed_size() == local.filters.packed_size());
  for (int i = 0; i < 3; ++i) assert(axes[i].size == fast.source.grids[i].size);
  assert(source && fast.source.selected.empty() && fast.source.batch == local.source.batch);
  const std::vector<char> has_outlier = find_outliers(threads, axes, fast, source);
  std::vector<Pass> passes;
  for (const bool is_local : {false, true}) {
    std::vector<Index> images;
    for (Index image = 0; image < fast.source.batch; ++image) {
      if (has_outlier[image] == is_local) images.push_back(image);
    }
    if (images.empty()) continue;
    Pass& pass = passes.emplace_back(whole_batch(is_local ? local : fast, for_kernel_gradient));
    pass.convolution.source.select(images);
    pass.convolution.target.select(images);
  }
  return passes;
}

}  // namespace hyperjax
