#include "tiles.h"

#include <algorithm>

namespace hyperjax {
namespace {

// The channels that are transformed at a time, so that half-transformed tiles stay in L1.
constexpr Index kSlice = 128;

// The part of a tile that is inside its image, and where that part begins.
struct Window {
  Range rows, columns;
  Index offset;

  bool is_empty() const { return rows.size() <= 0 || columns.size() <= 0; }
};

Window locate(const Tiles& tiles, Index tile) {
  const Index image = tiles.image_of(tile), place = tile % tiles.in_image();
  const Index top = tiles.down.start + place / tiles.across.tiles * tiles.down.step;
  const Index left = tiles.across.start + place % tiles.across.tiles * tiles.across.step;
  const auto inside = [](const TiledAxis& axis, Index first) {
    return Range{std::max<Index>(0, -first), std::min(axis.span(), axis.size - first)};
  };
  const Range rows = inside(tiles.down, top), columns = inside(tiles.across, left);
  const Index row = image * tiles.down.size + top + rows.begin;
  return {rows, columns, (row * tiles.across.size + left + columns.begin) * tiles.pixel_size()};
}

template <class Visit>
void for_each_slice(Index channels, Visit visit) {
  for_each_part(divide_up(channels, kLine), kSlice / kLine, [&](Index line, Index lines) {
    visit(line * kLine, std::min(lines * kLine, channels - line * kLine));
  });
}

}  // namespace

Index Tiles::panel_width(Index panel) const { return std::min(kPanel, channels - panel * kPanel); }

Index Tiles::work_size() const { return down.span() * across.points() * kSlice; }

void Tiles::gather(const float* images, Index tile, Rows<float> points, float* work) const {
  assert(0 <= tile && tile < count() && points.stride >= pixel_size());
  const Window window = locate(*this, tile);
  const Index size = pixel_size(), width = across.points();
  if (window.is_empty()) {
    for (Index point = 0; point < this->points(); ++point) std::fill_n(points[point], size, 0.f);
    return;
  }
  const auto pixels = [&](Index row, Index channel) {
    const float* first = images + window.offset + row * across.size * size + channel;
    return Rows<const float>{first, size, window.columns};
  };
  if (down.transform.forward.is_one()) {
    combine(across.transform.forward, pixels(0, 0), points, size);
    return;
  }
  for_each_slice(size, [&](Index channel, Index length) {
    for (Index row = 0; row < window.rows.size(); ++row) {
      combine(across.transform.forward, pixels(row, channel), {work + row * width * kSlice, kSlice},
              length);
    }
    for (Index column = 0; column < width; ++column) {
      combine(down.transform.forward, {work + column * kSlice, width * kSlice, window.rows},
              {points[column] + channel, width * points.stride}, length);
    }
  });
}

void Tiles::scatter(Rows<const float> points, Index tile, float* images, const Epilogue& epilogue,
                    float* work) const {
  assert(0 <= tile && tile < count() && points.stride >= pixel_size());
  const Index size = pixel_size(), width = across.points(), row_size = across.size * size;
  const Write write = is_partition() ? Write::kSet : Write::kAdd;
  if (write == Write::kAdd && tile % in_image() == 0) {
    std::fill_n(images + image_of(tile) * down.size * row_size, down.size * row_size, 0.f);
  }
  const Window window = locate(*this, tile);
  if (window.is_empty()) return;
  const auto pixels = [&](Index row, Index channel) {
    return Rows<float>{images + window.offset + row * row_size + channel, size, window.columns};
  };
  if (down.transform.back.is_one()) {
    combine(across.transform.back, points, pixels(0, 0), size, write);
  } else {
    for_each_slice(size, [&](Index channel, Index length) {
      for (Index column = 0; column < width; ++column) {
        combine(down.transform.back, {points[column] + channel, width * points.stride},
                {work + column * kSlice, width * kSlice, window.rows}, length);
      }
      for (Index row = 0; row < window.rows.size(); ++row) {
        combine(across.transform.back, {work + row * width * kSlice, kSlice}, pixels(row, channel),
                length, write);
      }
    });
  }
  if (!epilogue.scale) return;
  for (Index row = 0; row < window.rows.size(); ++row) {
    for (Index column = 0; column < window.columns.size(); ++column) {
      epilogue.apply(images, images, window.offset + row * row_size + column * size, size);
    }
  }
}

void Tiles::spread(const float* points, Index count, Index panel, Rows<float> products,
                   Index step) const {
  for (Index lane = 0; lane < panel_width(panel); lane += kLanes) {
    combine_spaced(algebra.forward, {points + panel * kPanel + lane, channels}, point_size(),
                   {products.first + lane, products.stride, products.present}, step, count);
  }
}

void Tiles::fold(Rows<const float> products, Index step, Index count, Index panel,
                 float* points) const {
  for (Index lane = round_up(panel_width(panel), kLanes) - kLanes; lane >= 0; lane -= kLanes) {
    combine_spaced(algebra.back, {products.first + lane, products.stride}, step,
                   {points + panel * kPanel + lane, channels}, point_size(), count);
  }
}

PixelPrefetch::PixelPrefetch(const Tiles& tiles, const float* images, Range range, Index steps)
    : images_(images) {
  if (!images || tiles.down.span() < tiles.down.step) return;
  // Each tile asks for an equal share of the memory, in order. Where the range is a part of a row
  // of tiles, that serves the next row.
  const Index image_size = tiles.down.size * tiles.across.size * tiles.pixel_size();
  const Index lead = range.size() < tiles.across.tiles ? tiles.across.tiles : 0;
  const Index overlap = std::max<Index>(0, tiles.down.start + tiles.down.span() - tiles.down.step);
  const auto offset = [&](Index tile) {
    const Index share = (tile + lead) * image_size / tiles.in_image();
    const Index below = tile % tiles.in_image() ? overlap * image_size / tiles.down.size : 0;
    return std::min(share + below, tiles.batch * image_size);
  };
  next_ = offset(range.begin);
  end_ = offset(range.end);
  each_ = round_up(divide_up(end_ - next_, steps), kLine);
}

}  // namespace hyperjax
