// A task takes the tiles at one place in many images, since those meet the same dense weights.
#include "primary.h"

#include <algorithm>

#include "matmul.h"

namespace hyperjax {
namespace {

// Tiles are gathered for a group of images, and multiplied for a few of those at a time.
constexpr Index kGroup = 128, kFew = 32;
constexpr Index kFewSize = staggered(kFew * kPanel);
// Each part of the places has sums of its own.
constexpr Index kMostParts = 64;

// One panel of the feature map, at one tile's place in a few images.
class Features {
 public:
  Features(const Primary& stage, const float* matrices, Scratch& scratch)
      : stage_(stage),
        from_(stage.convolution.source),
        to_(stage.convolution.target),
        matrices_(matrices),
        inputs_{nullptr, staggered(kGroup * from_.channels + kLanes)},
        points_{scratch.take(to_.points() * kFewSize), kFewSize},
        half_(scratch.take(to_.down.inputs() * to_.across.outputs() * kFewSize)),
        pixels_{scratch.take(pixel_count() * kFewSize), kFewSize},
        work_(scratch.take(from_.work_size())) {
    inputs_.first = scratch.take(from_.points() * inputs_.stride);
  }

  Index pixel_count() const { return to_.down.inputs() * to_.across.inputs(); }
  // Each is (image, kPanel).
  float* pixel(Index index) const { return pixels_[index]; }
  const float* point(Index index) const { return points_[index]; }
  Left inputs(Index point, Index image) const {
    return {inputs_[point] + image * from_.channels, from_.channels};
  }

  // Where the dense weights of a pixel's panel begin, or -1 if the pixel is outside the map.
  Index dense_offset(Index place, Index pixel, Index panel) const {
    const Grid &down = to_.grids[1], &across = to_.grids[2];
    const Index row = down.pixel(place / across.tiles, pixel / across.span);
    const Index column = across.pixel(place % across.tiles, pixel % across.span);
    if (!down.used.holds(row) || !across.used.holds(column)) return -1;
    return ((row * across.size + column) * to_.channels + panel * kPanel) * stage_.outputs;
  }

  void gather(Index place, Range images) {
    for (Index i = 0; i < images.size(); ++i) {
      const Index tile = (images.begin + i) * from_.in_image() + place;
      from_.gather(stage_.images, {tile, tile + 1},
                   {inputs_.first + i * from_.channels, inputs_.stride}, work_);
    }
  }

  // Fills the pixels, for `count` images of the group from `first` on.
  void compute(Index panel, Index first, Index count) {
    const Index width = to_.panel_width(panel), columns = to_.across.outputs();
    for (Index point = 0; point < to_.points(); ++point) {
      const float* right = matrices_ + stage_.convolution.matrix_offset(point, 0, panel);
      matmul({count, from_.channels, kPanel}, inputs(point, first), {right, kPanel},
             {points_[point], kPanel}, Write::kSet);
    }
    for (Index column = 0; column < columns; ++column) {
      combine(to_.down.back, {points_[column], columns * kFewSize},
              {half_ + column * kFewSize, columns * kFewSize}, count * kPanel);
    }
    for (Index row = 0; row < to_.down.inputs(); ++row) {
      combine(to_.across.back, {half_ + row * columns * kFewSize, kFewSize},
              {pixels_[row * to_.across.inputs()], kFewSize}, count * kPanel);
    }
    std::fill(std::copy_n(stage_.bias + panel * kPanel, width, bias_), bias_ + kPanel, 0.f);
  }

  // Adds the bias to a pixel, and applies ReLU.
  void activate(Index index, Index count) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      const Wide::Vector bias = Wide::load(bias_ + lane), zero = {};
      for (Index i = 0; i < count; ++i) {
        float* place = pixels_[index] + i * kPanel + lane;
        const Wide::Vector value = Wide::load(place) + bias;
        Wide::store(place, value < zero ? zero : value);
      }
    }
  }

