#include "scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <new>
#include <utility>

namespace hyperjax {
namespace {

// An array that is larger than was asked for would hide an overrun from the sanitizer.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactSizes = true;
#else
constexpr bool kExactSizes = false;
#endif

constexpr Index kHugePage = 2 << 20;
// 64 MB, which holds what the named models need. A call that needs more takes long enough to pay
// for fresh pages.
constexpr Index kMostKeptFloats = 16 << 20;

// The scratches that no call is using, which are never freed: a call may still be running when the
// program exits. The mutex orders one call's writes to a scratch before the next call's.
Scratch* stock = nullptr;
std::mutex stock_mutex;

}  // namespace

void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<std::intptr_t>(memory);
  const Index begin = address / kHugePage * kHugePage, end = round_up(address + bytes, kHugePage);
  if (bytes >= kHugePage / 2) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Lease Scratch::for_call() {
  const std::lock_guard<std::mutex> lock(stock_mutex);
  return Lease(stock ? std::exchange(stock, stock->next_in_stock_) : new Scratch);
}

void Scratch::Return::operator()(Scratch* scratch) const noexcept {
  scratch->finish();
  const std::lock_guard<std::mutex> lock(stock_mutex);
  scratch->next_in_stock_ = std::exchange(stock, scratch);
}

Scratch& Scratch::for_task() {
  thread_local Scratch scratch;
  scratch.taken_ = 0;
  return scratch;
}

void Scratch::finish() noexcept {
  taken_ = 0;
  const auto is_smaller = [](const Array& a, const Array& b) { return a.floats < b.floats; };
  while (floats_ > kMostKeptFloats) {
    Array& largest = *std::max_element(arrays_.begin(), arrays_.end(), is_smaller);
    floats_ -= std::exchange(largest, Array()).floats;
  }
}

float* Scratch::take(Index floats) {
  assert(floats > 0);
  if (taken_ == arrays_.size()) arrays_.emplace_back();
  Array& array = arrays_[taken_++];
  if (array.floats < floats || kExactSizes) {
    floats_ -= std::exchange(array, Array()).floats;
    const Index needed = floats * sizeof(float);
    const Index alignment =
        needed > kHugePage / 4 && !kExactSizes ? kHugePage : kLine * sizeof(float);
    const Index bytes = round_up(needed, alignment);
    array.data.reset(static_cast<float*>(std::aligned_alloc(alignment, bytes)));
    if (!array.data) throw std::bad_alloc();
    ask_for_huge_pages(array.data.get(), bytes);
    array.floats = floats;
    floats_ += floats;
  }
  return array.data.get();
}

}  // namespace hyperjax
