// Two ways to hold many tiles as the operands of matrix products.
//
// These classes own nothing. Each refers to its `Tiles`, which must outlive it, and to room for
// `capacity` tiles in a scratch, so it ends with that scratch's task or lease. A `Spreader` or a
// `Folder` belongs to one task. `SharedOperands` belongs to a call, whose stages take turns at it:
// gather, multiply, scatter. Within a stage each task writes its own rows or matrices, and the end
// of `Threads::for_each` orders one stage before the next.
//
// Rows are padded to whole vectors, which the products read and write. The padding holds arbitrary
// values, NaN too. Those stay in their own lanes, and are never copied to a result.
#pragma once

#include "scratch.h"
#include "threads.h"
#include "tiles.h"

namespace hyperjax {

// Gives one thread the operands at a single point, (tile, channel), from (tile, point_size). They
// are made just before they are used, so that they never leave the cache.
class Spreader {
 public:
  Spreader(const Tiles& tiles, Index capacity, Scratch& scratch);

  void spread(const float* points, Index count);
  // Valid until the next spread().
  Rows<const float> operand(Index product) const;

 private:
  const Tiles& tiles_;
  const float* points_ = nullptr;
  Range sums_;  // The other products just pick a component, and are read in place.
  Sparse to_sums_;
  Rows<float> products_;
};

// The other way: takes one thread's results at a single point.
class Folder {
 public:
  Folder(const Tiles& tiles, Index capacity, Scratch& scratch);

  // Where to put a product that fold() is to turn into these points. Write them in order, since
  // the last vector of a group runs into the next.
  Rows<float> result(float* points, Index product) const;
  void fold(Index count, float* points) const;

 private:
  const Tiles& tiles_;
  Rows<float> products_;
};

// All threads' operands at every point, (panel, product, point, tile, kPanel). Not for groups.
class SharedOperands {
 public:
  SharedOperands(const Tiles& tiles, Index capacity, Scratch& scratch);

  // A matrix (tile, kPanel) for each point.
  Rows<float> at(Index panel, Index product) const;
  void gather(const Threads& threads, const float* images, Range range) const;
  void scatter(const Threads& threads, Range range, float* images, const Epilogue& epilogue) const;

 private:
  const Tiles& tiles_;
  Index matrix_size_;
  float* data_;
};

}  // namespace hyperjax
