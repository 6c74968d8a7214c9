#include "filters.h"

#include <algorithm>

namespace hyperjax {
namespace {

constexpr Index kHalf = kPanel / 2;

void copy_panel(const float* from, Index width, float* to) {
  if (width == kPanel) {
    std::memcpy(to, from, kPanel * sizeof(float));  // A known size is inlined.
  } else {
    std::copy_n(from, width, to);
  }
}

// Some rows of one product's tap, summed over `parts` packed kernels.
void sum_parts(const Filters& filters, const float* packed, Index parts, Index product, Index tap,
               Range rows, Rows<float> to) {
  const Index part_size = filters.packed_size(), panel_size = filters.offset({0, 1, 0});
  for (Index panel = 0; panel < filters.output_panels(); ++panel) {
    const Index width = std::min(kPanel, filters.outputs - panel * kPanel);
    const float* matrices = packed + filters.offset({product, panel, 0}) + tap * kMatrix;
    const Index next = panel + 1 < filters.output_panels() ? panel_size : 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* from = matrices + row / kPanel * filters.block_size() + row % kPanel * kPanel;
      Wide::Vector sums[kPanel / kLanes] = {};
      for (Index part = 0; part < parts; ++part, from += part_size) {
        for (Index i = 0; i < kPanel; i += kLine) __builtin_prefetch(from + next + i);
        for (Index i = 0; i < kPanel / kLanes; ++i) sums[i] += Wide::load(from + i * kLanes);
      }
      copy_panel(reinterpret_cast<float*>(sums), width, to[row - rows.begin] + panel * kPanel);
    }
  }
}

// Some rows of one product's tap, within one panel of them, as they are stored.
void pack_rows(const Filters& filters, const Rows<const float>& stored, Index product, Index tap,
               float* packed) {
  const Index columns = stored.stride, height = stored.present.size();
  const Index band = stored.present.begin / kPanel, first = stored.present.begin % kPanel;
  for (Index panel = 0; panel < divide_up(columns, kPanel); ++panel) {
    const Rows<const float> from{stored.first + panel * kPanel, columns};
    const Index width = std::min(kPanel, columns - panel * kPanel);
    const Index block = filters.offset(filters.transposed ? Filters::Block{product, band, panel}
                                                          : Filters::Block{product, panel, band});
    const Rows<float> matrix{packed + block + tap * kMatrix, kPanel};
    const bool is_narrow = filters.outputs < ((filters.transposed ? band : panel) + 1) * kPanel;
    if (first == 0 && is_narrow) std::fill_n(matrix.first, kPanel * kPanel, 0.f);
    if (filters.transposed) {
      transpose(from, {matrix.first + first, kPanel}, height, width);
    } else {
      for (Index row = 0; row < height; ++row) copy_panel(from[row], width, matrix[first + row]);
    }
  }
}

}  // namespace

void transpose(Rows<const float> from, Rows<float> to, Index rows, Index columns) {
  using Four = Simd<4>;
  const Index whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Index row = 0; row < whole_rows; row += 4) {
    for (Index column = 0; column < whole_columns; column += 4) {
      Four::Vector in[4];
      for (int i = 0; i < 4; ++i) in[i] = Four::load(from[row + i] + column);
      for (int j = 0; j < 4; ++j) {
        Four::store(to[column + j] + row, Four::Vector{in[0][j], in[1][j], in[2][j], in[3][j]});
      }
    }
  }
  for (Index row = 0; row < rows; ++row) {
    for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column][row] = from[row][column];
    }
  }
}

void Filters::pack(const Threads& threads, const float* kernel, float* packed) const {
  assert(kernel && packed && inputs > 0 && outputs > 0);
  // A task reads a band of stored rows from end to end, by halves whose products fit in the cache.
  const Index rows = transposed ? outputs : inputs, columns = transposed ? inputs : outputs;
  const Index bands = divide_up(rows, kPanel), size = staggered(kHalf * columns);
  threads.for_each(taps() * bands, [&](Index task) {
    const Index tap = task / bands, band = task % bands;
    const Rows<float> products{Scratch::for_task().take(algebra.outputs() * size), size};
    for (Index first = band * kPanel; first < std::min(rows, (band + 1) * kPanel); first += kHalf) {
      const Range half{first, std::min(first + kHalf, rows)};
      if (rule) {
        for (Index row = first; row < half.end; ++row) {
          rule->expand(kernel, tap, row, products.first + (row - first) * columns);
        }
      } else {
        combine(algebra.forward, {kernel + (tap * rows + first) * columns, taps() * rows * columns},
                products, half.size() * columns);
      }
      for (Index product = 0; product < algebra.outputs(); ++product) {
        pack_rows(*this, {products[product], columns, half}, product, tap, packed);
      }
    }
  });
}

