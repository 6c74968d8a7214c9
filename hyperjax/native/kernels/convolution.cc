#include "convolution.h"

#include <algorithm>

#include "matmul.h"
#include "operands.h"

namespace hyperjax {
namespace {

// These were fitted on a processor with 1 MB of L2 cache a core, and 32 MB of L3.
// Floats of transformed filters that all threads may share, or that each may sum gradients in.
constexpr Index kMostSharedFilters = 5 << 20, kMostOwnFilters = 2 << 20;
// Tiles in a block: enough to pay for reading the filters, and few enough to stay in L2.
constexpr Index kBlock = 32;
// The most tiles that threads share at a time, and the most floats in them.
constexpr Index kMostSharedTiles = 128, kMostSharedFloats = 8 << 20;
// Blocks are joined into runs only while that leaves this many tasks.
constexpr Index kLeastTasks = 16, kLongestRun = 8;
// Groups always share their filters, so few tiles make smaller blocks.
constexpr Index kLeastGroupedBlocks = 4;
constexpr Index kFloatsInTask = 1 << 17;

void convolve_sharing_filters(const Threads& threads, const Convolution& conv, Index capacity,
                              const float* source, const float* kernel, const Epilogue& epilogue,
                              float* target) {
  const Tiles &from = conv.source, &to = conv.target;
  const auto shared = Scratch::for_call();
  const float* matrices = transform_filters(threads, conv, kernel, *shared);
  // A task is a run of blocks, each of which prefetches for the next.
  const Index blocks = std::clamp<Index>(to.count() / (capacity * kLeastTasks), 1, kLongestRun);
  const Index run = round_up(blocks * capacity, to.is_disjoint() ? 1 : to.in_image());
  threads.for_each(divide_up(to.count(), run), [&](Index task) {
    Scratch& scratch = Scratch::for_task();
    // A point's results go where the inputs of the point before it were.
    const Index size = staggered(capacity * std::max(from.point_size(), to.point_size()));
    const Rows<float> outputs{scratch.take((to.points() + 1) * size), size};
    const Rows<float> inputs{outputs[1], size};
    float* work = scratch.take(std::max(from.work_size(), to.work_size()));
    Spreader spreader(from, capacity, scratch);
    const Folder folder(to, capacity, scratch);
    const Index tiles = std::min(run, to.count() - task * run);
    const Index steps = to.points() * to.products() * to.panels();

    for_each_part(tiles, capacity, [&](Index start, Index count) {
      const Index first = task * run + start;
      from.gather(source, {first, first + count}, inputs, work);
      // After its last block, a thread is likely to take the task that the others leave it.
      const Index following = start + count < tiles ? first + count : (task + threads.count) * run;
      const Range now{first, first + count}, next{following, following + count};
      PixelPrefetch prefetches[] = {{from, source, next, steps},
                                    {to, target, now, steps},
                                    {to, epilogue.residual, now, steps}};
      for (Index point = 0; point < to.points(); ++point) {
        spreader.spread(inputs[point], count);
        for (Index product = 0; product < to.products(); ++product) {
          const Rows<const float> left = spreader.operand(product);
          const Rows<float> result = folder.result(outputs[point], product);
          for (Index panel = 0; panel < to.panels(); ++panel) {
            for (PixelPrefetch& prefetch : prefetches) prefetch.step();
            const float* right = matrices + conv.matrix_offset(point, product, panel);
            matmul({count, from.channels, to.panel_width(panel)}, {left.first, left.stride},
                   {right, kPanel}, {result.first + panel * kPanel, result.stride}, Write::kSet,
                   {right + conv.panel_size(), nullptr, conv.panel_size()});
          }
        }
        folder.fold(count, outputs[point]);
      }
      to.scatter({outputs.first, size}, now, target, epilogue, work);
    });
  });
}

// One thread's products of `count` shared tiles with blocks of the filters.
class BlockMultiplier {
 public:
  BlockMultiplier(const Convolution& conv, Index count, const SharedOperands& inputs,
                  const SharedOperands& outputs, Scratch& scratch)
      : conv_(conv),
        count_(count),
        inputs_(inputs),
        outputs_(outputs),
        transform_(conv.filters, scratch),
        matrices_{scratch.take(conv.filters.across.outputs() * kMatrix), kMatrix} {}

  // Input panels must come in order. Calls between() at each point.
  template <class Between>
  void add(Filters::Block block, const float* taps, Between between) {
    const auto [product, output, input] = block;
    const Sizes sizes{count_, conv_.source.panel_width(input), conv_.target.panel_width(output)};
    const Rows<float> left = inputs_.at(input, product), results = outputs_.at(output, product);
    const Index width = conv_.filters.across.outputs();
    transform_.load(taps, sizes.depth);
    for (Index point = 0; point < conv_.filters.points(); ++point) {
      between();
      if (point % width == 0) transform_.write_row(point / width, sizes.depth, matrices_);
      matmul(sizes, {left[point], kPanel}, {matrices_[point % width], kPanel},
             {results[point], kPanel}, input ? Write::kAdd : Write::kSet,
             {left[point + 1], results[point + 1]});
    }
  }

