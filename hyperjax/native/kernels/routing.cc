#include "routing.h"

#include <algorithm>
#include <cstdint>

#include "matmul.h"
#include "scratch.h"

namespace hyperjax {
namespace {

using Vector = Wide::Vector;

// A vector's lanes are examples, so that no sum runs across lanes. A table has a column for each
// example of a group, and a row for each entry of the output capsules.
constexpr Index kGroup = 2 * kLanes;
constexpr Index kInputsInTask = 32;

// For x ≤ 0, as 2^k · e^r with |r| ≤ ln 2 / 2, where Taylor's series reaches float's precision.
Vector exponential(Vector x) {
  typedef std::uint32_t Bits __attribute__((vector_size(sizeof(Vector))));
  constexpr float kLeast = -80, kRounder = 3 << 22;  // Adding it leaves k in the lowest bits.
  constexpr float kLn2 = 0.693359375f, kRestOfLn2 = -2.12194440e-4f;
  x = x < kLeast ? Vector{} + kLeast : x;
  const Vector rounded = x * (1 / (kLn2 + kRestOfLn2)) + kRounder, k = rounded - kRounder;
  const Vector r = x - k * kLn2 - k * kRestOfLn2;
  Vector series = Vector{} + 1;
#pragma GCC unroll 7
  for (int order = 7; order > 0; --order) series = 1 + series * (r * (1.f / order));
  return series * reinterpret_cast<Vector>((reinterpret_cast<Bits>(rounded) + 127) << 23);
}

// Σ a · b down a column of two tables.
Vector dot(const float* a, const float* b, Index rows) {
  Vector sum = {};
  for (Index at = 0; at < rows * kGroup; at += kGroup)
    sum += Wide::load(a + at) * Wide::load(b + at);
  return sum;
}

// to += factor · from, down a column.
void add_scaled(float* to, Vector factor, const float* from, Index rows) {
  for (Index at = 0; at < rows * kGroup; at += kGroup) {
    Wide::store(to + at, Wide::load(to + at) + factor * Wide::load(from + at));
  }
}

// The tables of one call: those of an array (batch, outputs, dim), and each task's sums.
class Tables {
 public:
  explicit Tables(const Routing& routing)
      : batch(routing.batch),
        rows(routing.outputs * routing.dim),
        groups(divide_up(batch, kGroup)),
        tasks(divide_up(routing.inputs, kInputsInTask)),
        sums_(scratch_->take(tasks * size())) {}

  const float* of(const float* array) const {
    float* tables = scratch_->take(size());
    std::fill_n(tables, size(), 0);
    for (Index i = 0; i < batch * rows; ++i) tables[place(i / rows, i % rows)] = array[i];
    return tables;
  }
  float* zeroed_sums(Index task) const {
    std::fill_n(sums_ + task * size(), size(), 0);
    return sums_ + task * size();
  }
  void add_up_sums(float* array) const {
    for (Index task = 1; task < tasks; ++task) {
      for (Index i = 0; i < size(); ++i) sums_[i] += sums_[task * size() + i];
    }
    for (Index i = 0; i < batch * rows; ++i) array[i] = sums_[place(i / rows, i % rows)];
  }
  Index start(Index group) const { return group * rows * kGroup; }

  const Index batch, rows, groups, tasks;

 private:
  Index size() const { return start(groups); }
  Index place(Index example, Index row) const {
    return start(example / kGroup) + row * kGroup + example % kGroup;
  }

  const Scratch::Lease scratch_ = Scratch::for_call();
  float* const sums_;
};

// One task's input capsules, and the votes and couplings of one of them for a group of examples.
struct Voters {
  Voters(const Routing& routing, Index task)
      : routing(routing),
        first(task * kInputsInTask),
        count(std::min(kInputsInTask, routing.inputs - first)),
        rows(routing.outputs * routing.dim),
        width(round_up(routing.input_dim, kLanes)) {
    std::fill_n(by_example, kGroup * width, 0);
    for_each_weight([&](Index given, Index ours) { transforms[ours] = routing.transforms[given]; });
  }

  // Calls visit(a weight's place in the routing's transforms, its place in ours).
  template <class Visit>
  void for_each_weight(Visit visit) const {
    Index given = first * rows * routing.input_dim;
    for (Index row = 0; row < count * rows; row += routing.dim) {
      for (Index d = 0; d < routing.input_dim; ++d) {
        for (Index e = 0; e < routing.dim; ++e) visit(given++, (row + e) * width + d);
      }
    }
  }
  Index examples(Index group) const { return std::min(kGroup, routing.batch - group * kGroup); }
  Index capsule_at(Index group, Index example, Index voter) const {
    return ((group * kGroup + example) * routing.inputs + first + voter) * routing.input_dim;
  }
  Left transform(Index voter) const { return {transforms + voter * rows * width, width}; }
  // Where the column of an output capsule starts in a table.
  Index column(Index output, Index lane) const { return output * routing.dim * kGroup + lane; }

  void vote(Index group, Index voter, const float* agreed) const {
    const Index present = examples(group);
    std::fill_n(by_entry, routing.input_dim * kGroup, 0);
    for (Index example = 0; example < present; ++example) {
      const float* capsule = routing.capsules + capsule_at(group, example, voter);
      for (Index d = 0; d < routing.input_dim; ++d) {
        by_entry[d * kGroup + example] = by_example[example * width + d] = capsule[d];
      }
    }
    matmul({rows, routing.input_dim, present}, transform(voter), {by_entry, kGroup},
           {votes, kGroup}, Write::kSet);
    for (Index lane = 0; lane < present; lane += kLanes) couple(lane, agreed);
  }
  Vector coupling(Index output, Index lane) const {
    return Wide::load(couplings + output * kGroup + lane);
  }