void Filters::pack_panels(const float* kernel, Index output, Index input,
                          const Rows<float>& blocks) const {
  assert(kernel && is_read_by_panels() && output < output_panels() && input < input_panels());
  const Index depth = std::min(kPanel, inputs - input * kPanel), tap_size = inputs * outputs;
  const float* first = kernel + (input * outputs + output) * kPanel;
  for (Index tap = 0; tap < taps(); ++tap) {
    for (Index lane = 0; lane < std::min(kPanel, outputs - output * kPanel); lane += kLanes) {
      combine_spaced(algebra.forward, {first + tap * tap_size + lane, taps() * tap_size}, outputs,
                     {blocks.first + tap * kMatrix + lane, blocks.stride}, kPanel, depth);
    }
  }
}

void Filters::unpack(const Threads& threads, const float* packed, Index parts,
                     KernelGradient gradient) const {
  assert(packed && parts > 0 && !transposed);
  const Index n = rule ? rule->n() : 1, rows = inputs / n, bands = divide_up(rows, kHalf);
  const Index groups = gradient.groups, component_size = taps() * rows * outputs;
  const Index rule_size = rule ? n * n * n : algebra.inputs() * algebra.outputs() / groups / groups;
  const Index tasks = taps() * bands;
  std::vector<float> rule_gradients(gradient.rule ? tasks * rule_size : 0);
  threads.for_each(tasks, [&](Index task) {
    const Index tap = task / bands, first = task % bands * kHalf;
    const Range band{first, std::min(first + kHalf, rows)};
    if (!rule) {
      const Index size = staggered(kHalf * outputs);
      float* products = Scratch::for_task().take(algebra.outputs() * size);
      for (Index product = 0; product < algebra.outputs(); ++product) {
        sum_parts(*this, packed, parts, product, tap, band, {products + product * size, outputs});
      }
      const Index offset = (tap * rows + first) * outputs, length = band.size() * outputs;
      combine(algebra.back, {products, size}, {gradient.kernel + offset, component_size}, length);
      for (Index i = 0; gradient.rule && i < rule_size * groups; ++i) {
        const Index product = i % algebra.outputs(),
                    c = i / algebra.outputs() * groups + i % groups;
        rule_gradients[task * rule_size + i / groups] += dot(
            gradient.at_kernel + c * component_size + offset, products + product * size, length);
      }
      return;
    }
    const Rows<float> real{Scratch::for_task().take(kHalf * n * outputs), n * outputs};
    for (Index i = 0; i < n; ++i) {
      sum_parts(*this, packed, parts, 0, tap, {i * rows + band.begin, i * rows + band.end},
                {real.first + i * outputs, real.stride});
    }
    for (Index row = 0; row < band.size(); ++row) {
      rule->contract(real[row], gradient.at_kernel, tap, first + row, gradient.kernel,
                     &rule_gradients[task * rule_size]);
    }
  });
  if (gradient.rule) sum_rows({rule_gradients.data(), rule_size}, tasks, gradient.rule, rule_size);
}

BlockTransform::BlockTransform(const Filters& filters, Scratch& scratch)
    : filters_(filters),
      width_(filters.across.inputs()),
      rows_(scratch.take(filters.down.outputs() * width_ * kMatrix)) {}

void BlockTransform::load(const float* block, Index depth) {
  assert(block && 0 < depth && depth <= kPanel);
  for (Index column = 0; column < width_; ++column) {
    combine(filters_.down.forward, {block + column * kMatrix, width_ * kMatrix},
            {rows_ + column * kMatrix, width_ * kMatrix}, depth * kPanel);
  }
}

void BlockTransform::write_row(Index row, Index depth, const Rows<float>& matrices) const {
  combine(filters_.across.forward, {rows_ + row * width_ * kMatrix, kMatrix}, matrices,
          depth * kPanel);
}

void BlockTransform::read_row(Index row, Index depth, const Rows<const float>& matrices) {
  combine(filters_.across.back, matrices, {rows_ + row * width_ * kMatrix, kMatrix},
          depth * kPanel);
}

void BlockTransform::store(float* block, Index depth, Write write) const {
  for (Index column = 0; column < width_; ++column) {
    combine(filters_.down.back, {rows_ + column * kMatrix, width_ * kMatrix},
            {block + column * kMatrix, width_ * kMatrix}, depth * kPanel, write);
  }
}

}  // namespace hyperjax
