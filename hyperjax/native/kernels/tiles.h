// Images cut into tiles, and the way between a tile's pixels and the operands of its products:
//
//   pixels  --gather-->  points  --spread-->  products
//           <--scatter--         <---fold---
//
// A convolution's input and its output are both described like this, each by its own matrices.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "combine.h"
#include "epilogue.h"
#include "simd.h"

namespace hyperjax {

// Channels are multiplied in panels of this many.
constexpr Index kPanel = 32;

// The tiles along one axis. A tile has `span` slots, on pixels that lie `pitch` apart. A dilated
// window needs several interleaved `phases` of tiles.
struct Grid {
  Index size = 1;       // The pixels in the image.
  Range used = {0, 1};  // Those that the convolution involves. A slot on any other is absent.
  Index span = 1, pitch = 1;
  Index tiles = 1;  // In all phases.
  Index start = 0, step = 1;
  Index phases = 1, phase_step = 1;

  Index pixel(Index tile, Index slot) const {
    if (phases == 1) return start + tile * step + slot * pitch;
    return start + tile / phases * step + tile % phases * phase_step + slot * pitch;
  }
  // Those that are present.
  Range slots(Index tile) const {
    const auto reaching = [&, first = pixel(tile, 0)](Index limit) {
      const Index distance = std::max<Index>(0, limit - first);
      return std::min(span, pitch == 1 ? distance : divide_up(distance, pitch));
    };
    return {reaching(used.begin), reaching(used.end)};
  }
  bool is_sound() const {
    return 0 <= used.begin && used.end <= size && std::min({span, pitch, tiles, step, phases}) > 0;
  }
  bool is_disjoint() const { return phases == pitch && phase_step == 1 && step == span * pitch; }
  bool is_partition() const {
    return is_disjoint() && used.size() == size && start <= 0 &&
           start + tiles / phases * step >= size;
  }
};

// The layout of (batch, depth, height, width, components · groups · channels). A line of a tile is
// its slots at one depth and height.
struct Tiles {
  Index batch;
  std::array<Grid, 3> grids;
  Transform down;     // From lines to rows of points.
  Transform across;   // From the slots in a line to the points in a row.
  Transform algebra;  // From components to products.
  Index channels;     // In one group of one component.
  Index groups = 1;
  std::vector<Index> selected = {};  // Where the batch's images lie in the array, if not in a row.

  // Makes a batch of some of the array's images.
  void select(const std::vector<Index>& images) {
    batch = static_cast<Index>(images.size());
    selected = images;
  }
  Index in_array(Index image) const { return selected.empty() ? image : selected[image]; }
  // A tile's number along each axis.
  std::array<Index, 3> coordinates(Index tile) const {
    const Index row = tile / grids[2].tiles;
    return {row / grids[1].tiles % grids[0].tiles, row % grids[1].tiles, tile % grids[2].tiles};
  }
  Index in_image() const { return grids[0].tiles * grids[1].tiles * grids[2].tiles; }
  Index count() const { return batch * in_image(); }
  Index pixels() const { return grids[0].size * grids[1].size * grids[2].size; }
  Index points() const { return down.outputs() * across.outputs(); }
  // Each of the algebra's products is one for each group.
  Index products() const { return algebra.outputs() * groups; }
  Index component_size() const { return groups * channels; }
  Index pixel_size() const { return algebra.inputs() * component_size(); }
  Index panels() const { return divide_up(channels, kPanel); }
  Index panel_width(Index panel) const;
  // The room for one point of a tile, and for one of the algebra's products: whole vectors must
  // fit. Rows of whole kilobytes would all fall in a few sets of the cache.
  Index point_size() const {
    return round_up(pixel_size() - component_size() + product_size(), kLine);
  }
  Index product_size() const {
    const Index size = component_size() - channels + round_up(channels, kLanes);
    return round_up(size + (size % 256 == 0), kLine);
  }
  // Whether no two tiles share a pixel. If some do, one thread must scatter all the tiles of an
  // image, in order.
  bool is_disjoint() const {
    return std::all_of(grids.begin(), grids.end(), std::mem_fn(&Grid::is_disjoint));
  }
  // Whether they also leave no pixel out. If not, the images must be cleared before a scatter.
  bool is_partition() const {
    return std::all_of(grids.begin(), grids.end(), std::mem_fn(&Grid::is_partition));
  }

  // Successive tiles lie point_size() apart in `points`. `work` has room for work_size() floats.
  Index work_size() const;
  void gather(const float* images, Range tiles, const Rows<float>& points, float* work) const;
  void scatter(const Rows<const float>& points, Range tiles, float* images,
               const Epilogue& epilogue, float* work) const;

  // With no groups, for one panel of `count` points, which lie point_size() apart. Each product has
  // the panel's channels of successive points `step` apart. Panels must be folded from last to
  // first, because the last vector of a component runs into the first of the next.
  void spread(const float* points, Index count, Index panel, const Rows<float>& products,
              Index step) const;
  void fold(const Rows<const float>& products, Index step, Index count, Index panel,
            float* points) const;
};

// Asks for the pixels of some tiles a few at a time, between other work. Reading or writing them
// would otherwise wait for the memory, for longer than it takes to transform them.
class PixelPrefetch {
 public:
  // `images` may be null. `steps` calls of step() ask for all that `range` needs.
  PixelPrefetch(const Tiles& tiles, const float* images, Range range, Index steps);

  void step() {
    for (const Index end = std::min(next_ + each_, end_); next_ < end; next_ += kLine) {
      __builtin_prefetch(images_ + next_, 0, 2);
    }
  }

 private:
  const float* images_;
  Index next_ = 0, end_ = 0, each_ = 0;
};

}  // namespace hyperjax
