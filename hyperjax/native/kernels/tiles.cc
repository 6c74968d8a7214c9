#include "tiles.h"

#include <algorithm>

namespace hyperjax {
namespace {

// The channels that are transformed at a time, so that half-transformed tiles stay in L1.
constexpr Index kSlice = 128;

// A run of tiles at equal steps, with the same slots present, and where those lie in the array.
// Thin tiles would take longer to find than to transform, if each were found alone.
class Run {
 public:
  // It has up to `most` tiles, from `tile` on.
  Run(const Tiles& tiles, Index tile, Index most) : height_(tiles.grids[1].span) {
    const auto coordinates = tiles.coordinates(tile);
    Index stride = tiles.pixel_size();
    for (int axis = 2; axis >= 0; --axis) {
      const Grid& grid = tiles.grids[axis];
      slots_[axis] = grid.slots(coordinates[axis]);
      strides_[axis] = stride * grid.pitch;
      offset_ += stride * grid.pixel(coordinates[axis], slots_[axis].begin);
      room_ -= stride * grid.pixel(coordinates[axis], slots_[axis].end - 1);
      stride *= grid.size;
    }
    room_ += stride;
    offset_ += stride * tiles.in_array(tile / tiles.in_image());

    const Grid& across = tiles.grids[2];
    step_ = across.step * tiles.pixel_size();
    if (!tiles.down.forward.is_one()) most = std::min(most, kSlice / tiles.point_size());
    if (most <= 1 || across.phases > 1 || slots_[2].size() < across.span) return;
    if (tiles.in_image() == 1 && tiles.selected.empty() && can_read_vectors()) {
      step_ = stride;  // As in a dense layer, whose every row is an image.
      count_ = most;
    } else {
      const Index after = across.used.end - 1 - across.pixel(coordinates[2], across.span - 1);
      const Index readable = std::max<Index>(0, room_ - kLanes) / step_;
      count_ +=
          std::min({most - 1, across.tiles - 1 - coordinates[2], after / across.step, readable});
    }
  }

