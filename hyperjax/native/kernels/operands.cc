#include "operands.h"

#include <algorithm>

namespace hyperjax {

namespace {

Range without_picks(const Sparse& matrix) {
  Range rows{0, matrix.rows()};
  while (rows.size() > 0 && matrix.is_pick(rows.end - 1)) --rows.end;
  while (rows.size() > 0 && matrix.is_pick(rows.begin)) ++rows.begin;
  return rows;
}

}  // namespace

Spreader::Spreader(const Tiles& tiles, Index capacity, Scratch& scratch)
    : tiles_(tiles),
      sums_(without_picks(tiles.algebra.forward)),
      to_sums_(tiles.algebra.forward.slice(sums_)) {
  const Index size = staggered(capacity * tiles.product_size());
  products_ = {scratch.take(std::max<Index>(1, sums_.size() * size)), size};
}

void Spreader::spread(const float* points, Index count) {
  assert(points && count > 0);
  points_ = points;
  for (Index lane = 0; sums_.size() > 0 && lane < tiles_.component_size(); lane += kLanes) {
    combine_spaced(to_sums_, {points + lane, tiles_.component_size()}, tiles_.point_size(),
                   {products_.first + lane, products_.stride}, tiles_.product_size(), count);
  }
}

Rows<const float> Spreader::operand(Index product) const {
  assert(points_ && 0 <= product && product < tiles_.products());
  const Index row = product / tiles_.groups, group = product % tiles_.groups * tiles_.channels;
  if (sums_.holds(row)) return {products_[row - sums_.begin] + group, tiles_.product_size()};
  const Index component = tiles_.algebra.forward.begin(row)->column;
  return {points_ + component * tiles_.component_size() + group, tiles_.point_size()};
}

Folder::Folder(const Tiles& tiles, Index capacity, Scratch& scratch) : tiles_(tiles) {
  const Index size = staggered(capacity * tiles.product_size());
  products_ = {scratch.take(tiles.algebra.outputs() * size), size};
}

Rows<float> Folder::result(float* points, Index product) const {
  float* first = tiles_.algebra.back.is_one() ? points : products_[product / tiles_.groups];
  return {first + product % tiles_.groups * tiles_.channels, tiles_.product_size()};
}

void Folder::fold(Index count, float* points) const {
  if (tiles_.algebra.back.is_one()) return;
  // From last to first, because the last vector of a component runs into the first of the next.
  for (Index lane = round_up(tiles_.component_size(), kLanes) - kLanes; lane >= 0; lane -= kLanes) {
    combine_spaced(tiles_.algebra.back, {products_.first + lane, products_.stride},
                   tiles_.product_size(), {points + lane, tiles_.component_size()},
                   tiles_.point_size(), count);
  }
}

SharedOperands::SharedOperands(const Tiles& tiles, Index capacity, Scratch& scratch)
    : tiles_(tiles),
      matrix_size_(staggered(capacity * kPanel)),
      data_(scratch.take(tiles.panels() * tiles.products() * tiles.points() * matrix_size_)) {
  assert(tiles.groups == 1);
}

Rows<float> SharedOperands::at(Index panel, Index product) const {
  assert(0 <= panel && panel < tiles_.panels() && 0 <= product && product < tiles_.products());
  const Index matrix = (panel * tiles_.products() + product) * tiles_.points();
  return {data_ + matrix * matrix_size_, matrix_size_};
}

void SharedOperands::gather(const Threads& threads, const float* images, Range range) const {
  assert(0 <= range.begin && range.end <= tiles_.count() && range.size() * kPanel <= matrix_size_);
  const Index points = tiles_.points(), size = tiles_.point_size();
  threads.for_each(range.size(), [&](Index index) {
    Scratch& scratch = Scratch::for_task();
    float* tile = scratch.take(points * size);
    tiles_.gather(images, {range.begin + index, range.begin + index + 1}, {tile, size},
                  scratch.take(tiles_.work_size()));
    for (Index panel = 0; panel < tiles_.panels(); ++panel) {
      const Rows<float> products{at(panel, 0).first + index * kPanel, points * matrix_size_};
      tiles_.spread(tile, points, panel, products, matrix_size_);
    }
  });
}

void SharedOperands::scatter(const Threads& threads, Range range, float* images,
                             const Epilogue& epilogue) const {
  assert(0 <= range.begin && range.end <= tiles_.count() && range.size() * kPanel <= matrix_size_);
  const Index points = tiles_.points(), size = tiles_.point_size();
  const Index run = tiles_.is_disjoint() ? 1 : tiles_.in_image();
  const Index first_run = range.begin / run;
  threads.for_each(divide_up(range.end, run) - first_run, [&](Index task) {
    Scratch& scratch = Scratch::for_task();
    float* tile = scratch.take(points * size);
    float* work = scratch.take(tiles_.work_size());
    const Index begin = (first_run + task) * run, end = std::min(begin + run, range.end);
    for (Index index = std::max(begin, range.begin); index < end; ++index) {
      for (Index panel = tiles_.panels() - 1; panel >= 0; --panel) {
        const float* first = at(panel, 0).first + (index - range.begin) * kPanel;
        tiles_.fold({first, points * matrix_size_}, matrix_size_, points, panel, tile);
      }
      tiles_.scatter({tile, size}, {index, index + 1}, images, epilogue, work);
    }
  });
}

}  // namespace hyperjax
