#include "factors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <unordered_map>

#include "matmul.h"

namespace hyperjax {
namespace {

// As in ops/factors.py.
constexpr int kBalancingRounds = 8, kSlidingSteps = 12, kMostSteps = 32;
constexpr double kSlide = 0.3, kMostCancellation = 16;
// Well below the rounding of the factors to float32.
constexpr double kResidual = 1e-8;
constexpr Index kTries = 3;
constexpr std::size_t kMostRememberedBytes = 4 << 20;

using Doubles = std::vector<double>;
// Something for each of a rule's axes: the weights', the outputs' and the inputs'.
template <class Value>
using Modes = std::array<Value, 3>;

// Calls visit(an entry's number, its indices) for all of a rule.
template <class Visit>
void for_each_entry(Index n, Visit visit) {
  for (Index c = 0, entry = 0; c < n; ++c) {
    for (Index o = 0; o < n; ++o) {
      for (Index i = 0; i < n; ++i) visit(entry++, Modes<Index>{c, o, i});
    }
  }
}

// The number of the line of entries, along `mode`, that holds this one.
Index fibre(const Modes<Index>& at, int mode, Index n) {
  return at[(mode + 1) % 3] * n + at[(mode + 2) % 3];
}

double norm(const Doubles& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.));
}

// Scales the slices along each axis to one size, and the whole to 1. Returns what they were divided
// by.
Modes<Doubles> balance(Doubles& rule, Index n) {
  Modes<Doubles> scales{Doubles(n, 1), Doubles(n, 1), Doubles(n, 1)};
  for (int turn = 0; turn < 3 * kBalancingRounds; ++turn) {
    const int mode = turn % 3;
    Doubles sizes(n);
    for_each_entry(n, [&](Index e, auto at) { sizes[at[mode]] += n * rule[e] * rule[e]; });
    for (Index j = 0; j < n; ++j) scales[mode][j] *= sizes[j] = std::sqrt(sizes[j]);
    for_each_entry(n, [&](Index e, auto at) { rule[e] /= sizes[at[mode]]; });
  }
  return scales;
}

// A symmetric, positive definite system, of which the upper triangle is read.
class System {
 public:
  explicit System(Index size)
      : size_(size), stride_(staggered(size + kLine)), upper_(size * stride_), negated_(upper_) {}

  float* operator[](Index row) { return &upper_[row * stride_]; }
  void clear() { std::fill(upper_.begin(), upper_.end(), 0.f); }

  // By Cholesky's method, in place. It need not be exact, since the next step corrects it.
  void solve(std::vector<float>& values) {
    decompose();
    for (Index i = 0; i < size_; ++i) {
      const float *row = (*this)[i], value = values[i] /= row[i];
      for (Index j = i + 1; j < size_; ++j) values[j] -= value * row[j];
    }
    for (Index i = size_ - 1; i >= 0; --i) {
      const float value = values[i] /= (*this)[i][i];
      for (Index j = 0; j < i; ++j) values[j] -= value * (*this)[j][i];
    }
  }

 private:
  void decompose() {
    for_each_part(size_, kMR, [&](Index first, Index count) {
      if (first > 0) {
        matmul({count, first, size_ - first}, Left{&negated_[first], stride_}.transposed(),
               {&upper_[first], stride_}, {(*this)[first] + first, stride_}, Write::kAdd);
      }
      for (Index i = first; i < first + count; ++i) {
        float *row = (*this)[i], *negated = &negated_[i * stride_];
        const float scale = 1 / std::sqrt(row[i]);
        for (Index j = i; j < size_; ++j) negated[j] = -(row[j] *= scale);
        for (Index below = i + 1; below < first + count; ++below) {
          float* __restrict other = (*this)[below];
          const float factor = row[below];
          for (Index j = below; j < size_; ++j) other[j] -= factor * row[j];
        }
      }
    });
  }

  Index size_, stride_;
  std::vector<float> upper_, negated_;
};

// Damped Gauss-Newton steps from a fixed start, toward a balanced rule.
class Solver {
 public:
  Solver(const Doubles& rule, Index n, Index products)
      : rule_(rule), n_(n), products_(products), gram_(rule.size()) {
    std::minstd_rand generator;
    const double range = std::sqrt(3) * std::pow(products * n * n * n, -1. / 6);
    for (Doubles& matrix : factors_) {
      matrix.resize(products * n);
      for (double& value : matrix) value = range * (2. * generator() / generator.max() - 1);
    }
  }

  bool converges() {
    for (int step = 0; step < kMostSteps; ++step) {
      const Doubles composed = compose(factors_);
      Doubles residual(rule_.size());
      std::transform(rule_.begin(), rule_.end(), composed.begin(), residual.begin(), std::minus());
      const double error = norm(residual), slide = step < kSlidingSteps ? kSlide : 0;
      if (!std::isfinite(error) || (!slide && error < kResidual)) return error < kResidual;
      std::vector<float> wanted(rule_.size());
      for (std::size_t e = 0; e < wanted.size(); ++e)
        wanted[e] = residual[e] + 3 * slide * composed[e];
      fill_gram(0.1 * error + 1e-6);
      gram_.solve(wanted);
      move(1 - slide, wanted);
    }
    return false;
  }

  // Whether no fibre of the rule is much smaller than the terms that sum to it.
  bool hardly_cancels() const {
    Modes<Doubles> squares = factors_;
    for (Doubles& matrix : squares) {
      for (double& value : matrix) value *= value;
    }
    const Doubles terms = compose(squares);
    for (int mode = 0; mode < 3; ++mode) {
      Doubles margins(n_ * n_);
      for_each_entry(n_, [&](Index e, auto at) {
        margins[fibre(at, mode, n_)] += std::pow(kMostCancellation * rule_[e], 2) - terms[e];
      });
      if (*std::min_element(margins.begin(), margins.end()) < 0) return false;
    }
    return true;
  }

