// Images cut into tiles, and the way between a tile's pixels and the operands of its products:
//
//   pixels  --gather-->  points  --spread-->  products
//           <--scatter--         <---fold---
//
// A convolution's input and its output are both described like this, each by its own matrices.
#pragma once

#include <algorithm>
#include <vector>

#include "combine.h"
#include "epilogue.h"
#include "simd.h"

namespace hyperjax {

// Channels are multiplied in panels of this many.
constexpr Index kPanel = 32;

struct TiledAxis {
  Transform transform;  // From the pixels that a tile spans to its points.
  Index size;           // The pixels in the image.
  Index tiles;
  Index start, step;  // Tile t begins at pixel start + t · step, which may be outside the image.

  Index span() const { return transform.inputs(); }
  Index points() const { return transform.outputs(); }
  bool is_partition() const { return start == 0 && span() == step && tiles * step >= size; }
  Range inside(Range range) const {
    return {std::max<Index>(0, range.begin), std::min(range.end, size)};
  }
  Range pixels(Index tile) const {
    return inside({start + tile * step, start + tile * step + span()});
  }
};

// The layout of (batch, height, width, components · channels).
struct Tiles {
  Index batch;
  TiledAxis down, across;
  Transform algebra;                 // From components to products.
  Index channels;                    // In one component.
  std::vector<Index> selected = {};  // Where the batch's images lie in the array, if not in a row.

  // Makes a batch of some of the array's images.
  void select(const std::vector<Index>& images) {
    batch = static_cast<Index>(images.size());
    selected = images;
  }
  // The image of the array that holds a tile.
  Index image_of(Index tile) const {
    return selected.empty() ? tile / in_image() : selected[tile / in_image()];
  }
  Index in_image() const { return down.tiles * across.tiles; }
  Index count() const { return batch * in_image(); }
  Index points() const { return down.points() * across.points(); }
  Index products() const { return algebra.outputs(); }
  Index pixel_size() const { return algebra.inputs() * channels; }
  Index panels() const { return divide_up(channels, kPanel); }
  Index panel_width(Index panel) const;
  // The room for one point of a tile, and for one of its products: whole vectors must fit. Rows of
  // whole kilobytes would all fall in a few sets of the cache.
  Index point_size() const { return round_up(pixel_size() - channels + product_size(), kLine); }
  Index product_size() const { return round_up(channels + (channels % 256 == 0), kLine); }
  // Whether every pixel belongs to just one tile. If not, one thread must scatter all the tiles of
  // an image, in order.
  bool is_partition() const { return down.is_partition() && across.is_partition(); }

  // `work` has room for work_size() floats.
  Index work_size() const;
  void gather(const float* images, Index tile, Rows<float> points, float* work) const;
  void scatter(Rows<const float> points, Index tile, float* images, const Epilogue& epilogue,
               float* work) const;

  // For one panel of `count` points, which lie point_size() apart. Each product has the panel's
  // channels of successive points `step` apart. Panels must be folded from last to first, because
  // the last vector of a component runs into the first of the next.
  void spread(const float* points, Index count, Index panel, Rows<float> products,
              Index step) const;
  void fold(Rows<const float> products, Index step, Index count, Index panel, float* points) const;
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
