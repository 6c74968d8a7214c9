// The matrices that most layers are transformed by, as constants that the compiler can see.
//
// They decide no result. A matrix that layout.py sends takes a loop of its own if it equals one of
// these, and the general loop if not. A test in test_native.py keeps the two in step.
#pragma once

#include <array>

namespace hyperjax::usual {

constexpr int kMostSize = 13;

struct Matrix {
  int rows = 0, columns = 0;
  double at[kMostSize][kMostSize] = {};

  // A copy that also holds `part`, from (row, column) on, with its columns `step` apart.
  constexpr Matrix with(const Matrix& part, int row, int column = 0, int step = 1) const {
    Matrix whole = *this;
    for (int i = 0; i < part.rows; ++i) {
      for (int j = 0; j < part.columns; ++j) whole.set(row + i, column + j * step, part.at[i][j]);
    }
    return whole;
  }
  constexpr Matrix above(const Matrix& part) const { return with(part, rows); }
  constexpr Matrix flipped() const { return Matrix().with(*this, 0, columns - 1, -1); }
  constexpr Matrix transposed() const {
    Matrix found;
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) found.set(j, i, at[i][j]);
    }
    return found;
  }
  constexpr Matrix times(double factor) const {
    Matrix found = *this;
    for (auto& row : found.at) {
      for (double& value : row) value *= factor;
    }
    return found;
  }
  constexpr void set(int row, int column, double value) {
    at[row][column] = value * value < 1e-20 ? 0 : value;
    if (row >= rows) rows = row + 1;
    if (column >= columns) columns = column + 1;
  }
};

// Winograd's points, but for the last, which is at infinity.
constexpr double point(int index, int points) {
  constexpr double kRoot = 1.4142135623730951;
  constexpr double kUpToSix[] = {0, kRoot / 2, -kRoot / 2, kRoot, -kRoot};
  constexpr double kSeven[] = {0, 1, -1, 2, -0.5, -2};
  return points < 7 ? kUpToSix[index] : kSeven[index];
}

// From the terms of a polynomial to its values. It serves the taps and the outputs.
constexpr Matrix evaluation(int points, int terms) {
  Matrix found;
  for (int i = 0; i < points - 1; ++i) {
    for (int j = 0; j < terms; ++j) found.set(i, j, j ? found.at[i][j - 1] * point(i, points) : 1);
  }
  found.set(points - 1, terms - 1, 1);
  return found;
}

// Lagrange's polynomials, one in each row. It serves the inputs.
constexpr Matrix interpolation(int points) {
  Matrix found;
  for (int i = 0; i < points; ++i) {
    found.set(i, 0, 1);
    for (int root = 0; root < points - 1; ++root) {
      if (root == i) continue;
      const double x = point(root, points), scale = i < points - 1 ? point(i, points) - x : 1;
      for (int j = points - 1; j >= 0; --j) {
        found.set(i, j, ((j ? found.at[i][j - 1] : 0) - x * found.at[i][j]) / scale);
      }
    }
  }
  return found;
}

// A 1 in each row: on the diagonal, or all in one column.
constexpr Matrix ones(int rows, bool is_diagonal) {
  Matrix found;
  for (int i = 0; i < rows; ++i) found.set(i, is_diagonal ? i : 0, 1);
  return found;
}

// For the two phases of a stride: one matrix for the even columns, above one for the odd.
constexpr Matrix phases(const Matrix& even, const Matrix& odd) {
  return Matrix().with(even, 0, 0, 2).with(odd, even.rows, 1, 2);
}

// For a window of 3 and tiles of this many outputs: to the points from the source, from the target
// and from the taps.
constexpr std::array<Matrix, 10> for_tile(int tile) {
  const Matrix same = ones(tile, true), taps = evaluation(tile + 2, 3);
  const Matrix source = interpolation(tile + 1), target = evaluation(tile + 1, tile);
  const Matrix outer_taps = evaluation(tile + 1, 2), middle_tap = ones(tile, false);
  return {// With a stride of 1, where the input's gradient flips the taps.
          interpolation(tile + 2), evaluation(tile + 2, tile), taps, taps.flipped(),
          // With a stride of 2.
          phases(source, same), target.above(same), phases(outer_taps, middle_tap),
          // Its input's gradient.
          same.above(source), phases(same, target),
          Matrix().with(middle_tap, 0, 1).with(outer_taps, tile, 2, -2)};
}

// Four of the eight products of quaternions are of such sums, and four are of one component.
constexpr Matrix kInputSums{4, 4, {{1, 1, 1, 1}, {1, -1, 1, -1}, {1, 1, -1, -1}, {1, -1, -1, 1}}};
constexpr Matrix kOutputSums{4, 4, {{1, -1, -1, -1}, {1, 1, -1, 1}, {1, -1, 1, 1}, {1, 1, 1, -1}}};
constexpr Matrix kInputPicks{4, 4, {{1, 0, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}, {0, 1, 0, 0}}};
constexpr Matrix kWeightPicks{4, 4, {{2, 0, 0, 0}, {0, 0, 0, -2}, {0, -2, 0, 0}, {0, 0, -2, 0}}};
constexpr Matrix kQuaternions[] = {kInputSums, kInputSums.above(kInputPicks), kOutputSums,
                                   kOutputSums.above(ones(4, true)),
                                   kInputSums.times(-0.25).above(kWeightPicks)};

// A window of 9 with a stride of 2, for tiles of 3.
constexpr Matrix kCapsNet[] = {phases(interpolation(7), interpolation(6)),
                               evaluation(7, 3).above(evaluation(6, 3)),
                               phases(evaluation(7, 5), evaluation(6, 4))};

inline constexpr auto kMatrices = [] {
  std::array<Matrix, 2 * (5 + 3 + 3 * 10)> all;
  int count = 0;
  const auto add = [&](const auto& matrices) {
    for (const Matrix& matrix : matrices) all[count++] = matrix, all[count++] = matrix.transposed();
  };
  add(kQuaternions);
  add(kCapsNet);
  for (const int tile : {2, 4, 5}) add(for_tile(tile));
  return all;
}();

}  // namespace hyperjax::usual
