// Compares the kernels with plain loops, at random shapes and with random matrices. It needs
// neither Python nor XLA, so it also runs under the sanitizers and under an emulator.
//
//   check_kernels [cases]
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <future>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "convolution.h"
#include "few_rows.h"
#include "outliers.h"
#include "primary.h"
#include "routing.h"
#include "scratch.h"

#ifdef NDEBUG
#error "These checks need the kernels' assertions."
#endif

namespace hyperjax {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

std::mt19937 generator;

Index between(Index least, Index most) { return least + generator() % (most - least + 1); }

Floats random_floats(Index count) {
  Floats values(count);
  for (float& value : values) value = between(-1000, 1000) / 1000.f;
  return values;
}

Floats unwritten(Index count) { return Floats(count, NAN); }

struct Matrix {
  Index rows, columns;
  Floats values;

  static Matrix random(Index rows, Index columns) {
    Matrix matrix{rows, columns, random_floats(rows * columns)};
    for (float& value : matrix.values) value = between(0, 3) ? value : 0;
    if (rows * columns == 1 && between(0, 3)) matrix.values = {1};  // The kernels skip these.
    return matrix;
  }
  float at(Index row, Index column) const { return values[row * columns + column]; }
  Transform transform() const { return {values.data(), rows, columns}; }
};

// One term of an operand: `coefficient` times the channels from `offset` on.
struct Term {
  Index offset;
  double coefficient;
};

// An array's three matrices, with the sizes, starts and steps of its rows and columns.
struct Side {
  Matrix down, across, algebra;
  Index size[2], start[2], step[2], channels;

  Index image_size() const { return size[0] * size[1] * algebra.columns * channels; }

  // What makes up the operand at one tile, point and product. A kernel is one tile of one image.
  std::vector<Term> terms(Index image, Index y, Index x, Index point, Index product,
                          bool is_kernel = false) const {
    std::vector<Term> found;
    for (Index i = 0; i < down.columns; ++i) {
      for (Index j = 0; j < across.columns; ++j) {
        const Index row = start[0] + y * step[0] + i, column = start[1] + x * step[1] + j;
        if (row < 0 || row >= size[0] || column < 0 || column >= size[1]) continue;
        for (Index c = 0; c < algebra.columns; ++c) {
          const Index place = is_kernel ? (c * size[0] + row) * size[1] + column
                                        : (row * size[1] + column) * algebra.columns + c;
          found.push_back({image * image_size() + place * channels,
                           1. * down.at(point / across.rows, i) *
                               across.at(point % across.rows, j) * algebra.at(product, c)});
        }
      }
    }
    return found;
  }
};

struct Case {
  Index batch, tiles[2];
  Side input, output, kernel;

  static Case random(bool is_real) {
    const auto channels = [] {
      return between(0, 2) ? between(1, 40) : between(0, 9) ? between(1, 140) : 256;
    };
    const bool is_plain = between(0, 5) == 0;  // One real matrix, if there is one component.
    const bool is_small = is_real && between(0, 5) == 0;  // So that a batch can be large.
    const Index n = is_real || between(0, 2) == 0 ? 1 : between(1, 4);
    const Index products = n == 1 ? 1 : between(1, 5);
    const Index points[] = {is_plain ? 1 : between(1, 3), is_plain ? 1 : between(1, 3)};
    Case made{
        is_small ? between(30, 140) : between(1, 3), {between(1, 3), between(1, 3)}, {}, {}, {}};
    for (Side* side : {&made.input, &made.output, &made.kernel}) {
      const Index span[] = {is_plain ? 1 : between(1, 3), is_plain ? 1 : between(1, 4)};
      side->down = Matrix::random(points[0], span[0]);
      side->across = Matrix::random(points[1], span[1]);
      side->algebra = is_real ? Matrix{1, 1, {1}} : Matrix::random(products, n);
      side->channels = is_small ? between(1, 5) : channels();
      for (int axis : {0, 1}) {
        const bool overlaps = side == &made.input;
        side->start[axis] = overlaps ? between(-3, 1) : 0;
        side->step[axis] = overlaps ? between(1, 4) : span[axis];
        side->size[axis] = overlaps ? between(1, 9) : made.tiles[axis] * span[axis];
        if (side == &made.output) side->size[axis] -= between(0, span[axis] - 1);
        if (side == &made.kernel) side->size[axis] = span[axis];
      }
    }
    made.kernel.channels = made.input.channels * made.output.channels;
    return made;
  }

