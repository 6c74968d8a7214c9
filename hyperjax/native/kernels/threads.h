// Runs tasks on a pool that the caller owns.
//
// Helpers that are scheduled on the pool race the calling thread for the numbers of the tasks.
// for_each returns once every task has ended, and all their writes are then visible. So a task may
// refer to its caller's stack. A helper may start later than that, even after the kernel has
// returned. It then finds no number left, and touches only the counters, of which it owns a share.
// A task must not call for_each: the inner tasks would take over its thread's scratch.
#pragma once

#include <algorithm>
#include <functional>

#include "simd.h"

namespace hyperjax {

struct Threads {
  Index count;
  std::function<void(std::function<void()>)> schedule;

  // Runs task(0) to task(tasks - 1) in any order, and rethrows an exception of theirs. The calling
  // thread takes part, so a busy pool cannot block it.
  //
  // How work is cut into tasks must depend on shapes alone, and no two tasks may write to one
  // place. Results are then the same bits for any number of threads.
  void for_each(Index tasks, const std::function<void(Index)>& task) const;

  // Calls visit(0) to visit(count - 1), with `length` of them in a task.
  template <class Visit>
  void for_each_run(Index count, Index length, Visit visit) const {
    for_each(divide_up(count, length), [&](Index task) {
      const Index end = std::min((task + 1) * length, count);
      for (Index index = task * length; index < end; ++index) visit(index);
    });
  }
};

}  // namespace hyperjax
