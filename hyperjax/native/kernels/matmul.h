// The second of two inner loops: a product of small dense matrices.
#pragma once

#include "combine.h"
#include "simd.h"

namespace hyperjax {

// The left operand, which is read one float at a time and so may lie either way.
struct Left {
  const float* data;
  Index row_stride, column_stride = 1;

  Left transposed() const { return {data, column_stride, row_stride}; }
};

// M, K and N. None is zero.
struct Sizes {
  Index rows, depth, columns;
};

// Arrays that later products will need. Asking for them faster than need be stalls this product.
struct Upcoming {
  const float *first = nullptr, *second = nullptr;
  Index floats = 0;  // In both together, if that is known.
};

// result = left · right. The rows of `right` and `result` are read and written in whole vectors,
// so both need room for that. Meanwhile, `upcoming` is brought into the cache.
void matmul(const Sizes& sizes, const Left& left, const Rows<const float>& right,
            const Rows<float>& result, Write write, const Upcoming& upcoming = {});

}  // namespace hyperjax
