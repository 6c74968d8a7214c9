// A learned rule as fewer products than the n² of its block kernel:
//
//   rule[c][o][i] = Σ_k weights[k][c] · outputs[k][o] · inputs[k][i]
//
// ops/factors.py explains the method, and has it in JAX.
#pragma once

#include <optional>
#include <vector>

#include "simd.h"

namespace hyperjax {

// Each matrix is (products, n).
struct Factors {
  Index products;
  std::vector<float> weights, outputs, inputs;
};

// Tries that many products, and then up to two more. It gives nothing unless the factors are about
// as exact as the block kernel. The answer depends on the arguments alone, and recent ones are
// remembered, so a rule is solved once for all its calls. Any thread may ask.
std::optional<Factors> factorise(const float* rule, Index n, Index products);

// The block kernel's own n² products. That of the block (o, i) is number o · n + i.
Factors by_blocks(const float* rule, Index n);

}  // namespace hyperjax