 private:
  const Convolution& conv_;
  Index count_;
  const SharedOperands &inputs_, &outputs_;
  BlockTransform transform_;
  Rows<float> matrices_;
};

void multiply_packed(const Threads& threads, const Convolution& conv, Index count,
                     const SharedOperands& inputs, const float* packed,
                     const SharedOperands& outputs) {
  const Index panels = conv.target.panels();
  threads.for_each(conv.target.products() * panels, [&](Index task) {
    BlockMultiplier multiplier(conv, count, inputs, outputs, Scratch::for_task());
    for (Index input = 0; input < conv.source.panels(); ++input) {
      const Filters::Block block{task / panels, task % panels, input};
      multiplier.add(block, packed + conv.filters.offset(block), [] {});
    }
  });
}

// With a few tiles, sending the packed kernel through memory would be a quarter of the work. Here a
// task packs its own panels, and so takes all their products. The bits are `multiply_packed`'s.
void multiply_unpacked(const Threads& threads, const Convolution& conv, Index count,
                       const SharedOperands& inputs, const float* kernel,
                       const SharedOperands& outputs) {
  const Filters& filters = conv.filters;
  const Index products = conv.target.products(), size = filters.taps() * kMatrix;
  const Index rows = filters.algebra.inputs() * filters.taps() * kPanel;
  const Index rows_at_point = divide_up(rows, products * filters.points());
  threads.for_each(conv.target.panels(), [&](Index output) {
    Scratch& scratch = Scratch::for_task();
    BlockMultiplier multiplier(conv, count, inputs, outputs, scratch);
    const Rows<float> blocks{scratch.take(products * size), size};
    for (Index input = 0; input < conv.source.panels(); ++input) {
      filters.pack_panels(kernel, output, input, blocks);
      // After its last panel, a thread is likely to take the task that the others leave it.
      const Index next = input + 1 < conv.source.panels() ? (input + 1) * filters.outputs + output
                                                          : output + threads.count;
      Index row = 0;
      const auto prefetch = [&] {
        for (const Index end = std::min(row + rows_at_point, rows); row < end; ++row) {
          const Index stored_row = row / kPanel * filters.inputs + row % kPanel;
          const float* first = kernel + next * kPanel + stored_row * filters.outputs;
          for (Index i = 0; i < kPanel; i += kLine) __builtin_prefetch(first + i, 0, 2);
        }
      };
      for (Index product = 0; product < products; ++product) {
        multiplier.add({product, output, input}, blocks[product], prefetch);
      }
    }
  });
}

// Whether all of a panel's products fit in the cache, and so few tasks keep the threads busy.
bool gains_unpacked(const Threads& threads, const Convolution& conv) {
  const Tiles& to = conv.target;
  return conv.filters.is_read_by_panels() &&
         to.products() * std::max(to.count(), conv.filters.taps()) <= kMostSharedTiles &&
         4 * round_up(to.panels(), std::max<Index>(1, threads.count)) <= 5 * to.panels();
}

void convolve_sharing_tiles(const Threads& threads, const Convolution& conv, Index capacity,
                            const float* source, const float* kernel, const Epilogue& epilogue,
                            float* target) {
  const auto scratch = Scratch::for_call();
  float* packed =
      gains_unpacked(threads, conv) ? nullptr : scratch->take(conv.filters.packed_size());
  if (packed) conv.filters.pack(threads, kernel, packed);
  const auto multiply = packed ? multiply_packed : multiply_unpacked;
  const SharedOperands inputs(conv.source, capacity, *scratch);
  const SharedOperands outputs(conv.target, capacity, *scratch);
  for_each_part(conv.target.count(), capacity, [&](Index first, Index count) {
    inputs.gather(threads, source, {first, first + count});
    multiply(threads, conv, count, inputs, packed ? packed : kernel, outputs);
    outputs.scatter(threads, {first, first + count}, target, epilogue);
  });
}

// Calls visit(its offset) for each pixel of the batch's images.
template <class Visit>
void for_each_pixel(const Threads& threads, const Tiles& tiles, Visit visit) {
  const Index pixels = tiles.pixels(), size = tiles.pixel_size();
  const Index run = divide_up(kFloatsInTask, size), runs = divide_up(pixels, run);
  threads.for_each(tiles.batch * runs, [&](Index task) {
    const Index image = tiles.in_array(task / runs), first = task % runs * run;
    for (Index pixel = first; pixel < std::min(first + run, pixels); ++pixel) {
      visit((image * pixels + pixel) * size);
    }
  });
}

}  // namespace

const char* Convolution::mismatch() const {
  const auto fits = [&](const Tiles& tiles) {
    for (int axis = 0; axis < 3; ++axis) {
      const Grid& grid = tiles.grids[axis];
      if (!grid.is_sound() || grid.tiles != source.grids[axis].tiles) return false;
    }
    return tiles.down.inputs() == tiles.grids[0].span * tiles.grids[1].span &&
           tiles.across.inputs() == tiles.grids[2].span &&
           tiles.down.outputs() == filters.down.outputs() &&
           tiles.across.outputs() == filters.across.outputs();
  };
  if (source.batch <= 0) return "the batch is empty";
  if (source.batch != target.batch) return "the input and the output differ in their batch";
  if (!fits(source) || !fits(target)) {
    return "the input, the output and the kernel differ in their tiles";
  }
  if (source.products() != target.products() || source.products() != filters.algebra.outputs()) {
    return "the input, the output and the kernel differ in their products";
  }
  if (filters.rule && !filters.algebra.forward.is_one()) return "a rule makes a real kernel";
  if (source.channels != filters.inputs || target.channels != filters.outputs) {
    return "the kernel does not have the channels of the input and the output";
  }
  return nullptr;
}

Schedule choose_schedule(const Convolution& conv, bool for_kernel_gradient) {
  const Tiles &from = conv.source, &to = conv.target;
  if (from.groups > 1) return {false, std::min(kBlock, divide_up(to.count(), kLeastGroupedBlocks))};
  const Index room = for_kernel_gradient ? kMostOwnFilters : kMostSharedFilters;
  // Large filters repay the way through memory only if several blocks use them.
  const Index least = conv.matrices_size() > kMostOwnFilters ? 4 * kBlock : kBlock;
  if (conv.matrices_size() <= room && to.count() >= least) return {false, kBlock};
  const Index each = to.points() * to.products() * (from.panels() + to.panels()) * kPanel;
  const Index most = std::clamp(kMostSharedFloats / each, kBlock, kMostSharedTiles);
  return {true, divide_up(to.count(), divide_up(to.count(), most))};
}

const float* transform_filters(const Threads& threads, const Convolution& conv, const float* kernel,
                               Scratch& scratch) {
  const Filters& filters = conv.filters;
  float* packed = scratch.take(filters.packed_size());
  filters.pack(threads, kernel, packed);
  if (filters.is_plain()) return packed;
  float* matrices = scratch.take(conv.matrices_size());
  const Index width = filters.across.outputs();
  threads.for_each(filters.blocks(), [&](Index block) {
    const auto [product, output, input] = filters.block(block);
    const Index depth = conv.source.panel_width(input);
    BlockTransform transform(filters, Scratch::for_task());
    transform.load(packed + block * filters.block_size(), depth);
    for (Index row = 0; row < filters.down.outputs(); ++row) {
      float* first = matrices + conv.matrix_offset(row * width, product, output);
      transform.write_row(row, depth,
                          {first + input * kPanel * kPanel, conv.matrix_offset(1, 0, 0)});
    }
  });
  return matrices;
}

void transform_filters_back(const Convolution& conv, const float* matrices, Scratch& scratch,
                            float* packed) {
  const Filters& filters = conv.filters;
  const Index width = filters.across.outputs();
  BlockTransform transform(filters, scratch);
  for (Index block = 0; block < filters.blocks(); ++block) {
    const auto [product, output, input] = filters.block(block);
    const Index depth = conv.source.panel_width(input);
    for (Index row = 0; row < filters.down.outputs(); ++row) {
      const float* first = matrices + conv.matrix_offset(row * width, product, output);
      transform.read_row(row, depth,
                         {first + input * kPanel * kPanel, conv.matrix_offset(1, 0, 0)});
    }
    transform.store(packed + block * filters.block_size(), depth, Write::kSet);
  }
}

void convolve(const Threads& threads, const Convolution& conv, Schedule schedule,
              const float* source, const float* kernel, const Epilogue& epilogue, float* target) {
  assert(!conv.mismatch() && schedule.tiles > 0);
  assert(source && kernel && target && source != target);
  const auto by_tiles = schedule.shares_tiles ? convolve_sharing_tiles : convolve_sharing_filters;
  if (conv.target.is_partition()) {
    by_tiles(threads, conv, schedule.tiles, source, kernel, epilogue, target);
    return;
  }
  const Index size = conv.target.pixel_size();
  for_each_pixel(threads, conv.target,
                 [&](Index offset) { std::fill_n(target + offset, size, 0.f); });
  by_tiles(threads, conv, schedule.tiles, source, kernel, {}, target);
  if (!epilogue.scale) return;
  for_each_pixel(threads, conv.target,
                 [&](Index offset) { epilogue.apply(target, target, offset, size); });
}

}  // namespace hyperjax