  Convolution convolution(bool transposed = false) const {
    const auto tiled = [&](const Side& side) {
      return Tiles{batch,
                   {side.down.transform(), side.size[0], tiles[0], side.start[0], side.step[0]},
                   {side.across.transform(), side.size[1], tiles[1], side.start[1], side.step[1]},
                   side.algebra.transform(),
                   side.channels};
    };
    const Side &from = transposed ? output : input, &to = transposed ? input : output;
    return {tiled(from),
            tiled(to),
            {kernel.down.transform(), kernel.across.transform(), kernel.algebra.transform(),
             from.channels, to.channels, transposed}};
  }
};

// The derivatives of Σ x · w · y, summed over all tiles, points and products, by each array.
struct Derivatives {
  Doubles x, w, y;
};

Derivatives by_definition(const Case& c, const Floats& x, const Floats& w, const Floats& y) {
  Derivatives sums{Doubles(x.size()), Doubles(w.size()), Doubles(y.size())};
  const auto read = [](const std::vector<Term>& terms, const Floats& array, Index count) {
    Doubles operand(count);
    for (const Term& term : terms) {
      for (Index i = 0; i < count; ++i) operand[i] += term.coefficient * array[term.offset + i];
    }
    return operand;
  };
  const auto add = [](const std::vector<Term>& terms, const Doubles& operand, Doubles& array) {
    for (const Term& term : terms) {
      for (std::size_t i = 0; i < operand.size(); ++i) {
        array[term.offset + i] += term.coefficient * operand[i];
      }
    }
  };
  const Index inputs = c.input.channels, outputs = c.output.channels;
  for (Index point = 0; point < c.input.down.rows * c.input.across.rows; ++point) {
    for (Index product = 0; product < c.input.algebra.rows; ++product) {
      const auto taps = c.kernel.terms(0, 0, 0, point, product, true);
      const Doubles u = read(taps, w, inputs * outputs);
      Doubles du(u.size());
      for (Index tile = 0; tile < c.batch * c.tiles[0] * c.tiles[1]; ++tile) {
        const Index image = tile / c.tiles[1] / c.tiles[0], row = tile / c.tiles[1] % c.tiles[0];
        const auto from = c.input.terms(image, row, tile % c.tiles[1], point, product);
        const auto to = c.output.terms(image, row, tile % c.tiles[1], point, product);
        const Doubles v = read(from, x, inputs), m = read(to, y, outputs);
        Doubles dv(inputs), dm(outputs);
        for (Index i = 0; i < inputs; ++i) {
          for (Index o = 0; o < outputs; ++o) {
            dv[i] += u[i * outputs + o] * m[o];
            dm[o] += v[i] * u[i * outputs + o];
            du[i * outputs + o] += v[i] * m[o];
          }
        }
        add(from, dv, sums.x);
        add(to, dm, sums.y);
      }
      add(taps, du, sums.w);
    }
  }
  return sums;
}

// Runs `kernel(threads)` alone and with helpers. Both must give the same bits, close to `expected`.
template <class Kernel>
void check(const char* what, const Doubles& expected, Kernel kernel) {
  std::vector<std::thread> helpers;
  const auto schedule = [&](std::function<void()> task) { helpers.emplace_back(std::move(task)); };
  const Floats alone = kernel(Threads{1, schedule}), together = kernel(Threads{3, schedule});
  for (std::thread& helper : helpers) helper.join();
  double largest = 1;
  for (double value : expected) largest = std::max(largest, std::abs(value));
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(alone[i] - expected[i]) <= 1e-4 * largest && alone[i] == together[i])) {
      throw std::runtime_error(what + (" has " + std::to_string(alone[i])) + " and " +
                               std::to_string(together[i]) + " for " + std::to_string(expected[i]));
    }
  }
}

