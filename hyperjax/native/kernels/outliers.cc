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

// Along one axis, the source's pixels on which each of the target's depends.
std::vector<Range> windows(const TiledAxis& from, const TiledAxis& to, Index taps,
                           bool transposed) {
  const TiledAxis &input = transposed ? to : from, &output = transposed ? from : to;
  const Index stride = input.step / output.step;
  // The first output whose window begins at `pixel` or after it.
  const auto output_from = [&](Index pixel) {
    return divide_up(std::max<Index>(0, pixel - input.start), stride);
  };
  std::vector<Range> found(to.size);
  for (Index i = 0; i < to.size; ++i) {
    const Index first = input.start + i * stride;
    found[i] = from.inside(transposed ? Range{output_from(i - taps + 1), output_from(i + 1)}
                                      : Range{first, first + taps});
  }
  return found;
}

class Inspector {
 public:
  explicit Inspector(const Convolution& conv)
      : from_(conv.source),
        to_(conv.target),
        rows_(windows(from_.down, to_.down, conv.filters.down.inputs(), conv.filters.transposed)),
        columns_(windows(from_.across, to_.across, conv.filters.across.inputs(),
                         conv.filters.transposed)) {}

  // `image` has the magnitude of each pixel.
  bool has_outlier(const float* image) const {
    const Index pixels = from_.down.size * from_.across.size;
    const float largest = magnitude(image, pixels);
    if (!(largest <= std::numeric_limits<float>::max())) return true;
    if (reaches_everywhere(image, pixels, largest / kMostRatio)) return false;
    for (Index down = 0; down < from_.down.tiles; ++down) {
      for (Index across = 0; across < from_.across.tiles; ++across) {
        if (!is_even(image, down, across)) return true;
      }
    }
    return false;
  }

 private:
  static bool reaches_everywhere(const float* image, Index pixels, float least) {
    return std::count_if(image, image + pixels, [least](float x) { return x < least; }) == 0;
  }

  // Whether a tile's values are of the order of magnitude of each window that it serves.
  bool is_even(const float* image, Index down, Index across) const {
    float largest = 0;
    any_in(image, from_.down.pixels(down), from_.across.pixels(across), [&](float x) {
      largest = std::max(largest, x);
      return false;
    });
    const auto is_large = [least = largest / kMostRatio](float x) { return x >= least; };
    const Range rows = to_.down.pixels(down), columns = to_.across.pixels(across);
    for (Index row = rows.begin; row < rows.end && largest > 0; ++row) {
      for (Index column = columns.begin; column < columns.end; ++column) {
        if (!any_in(image, rows_[row], columns_[column], is_large)) return false;
      }
    }
    return true;
  }

  template <class Test>
  bool any_in(const float* image, Range rows, Range columns, Test test) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index column = columns.begin; column < columns.end; ++column) {
        if (test(image[row * from_.across.size + column])) return true;
      }
    }
    return false;
  }

  const Tiles &from_, &to_;
  std::vector<Range> rows_, columns_;
};

// Not of bool, whose elements two threads could not write at once.
std::vector<char> find_outliers(const Threads& threads, const Convolution& conv,
                                const float* source) {
  const Tiles& tiles = conv.source;
  const Index pixels = tiles.down.size * tiles.across.size, channels = tiles.pixel_size();
  const auto scratch = Scratch::for_call();
  float* magnitudes = scratch->take(tiles.batch * pixels);
  threads.for_each_run(tiles.batch * pixels, divide_up(kFloatsInTask, channels), [&](Index pixel) {
    magnitudes[pixel] = magnitude(source + pixel * channels, channels);
  });
  const Inspector inspector(conv);
  std::vector<char> found(tiles.batch);
  threads.for_each_run(tiles.batch, divide_up(kPixelsInTask, pixels), [&](Index image) {
    found[image] = inspector.has_outlier(magnitudes + image * pixels);
  });
  return found;
}

}  // namespace

bool can_share_batch(const Convolution& fast, const Convolution& local) {
  const Tiles& input = fast.filters.transposed ? fast.target : fast.source;
  const Tiles& output = fast.filters.transposed ? fast.source : fast.target;
  return input.down.step % output.down.step == 0 && input.across.step % output.across.step == 0 &&
         local.filters.packed_size() == fast.filters.packed_size();
}

std::vector<Pass> divide_images(const Threads& threads, const Convolution& fast,
                                const Convolution& local, const float* source,
                                bool for_kernel_gradient) {
  assert(!fast.mismatch() && !local.mismatch() && can_share_batch(fast, local));
  assert(source && fast.source.selected.empty() && fast.source.batch == local.source.batch);
  const std::vector<char> has_outlier = find_outliers(threads, fast, source);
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