  Factors scaled(const Modes<Doubles>& scales) const {
    const auto of = [&](int mode) {
      std::vector<float> matrix(products_ * n_);
      for (Index j = 0; j < products_ * n_; ++j)
        matrix[j] = factors_[mode][j] * scales[mode][j % n_];
      return matrix;
    };
    return {products_, of(0), of(1), of(2)};
  }

 private:
  Doubles compose(const Modes<Doubles>& factors) const {
    Doubles rule(rule_.size());
    for (Index k = 0; k < products_ * n_; k += n_) {
      for_each_entry(n_, [&](Index e, auto at) {
        rule[e] += factors[0][k + at[0]] * factors[1][k + at[1]] * factors[2][k + at[2]];
      });
    }
    return rule;
  }

  // J Jᵀ, for the Jacobian J of compose(). Two entries share a factor only within one slice.
  void fill_gram(double damping) {
    const Index fibres = n_ * n_, strides[] = {fibres, n_, 1};
    gram_.clear();
    std::vector<float> outer(fibres), products(fibres * fibres);
    std::vector<Index> starts(fibres);
    for (int mode = 0; mode < 3; ++mode) {
      const int first = mode == 0, second = mode == 2 ? 1 : 2;
      std::fill(products.begin(), products.end(), 0.f);
      for (Index k = 0; k < products_ * n_; k += n_) {
        for (Index p = 0, f = 0; p < n_; ++p) {
          for (Index q = 0; q < n_; ++q, ++f) {
            outer[f] = factors_[first][k + p] * factors_[second][k + q];
            starts[f] = p * strides[first] + q * strides[second];
          }
        }
        for (Index f = 0; f < fibres; ++f) {
          for (Index g = 0; g < fibres; ++g) products[f * fibres + g] += outer[f] * outer[g];
        }
      }
      for (Index slice = 0; slice < n_ * strides[mode]; slice += strides[mode]) {
        for (Index f = 0; f < fibres; ++f) {
          float* row = gram_[slice + starts[f]] + slice;
          for (Index g = f; g < fibres; ++g) row[starts[g]] += products[f * fibres + g];
        }
      }
    }
    for (std::size_t e = 0; e < rule_.size(); ++e) gram_[e][e] += damping;
  }

  // factors = kept · factors + Jᵀ · solution
  void move(double kept, const std::vector<float>& solution) {
    const Modes<Doubles> before = factors_;
    for (Doubles& matrix : factors_) {
      for (double& value : matrix) value *= kept;
    }
    for (Index k = 0; k < products_ * n_; k += n_) {
      for_each_entry(n_, [&](Index e, auto at) {
        const double a = before[0][k + at[0]], b = before[1][k + at[1]], c = before[2][k + at[2]];
        factors_[0][k + at[0]] += solution[e] * b * c;
        factors_[1][k + at[1]] += solution[e] * a * c;
        factors_[2][k + at[2]] += solution[e] * a * b;
      });
    }
  }

  const Doubles& rule_;
  Index n_, products_;
  Modes<Doubles> factors_;
  System gram_;
};

bool has_fibre_of_zeros(const Doubles& rule, Index n) {
  Doubles sizes(3 * n * n);
  for (int mode = 0; mode < 3; ++mode) {
    for_each_entry(n, [&](Index e, auto at) {
      sizes[mode * n * n + fibre(at, mode, n)] += std::abs(rule[e]);
    });
  }
  return std::count(sizes.begin(), sizes.end(), 0) > 0;
}

std::optional<Factors> solve(const float* given, Index n, Index least) {
  Doubles rule(given, given + n * n * n);
  if (has_fibre_of_zeros(rule, n)) return {};  // Any factors would cancel too much.
  const Modes<Doubles> scales = balance(rule, n);
  for (Index products = least; products < least + kTries && products < n * n; ++products) {
    Solver solver(rule, n, products);
    if (solver.converges() && solver.hardly_cancels()) return solver.scaled(scales);
  }
  return {};
}

}  // namespace

std::optional<Factors> factorise(const float* rule, Index n, Index products) {
  assert(rule && n > 0 && products > 0);
  // Never destroyed, since a call may still run when the process exits.
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::unordered_map<std::string, std::optional<Factors>>;
  static std::size_t bytes = 0;
  std::string key(reinterpret_cast<const char*>(rule), n * n * n * sizeof(float));
  key.append(reinterpret_cast<const char*>(&products), sizeof products);
  if (const std::lock_guard lock(mutex); known.count(key)) return known[key];
  const std::optional<Factors> found = solve(rule, n, products);
  const std::size_t size =
      sizeof(*known.begin()) + key.size() + 3 * (products + kTries) * n * sizeof(float);
  const std::lock_guard lock(mutex);
  if ((bytes += size) > kMostRememberedBytes) {
    known.clear();
    bytes = size;
  }
  return known[key] = found;
}

Factors by_blocks(const float* rule, Index n) {
  const std::vector<float> zeros(n * n * n);
  Factors factors{n * n, zeros, zeros, zeros};
  for (Index block = 0; block < n * n; ++block) {
    factors.outputs[block * n + block / n] = factors.inputs[block * n + block % n] = 1;
    for (Index c = 0; c < n; ++c) factors.weights[block * n + c] = rule[c * n * n + block];
  }
  return factors;
}

}  // namespace hyperjax