  // Turns gradients in the pixels into gradients in the points.
  void transform_gradients(Index count) {
    const Index columns = to_.across.outputs();
    for (Index row = 0; row < to_.down.inputs(); ++row) {
      combine(to_.across.forward, {pixels_[row * to_.across.inputs()], kFewSize},
              {half_ + row * columns * kFewSize, kFewSize}, count * kPanel);
    }
    for (Index column = 0; column < columns; ++column) {
      combine(to_.down.forward, {half_ + column * kFewSize, columns * kFewSize},
              {points_[column], columns * kFewSize}, count * kPanel);
    }
  }

 private:
  const Primary& stage_;
  const Tiles &from_, &to_;
  const float* matrices_;
  Rows<float> inputs_, points_;
  float* half_;
  Rows<float> pixels_;
  float* work_;
  float bias_[kPanel];
};

// Calls visit(place, images, panel) for all of one part's places, with their tiles gathered.
template <class Visit>
void for_each_panel(const Primary& stage, Index part, Index parts, Features& features,
                    Visit visit) {
  const Tiles& map = stage.convolution.target;
  for (Index place = part; place < map.in_image(); place += parts) {
    for_each_part(map.batch, kGroup, [&](Index first, Index count) {
      const Range images{first, first + count};
      features.gather(place, images);
      for (Index panel = 0; panel < map.panels(); ++panel) visit(place, images, panel);
    });
  }
}

// Replaces activations by the gradients that ReLU lets through, and adds those to `sums`.
void pass_gradients(const float* gradients, Index count, float* activations, float* sums) {
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    const Wide::Vector zero = {};
    Wide::Vector sum = Wide::load(sums + lane);
    for (Index at = lane; at < count * kPanel; at += kPanel) {
      const Wide::Vector value =
          Wide::load(activations + at) > zero ? Wide::load(gradients + at) : zero;
      Wide::store(activations + at, value);
      sum += value;
    }
    Wide::store(sums + lane, sum);
  }
}

// One part's share of the gradients. `matrices` and `bias` are its own sums; `dense` is common.
void sum_gradients(const Primary& stage, Features& features, Index part, Index parts,
                   const float* gradient, Scratch& scratch, float* matrices, float* bias,
                   float* dense) {
  const Convolution& conv = stage.convolution;
  const Index outputs = stage.outputs, pixels = features.pixel_count();
  const Rows<float> transposed{scratch.take(pixels * outputs * kPanel), outputs * kPanel};
  float* before_relu = scratch.take(kFewSize);
  std::fill_n(transposed.first, pixels * transposed.stride, 0.f);

  for_each_panel(stage, part, parts, features, [&](Index place, Range images, Index panel) {
    const Index width = conv.target.panel_width(panel);
    for_each_part(images.size(), kFew, [&](Index first, Index count) {
      const float* given = gradient + (images.begin + first) * outputs;
      features.compute(panel, first, count);
      for (Index pixel = 0; pixel < pixels; ++pixel) {
        float* values = features.pixel(pixel);
        const Index offset = features.dense_offset(place, pixel, panel);
        if (offset < 0) {
          std::fill_n(values, count * kPanel, 0.f);
          continue;
        }
        features.activate(pixel, count);
        matmul({width, count, outputs}, Left{values, kPanel}.transposed(), {given, outputs},
               {dense + offset, outputs}, images.begin + first ? Write::kAdd : Write::kSet,
               {stage.dense + offset});
        if (first == 0) {
          transpose({stage.dense + offset, outputs}, {transposed[pixel], kPanel}, width, outputs);
        }
        matmul({count, outputs, kPanel}, {given, outputs}, {transposed[pixel], kPanel},
               {before_relu, kPanel}, Write::kSet, {dense + offset + width * outputs});
        pass_gradients(before_relu, count, values, bias + panel * kPanel);
      }
      features.transform_gradients(count);
      for (Index point = 0; point < conv.target.points(); ++point) {
        matmul({conv.source.channels, count, kPanel}, features.inputs(point, first).transposed(),
               {features.point(point), kPanel},
               {matrices + conv.matrix_offset(point, 0, panel), kPanel}, Write::kAdd);
      }
    });
  });
}

