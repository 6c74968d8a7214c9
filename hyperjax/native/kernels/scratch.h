// Working memory that outlives a call, so that its pages do not fault again in the next.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "simd.h"

namespace hyperjax {

// On Linux, memory that has not been touched yet then takes one fault for 2 MB rather than 512. It
// is only advice, so it may cover the neighbours that share those pages.
void ask_for_huge_pages(void* memory, Index bytes);

// Gives out arrays in order, and takes them all back at once. The nth array of a call reuses the
// memory of the nth of the call before, so a repeated step allocates nothing.
//
// Only one thread at a time may take from a scratch, though any may use the arrays. There are two
// lifetimes. A call's arrays are valid until its lease is dropped, which must wait for its tasks.
// A task's arrays are valid until its thread calls for_task() again or runs out of tasks. So a task
// calls that once and passes the reference on, and nothing outside a task calls it. A later take()
// never moves an earlier array. Between calls, each scratch keeps 64 MB at most.
class Scratch {
 public:
  struct Return {
    void operator()(Scratch* scratch) const noexcept;
  };
  using Lease = std::unique_ptr<Scratch, Return>;

  // For the arrays that a call's tasks share. It returns to a common stock when it is dropped.
  static Lease for_call();
  // For one task. It ends the use of whatever this thread took for an earlier task.
  static Scratch& for_task();

  // An array with arbitrary contents, on a cache line. Throws std::bad_alloc.
  float* take(Index floats);
  // Ends the use of all arrays, and frees the largest while too much memory would be kept.
  void finish() noexcept;

 private:
  struct Array {
    std::unique_ptr<float, decltype(&std::free)> data{nullptr, &std::free};
    Index floats = 0;
  };

  std::vector<Array> arrays_;
  std::size_t taken_ = 0;
  Index floats_ = 0;  // In all the arrays.
  Scratch* next_in_stock_ = nullptr;
};

}  // namespace hyperjax
