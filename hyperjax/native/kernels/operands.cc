#include "operands.h"

#include <algorithm>

namespace hyperjax {

Spreader::Spreader(const Tiles& tiles, Index capacity, Scratch& scratch)
    : tiles_(tiles), operand_(scratch.take(capacity * tiles.product_size())) {}

Rows<const float> Spreader::operand(const float* points, Index count, Index product) {
  assert(count > 0 && 0 <= product && product < tiles_.products());
  const Sparse& algebra = tiles_.algebra.forward;
  if (algebra.is_pick(product)) {
    return {points + algebra.begin(product)->column * tiles_.channels, tiles_.point_size()};
  }
  for (Index panel = 0; panel < tiles_.panels(); ++panel) {
    tiles_.spread(points, count, panel, {operand_ + panel * kPanel, 0, {product, product + 1}},
                  tiles_.product_size());
  }
  return {operand_, tiles_.product_size()};
}

Folder::Folder(const Tiles& tiles, Index capacity, Scratch& scratch) : tiles_(tiles) {
  const Index size = staggered(capacity * tiles.product_size());
  products_ = {scratch.take(tiles.products() * size), size};
}

Rows<float> Folder::result(float* points, Index product) const {
  return {tiles_.algebra.back.is_one() ? points : products_[product], tiles_.product_size()};
}

void Folder::fold(Index count, float* points) const {
  if (tiles_.algebra.back.is_one()) return;
  for (Index panel = tiles_.panels() - 1; panel >= 0; --panel) {
    tiles_.fold({products_.first + panel * kPanel, products_.stride}, tiles_.product_size(), count,
                panel, points);
  }
}

SharedOperands::SharedOperands(const Tiles& tiles, Index capacity, Scratch& scratch)
    : tiles_(tiles),
      matrix_size_(staggered(capacity * kPanel)),
      data_(scratch.take(tiles.panels() * tiles.products() * tiles.points() * matrix_size_)) {}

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
    tiles_.gather(images, range.begin + index, {tile, size}, scratch.take(tiles_.work_size()));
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
      tiles_.scatter({tile, size}, index, images, epilogue, work);
    }
  });
}

}  // namespace hyperjax
