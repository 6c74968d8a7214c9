// Both products are matrix products whose entries are vectors of groups. Their left operand, the
// matrix of windows, is a table of pointers into the images, so it serves any geometry with no
// copy.
#include "grouped.h"

#include <algorithm>
#include <vector>

#include "combine.h"
#include "matmul.h"
#include "scratch.h"

namespace hyperjax {
namespace {

// The sums that stay in registers.
constexpr int kHeight = 6, kWidth = 2;
// The windows in a table, and the multiply-adds in a task.
constexpr Index kPixels = 8 * kHeight, kWorkInTask = 1 << 20;
// Each part of the pixels has a kernel's gradient of its own.
constexpr Index kMostParts = 32, kMostFloatsInParts = 1 << 22;

struct Table {
  const float* const* data;
  Index row_stride, column_stride;

  Table transposed() const { return {data, column_stride, row_stride}; }
};

// The windows of successive outputs, (pixel, tap · input). Padding points at zeros.
class Windows {
 public:
  Windows(const Grouped& conv, const float* source)
      : conv_(conv),
        source_(source),
        zeros_(conv.inputs * conv.groups),
        table_(kPixels * size()),
        columns_(conv.axes[2].window) {}

  Index size() const { return conv_.taps() * conv_.inputs; }

  // Valid until the next call.
  Table of(Index first, Index count) {
    const auto& [depth, down, across] = conv_.axes;
    const Index inputs = conv_.inputs, groups = conv_.groups;
    const float** next = table_.data();
    for (Index pixel = first; pixel < first + count;) {
      const Index line = pixel / across.outputs, plane = line / down.outputs;
      const Index column = pixel % across.outputs;
      const Index run = std::min(first + count - pixel, across.outputs - column);
      find_lines(plane / depth.outputs, plane % depth.outputs, line % down.outputs);
      for (Index output = column; output < column + run; ++output) {
        for (Index tap = 0; tap < across.window; ++tap) columns_[tap] = across.pixel(output, tap);
        for (const float* start : lines_) {
          for (const Index at : columns_) {
            const float* values = start && at >= 0 ? start + at * inputs * groups : zeros_.data();
            *next++ = values;
            for (Index input = 1; input < inputs; ++input) *next++ = values += groups;
          }
        }
      }
      pixel += run;
    }
    return {table_.data(), size(), 1};
  }

 private:
  // The source's lines that a line of outputs reads, or null for one of padding.
  void find_lines(Index image, Index output_plane, Index output_row) {
    const auto& [depth, down, across] = conv_.axes;
    lines_.clear();
    for (Index i = 0; i < depth.window; ++i) {
      for (Index j = 0; j < down.window; ++j) {
        const Index plane = depth.pixel(output_plane, i), row = down.pixel(output_row, j);
        const Index line = (image * depth.size + plane) * down.size + row;
        const Index offset = line * across.size * conv_.inputs * conv_.groups;
        lines_.push_back(plane >= 0 && row >= 0 ? source_ + offset : nullptr);
      }
    }
  }

  const Grouped& conv_;
  const float* source_;
  std::vector<float> zeros_;
  std::vector<const float*> table_, lines_;
  std::vector<Index> columns_;
};

// Up to kHeight rows by kWidth columns of the result, for all the groups.
template <int Lanes, int Height, int Width>
__attribute__((noinline)) void microkernel(const Sizes& sizes, Index groups, Table left,
                                           const float* right, float* result) {
  using S = Simd<Lanes>;
  const Index stride = sizes.columns * groups;
  for (Index start = 0; start < groups; start += Lanes) {
    const Index group = std::min(start, groups - Lanes);  // The last vector overlaps.
    typename S::Vector sums[Height][Width] = {};
    const float* const* pointers = left.data;
    const float* values = right + group;
    for (Index k = sizes.depth; k > 0; --k, pointers += left.column_stride, values += stride) {
      typename S::Vector factors[Width];
#pragma GCC unroll 2
      for (int j = 0; j < Width; ++j) factors[j] = S::load(values + j * groups);
#pragma GCC unroll 6
      for (int i = 0; i < Height; ++i) {
        const typename S::Vector pixel = S::load(pointers[i * left.row_stride] + group);
#pragma GCC unroll 2
        for (int j = 0; j < Width; ++j) sums[i][j] += pixel * factors[j];
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < Width; ++j)
        S::store(result + i * stride + j * groups + group, sums[i][j]);
    }
  }
}

// result (rows, columns, groups) = left (rows, depth) · right (depth, columns, groups).
void multiply(const Sizes& sizes, Index groups, Table left, const float* right, float* result) {
  for_each_part(sizes.rows, kHeight, [&](Index row, Index rows) {
    for_each_part(sizes.columns, kWidth, [&](Index column, Index columns) {
      with_constant<kHeight>(rows, [&](auto height) {
        with_constant<kWidth>(columns, [&](auto width) {
          constexpr int kRows = decltype(height)::value, kColumns = width();
          const auto kernel = groups >= kLanes ? microkernel<kLanes, kRows, kColumns>
                              : groups >= 4    ? microkernel<4, kRows, kColumns>
                                               : microkernel<1, kRows, kColumns>;
          kernel(sizes, groups,
                 {left.data + row * left.row_stride, left.row_stride, left.column_stride},
                 right + column * groups, result + (row * sizes.columns + column) * groups);
        });
      });
    });
  });
}

Index kernel_size(const Grouped& conv) {
  return conv.taps() * conv.inputs * conv.outputs * conv.groups;
}

}  // namespace

void convolve_groups(const Threads& threads, const Grouped& conv, const float* source,
                     const float* kernel, float* target) {
  assert(source && kernel && target && conv.output_pixels() > 0 && kernel_size(conv) > 0);
  const Index pixels = conv.output_pixels(), pixel_size = conv.outputs * conv.groups;
  const Index run = round_up(divide_up(kWorkInTask, kernel_size(conv)), kPixels);
  threads.for_each(divide_up(pixels, run), [&](Index task) {
    Windows windows(conv, source);
    for_each_part(std::min(run, pixels - task * run), kPixels, [&](Index start, Index count) {
      const Index first = task * run + start;
      multiply({count, windows.size(), conv.outputs}, conv.groups, windows.of(first, count), kernel,
               target + first * pixel_size);
    });
  });
}

void groups_kernel_gradient(const Threads& threads, const Grouped& conv, const float* source,
                            const float* target, float* gradient) {
  assert(source && target && gradient && conv.output_pixels() > 0 && kernel_size(conv) > 0);
  const Index pixels = conv.output_pixels(), size = kernel_size(conv);
  const Index most = std::clamp<Index>(kMostFloatsInParts / size, 2, kMostParts);
  const Index parts = std::min(most, divide_up(pixels, kPixels));
  const auto shared = Scratch::for_call();
  const Rows<float> sums{shared->take(parts * size), size};
  threads.for_each(parts, [&](Index part) {
    Windows windows(conv, source);
    float* term = Scratch::for_task().take(size);
    const Range range{pixels * part / parts, pixels * (part + 1) / parts};
    for_each_part(range.size(), kPixels, [&](Index start, Index count) {
      const Index first = range.begin + start;
      multiply({windows.size(), count, conv.outputs}, conv.groups,
               windows.of(first, count).transposed(), target + first * conv.outputs * conv.groups,
               start ? term : sums[part]);
      if (start) std::transform(term, term + size, sums[part], sums[part], std::plus());
    });
  });
  sum_rows({sums.first, size}, parts, gradient, size);
}

}  // namespace hyperjax
