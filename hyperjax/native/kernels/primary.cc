// A task takes the tiles at one place in many images, since those meet the same dense weights.
#include "primary.h"

#include <algorithm>

#include "matmul.h"

namespace hyperjax {
namespace {

// The images that are multiplied at a time, and the room for one panel of a point in them.
constexpr Index kGroup = 128, kPointSize = staggered(kGroup * kPanel);
// Each part of the places has sums of its own.
constexpr Index kMostParts = 64;

// Adds the bias to a pixel of `count` images, and applies ReLU.
void activate(const float* __restrict bias, Index count, float* __restrict values) {
  for (const float* end = values + count * kPanel; values < end; values += kPanel) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      const Wide::Vector value = Wide::load(values + lane) + Wide::load(bias + lane), zero = {};
      Wide::store(values + lane, value < zero ? zero : value);
    }
  }
}

// One panel of the feature map, at one tile's place in a group of images. It is made a column of
// points and a row of pixels at a time, so that only the half-transformed tile must stay in the
// cache.
class Features {
 public:
  Features(const Primary& stage, const float* matrices, Scratch& scratch)
      : stage_(stage),
        from_(stage.convolution.source),
        to_(stage.convolution.target),
        tile_(from_),
        matrices_(matrices),
        inputs_{nullptr, staggered(kGroup * from_.channels + kLanes)},
        line_{scratch.take(std::max(to_.down.outputs(), to_.across.inputs()) * kPointSize),
              kPointSize},
        half_(scratch.take(to_.down.inputs() * to_.across.outputs() * kPointSize)),
        work_(scratch.take(from_.work_size())),
        folded_(scratch.take(from_.grids[1].span * from_.grids[2].span * from_.channels)) {
    tile_.batch = 1;
    inputs_.first = scratch.take(from_.points() * inputs_.stride);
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
    const Unfolded& given = stage_.images;
    const Grid &down = from_.grids[1], &across = from_.grids[2];
    const auto [plane, row, column] = from_.coordinates(place);
    const Range ys = down.slots(row), xs = across.slots(column);
    tile_.grids[1] = {down.span, ys, down.span};
    tile_.grids[2] = {across.span, xs, across.span};
    for (Index i = 0; i < images.size(); ++i) {
      const float* image = given.values + (images.begin + i) * given.image_size;
      for (Index y = ys.begin; y < ys.end; ++y) {
        const float* line = image + down.pixel(row, y) * given.row_size;
        for (Index x = xs.begin; x < xs.end; ++x) {
          const float* pixel = line + across.pixel(column, x) * given.pixel_size;
          float* to = folded_ + (y * across.span + x) * from_.channels;
          for (const Index shift : given.shifts) *to++ = pixel[shift];
        }
      }
      tile_.gather(folded_, {0, 1}, {inputs_.first + i * from_.channels, inputs_.stride}, work_);
    }
  }

  // Calls visit(pixel, its activations as (image, kPanel)) for the `count` gathered images. With
  // `sums`, the visits leave gradients there, and those of the filters' matrices are added up.
  template <class Visit>
  void for_each_pixel(Index panel, Index count, float* sums, Visit visit) {
    const Index columns = to_.across.outputs(), width = to_.across.inputs();
    const Index length = count * kPanel;
    const Rows<const float> line{line_.first, kPointSize};
    const auto for_each_point = [&](Index column, auto multiply) {
      for (Index row = 0; row < to_.down.outputs(); ++row) {
        const Index point = row * columns + column;
        multiply(Left{inputs_[point], from_.channels},
                 stage_.convolution.matrix_offset(point, 0, panel), line_[row]);
      }
    };
    for (Index column = 0; column < columns; ++column) {
      for_each_point(column, [&](const Left& inputs, Index matrix, float* point) {
        matmul({count, from_.channels, kPanel}, inputs, {matrices_ + matrix, kPanel},
               {point, kPanel}, Write::kSet);
      });
      combine(to_.down.back, line, {half_ + column * kPointSize, columns * kPointSize}, length);
    }
    float bias[kPanel] = {};
    std::copy_n(stage_.bias + panel * kPanel, to_.panel_width(panel), bias);
    for (Index row = 0; row < to_.down.inputs(); ++row) {
      float* half = half_ + row * columns * kPointSize;
      combine(to_.across.back, {half, kPointSize}, line_, length);
      for (Index column = 0; column < width; ++column) {
        activate(bias, count, line_[column]);
        visit(row * width + column, line_[column]);
      }
      if (sums) combine(to_.across.forward, line, {half, kPointSize}, length);
    }
    for (Index column = 0; sums && column < columns; ++column) {
      combine(to_.down.forward, {half_ + column * kPointSize, columns * kPointSize}, line_, length);
      for_each_point(column, [&](const Left& inputs, Index matrix, float* point) {
        matmul({from_.channels, count, kPanel}, inputs.transposed(), {point, kPanel},
               {sums + matrix, kPanel}, Write::kAdd);
      });
    }
  }

