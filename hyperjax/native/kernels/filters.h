// A kernel packed in blocks of kPanel inputs by kPanel outputs for each product, and the way
// between a block's taps and its matrix for each point.
#pragma once

#include <optional>

#include "combine.h"
#include "rule.h"
#include "scratch.h"
#include "threads.h"
#include "tiles.h"

namespace hyperjax {

// The room for one matrix of a block.
constexpr Index kMatrix = staggered(kPanel * kPanel);

// Where a kernel's gradient goes. With a rule, the rule's gradient needs the kernel itself.
struct KernelGradient {
  float* kernel;
  float* rule = nullptr;
  const float* at_kernel = nullptr;
  Index groups = 1;  // With several, the filters' algebra is the rule `by_blocks`.
};

// The layout of (components, height, width, inputs, outputs). When `transposed`, the last two axes
// are stored the other way round, as an input gradient finds them.
struct Filters {
  Transform down, across;  // From taps to points.
  Transform algebra;       // From components to products.
  Index inputs, outputs;
  bool transposed = false;
  std::optional<Rule> rule = {};  // Makes a real kernel of this layout from what is stored.

  Index taps() const { return down.inputs() * across.inputs(); }
  Index points() const { return down.outputs() * across.outputs(); }
  Index input_panels() const { return divide_up(inputs, kPanel); }
  Index output_panels() const { return divide_up(outputs, kPanel); }
  Index blocks() const { return algebra.outputs() * output_panels() * input_panels(); }
  // Whether each product has one matrix. Packed, that is as the products need it.
  bool is_plain() const { return down.forward.is_one() && across.forward.is_one(); }
  Index block_size() const { return is_plain() ? kPanel * kPanel : taps() * kMatrix; }
  Index packed_size() const { return blocks() * block_size(); }

  // A packed kernel is (product, output panel, input panel, tap, matrix).
  struct Block {
    Index product, output, input;
  };
  Block block(Index index) const {
    const Index row = index / input_panels();
    return {row / output_panels(), row % output_panels(), index % input_panels()};
  }
  Index offset(Block block) const {
    const Index row = block.product * output_panels() + block.output;
    return (row * input_panels() + block.input) * block_size();
  }

  void pack(const Threads& threads, const float* kernel, float* packed) const;
  // The same for one pair of panels, to a block of (tap, matrix) for each product. It needs a
  // kernel that `is_read_by_panels`.
  void pack_panels(const float* kernel, Index output, Index input, const Rows<float>& blocks) const;
  bool is_read_by_panels() const { return !transposed && !rule && outputs % kLanes == 0; }
  // Writes the sum of `parts` packed kernels, in their order.
  void unpack(const Threads& threads, const float* packed, Index parts,
              KernelGradient gradient) const;
};

// Transforms one block, a row of points at a time, so that the matrices can be used while they are
// in the cache. `depth` counts the block's inputs.
class BlockTransform {
 public:
  BlockTransform(const Filters& filters, Scratch& scratch);

  void load(const float* block, Index depth);
  void write_row(Index row, Index depth, const Rows<float>& matrices) const;

  // The transposes of those two, for a gradient: read every row, and then store the block.
  void read_row(Index row, Index depth, const Rows<const float>& matrices);
  void store(float* block, Index depth, Write write) const;

 private:
  const Filters& filters_;
  Index width_;  // Taps in a row.
  float* rows_;  // (rows of points, width, matrix)
};

// to[column][row] = from[row][column]
void transpose(Rows<const float> from, Rows<float> to, Index rows, Index columns);

}  // namespace hyperjax