void check_convolution() {
  const Case c = Case::random(false);
  const Floats x = random_floats(c.batch * c.input.image_size());
  const Floats w = random_floats(c.kernel.image_size());
  const Floats y = random_floats(c.batch * c.output.image_size());
  const Derivatives expected = by_definition(c, x, w, y);
  const Convolution forward = c.convolution(), backward = c.convolution(true);
  if (forward.mismatch()) throw std::runtime_error(forward.mismatch());

  const Index channels = forward.target.pixel_size();
  const Floats scale = random_floats(channels), shift = random_floats(channels);
  const Epilogue epilogue{scale.data(), shift.data(), between(0, 1) ? y.data() : nullptr,
                          between(0, 1) == 1};
  Doubles fused = expected.y;
  for (std::size_t i = 0; i < y.size(); ++i) {
    fused[i] = fused[i] * scale[i % channels] + shift[i % channels];
    if (epilogue.residual) fused[i] += y[i];
    if (epilogue.relu) fused[i] = std::max(fused[i], 0.);
  }

  check("an epilogue of its own", fused, [&](const Threads& threads) {
    const Floats plain(expected.y.begin(), expected.y.end());
    Floats found = unwritten(y.size());
    epilogue.apply_to_all(threads, plain.data(), found.data(), y.size() / channels, channels);
    return found;
  });

  for (const bool shares_tiles : {false, true}) {
    const Schedule schedule{shares_tiles, between(1, 20)};
    const auto convolving = [&](const Convolution& conv, const Floats& source, Epilogue epilogue) {
      return [&, epilogue](const Threads& threads) {
        Floats target = unwritten(&source == &x ? y.size() : x.size());
        convolve(threads, conv, schedule, source.data(), w.data(), epilogue, target.data());
        return target;
      };
    };
    check("the output", expected.y, convolving(forward, x, {}));
    check("the output with an epilogue", fused, convolving(forward, x, epilogue));
    check("the input's gradient", expected.x, convolving(backward, y, {}));
    check("the kernel's gradient", expected.w, [&](const Threads& threads) {
      Floats found = unwritten(w.size());
      kernel_gradient(threads, {{forward, schedule}}, x.data(), y.data(), {found.data()});
      return found;
    });
  }
}

// A batch whose images go to two passes. With one layout for both, the values stay the same.
void check_passes() {
  Case c = Case::random(false);
  c.batch = between(1, 5);
  for (int axis : {0, 1}) c.input.step[axis] = c.output.step[axis] * between(1, 2);
  Floats x = random_floats(c.batch * c.input.image_size());
  Floats y = random_floats(c.batch * c.output.image_size());
  const Floats w = random_floats(c.kernel.image_size());
  // Zeros have no outlier.
  const Index empty = between(0, c.batch - 1);
  std::fill_n(&x[empty * c.input.image_size()], c.input.image_size(), 0.f);
  std::fill_n(&y[(c.batch - 1 - empty) * c.output.image_size()], c.output.image_size(), 0.f);
  x[between(0, x.size() - 1)] = y[between(0, y.size() - 1)] = 30;
  const Derivatives expected = by_definition(c, x, w, y);

  for (const bool transposed : {false, true}) {
    const Convolution conv = c.convolution(transposed);
    const float* source = (transposed ? y : x).data();
    check("a product in passes", transposed ? expected.x : expected.y, [&](const Threads& threads) {
      Floats found = unwritten((transposed ? x : y).size());
      for (const Pass& pass : divide_images(threads, conv, conv, source, false)) {
        convolve(threads, pass.convolution, pass.schedule, source, w.data(), {}, found.data());
      }
      return found;
    });
  }
  check("a kernel's gradient in passes", expected.w, [&](const Threads& threads) {
    Floats found = unwritten(w.size());
    const auto passes = divide_images(threads, c.convolution(), c.convolution(), x.data(), true);
    kernel_gradient(threads, passes, x.data(), y.data(), {found.data()});
    return found;
  });
}

// XLA runs independent calls side by side, and each takes over the scratch that another has left.
void check_calls_at_once() {
  const auto call = [](float value) {
    const auto scratch = Scratch::for_call();
    float* array = scratch->take(kLine);
    std::fill_n(array, kLine, value);
    std::this_thread::yield();
    return std::count(array, array + kLine, value) == kLine;
  };
  std::vector<std::future<bool>> callers;
  for (const float value : {1.f, 2.f, 3.f}) {
    callers.push_back(std::async(std::launch::async, [=] { return call(value) && call(-value); }));
  }
  for (auto& caller : callers) {
    if (!caller.get()) throw std::runtime_error("two calls share a scratch");
  }
}

