#include "epilogue.h"

#include <limits>

namespace hyperjax {
namespace {

// A task writes a huge page, so that threads do not wait for each other's faults.
constexpr Index kFloatsInTask = 1 << 19;

// Returns the first channel that no whole vector reached.
template <int Lanes>
Index apply_from(Index channel, const Epilogue epilogue, const float* from, float* to, Index offset,
                 Index channels) {
  using S = Simd<Lanes>;
  const auto floor =
      typename S::Vector{} + (epilogue.relu ? 0 : -std::numeric_limits<float>::infinity());
  for (; channel + Lanes <= channels; channel += Lanes) {
    auto value = S::load(from + offset + channel) * S::load(epilogue.scale + channel) +
                 S::load(epilogue.shift + channel);
    if (epilogue.residual) value += S::load(epilogue.residual + offset + channel);
    S::store(to + offset + channel, value < floor ? floor : value);  // NaN stays NaN.
  }
  return channel;
}

}  // namespace

void Epilogue::apply(const float* from, float* to, Index offset, Index channels) const {
  assert(scale && shift && from && to && offset >= 0 && channels > 0);
  Index channel = apply_from<kLanes>(0, *this, from, to, offset, channels);
  channel = apply_from<4>(channel, *this, from, to, offset, channels);
  apply_from<1>(channel, *this, from, to, offset, channels);
}

void Epilogue::apply_to_all(const Threads& threads, const float* from, float* to, Index pixels,
                            Index channels) const {
  assert(pixels > 0 && channels > 0);
  threads.for_each_run(pixels, divide_up(kFloatsInTask, channels),
                       [&](Index pixel) { apply(from, to, pixel * channels, channels); });
}

}  // namespace hyperjax