  const Routing& routing;
  const Index first, count, rows, width;
  Scratch& scratch = Scratch::for_task();
  float* const transforms = scratch.take(count * rows * width);
  float* const by_example = scratch.take(kGroup * width);  // The input capsule, both ways round.
  float* const by_entry = scratch.take(routing.input_dim * kGroup);
  float* const votes = scratch.take(rows * kGroup);
  float* const couplings = scratch.take(routing.outputs * kGroup);

 private:
  void couple(Index lane, const float* agreed) const {
    Vector largest = {}, total = {};
    for (Index o = 0; o < routing.outputs; ++o) {
      const Vector logit = dot(votes + column(o, lane), agreed + column(o, lane), routing.dim);
      largest = o == 0 ? logit : logit > largest ? logit : largest;
      Wide::store(couplings + o * kGroup + lane, logit);
    }
    for (Index o = 0; o < routing.outputs; ++o) {
      const Vector power = exponential(coupling(o, lane) - largest);
      Wide::store(couplings + o * kGroup + lane, power);
      total += power;
    }
    const Vector share = 1 / total;
    for (Index o = 0; o < routing.outputs; ++o) {
      Wide::store(couplings + o * kGroup + lane, coupling(o, lane) * share);
    }
  }
};

// Replaces a column of the votes by their gradient, and adds to that of `agreed`.
void differentiate_votes(const Voters& voters, Index lane, const float* agreed,
                         const float* gradient, float* of_couplings, float* of_agreed) {
  const Index outputs = voters.routing.outputs, dim = voters.routing.dim;
  Vector mean = {};
  for (Index o = 0; o < outputs; ++o) {
    const Index column = voters.column(o, lane);
    const Vector of_coupling = dot(voters.votes + column, gradient + column, dim);
    Wide::store(of_couplings + o * kLanes, of_coupling);
    mean += voters.coupling(o, lane) * of_coupling;
  }
  for (Index o = 0; o < outputs; ++o) {
    const Index column = voters.column(o, lane);
    const Vector coupling = voters.coupling(o, lane);
    const Vector of_logit = coupling * (Wide::load(of_couplings + o * kLanes) - mean);
    add_scaled(of_agreed + column, of_logit, voters.votes + column, dim);
    for (Index at = column; at < column + dim * kGroup; at += kGroup) {
      Wide::store(voters.votes + at,
                  coupling * Wide::load(gradient + at) + of_logit * Wide::load(agreed + at));
    }
  }
}

}  // namespace

void sum_votes(const Threads& threads, const Routing& routing, float* sums) {
  assert(routing.is_whole() && sums);
  const Tables tables(routing);
  const float* agreed = tables.of(routing.agreed);
  threads.for_each(tables.tasks, [&](Index task) {
    const Voters voters(routing, task);
    float* partial = tables.zeroed_sums(task);
    for (Index group = 0; group < tables.groups; ++group) {
      const Index start = tables.start(group);
      for (Index voter = 0; voter < voters.count; ++voter) {
        voters.vote(group, voter, agreed + start);
        for (Index lane = 0; lane < voters.examples(group); lane += kLanes) {
          for (Index o = 0; o < routing.outputs; ++o) {
            const Index column = voters.column(o, lane);
            add_scaled(partial + start + column, voters.coupling(o, lane), voters.votes + column,
                       routing.dim);
          }
        }
      }
    }
  });
  tables.add_up_sums(sums);
}

void sum_votes_gradients(const Threads& threads, const Routing& routing, const float* gradient,
                         RoutingGradients gradients) {
  assert(routing.is_whole() && gradient);
  assert(gradients.capsules && gradients.transforms && gradients.agreed);
  const Tables tables(routing);
  const float *agreed = tables.of(routing.agreed), *of_sums = tables.of(gradient);
  threads.for_each(tables.tasks, [&](Index task) {
    const Voters voters(routing, task);
    const Index rows = voters.rows, width = voters.width, input_dim = routing.input_dim;
    float* of_agreed = tables.zeroed_sums(task);
    float* of_transforms = voters.scratch.take(voters.count * rows * width);
    float* of_capsule = voters.scratch.take(input_dim * kGroup);
    float* of_couplings = voters.scratch.take(routing.outputs * kLanes);
    for (Index group = 0; group < tables.groups; ++group) {
      const Index start = tables.start(group), examples = voters.examples(group);
      for (Index voter = 0; voter < voters.count; ++voter) {
        voters.vote(group, voter, agreed + start);
        for (Index lane = 0; lane < examples; lane += kLanes) {
          differentiate_votes(voters, lane, agreed + start, of_sums + start, of_couplings,
                              of_agreed + start);
        }
        matmul({rows, examples, input_dim}, {voters.votes, kGroup}, {voters.by_example, width},
               {of_transforms + voter * rows * width, width}, group ? Write::kAdd : Write::kSet);
        matmul({input_dim, rows, examples}, voters.transform(voter).transposed(),
               {voters.votes, kGroup}, {of_capsule, kGroup}, Write::kSet);
        for (Index example = 0; example < examples; ++example) {
          float* to = gradients.capsules + voters.capsule_at(group, example, voter);
          for (Index d = 0; d < input_dim; ++d) to[d] = of_capsule[d * kGroup + example];
        }
      }
    }
    voters.for_each_weight(
        [&](Index given, Index ours) { gradients.transforms[given] = of_transforms[ours]; });
  });
  tables.add_up_sums(gradients.agreed);
}

}  // namespace hyperjax