// A real convolution whose kernel a rule makes from components.
void check_rule() {
  const Index n = between(1, 4);
  Case c = Case::random(true);
  const Index rows = divide_up(c.input.channels, n), columns = divide_up(c.output.channels, n);
  const Index taps = c.kernel.size[0] * c.kernel.size[1];
  c.input.channels = n * rows;
  c.output.channels = n * columns;
  c.kernel.channels = n * rows * n * columns;
  const Floats x = random_floats(c.batch * c.input.image_size());
  const Floats y = random_floats(c.batch * c.output.image_size());
  const Floats w = random_floats(n * taps * rows * columns);
  const Floats rule = Matrix::random(n, n * n).values;
  // Calls visit(an entry of the real kernel, of the rule, of the components) for every term.
  const auto for_each_term = [&](auto visit) {
    for (Index real = 0; real < c.kernel.image_size(); ++real) {
      const Index column = real % (n * columns), row = real / (n * columns) % (n * rows);
      for (Index k = 0; k < n; ++k) {
        const Index tap = k * taps + real / c.kernel.channels;
        visit(real, (k * n + column / columns) * n + row / rows,
              (tap * rows + row % rows) * columns + column % columns);
      }
    }
  };
  Floats real(c.kernel.image_size());
  for_each_term([&](Index i, Index r, Index k) { real[i] += rule[r] * w[k]; });
  const Derivatives expected = by_definition(c, x, real, y);
  Doubles gradients[] = {Doubles(w.size()), Doubles(rule.size())};
  for_each_term([&](Index i, Index r, Index k) {
    gradients[0][k] += expected.w[i] * rule[r];
    gradients[1][r] += expected.w[i] * w[k];
  });

  const Schedule schedule{between(0, 1) == 1, between(1, 20)};
  for (const int which : {0, 1}) {
    Convolution forward = c.convolution(), conv = c.convolution(which);
    forward.filters.rule = conv.filters.rule = Rule(rule.data(), n, taps, rows, columns);
    check("a product by a rule", which ? expected.x : expected.y, [&](const Threads& threads) {
      Floats found = unwritten((which ? x : y).size());
      convolve(threads, conv, schedule, (which ? y : x).data(), w.data(), {}, found.data());
      return found;
    });
    check("a gradient by a rule", gradients[which], [&](const Threads& threads) {
      Floats found[] = {unwritten(w.size()), unwritten(rule.size())};
      kernel_gradient(threads, {{forward, schedule}}, x.data(), y.data(),
                      {found[0].data(), found[1].data(), w.data()});
      return found[which];
    });
  }
}

void check_few_rows() {
  const Index n = between(1, 4), products = between(1, 5);
  const Index rows = between(1, 20), inputs = between(1, 300), outputs = between(1, 70);
  const Matrix from = Matrix::random(products, n), to = Matrix::random(products, n);
  const Floats x = random_floats(rows * n * inputs);
  const Floats w = random_floats(round_up(outputs, kPanel) * products * inputs);
  Doubles expected(rows * n * outputs);
  for (Index i = 0; i < rows * products * inputs; ++i) {
    const Index row = i / inputs / products, product = i / inputs % products, input = i % inputs;
    double operand = 0;
    for (Index c = 0; c < n; ++c)
      operand += from.at(product, c) * x[(row * n + c) * inputs + input];
    for (Index j = 0; j < n * outputs; ++j) {
      const Index output = j % outputs, matrix = output / kPanel * products + product;
      expected[row * n * outputs + j] += operand * to.at(product, j / outputs) *
                                         w[(matrix * inputs + input) * kPanel + output % kPanel];
    }
  }
  const FewRows layer{from.transform(), to.transform(), rows, inputs, outputs};
  check("a product of few rows", expected, [&](const Threads& threads) {
    Floats found = unwritten(expected.size());
    multiply_few_rows(threads, layer, x.data(), w.data(), found.data());
    return found;
  });
}

void check_primary() {
  const Case c = Case::random(true);
  const Index features = c.output.image_size(), channels = c.output.channels;
  const Index outputs = kLine * between(1, 4);
  const Floats x = random_floats(c.batch * c.input.image_size());
  const Floats w = random_floats(c.kernel.image_size()), dense = random_floats(features * outputs);
  const Floats gradient = random_floats(c.batch * outputs);
  Floats bias = random_floats(channels), map_gradient(c.batch * features);
  const Doubles map = by_definition(c, x, w, map_gradient).y;
  // Rounding must not decide a ReLU.
  for (std::size_t i = 0; i < map.size(); ++i) {
    if (std::abs(map[i] + bias[i % channels]) < 1e-5) return check_primary();
  }

  Doubles result(gradient.size()), dense_gradient(dense.size()), bias_gradient(channels);
  for (Index i = 0; i < c.batch * features; ++i) {
    const double active = map[i] + bias[i % channels];
    for (Index o = 0; o < outputs && active > 0; ++o) {
      const Index weight = i % features * outputs + o, output = i / features * outputs + o;
      result[output] += active * dense[weight];
      dense_gradient[weight] += active * gradient[output];
      map_gradient[i] += dense[weight] * gradient[output];
    }
    bias_gradient[i % channels] += map_gradient[i];
  }

  const Primary stage{c.convolution(), outputs, x.data(), w.data(), bias.data(), dense.data()};
  check("the primary capsules", result, [&](const Threads& threads) {
    Floats found = unwritten(result.size());
    dense_primary(threads, stage, found.data());
    return found;
  });
  const Doubles expected[] = {by_definition(c, x, w, map_gradient).w, bias_gradient,
                              dense_gradient};
  for (int i = 0; i < 3; ++i) {
    check("a gradient of the primary capsules", expected[i], [&](const Threads& threads) {
      Floats found[] = {unwritten(w.size()), unwritten(channels), unwritten(dense.size())};
      dense_primary_gradients(threads, stage, gradient.data(),
                              {found[0].data(), found[1].data(), found[2].data()});
      return found[i];
    });
  }
}

