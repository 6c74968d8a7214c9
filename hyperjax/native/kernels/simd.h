// All that differs between processors: the width of a vector, and how many fit in registers.
//
// Every kernel includes this, and asserts at its entry what it needs. The installed libraries are
// built with NDEBUG, since bindings.cc has checked the shapes. The checks in tests/native are not.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstring>
#include <type_traits>

namespace hyperjax {

using Index = std::ptrdiff_t;

// A matrix product keeps sums of kMR rows by kNR columns in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kMR = 8, kNR = 3 * kLanes;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kMR = 6, kNR = 2 * kLanes;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kMR = 4, kNR = 4 * kLanes;
#else
constexpr int kLanes = 4, kMR = 4, kNR = 2 * kLanes;
#endif

// The floats in a cache line, which is also the widest vector.
constexpr Index kLine = 16;

template <int Lanes>
struct Simd {
  typedef float Vector __attribute__((vector_size(Lanes * sizeof(float))));

  static Vector load(const float* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
  static void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }
};

using Wide = Simd<kLanes>;

constexpr Index divide_up(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index round_up(Index count, Index size) { return divide_up(count, size) * size; }

// A stride for rows of this length, such that the parts of them that are in use together fall in
// different sets of the cache: 9 lines past a multiple of 16.
constexpr Index staggered(Index floats) {
  return round_up(floats + 7 * kLine, 16 * kLine) - 7 * kLine;
}

// Calls visit(start, size) on parts of at most `most`. The last two share what is left, since a
// very small part would run slowly.
template <class Visit>
inline void for_each_part(Index count, Index most, Visit visit) {
  assert(most > 0);
  for (Index start = 0; start < count;) {
    const Index left = count - start;
    const Index size = left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
    visit(start, size);
    start += size;
  }
}

// Calls visit with `value`, from 1 to Most, as a constant. Loops up to it can then be unrolled.
template <int Most, class Visit>
inline void with_constant(Index value, Visit visit) {
  assert(1 <= value && value <= Most);
  if (value == Most) {
    visit(std::integral_constant<int, Most>());
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(value, visit);
  }
}

}  // namespace hyperjax
