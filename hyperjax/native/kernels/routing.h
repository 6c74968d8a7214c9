// One iteration of dynamic routing, without the votes in memory.
//
//   vote[i][o] = capsule[i] · transform[i][o]
//   sum[o] = Σ_i softmax over o of (vote[i][o] · agreed[o]), times vote[i][o]
#pragma once

#include <algorithm>

#include "threads.h"

namespace hyperjax {

struct Routing {
  Index batch, inputs, outputs, input_dim, dim;
  const float* capsules;    // (batch, inputs, input_dim)
  const float* transforms;  // (inputs, outputs, input_dim, dim)
  const float* agreed;      // (batch, outputs, dim)

  bool is_whole() const {
    return std::min({batch, inputs, outputs, input_dim, dim}) > 0 && capsules && transforms &&
           agreed;
  }
};

struct RoutingGradients {
  float* capsules;
  float* transforms;
  float* agreed;
};

// `sums` and `gradient` are (batch, outputs, dim).
void sum_votes(const Threads& threads, const Routing& routing, float* sums);
void sum_votes_gradients(const Threads& threads, const Routing& routing, const float* gradient,
                         RoutingGradients gradients);

}  // namespace hyperjax
