// Loops for `combine` that hold all of a matrix's inputs in registers. The general one loads an
// input again for each term, and takes two to three times as long.
#include <algorithm>
#include <cmath>
#include <utility>

#include "combine.h"
#include "usual.h"

namespace hyperjax {
namespace {

using Steps = Sparse::Steps;
using Vector = Wide::Vector;

constexpr int kMostDenseColumns = 9;
// Stands for the rows that are absent.
alignas(64) constexpr float kZeros[Sparse::kLongestAbsent] = {};

template <int Count, class Float>
inline std::array<Float*, Count> pointers(const Rows<Float>& rows, Float* absent) {
  std::array<Float*, Count> found;
#pragma GCC unroll 13
  for (int i = 0; i < Count; ++i) found[i] = rows.present.holds(i) ? rows[i] : absent;
  return found;
}

// With constant coefficients, a zero costs nothing and a one costs an addition.
template <std::size_t Which>
void by_usual(const Sparse&, const Rows<const float>& from, const Rows<float>& to,
              const Steps& steps) {
  constexpr const usual::Matrix& kMatrix = usual::kMatrices[Which];
  alignas(64) float unwanted[Sparse::kLongestAbsent];
  const auto sources = pointers<kMatrix.columns>(from, kZeros);
  const auto targets = pointers<kMatrix.rows>(to, unwanted);
  const auto at = [&](Index source, Index target) __attribute__((always_inline)) {
    Vector inputs[kMatrix.columns];
#pragma GCC unroll 13
    for (int j = 0; j < kMatrix.columns; ++j) inputs[j] = Wide::load(sources[j] + source);
#pragma GCC unroll 13
    for (int i = 0; i < kMatrix.rows; ++i) {
      Vector sum = -Vector{};  // Adding this changes nothing, so the compiler drops it.
#pragma GCC unroll 13
      for (int j = 0; j < kMatrix.columns; ++j) {
        if (kMatrix.at[i][j] != 0) sum += static_cast<float>(kMatrix.at[i][j]) * inputs[j];
      }
      Wide::store(targets[i] + target, sum);
    }
  };
  if (steps.source == kLanes && steps.target == kLanes) {  // One offset leaves more registers.
    const Index last = (steps.count - 1) * kLanes - steps.overlap;
    for (Index offset = 0; offset < last; offset += kLanes) at(offset, offset);
    at(last, last);
  } else {
    const Index source = steps.source, target = steps.target;
    for (Index step = 0, count = steps.count; step < count; ++step)
      at(step * source, step * target);
  }
}

// For a matrix with no zero, such as a learned rule's factors. Several vectors share each
// coefficient's load.
template <int Columns>
void by_dense(const Sparse& matrix, const Rows<const float>& from, const Rows<float>& to,
              const Steps& steps) {
  constexpr int kWidth = Columns <= 4 ? 3 : 2;
  const auto sources = pointers<Columns>(from, kZeros);
  const Index rows = std::min(matrix.rows(), to.present.end) - to.present.begin, stride = to.stride;
  const Sparse::Term* first = matrix.begin(to.present.begin);
  const Index count = steps.count, source_step = steps.source, target_step = steps.target;
  // A step beyond the last repeats it.
  const Index last_source = (count - 1) * source_step - steps.overlap;
  const Index last_target = (count - 1) * target_step - steps.overlap;
  float* const result = to.first;
  for (Index step = 0; step < count; step += kWidth) {
    Vector inputs[kWidth][Columns];
    float* targets[kWidth];
#pragma GCC unroll 3
    for (int k = 0; k < kWidth; ++k) {
      const Index source = std::min((step + k) * source_step, last_source);
      targets[k] = result + std::min((step + k) * target_step, last_target);
#pragma GCC unroll 9
      for (int j = 0; j < Columns; ++j) inputs[k][j] = Wide::load(sources[j] + source);
    }
    const Sparse::Term* terms = first;
    for (Index row = 0; row < rows; ++row, terms += Columns) {
      Vector sums[kWidth];
#pragma GCC unroll 9
      for (int j = 0; j < Columns; ++j) {
#pragma GCC unroll 3
        for (int k = 0; k < kWidth; ++k) {
          sums[k] = (j ? sums[k] : -Vector{}) + terms[j].coefficient * inputs[k][j];
        }
      }
#pragma GCC unroll 3
      for (int k = 0; k < kWidth; ++k) Wide::store(targets[k] + row * stride, sums[k]);
    }
  }
}

bool equal(const Sparse& matrix, const usual::Matrix& known) {
  if (matrix.rows() != known.rows || matrix.columns() != known.columns) return false;
  for (Index row = 0; row < known.rows; ++row) {
    const Sparse::Term* term = matrix.begin(row);
    for (int column = 0; column < known.columns; ++column) {
      const bool is_term = term != matrix.end(row) && term->column == column;
      const float value = is_term ? term++->coefficient : 0;
      if (value != static_cast<float>(known.at[row][column])) return false;
    }
  }
  return true;
}

template <std::size_t... Which>
Sparse::Loop find_usual(const Sparse& matrix, std::index_sequence<Which...>) {
  static constexpr Sparse::Loop kLoops[] = {by_usual<Which>...};
  for (std::size_t i = 0; i < sizeof...(Which); ++i) {
    if (equal(matrix, usual::kMatrices[i])) return kLoops[i];
  }
  return nullptr;
}

}  // namespace

Sparse::Loop Sparse::find_unrolled() const {
  if (rows() < 2 || columns_ < 2) return nullptr;
  Loop found = find_usual(*this, std::make_index_sequence<usual::kMatrices.size()>());
  const bool is_dense = starts_.back() - starts_.front() == rows() * columns_;
  if (!found && is_dense && columns_ <= kMostDenseColumns) {
    with_constant<kMostDenseColumns>(columns_, [&](auto count) { found = by_dense<count()>; });
  }
  return found;
}

}  // namespace hyperjax
