#include "few_rows.h"

#include <algorithm>

#include "matmul.h"
#include "scratch.h"
#include "tiles.h"

namespace hyperjax {

void multiply_few_rows(const Threads& threads, const FewRows& layer, const float* source,
                       const float* matrices, float* target) {
  assert(layer.rows > 0 && layer.inputs > 0 && layer.outputs > 0);
  assert(layer.source.outputs() == layer.target.outputs());
  assert(source && matrices && target);
  const Index rows = layer.rows, inputs = layer.inputs, outputs = layer.outputs;
  const Index products = layer.source.outputs(), row_size = staggered(inputs);
  const auto scratch = Scratch::for_call();
  const Rows<float> operands{scratch->take(products * rows * row_size), rows * row_size};
  threads.for_each(rows, [&](Index row) {
    combine(layer.source.forward, {source + row * layer.source.inputs() * inputs, inputs},
            {operands.first + row * row_size, operands.stride}, inputs);
  });
  threads.for_each(divide_up(outputs, kPanel), [&](Index panel) {
    const Index width = std::min(kPanel, outputs - panel * kPanel), size = inputs * kPanel;
    const Index stride = staggered(rows * kPanel);
    const Rows<float> results{Scratch::for_task().take(products * stride), stride};
    for (Index product = 0; product < products; ++product) {
      const float* right = matrices + (panel * products + product) * size;
      matmul({rows, inputs, width}, {operands[product], row_size}, {right, kPanel},
             {results[product], kPanel}, Write::kSet, {right + size, nullptr, size});
    }
    for (Index row = 0; row < rows; ++row) {
      float* first = target + row * layer.target.inputs() * outputs + panel * kPanel;
      combine(layer.target.back, {results.first + row * kPanel, stride}, {first, outputs}, width);
    }
  });
}

}  // namespace hyperjax
