#include "tiles.h"

#include <algorithm>

namespace hyperjax {
namespace {

// The channels that are transformed at a time, so that half-transformed tiles stay in L1.
constexpr Index kSlice = 128;

// The slots of a tile that are present, and where they lie in the array.
class Place {
 public:
  Place(const Tiles& tiles, Index tile) : height_(tiles.grids[1].span) {
    const auto coordinates = tiles.coordinates(tile);
    Index stride = tiles.pixel_size();
    for (int axis = 2; axis >= 0; --axis) {
      const Grid& grid = tiles.grids[axis];
      slots_[axis] = grid.slots(coordinates[axis]);
      strides_[axis] = stride * grid.pitch;
      offset_ += stride * grid.pixel(coordinates[axis], slots_[axis].begin);
      last_ += stride * grid.pixel(coordinates[axis], slots_[axis].end - 1);
      stride *= grid.size;
    }
    image_end_ = stride;
    offset_ += stride * tiles.in_array(tile / tiles.in_image());
  }

  bool is_empty() const {
    return std::min({slots_[0].size(), slots_[1].size(), slots_[2].size()}) <= 0;
  }
  // From the first line that is present to the last. In a volume, some between may be absent.
  Range lines() const {
    return {slots_[0].begin * height_ + slots_[1].begin,
            (slots_[0].end - 1) * height_ + slots_[1].end};
  }
  // Whether so many floats from each pixel lie within its image.
  bool can_read(Index floats) const { return last_ + floats <= image_end_; }
  bool has_gaps() const { return lines().size() > slots_[0].size() * slots_[1].size(); }

  // Calls visit(line, its pixels) for each line that is present.
  template <class Float, class Visit>
  void for_each_line(Float* images, Visit visit) const {
    for (Index plane = 0; plane < slots_[0].size(); ++plane) {
      for (Index row = 0; row < slots_[1].size(); ++row) {
        Float* first = images + offset_ + plane * strides_[0] + row * strides_[1];
        visit(lines().begin + plane * height_ + row, Rows<Float>{first, strides_[2], slots_[2]});
      }
    }
  }

 private:
  Range slots_[3];
  Index strides_[3], offset_ = 0, height_;
  Index last_ = 0, image_end_;  // From the image's start.
};

template <class Visit>
void for_each_slice(Index channels, Visit visit) {
  for_each_part(divide_up(channels, kLine), kSlice / kLine, [&](Index line, Index lines) {
    visit(line * kLine, std::min(lines * kLine, channels - line * kLine));
  });
}

}  // namespace

Index Tiles::panel_width(Index panel) const { return std::min(kPanel, channels - panel * kPanel); }

Index Tiles::work_size() const { return down.inputs() * across.outputs() * kSlice; }

void Tiles::gather(const float* images, Index tile, const Rows<float>& points, float* work) const {
  assert(0 <= tile && tile < count() && points.stride >= std::max<Index>(pixel_size(), kLanes));
  const Place place(*this, tile);
  // A thin pixel is read as a whole vector, whose other lanes are then padding.
  const Index size = std::max<Index>(pixel_size(), place.can_read(kLanes) ? kLanes : 0);
  const Index width = across.outputs();
  if (place.is_empty()) {
    for (Index point = 0; point < this->points(); ++point) std::fill_n(points[point], size, 0.f);
    return;
  }
  if (down.forward.is_one()) {
    place.for_each_line(images, [&](Index, const Rows<const float>& pixels) {
      combine(across.forward, pixels, points, size);
    });
    return;
  }
  const Rows<float> lines{work, width * kSlice, place.lines()};
  if (place.has_gaps()) std::fill_n(work, lines.present.size() * lines.stride, 0.f);
  for_each_slice(size, [&](Index channel, Index length) {
    place.for_each_line(images + channel, [&](Index line, const Rows<const float>& pixels) {
      if (down.reads(line)) combine(across.forward, pixels, {lines[line], kSlice}, length);
    });
    for (Index column = 0; column < width; ++column) {
      combine(down.forward, {work + column * kSlice, lines.stride, lines.present},
              {points[column] + channel, width * points.stride}, length);
    }
  });
}

void Tiles::scatter(const Rows<const float>& points, Index tile, float* images,
                    const Epilogue& epilogue, float* work) const {
  assert(0 <= tile && tile < count() && points.stride >= pixel_size());
  const Place place(*this, tile);
  if (place.is_empty()) return;
  const Index size = pixel_size(), width = across.outputs();
  const Write write = is_disjoint() ? Write::kSet : Write::kAdd;
  if (down.back.is_one()) {
    place.for_each_line(images, [&](Index, const Rows<float>& pixels) {
      combine(across.back, points, pixels, size, write);
    });
  } else {
    const Rows<float> lines{work, width * kSlice, place.lines()};
    for_each_slice(size, [&](Index channel, Index length) {
      for (Index column = 0; column < width; ++column) {
        combine(down.back, {points[column] + channel, width * points.stride},
                {work + column * kSlice, lines.stride, lines.present}, length);
      }
      place.for_each_line(images + channel, [&](Index line, const Rows<float>& pixels) {
        combine(across.back, {lines[line], kSlice}, pixels, length, write);
      });
    });
  }
  if (!epilogue.scale) return;
  place.for_each_line(images, [&](Index, const Rows<float>& pixels) {
    for (Index slot = pixels.present.begin; slot < pixels.present.end; ++slot) {
      epilogue.apply(images, images, pixels[slot] - images, size);
    }
  });
}

void Tiles::spread(const float* points, Index count, Index panel, const Rows<float>& products,
                   Index step) const {
  for (Index lane = 0; lane < panel_width(panel); lane += kLanes) {
    combine_spaced(algebra.forward, {points + panel * kPanel + lane, channels}, point_size(),
                   {products.first + lane, products.stride}, step, count);
  }
}

void Tiles::fold(const Rows<const float>& products, Index step, Index count, Index panel,
                 float* points) const {
  for (Index lane = round_up(panel_width(panel), kLanes) - kLanes; lane >= 0; lane -= kLanes) {
    combine_spaced(algebra.back, {products.first + lane, products.stride}, step,
                   {points + panel * kPanel + lane, channels}, point_size(), count);
  }
}

PixelPrefetch::PixelPrefetch(const Tiles& tiles, const float* images, Range range, Index steps)
    : images_(images) {
  const auto& [depth, down, across] = tiles.grids;
  const Index extent = down.span * down.pitch;
  if (!images || depth.span > 1 || extent < down.step) return;
  // Each tile asks for an equal share of the memory, in order. Where the range is a part of a row
  // of tiles, that serves the next row.
  const Index row_size = across.size * tiles.pixel_size();
  const Index image_size = tiles.pixels() * tiles.pixel_size(), row = across.tiles * down.phases;
  const Index lead = range.size() < row && row < tiles.in_image() ? row : 0;
  const Index overlap = std::max<Index>(0, down.start + extent - down.step);
  const auto offset = [&](Index tile) {
    const Index share = (tile + lead) * image_size / tiles.in_image();
    const Index below = tile % tiles.in_image() ? overlap * row_size : 0;
    return std::min(share + below, tiles.batch * image_size);
  };
  next_ = offset(range.begin);
  end_ = offset(range.end);
  each_ = round_up(divide_up(end_ - next_, steps), kLine);
}

}  // namespace hyperjax
