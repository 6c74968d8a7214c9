#include "finish.h"

#include <limits>

namespace hyperjax {
namespace {

// A task writes a huge page, so that threads do not wait for each other's faults.
constexpr Index kFloatsInTask = 1 << 19;

// Returns the first channel that no whole vector reached.
template <int Lanes>
Index apply_from(Index channel, const Finish finish, const float* from, float* to, Index offset,
                 Index channels) {
  using S = Simd<Lanes>;
  const auto floor =
      typename S::Vector{} + (finish.relu ? 0 : -std::numeric_limits<float>::infinity());
  for (; channel + Lanes <= channels; channel += Lanes) {
    auto value = S::load(from + offset + channel) * S::load(finish.scale + channel) +
                 S::load(finish.shift + channel);
    if (finish.residual) value += S::load(finish.residual + offset + channel);
    S::store(to + offset + channel, value < floor ? floor : value);  // NaN stays NaN.
  }
  return channel;
}

}  // namespace

void Finish::apply(const float* from, float* to, Index offset, Index channels) const {
  Index channel = apply_from<kLanes>(0, *this, from, to, offset, channels);
  channel = apply_from<4>(channel, *this, from, to, offset, channels);
  apply_from<1>(channel, *this, from, to, offset, channels);
}

void Finish::apply_to_all(const Threads& threads, const float* from, float* to, Index pixels,
                          Index channels) const {
  threads.for_each_run(pixels, divide_up(kFloatsInTask, channels),
                       [&](Index pixel) { apply(from, to, pixel * channels, channels); });
}

}  // namespace hyperjax
