#include "combine.h"

#include <algorithm>

namespace hyperjax {
namespace {

constexpr int kMostSums = 8;

// One part of all the rows: Count vectors of each. `from_place(i)` and `to_place(i)` say where.
template <int Lanes, int Count, class FromPlace, class ToPlace>
inline void combine_part(const Sparse& matrix, const float* from, Index from_stride, Range present,
                         FromPlace from_place, float* to, Index to_stride, Range wanted,
                         ToPlace to_place, Write write) {
  using S = Simd<Lanes>;
  const Sparse::Term* term = matrix.begin(wanted.begin);
  for (Index row = wanted.begin; row < wanted.end; ++row, to += to_stride) {
    typename S::Vector sums[Count] = {};
    for (const Sparse::Term* end = matrix.end(row); term != end; ++term) {
      const std::size_t index = term->column - present.begin;
      if (index >= static_cast<std::size_t>(present.size())) continue;
      const float* values = from + index * from_stride;
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i)
        sums[i] += term->coefficient * S::load(values + from_place(i));
    }
    if (write == Write::kAdd) {
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) sums[i] += S::load(to + to_place(i));
    }
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) S::store(to + to_place(i), sums[i]);
  }
}

template <int Lanes>
inline void combine_floats(const Sparse& matrix, const Rows<const float>& from,
                           const Rows<float>& to, Index length, Write write) {
  const Range wanted{to.present.begin, std::min(matrix.rows(), to.present.end)};
  for_each_part(divide_up(length, Lanes), kMostSums, [&](Index first, Index count) {
    const Index start = first * Lanes, last = std::min(count * Lanes, length - start) - Lanes;
    with_constant<kMostSums>(count, [&](auto constant) {
      constexpr int kCount = constant();
      const auto place = [last](int i) { return i == kCount - 1 ? last : i * Lanes; };
      combine_part<Lanes, kCount>(matrix, from.first + start, from.stride, from.present, place,
                                  to.first + start, to.stride, wanted, place, write);
    });
  });
}

}  // namespace

Sparse::Sparse(const float* dense, Index rows, Index columns, bool transposed, Index groups)
    : starts_{0},
      columns_(columns * groups),
      is_one_(rows * columns * groups == 1 && dense[0] == 1) {
  for (Index row = 0; row < rows; ++row) {
    for (Index group = 0; group < groups; ++group) {
      for (Index column = 0; column < columns; ++column) {
        const float value = transposed ? dense[column * rows + row] : dense[row * columns + column];
        if (value != 0) terms_.push_back({static_cast<int>(column * groups + group), value});
      }
      starts_.push_back(static_cast<Index>(terms_.size()));
    }
  }
  unrolled_ = find_unrolled();
}

Sparse Sparse::slice(Range rows) const {
  Sparse part = *this;
  part.starts_.assign(&starts_[rows.begin], &starts_[rows.end] + 1);
  part.unrolled_ = part.find_unrolled();
  return part;
}

void combine(const Sparse& matrix, const Rows<const float>& from, const Rows<float>& to,
             Index length, Write write) {
  assert(from.first && to.first && length > 0);
  assert(0 <= to.present.begin && to.present.begin < matrix.rows());
  const bool has_all = from.has_all(matrix.columns()) && to.has_all(matrix.rows());
  const bool can_unroll = write == Write::kSet && (has_all || length <= Sparse::kLongestAbsent);
  if (length >= kLanes && matrix.unrolled() && can_unroll && to.present.size() > 1) {
    const Index count = divide_up(length, kLanes);
    matrix.unrolled()(matrix, from, to, {count, kLanes, kLanes, count * kLanes - length});
  } else if (length >= kLanes) {
    combine_floats<kLanes>(matrix, from, to, length, write);
  } else if (length >= 4) {
    combine_floats<4>(matrix, from, to, length, write);
  } else {
    combine_floats<1>(matrix, from, to, length, write);
  }
}

void combine_spaced(const Sparse& matrix, const Rows<const float>& from, Index from_step,
                    const Rows<float>& to, Index to_step, Index count) {
  assert(from.first && to.first && count > 0);
  assert(from_step > 0 && to_step >= kLanes);
  assert(from.has_all(matrix.columns()) && to.has_all(matrix.rows()));
  if (matrix.unrolled()) return matrix.unrolled()(matrix, from, to, {count, from_step, to_step});
  for_each_part(count, kMostSums, [&](Index first, Index size) {
    with_constant<kMostSums>(size, [&](auto constant) {
      combine_part<kLanes, constant()>(
          matrix, from.first + first * from_step, from.stride, from.present,
          [from_step](int i) { return i * from_step; }, to.first + first * to_step, to.stride,
          {0, matrix.rows()}, [to_step](int i) { return i * to_step; }, Write::kSet);
    });
  });
}

void sum_rows(Rows<const float> from, Index count, float* total, Index length) {
  assert(count > 0 && length <= from.stride);
  std::copy_n(from.first, length, total);
  for (Index row = 1; row < count; ++row) {
    const float* __restrict values = from[row];
    for (Index i = 0; i < length; ++i) total[i] += values[i];
  }
}

float dot(const float* left, const float* right, Index length) {
  Wide::Vector sums = {};
  Index i = 0;
  for (; i + kLanes <= length; i += kLanes) sums += Wide::load(left + i) * Wide::load(right + i);
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  for (; i < length; ++i) sum += left[i] * right[i];
  return sum;
}

}  // namespace hyperjax