  Index count() const { return count_; }
  // From a tile's pixels to the next one's.
  Index step() const { return step_; }
  bool is_empty() const {
    return std::min({slots_[0].size(), slots_[1].size(), slots_[2].size()}) <= 0;
  }
  // From the first line that is present to the last. In a volume, some between may be absent.
  Range lines() const {
    return {slots_[0].begin * height_ + slots_[1].begin,
            (slots_[0].end - 1) * height_ + slots_[1].end};
  }
  // Whether a whole vector from each pixel lies within its image.
  bool can_read_vectors() const { return room_ >= kLanes; }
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
  Index room_ = 0;  // From the first tile's last pixel to the end of its image.
  Index count_ = 1, step_;
};

template <class Visit>
void for_each_slice(Index channels, Visit visit) {
  for_each_part(divide_up(channels, kLine), kSlice / kLine, [&](Index line, Index lines) {
    visit(line * kLine, std::min(lines * kLine, channels - line * kLine));
  });
}

// `combine` for each of `count` tiles, whose rows lie `from_step` and `to_step` apart.
void combine_tiles(const Sparse& matrix, const Rows<const float>& from, Index from_step,
                   const Rows<float>& to, Index to_step, Index count, Index length, Write write) {
  if (count == 1) return combine(matrix, from, to, length, write);
  assert(length >= kLanes && write == Write::kSet);
  for (Index start = 0; start < length; start += kLanes) {
    const Index lane = std::min(start, length - kLanes);
    combine_spaced(matrix, {from.first + lane, from.stride}, from_step,
                   {to.first + lane, to.stride}, to_step, count);
  }
}

void gather_run(const Tiles& tiles, const Run& run, const float* images, const Rows<float>& points,
                float* work) {
  // A thin pixel is read as a whole vector, whose other lanes are then padding.
  const Index size = std::max<Index>(tiles.pixel_size(), run.can_read_vectors() ? kLanes : 0);
  const Index width = tiles.across.outputs(), apart = tiles.point_size();
  const Index before_last = (run.count() - 1) * apart;
  const auto across = [&](const Rows<const float>& pixels, const Rows<float>& to, Index length) {
    combine_tiles(tiles.across.forward, pixels, run.step(), to, apart, run.count(), length,
                  Write::kSet);
  };
  if (run.is_empty()) {
    for (Index i = 0; i < tiles.points(); ++i) std::fill_n(points[i], before_last + size, 0.f);
  } else if (tiles.down.forward.is_one()) {
    run.for_each_line(images, [&](Index, const auto& pixels) { across(pixels, points, size); });
  } else {
    const Rows<float> lines{work, width * kSlice, run.lines()};
    if (run.has_gaps()) std::fill_n(work, lines.present.size() * lines.stride, 0.f);
    for_each_slice(size, [&](Index channel, Index length) {
      run.for_each_line(images + channel, [&](Index line, const Rows<const float>& pixels) {
        if (tiles.down.reads(line)) across(pixels, {lines[line], kSlice}, length);
      });
      for (Index column = 0; column < width; ++column) {
        combine(tiles.down.forward, {work + column * kSlice, lines.stride, lines.present},
                {points[column] + channel, width * points.stride}, before_last + length);
      }
    });
  }
}

void scatter_run(const Tiles& tiles, const Run& run, const Rows<const float>& points, float* images,
                 float* work) {
  const Index size = tiles.pixel_size(), width = tiles.across.outputs(), apart = tiles.point_size();
  const Write write = tiles.is_disjoint() ? Write::kSet : Write::kAdd;
  const auto across = [&](const Rows<const float>& from, const Rows<float>& pixels, Index length) {
    combine_tiles(tiles.across.back, from, apart, pixels, run.step(), run.count(), length, write);
  };
  if (tiles.down.back.is_one()) {
    run.for_each_line(images, [&](Index, const auto& pixels) { across(points, pixels, size); });
    return;
  }
  const Rows<float> lines{work, width * kSlice, run.lines()};
  for_each_slice(size, [&](Index channel, Index length) {
    for (Index column = 0; column < width; ++column) {
      combine(tiles.down.back, {points[column] + channel, width * points.stride},
              {work + column * kSlice, lines.stride, lines.present},
              (run.count() - 1) * apart + std::max<Index>(length, kLanes));
    }
    run.for_each_line(images + channel, [&](Index line, const Rows<float>& pixels) {
      across({lines[line], kSlice}, pixels, length);
    });
  });
}

}  // namespace

Index Tiles::panel_width(Index panel) const { return std::min(kPanel, channels - panel * kPanel); }

Index Tiles::work_size() const { return down.inputs() * across.outputs() * kSlice; }

void Tiles::gather(const float* images, Range tiles, const Rows<float>& points, float* work) const {
  assert(0 <= tiles.begin && tiles.end <= count() && points.stride >= pixel_size());
  for (Index done = 0; done < tiles.size();) {
    const Run run(*this, tiles.begin + done, pixel_size() > kSlice ? 1 : tiles.size() - done);
    gather_run(*this, run, images, {points.first + done * point_size(), points.stride}, work);
    done += run.count();
  }
}

void Tiles::scatter(const Rows<const float>& points, Range tiles, float* images,
                    const Epilogue& epilogue, float* work) const {
  assert(0 <= tiles.begin && tiles.end <= count() && points.stride >= pixel_size());
  const Index size = pixel_size();
  const bool takes_runs = kLanes <= size && size <= kSlice && is_disjoint();
  for (Index done = 0; done < tiles.size();) {
    const Run run(*this, tiles.begin + done, takes_runs ? tiles.size() - done : 1);
    const Rows<const float> own{points.first + done * point_size(), points.stride};
    done += run.count();
    if (run.is_empty()) continue;
    scatter_run(*this, run, own, images, work);
    if (!epilogue.scale) continue;
    run.for_each_line(images, [&](Index, const Rows<float>& pixels) {
      for (Index tile = 0; tile < run.count(); ++tile) {
        for (Index slot = pixels.present.begin; slot < pixels.present.end; ++slot) {
          epilogue.apply(images, images, pixels[slot] + tile * run.step() - images, size);
        }
      }
    });
  }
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
