// The gradient of a convolution's kernel: the same matrix products, summed over the tiles.
#include <algorithm>

#include "convolution.h"
#include "matmul.h"
#include "operands.h"

namespace hyperjax {
namespace {

// Each part of the tiles has a sum of its own, which costs a transform and a kernel's memory.
constexpr Index kLeastTilesInPart = 256, kMostParts = 32, kMostFloatsInParts = 1 << 22;

// One thread's sum over a range of tiles.
void sum_own_tiles(const Convolution& conv, Range range, Index capacity, const float* source,
                   const float* target, float* packed) {
  const Tiles &from = conv.source, &to = conv.target;
  Scratch& scratch = Scratch::for_task();
  const auto take_points = [&](const Tiles& tiles) {
    const Index size = staggered(capacity * tiles.point_size());
    return Rows<float>{scratch.take(tiles.points() * size), size};
  };
  const Rows<float> inputs = take_points(from), outputs = take_points(to);
  float* work = scratch.take(std::max(from.work_size(), to.work_size()));
  Spreader input_spreader(from, capacity, scratch), output_spreader(to, capacity, scratch);
  float* matrices = conv.filters.is_plain() ? packed : scratch.take(conv.matrices_size());

  for_each_part(range.size(), capacity, [&](Index start, Index count) {
    const Index end = range.begin + start + count;
    from.gather(source, {end - count, end}, inputs, work);
    to.gather(target, {end - count, end}, outputs, work);
    const Index steps = to.points() * to.products() * to.panels();
    const Range next{end, std::min(end + count, range.end)};
    PixelPrefetch prefetches[] = {{from, source, next, steps}, {to, target, next, steps}};
    for (Index point = 0; point < to.points(); ++point) {
      input_spreader.spread(inputs[point], count);
      output_spreader.spread(outputs[point], count);
      for (Index product = 0; product < to.products(); ++product) {
        const Rows<const float> left = input_spreader.operand(product);
        const Rows<const float> right = output_spreader.operand(product);
        for (Index panel = 0; panel < to.panels(); ++panel) {
          for (PixelPrefetch& prefetch : prefetches) prefetch.step();
          float* sums = matrices + conv.matrix_offset(point, product, panel);
          matmul({from.channels, count, to.panel_width(panel)},
                 Left{left.first, left.stride}.transposed(),
                 {right.first + panel * kPanel, right.stride}, {sums, kPanel},
                 start ? Write::kAdd : Write::kSet,
                 {sums + conv.panel_size(), nullptr, conv.panel_size()});
        }
      }
    }
  });
  if (matrices != packed) transform_filters_back(conv, matrices, scratch, packed);
}

void add_shared_tiles(const Threads& threads, const Convolution& conv, Range range,
                      const SharedOperands& inputs, const SharedOperands& outputs, float* packed) {
  const Filters& filters = conv.filters;
  const Index width = filters.across.outputs();
  threads.for_each(filters.blocks(), [&](Index block) {
    const auto [product, output, input] = filters.block(block);
    const Sizes sizes{conv.source.panel_width(input), range.size(),
                      conv.target.panel_width(output)};
    Scratch& scratch = Scratch::for_task();
    BlockTransform transform(filters, scratch);
    const Rows<float> matrices{scratch.take(width * kMatrix), kMatrix};
    const Rows<float> left = inputs.at(input, product), right = outputs.at(output, product);
    for (Index point = 0; point < filters.points(); ++point) {
      matmul(sizes, Left{left[point], kPanel}.transposed(), {right[point], kPanel},
             {matrices[point % width], kPanel}, Write::kSet, {right[point + 1], left[point + 1]});
      if ((point + 1) % width == 0) {
        transform.read_row(point / width, sizes.rows, {matrices.first, kMatrix});
      }
    }
    transform.store(packed + block * filters.block_size(), sizes.rows,
                    range.begin ? Write::kAdd : Write::kSet);
  });
}

Index count_parts(const Pass& pass) {
  if (pass.schedule.shares_tiles) return 1;
  const Index tiles = pass.convolution.source.count();
  const Index size = pass.convolution.filters.packed_size();
  // A power of two, which most counts of cores divide.
  const Index most = std::min({tiles / kLeastTilesInPart, kMostParts, kMostFloatsInParts / size});
  Index parts = std::min<Index>(2, tiles);
  while (2 * parts <= most) parts *= 2;
  return parts;
}

// Writes a packed kernel for each part.
void sum_pass(const Threads& threads, const Pass& pass, const float* source, const float* target,
              Scratch& scratch, float* packed) {
  const Convolution& conv = pass.convolution;
  const Index tiles = conv.source.count(), capacity = pass.schedule.tiles;
  if (pass.schedule.shares_tiles) {
    const SharedOperands inputs(conv.source, capacity, scratch);
    const SharedOperands outputs(conv.target, capacity, scratch);
    for_each_part(tiles, capacity, [&](Index first, Index count) {
      const Range range{first, first + count};
      inputs.gather(threads, source, range);
      outputs.gather(threads, target, range);
      add_shared_tiles(threads, conv, range, inputs, outputs, packed);
    });
    return;
  }
  const Index parts = count_parts(pass), size = conv.filters.packed_size();
  threads.for_each(parts, [&](Index part) {
    const Range range{tiles * part / parts, tiles * (part + 1) / parts};
    sum_own_tiles(conv, range, capacity, source, target, packed + part * size);
  });
}

}  // namespace

void kernel_gradient(const Threads& threads, const std::vector<Pass>& passes, const float* source,
                     const float* target, KernelGradient gradient) {
  assert(!passes.empty() && source && target && gradient.kernel);
  const Filters& filters = passes.front().convolution.filters;
  assert(!filters.transposed && (!filters.rule || (gradient.rule && gradient.at_kernel)));
  Index parts = 0;
  for (const Pass& pass : passes) {
    assert(!pass.convolution.mismatch() && pass.schedule.tiles > 0);
    assert(pass.convolution.filters.packed_size() == filters.packed_size());
    parts += count_parts(pass);
  }
  const auto scratch = Scratch::for_call();
  float* packed = scratch->take(parts * filters.packed_size());
  float* next = packed;
  for (const Pass& pass : passes) {
    sum_pass(threads, pass, source, target, *scratch, next);
    next += count_parts(pass) * filters.packed_size();
  }
  filters.unpack(threads, packed, parts, gradient);
}

}  // namespace hyperjax