 private:
  const Primary& stage_;
  const Tiles &from_, &to_;
  Tiles tile_;  // One tile of the source, as an image of its own in `folded_`.
  const float* matrices_;
  Rows<float> inputs_, line_;
  float *half_, *work_, *folded_;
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
  Wide::Vector totals[kPanel / kLanes];
  std::memcpy(totals, sums, sizeof totals);
  for (Index image = 0; image < count; ++image) {
    for (Index i = 0; i < kPanel / kLanes; ++i) {
      const Index at = image * kPanel + i * kLanes;
      const Wide::Vector zero = {}, gradient = Wide::load(gradients + at);
      const Wide::Vector value = Wide::load(activations + at) > zero ? gradient : zero;
      Wide::store(activations + at, value);
      totals[i] += value;
    }
  }
  std::memcpy(sums, totals, sizeof totals);
}

// One part's share of the gradients. `matrices` and `bias` are its own sums; `dense` is common.
void sum_gradients(const Primary& stage, Features& features, Index part, Index parts,
                   const float* gradient, Scratch& scratch, float* matrices, float* bias,
                   float* dense) {
  const Convolution& conv = stage.convolution;
  const Index outputs = stage.outputs;
  float *transposed = scratch.take(outputs * kPanel), *before_relu = scratch.take(kPointSize);

  for_each_panel(stage, part, parts, features, [&](Index place, Range images, Index panel) {
    const Index width = conv.target.panel_width(panel), count = images.size();
    const float* given = gradient + images.begin * outputs;
    if (width < kPanel) std::fill_n(transposed, outputs * kPanel, 0.f);
    features.for_each_pixel(panel, count, matrices, [&](Index pixel, float* values) {
      const Index offset = features.dense_offset(place, pixel, panel);
      if (offset < 0) {
        std::fill_n(values, count * kPanel, 0.f);
        return;
      }
      const Index next = std::max(offset, features.dense_offset(place, pixel + 1, panel));
      matmul({width, count, outputs}, Left{values, kPanel}.transposed(), {given, outputs},
             {dense + offset, outputs}, images.begin ? Write::kAdd : Write::kSet,
             {stage.dense + offset, nullptr, width * outputs});
      transpose({stage.dense + offset, outputs}, {transposed, kPanel}, width, outputs);
      matmul({count, outputs, kPanel}, {given, outputs}, {transposed, kPanel},
             {before_relu, kPanel}, Write::kSet, {dense + next, nullptr, width * outputs});
      pass_gradients(before_relu, count, values, bias + panel * kPanel);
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
  const auto& [depth, down, across] = convolution.source.grids;
  const Index last = (down.size - 1) * images.row_size + (across.size - 1) * images.pixel_size;
  const auto is_outside = [&](Index shift) {
    return shift < 0 || last + shift >= images.image_size;
  };
  if (depth.size != 1 || static_cast<Index>(images.shifts.size()) != convolution.source.channels ||
      std::any_of(images.shifts.begin(), images.shifts.end(), is_outside)) {
    return "each channel needs a shift that stays within a flat image";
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
      const Index width = conv.target.panel_width(panel), count = images.size();
      features.for_each_pixel(panel, count, nullptr, [&](Index pixel, float* values) {
        const Index offset = features.dense_offset(place, pixel, panel);
        if (offset < 0) return;
        const Index next = std::max(offset, features.dense_offset(place, pixel + 1, panel));
        matmul({count, width, outputs}, {values, kPanel}, {stage.dense + offset, outputs},
               {sums[part] + images.begin * outputs, outputs}, Write::kAdd,
               {stage.dense + next, nullptr, width * outputs});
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