// `operands` are the capsules, the transforms and what is agreed.
Doubles sums_by_definition(const Routing& r, const Doubles (&operands)[3]) {
  Doubles sums(r.batch * r.outputs * r.dim);
  for (Index capsule = 0; capsule < r.batch * r.inputs; ++capsule) {
    const Index input = capsule % r.inputs, first = capsule / r.inputs * r.outputs * r.dim;
    Doubles votes(r.outputs * r.dim), logits(r.outputs);
    for (Index i = 0; i < r.outputs * r.dim; ++i) {
      for (Index d = 0; d < r.input_dim; ++d) {
        const Index row = (input * r.outputs + i / r.dim) * r.input_dim + d;
        votes[i] += operands[0][capsule * r.input_dim + d] * operands[1][row * r.dim + i % r.dim];
      }
      logits[i / r.dim] += votes[i] * operands[2][first + i];
    }
    double total = 0;
    for (double logit : logits) total += std::exp(logit);
    for (Index i = 0; i < r.outputs * r.dim; ++i) {
      sums[first + i] += std::exp(logits[i / r.dim]) / total * votes[i];
    }
  }
  return sums;
}

void check_routing() {
  Routing r{between(1, 40), between(1, 70), between(1, 5), between(1, 18),
            between(1, 5),  nullptr,        nullptr,       nullptr};
  const Floats given[] = {random_floats(r.batch * r.inputs * r.input_dim),
                          random_floats(r.inputs * r.outputs * r.input_dim * r.dim),
                          random_floats(r.batch * r.outputs * r.dim)};
  const Floats gradient = random_floats(given[2].size());
  r.capsules = given[0].data(), r.transforms = given[1].data(), r.agreed = given[2].data();
  const auto sums_after = [&](int operand, const Floats& direction, double step) {
    Doubles moved[3];
    for (int i = 0; i < 3; ++i) moved[i].assign(given[i].begin(), given[i].end());
    for (std::size_t i = 0; i < direction.size(); ++i) moved[operand][i] += step * direction[i];
    return sums_by_definition(r, moved);
  };
  check("routing", sums_after(0, {}, 0), [&](const Threads& threads) {
    Floats found = unwritten(gradient.size());
    sum_votes(threads, r, found.data());
    return found;
  });

  // Each gradient gives the slope in a random direction, which a central difference gives too.
  constexpr double kStep = 1e-5;
  for (int i = 0; i < 3; ++i) {
    const Floats direction = random_floats(given[i].size());
    const auto loss = [&](double step) {
      return std::inner_product(gradient.begin(), gradient.end(),
                                sums_after(i, direction, step).begin(), 0.);
    };
    const double scale = std::sqrt(direction.size());
    check("a gradient of routing", {(loss(kStep) - loss(-kStep)) / (2 * kStep * scale)},
          [&](const Threads& threads) {
            Floats found[] = {unwritten(given[0].size()), unwritten(given[1].size()),
                              unwritten(given[2].size())};
            sum_votes_gradients(threads, r, gradient.data(),
                                {found[0].data(), found[1].data(), found[2].data()});
            return Floats(
                1, std::inner_product(direction.begin(), direction.end(), found[i].begin(), 0.) /
                       scale);
          });
  }
}

}  // namespace
}  // namespace hyperjax

int main(int count, char** arguments) {
  const int cases = count > 1 ? std::stoi(arguments[1]) : 200;
  for (int seed = 0; seed < cases; ++seed) {
    try {
      hyperjax::generator.seed(seed);
      hyperjax::check_convolution();
      hyperjax::check_rule();
      hyperjax::check_few_rows();
      hyperjax::check_primary();
      hyperjax::check_routing();
      hyperjax::check_passes();
      hyperjax::check_calls_at_once();
    } catch (const std::exception& error) {
      std::printf("With seed %d, %s.\n", seed, error.what());
      return 1;
    }
  }
  std::printf("%d cases agree, with vectors of %d floats.\n", cases, hyperjax::kLanes);
}
