// The first of two inner loops: a small sparse matrix times long rows of floats.
// Winograd's transforms and an algebra's factorisation are all such matrices.
#pragma once

#include <limits>
#include <vector>

#include "simd.h"

namespace hyperjax {

struct Range {
  Index begin = 0, end = std::numeric_limits<Index>::max();

  Index size() const { return end - begin; }
  bool holds(Index index) const { return begin <= index && index < end; }
};

// Rows at a fixed stride, where `first` is row `present.begin`. An absent row reads as zeros and
// is not written, which is how an image's edges are padded.
template <class Float>
struct Rows {
  Float* first;
  Index stride;
  Range present = {};

  Float* operator[](Index row) const { return first + (row - present.begin) * stride; }
  bool has_all(Index rows) const { return present.begin == 0 && present.end >= rows; }
};

class Sparse {
 public:
  struct Term {
    int column;
    float coefficient;
  };

  // Where the vectors of a row lie.
  struct Steps {
    Index count, source, target;
    Index overlap = 0;  // By how much the last vector is moved back, to end with its row.
  };
  using Loop = void (*)(const Sparse&, const Rows<const float>&, const Rows<float>&, const Steps&);
  // The most floats in an absent row, for a `Loop`.
  static constexpr Index kLongestAbsent = 2048;

  // With groups, each entry becomes itself times an identity matrix of that size.
  Sparse(const float* dense, Index rows, Index columns, bool transposed = false, Index groups = 1);
  Sparse slice(Range rows) const;

  Index rows() const { return static_cast<Index>(starts_.size()) - 1; }
  Index columns() const { return columns_; }
  const Term* begin(Index row) const { return terms_.data() + starts_[row]; }
  const Term* end(Index row) const { return begin(row + 1); }
  // Whether a row just picks one column.
  bool is_pick(Index row) const {
    return end(row) - begin(row) == 1 && begin(row)->coefficient == 1;
  }
  bool is_one() const { return is_one_; }
  // A faster loop for this very matrix, or null.
  Loop unrolled() const { return unrolled_; }

 private:
  Loop find_unrolled() const;

  std::vector<Term> terms_;
  std::vector<Index> starts_;
  Index columns_;
  bool is_one_;
  Loop unrolled_;
};

// A matrix and its transpose: the way into a product, and the way back for a result.
struct Transform {
  Transform(const float* dense, Index rows, Index columns, Index groups = 1)
      : forward(dense, rows, columns, false, groups), back(dense, columns, rows, true, groups) {}

  Index inputs() const { return forward.columns(); }
  Index outputs() const { return forward.rows(); }
  bool reads(Index input) const { return back.begin(input) != back.end(input); }

  Sparse forward, back;
};

enum class Write { kSet, kAdd };

// to[i] = Σ_j matrix[i][j] · from[j], for rows of exactly `length` floats.
void combine(const Sparse& matrix, const Rows<const float>& from, const Rows<float>& to,
             Index length, Write write = Write::kSet);

// The same for rows made of `count` whole vectors that lie `from_step` and `to_step` apart. No row
// may be absent.
void combine_spaced(const Sparse& matrix, const Rows<const float>& from, Index from_step,
                    const Rows<float>& to, Index to_step, Index count);

// total = from[0] + … + from[count - 1], in that order.
void sum_rows(Rows<const float> from, Index count, float* total, Index length);

float dot(const float* left, const float* right, Index length);

}  // namespace hyperjax
