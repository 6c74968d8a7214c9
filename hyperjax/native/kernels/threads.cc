#include "threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <memory>
#include <thread>

#include "scratch.h"

namespace hyperjax {
namespace {

// A helper that starts after the last task has ended shares nothing but this.
struct Progress {
  std::atomic<Index> started{0}, ended{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  std::fenv_t arithmetic;
};

void take_tasks(Progress& progress, Index tasks, const std::function<void(Index)>* task) {
  for (Index index = progress.started++; index < tasks; index = progress.started++) {
    try {
      if (!progress.failed) (*task)(index);
    } catch (...) {
      if (!progress.failed.exchange(true)) progress.error = std::current_exception();
    }
    ++progress.ended;
  }
  Scratch::for_task().finish();
}

}  // namespace

void Threads::for_each(Index tasks, const std::function<void(Index)>& task) const {
  assert(tasks >= 0 && (count <= 1 || schedule));
  const auto progress = std::make_shared<Progress>();
  std::fegetenv(&progress->arithmetic);
  try {
    for (Index helper = 1; helper < std::min(count, tasks); ++helper) {
      schedule([progress, tasks, task = &task] {
        // Every thread must round, and flush tiny numbers, as the caller does.
        std::fenv_t own;
        std::fegetenv(&own);
        std::fesetenv(&progress->arithmetic);
        take_tasks(*progress, tasks, task);
        std::fesetenv(&own);
      });
    }
  } catch (const std::bad_alloc&) {
    // Helpers may be at work already, so this must not return yet. Fewer of them will do.
  }
  take_tasks(*progress, tasks, &task);
  while (progress->ended < tasks) std::this_thread::yield();
  if (progress->error) std::rethrow_exception(progress->error);
}

}  // namespace hyperjax
