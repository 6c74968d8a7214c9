#include "filters.h"

#include <algorithm>

namespace hyperjax {
namespace {

void copy_panel(const float* from, Index width, float* to) {
  if (width == kPanel) {
    std::memcpy(to, from, kPanel * sizeof(float));  // A known size is inlined.
  } else {
    std::copy_n(from, width, to);
  }
}

// Some rows of one tap, summed over `parts` packed kernels.
void sum_parts(const Filters& filters, const float* packed, Index parts, Index tap, Range rows,
               Rows<float> to) {
  const Index part_size = filters.packed_size();
  for (Index panel = 0; panel < filters.output_panels(); ++panel) {
    const Index width = std::min(kPanel, filters.outputs - panel * kPanel);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* from = packed + filters.block_offset(row / kPanel, panel) + tap * kMatrix +
                          row % kPanel * kPanel;
      float sums[kPanel] = {};
      for (Index part = 0; part < parts; ++part) {
        for (Index i = 0; i < kPanel; ++i) sums[i] += from[part * part_size + i];
      }
      copy_panel(sums, width, to[row - rows.begin] + panel * kPanel);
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
  // A task takes a band of stored rows, which it then reads from end to end.
  const Index rows = transposed ? outputs : inputs, columns = transposed ? inputs : outputs;
  const Index bands = divide_up(rows, kPanel);
  threads.for_each(algebra.inputs() * taps() * bands, [&](Index task) {
    const Index tap = task / bands, band = task % bands;
    const Index height = std::min(kPanel, rows - band * kPanel);
    float* expanded = rule ? Scratch::for_task().take(height * columns) : nullptr;
    for (Index row = 0; rule && row < height; ++row) {
      rule->expand(kernel, tap, band * kPanel + row, expanded + row * columns);
    }
    const float* stored = rule ? expanded : kernel + (tap * rows + band * kPanel) * columns;
    for (Index panel = 0; panel < divide_up(columns, kPanel); ++panel) {
      const Rows<const float> from{stored + panel * kPanel, columns};
      const Index width = std::min(kPanel, columns - panel * kPanel);
      const Index block = transposed ? block_offset(panel, band) : block_offset(band, panel);
      const Rows<float> matrix{packed + block + tap * kMatrix, kPanel};
      if (std::min(height, width) < kPanel) std::fill_n(matrix.first, kPanel * kPanel, 0.f);
      if (transposed) {
        transpose(from, matrix, height, width);
      } else {
        for (Index row = 0; row < height; ++row) copy_panel(from[row], width, matrix[row]);
      }
    }
  });
}

void Filters::unpack(const Threads& threads, const float* packed, Index parts,
                     KernelGradient gradient) const {
  assert(packed && parts > 0 && !transposed);
  const Index n = rule ? rule->n() : 1, rows = inputs / n, bands = divide_up(rows, kPanel);
  const Index tasks = algebra.inputs() * taps() * bands, rule_size = n * n * n;
  std::vector<float> rule_gradients(rule ? tasks * rule_size : 0);
  threads.for_each(tasks, [&](Index task) {
    const Index tap = task / bands, first = task % bands * kPanel;
    const Range band{first, std::min(first + kPanel, rows)};
    if (!rule) {
      sum_parts(*this, packed, parts, tap, band,
                {gradient.kernel + (tap * rows + first) * outputs, outputs});
      return;
    }
    const Rows<float> real{Scratch::for_task().take(kPanel * n * outputs), n * outputs};
    for (Index i = 0; i < n; ++i) {
      sum_parts(*this, packed, parts, tap, {i * rows + band.begin, i * rows + band.end},
                {real.first + i * outputs, real.stride});
    }
    for (Index row = 0; row < band.size(); ++row) {
      rule->contract(real[row], gradient.at_kernel, tap, first + row, gradient.kernel,
                     &rule_gradients[task * rule_size]);
    }
  });
  if (rule) sum_rows({rule_gradients.data(), rule_size}, tasks, gradient.rule, rule_size);
}

BlockTransform::BlockTransform(const Filters& filters, Scratch& scratch)
    : filters_(filters),
      width_(filters.across.inputs()),
      taps_(scratch.take(filters.taps() * kMatrix)),
      rows_(scratch.take(filters.down.outputs() * width_ * kMatrix)) {}

void BlockTransform::load(const float* block, Index product, Index depth) {
  assert(0 <= product && product < filters_.algebra.outputs() && 0 < depth && depth <= kPanel);
  const Index length = depth * kPanel, taps = filters_.taps();
  const float* combined = block;
  if (!filters_.algebra.forward.is_one()) {
    for (Index tap = 0; tap < taps; ++tap) {
      combine(filters_.algebra.forward, {block + tap * kMatrix, taps * kMatrix},
              {taps_ + tap * kMatrix, 0, {product, product + 1}}, length);
    }
    combined = taps_;
  }
  for (Index column = 0; column < width_; ++column) {
    combine(filters_.down.forward, {combined + column * kMatrix, width_ * kMatrix},
            {rows_ + column * kMatrix, width_ * kMatrix}, length);
  }
}

void BlockTransform::write_row(Index row, Index depth, Rows<float> matrices) const {
  combine(filters_.across.forward, {rows_ + row * width_ * kMatrix, kMatrix}, matrices,
          depth * kPanel);
}

void BlockTransform::read_row(Index row, Index depth, Rows<const float> matrices) {
  combine(filters_.across.back, matrices, {rows_ + row * width_ * kMatrix, kMatrix},
          depth * kPanel);
}

void BlockTransform::add_to(float* block, Index product, Index depth) {
  const Index length = depth * kPanel, taps = filters_.taps();
  for (Index column = 0; column < width_; ++column) {
    combine(filters_.down.back, {rows_ + column * kMatrix, width_ * kMatrix},
            {taps_ + column * kMatrix, width_ * kMatrix}, length);
  }
  const Sparse& algebra = filters_.algebra.forward;
  for (const Sparse::Term* term = algebra.begin(product); term != algebra.end(product); ++term) {
    for (Index tap = 0; tap < taps; ++tap) {
      float* __restrict sum = block + (term->column * taps + tap) * kMatrix;
      const float* part = taps_ + tap * kMatrix;
      for (Index i = 0; i < length; ++i) sum[i] += term->coefficient * part[i];
    }
  }
}

}  // namespace hyperjax