Index count_parts(const Primary& stage) {
  return std::min(kMostParts, stage.convolution.target.in_image());
}

}  // namespace

const char* Primary::mismatch() const {
  if (!convolution.source.algebra.forward.is_one() ||
      !convolution.target.algebra.forward.is_one()) {
    return "primary capsules take a real convolution";
  }
  if (!convolution.target.is_partition()) return "the feature map's tiles must not overlap";
  if (convolution.target.grids[0].span != 1 || convolution.target.grids[0].tiles != 1) {
    return "the feature map must be flat";
  }
  if (outputs <= 0 || outputs % kLine) return "the outputs must fill whole cache lines";
  return convolution.mismatch();
}

void dense_primary(const Threads& threads, const Primary& stage, float* result) {
  assert(!stage.mismatch() && result);
  const Convolution& conv = stage.convolution;
  const auto shared = Scratch::for_call();
  const float* matrices = transform_filters(threads, conv, stage.kernel, *shared);
  const Index parts = count_parts(stage), outputs = stage.outputs;
  const Index size = conv.target.batch * outputs;
  const Rows<float> sums{shared->take(parts * size), size};
  threads.for_each(parts, [&](Index part) {
    Features features(stage, matrices, Scratch::for_task());
    std::fill_n(sums[part], size, 0.f);
    for_each_panel(stage, part, parts, features, [&](Index place, Range images, Index panel) {
      for_each_part(images.size(), kFew, [&](Index first, Index count) {
        features.compute(panel, first, count);
        for (Index pixel = 0; pixel < features.pixel_count(); ++pixel) {
          const Index offset = features.dense_offset(place, pixel, panel);
          if (offset < 0) continue;
          features.activate(pixel, count);
          const Index width = conv.target.panel_width(panel);
          const float* weights = stage.dense + offset;
          matmul({count, width, outputs}, {features.pixel(pixel), kPanel}, {weights, outputs},
                 {sums[part] + (images.begin + first) * outputs, outputs}, Write::kAdd,
                 {weights + width * outputs});
        }
      });
    });
  });
  sum_rows({sums.first, size}, parts, result, size);
}

void dense_primary_gradients(const Threads& threads, const Primary& stage, const float* gradient,
                             PrimaryGradients gradients) {
  assert(!stage.mismatch() && gradient && gradients.kernel && gradients.bias && gradients.dense);
  const Convolution& conv = stage.convolution;
  const auto shared = Scratch::for_call();
  const float* matrices = transform_filters(threads, conv, stage.kernel, *shared);
  const Index parts = count_parts(stage);
  const Index kernel_size = conv.filters.packed_size(), bias_size = conv.target.panels() * kPanel;
  const Rows<float> kernels{shared->take(parts * kernel_size), kernel_size};
  const Rows<float> biases{shared->take(parts * bias_size), bias_size};
  threads.for_each(parts, [&](Index part) {
    Scratch& scratch = Scratch::for_task();
    Features features(stage, matrices, scratch);
    float* sums = scratch.take(conv.matrices_size());
    std::fill_n(sums, conv.matrices_size(), 0.f);
    std::fill_n(biases[part], bias_size, 0.f);
    sum_gradients(stage, features, part, parts, gradient, scratch, sums, biases[part],
                  gradients.dense);
    transform_filters_back(conv, sums, scratch, kernels[part]);
  });
  conv.filters.unpack(threads, kernels.first, parts, {gradients.kernel});
  sum_rows({biases.first, bias_size}, parts, gradients.bias, conv.target.channels);
}

}  // namespace hyperjax
