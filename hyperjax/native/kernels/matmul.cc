#include "matmul.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace hyperjax {
namespace {

// So many rows of the right operand stay in L1 while all the left one goes by.
constexpr Index kKC = 128;
constexpr int kVectors = kNR / kLanes, kThin = 8;

struct Strides {
  Index depth, left_row, left_column, right, result, ahead;
};

// The sums of Height rows by Width vectors. Not inlined, since the loop needs every register for
// itself.
template <int Height, int Width>
__attribute__((noinline)) void microkernel(const float* left, const float* right, float* result,
                                           std::uintptr_t ahead, const Strides& strides,
                                           Write write) {
  static_assert(Height * Width <= kMR * kVectors);
  assert(0 < strides.depth && strides.depth <= kKC);
  Wide::Vector sums[Height][Width] = {};
  // Two pointers, each with offsets of one to three rows, take fewer registers than one for each.
  const Index row = strides.left_row;
  const float* halves[] = {left, left + (Height > 4 ? 4 * row : 0)};
  for (Index k = strides.depth; k > 0; --k) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    Wide::Vector values[Width];
#pragma GCC unroll 5
    for (int j = 0; j < Width; ++j) values[j] = Wide::load(right + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) {
      const float factor = halves[i / 4][i % 4 * row];
#pragma GCC unroll 5
      for (int j = 0; j < Width; ++j) sums[i][j] += factor * values[j];
    }
    ahead += strides.ahead;
    right += strides.right;
    for (const float*& half : halves) half += strides.left_column;
  }
  const Index result_stride = strides.result;
  if (write == Write::kAdd) {
    const float* earlier = result;
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i, earlier += result_stride) {
#pragma GCC unroll 5
      for (int j = 0; j < Width; ++j) sums[i][j] += Wide::load(earlier + j * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i, result += result_stride) {
#pragma GCC unroll 5
    for (int j = 0; j < Width; ++j) Wide::store(result + j * kLanes, sums[i][j]);
  }
}

// For a right operand that fits in registers, as that of a thin group does. Blocks of sums would
// take longer to clear and to store than to fill.
template <int Depth>
void row_by_row(Index rows, const Left& left, const Rows<const float>& right,
                const Rows<float>& result) {
  Wide::Vector values[Depth];
  for (int k = 0; k < Depth; ++k) values[k] = Wide::load(right[k]);
  const Index left_stride = left.row_stride, result_stride = result.stride;
  const float* factors = left.data;
  for (float* to = result.first; rows > 0; --rows, factors += left_stride, to += result_stride) {
    Wide::Vector sum = {};
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k) sum += factors[k] * values[k];
    Wide::store(to, sum);
  }
}

template <int Vectors>
void in_blocks(const Sizes& sizes, const Left& left, const Rows<const float>& right,
               const Rows<float>& result, Write write, const Upcoming& upcoming) {
  constexpr int kRows = kMR * kVectors / Vectors;
  // Integers, because they may run past the ends of their arrays. A prefetch never faults.
  auto next = reinterpret_cast<std::uintptr_t>(upcoming.first ? upcoming.first : right.first);
  auto other = reinterpret_cast<std::uintptr_t>(upcoming.second);
  const Index all_vectors = divide_up(sizes.columns, kLanes);
  const Index turns = divide_up(sizes.rows, kRows) * divide_up(all_vectors, Vectors) * sizes.depth;
  Index floats_ahead = upcoming.first ? kLanes : 0;
  if (upcoming.floats) floats_ahead = std::min(floats_ahead, divide_up(upcoming.floats, turns));
  const Index ahead = floats_ahead * sizeof(float);
  for_each_part(sizes.depth, kKC, [&](Index k, Index depth) {
    const Strides strides{depth,        left.row_stride, left.column_stride,
                          right.stride, result.stride,   ahead};
    for_each_part(all_vectors, Vectors, [&](Index vector, Index vectors) {
      const Index column = vector * kLanes;
      with_constant<Vectors>(vectors, [&](auto width) {
        for_each_part(sizes.rows, kRows, [&](Index row, Index rows) {
          with_constant<kRows>(rows, [&](auto height) {
            microkernel<height(), decltype(width)::value>(
                left.data + row * left.row_stride + k * left.column_stride, right[k] + column,
                result[row] + column, next, strides, k ? Write::kAdd : write);
          });
          next += depth * ahead;
          if (upcoming.second) std::swap(next, other);
        });
      });
    });
  });
}

}  // namespace

void matmul(const Sizes& sizes, const Left& left, const Rows<const float>& right,
            const Rows<float>& result, Write write, const Upcoming& upcoming) {
  assert(sizes.rows > 0 && sizes.depth > 0 && sizes.columns > 0);
  assert(left.data && right.first && result.first);
  assert(right.stride >= round_up(sizes.columns, kLanes));
  assert(result.stride >= round_up(sizes.columns, kLanes));
  const Index vectors = divide_up(sizes.columns, kLanes);
  if (vectors == 1 && sizes.depth <= kThin && left.column_stride == 1 && write == Write::kSet) {
    with_constant<kThin>(sizes.depth,
                         [&](auto depth) { row_by_row<depth()>(sizes.rows, left, right, result); });
  } else if (vectors == kVectors + 1) {
    // A vector that was left over would have too few sums to keep the multipliers busy.
    in_blocks<kVectors + 1>(sizes, left, right, result, write, upcoming);
  } else {
    in_blocks<kVectors>(sizes, left, right, result, write, upcoming);
  }
}

}  // namespace hyperjax
