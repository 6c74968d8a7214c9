#include "rule.h"

namespace hyperjax {
namespace {

Transform to_blocks(const float* rule, Index n) {
  std::vector<float> reversed(n * n * n);
  for (Index c = 0; c < n; ++c) {
    for (Index block = 0; block < n * n; ++block) {
      reversed[block * n + c] = rule[(c * n + block % n) * n + block / n];
    }
  }
  return {reversed.data(), n * n, n};
}

}  // namespace

Rule::Rule(const float* rule, Index n, Index taps, Index rows, Index columns)
    : n_(n),
      rows_(rows),
      columns_(columns),
      component_size_(taps * rows * columns),
      to_blocks_(to_blocks(rule, n)) {}

void Rule::expand(const float* kernel, Index tap, Index real_row, float* values) const {
  const Index first = real_row / rows_ * n_;
  combine(to_blocks_.forward, {kernel + offset(tap, real_row % rows_), component_size_},
          {values, columns_, {first, first + n_}}, columns_);
}

void Rule::contract(const float* real_gradients, const float* kernel, Index tap, Index row,
                    float* kernel_gradient, float* rule_gradient) const {
  combine(to_blocks_.back, {real_gradients, columns_},
          {kernel_gradient + offset(tap, row), component_size_}, columns_);
  for (Index c = 0; c < n_; ++c) {
    const float* component = kernel + c * component_size_ + offset(tap, row);
    for (Index i = 0; i < n_; ++i) {
      for (Index o = 0; o < n_; ++o) {
        rule_gradient[(c * n_ + o) * n_ + i] +=
            dot(component, real_gradients + (i * n_ + o) * columns_, columns_);
      }
    }
  }
}

}  // namespace hyperjax
