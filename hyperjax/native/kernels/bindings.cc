// The kernels as XLA calls. Every shape is checked here, and every exception becomes an error.
#include <cstdint>
#include <initializer_list>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include "convolution.h"
#include "few_rows.h"
#include "front.h"
#include "outliers.h"
#include "routing.h"
#include "xla/ffi/api/ffi.h"

#define HYPERJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace hyperjax {
namespace {

namespace ffi = xla::ffi;
using Array = ffi::Buffer<ffi::F32>;
using Integers = ffi::Span<const std::int64_t>;

constexpr Index kAny = -1;

void require(bool holds, const std::string& message) {
  if (!holds) throw std::invalid_argument(message);
}

// One call's arrays and attributes.
struct Call {
  Threads threads;
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  Array argument(std::size_t index, std::initializer_list<Index> shape) const {
    return checked(value(arguments.get<Array>(index)), shape, "argument", index);
  }
  Array result(std::size_t index, std::initializer_list<Index> shape) const {
    const Array array = checked(*value(results.get<Array>(index)), shape, "result", index);
    // XLA maps fresh memory for every run of a program, and each page of that would fault.
    ask_for_huge_pages(array.typed_data(), array.size_bytes());
    return array;
  }
  template <class T>
  T attribute(const char* name) const {
    return value(attributes.get<T>(name));
  }
  Integers integers(const char* name, std::size_t count) const {
    const auto values = attribute<Integers>(name);
    require(values.size() == count, std::string(name) + " has the wrong length");
    return values;
  }

 private:
  template <class T>
  static T value(ffi::ErrorOr<T> found) {
    if (!found.has_value()) throw std::invalid_argument(found.error().message());
    return *found;
  }
  static Array checked(Array array, std::initializer_list<Index> shape, const char* kind,
                       std::size_t index) {
    const auto sizes = array.dimensions();
    bool fits = sizes.size() == shape.size();
    for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
      const Index wanted = shape.begin()[axis];
      fits = sizes[axis] > 0 && (wanted == kAny || wanted == sizes[axis]);
    }
    if (!fits) {
      throw std::invalid_argument(kind + (" " + std::to_string(index)) + " has the wrong shape");
    }
    return array;
  }
};

Index size(const Array& array, std::size_t axis) { return array.dimensions()[axis]; }

// A convolution's first arguments are nine matrices for each of its layouts: down, across and the
// algebra's, for the source, the target and the filters.
constexpr std::size_t kSource = 0, kTarget = 3, kFilters = 6, kMatrices = 9;
// The attributes "source" and "target" hold, for each layout, the tiles, their start and their
// step: down, and then across.
constexpr std::size_t kGrid = 6;
// After the fastest layout may come one for images with outliers, and one for a masked kernel.
constexpr std::size_t kFast = 0, kLocal = 1, kDirect = 2;
constexpr std::initializer_list<Index> kImages = {kAny, kAny, kAny, kAny};
constexpr std::initializer_list<Index> kKernel = {kAny, kAny, kAny, kAny, kAny};

Transform read_transform(const Call& call, std::size_t index) {
  const Array matrix = call.argument(index, {kAny, kAny});
  return {matrix.typed_data(), size(matrix, 0), size(matrix, 1)};
}

std::size_t count_layouts(const Call& call) {
  const std::size_t count = call.attribute<Integers>("source").size() / kGrid;
  require(count == 1 || count == 3, "there must be one layout or three");
  return count;
}

std::size_t first_operand(const Call& call) { return count_layouts(call) * kMatrices; }

Tiles read_tiles(const Call& call, std::size_t layout, std::size_t side, Integers shape) {
  const Integers grids =
      call.integers(side == kSource ? "source" : "target", count_layouts(call) * kGrid);
  const std::int64_t* grid = grids.begin() + layout * kGrid;
  const std::size_t first = layout * kMatrices + side;
  Transform algebra = read_transform(call, first + 2);
  require(shape[3] % algebra.inputs() == 0, "the channels do not divide into components");
  const Index channels = shape[3] / algebra.inputs();
  return {shape[0],
          {read_transform(call, first), shape[1], grid[0], grid[1], grid[2]},
          {read_transform(call, first + 1), shape[2], grid[3], grid[4], grid[5]},
          std::move(algebra),
          channels};
}

// With `rule`, the index of that argument, the kernel holds the components that the rule expands.
Convolution read_convolution(const Call& call, std::size_t layout, Integers source, Integers target,
                             const Array& kernel, bool transposed = false,
                             std::optional<std::size_t> rule = {}) {
  const Index n = rule ? size(kernel, 0) : 1, rows = size(kernel, 3), columns = size(kernel, 4);
  const std::size_t first = layout * kMatrices + kFilters;
  Filters filters{read_transform(call, first),       read_transform(call, first + 1),
                  read_transform(call, first + 2),   n * (transposed ? columns : rows),
                  n * (transposed ? rows : columns), transposed};
  require(size(kernel, 0) == n * filters.algebra.inputs() &&
              size(kernel, 1) == filters.down.inputs() &&
              size(kernel, 2) == filters.across.inputs(),
          "the kernel does not have the components and taps of its matrices");
  if (rule) {
    const float* values = call.argument(*rule, {n, n, n}).typed_data();
    filters.rule = Rule(values, n, filters.taps(), rows, columns);
  }
  Convolution conv{read_tiles(call, layout, kSource, source),
                   read_tiles(call, layout, kTarget, target), std::move(filters)};
  conv.check();
  return conv;
}

std::vector<Pass> read_passes(const Call& call, const Array& source, const Array& target,
                              const Array& kernel, bool transposed, std::optional<std::size_t> rule,
                              bool is_masked, bool for_kernel_gradient) {
  const auto read = [&](std::size_t layout) {
    return read_convolution(call, layout, source.dimensions(), target.dimensions(), kernel,
                            transposed, rule);
  };
  if (count_layouts(call) == 1) return {whole_batch(read(kFast), for_kernel_gradient)};
  if (is_masked) return {whole_batch(read(kDirect), for_kernel_gradient)};
  const Convolution fast = read(kFast), local = read(kLocal);
  if (fast.source.down.step == local.source.down.step &&
      fast.source.across.step == local.source.across.step) {
    return {whole_batch(local, for_kernel_gradient)};
  }
  return divide_images(call.threads, fast, local, source.typed_data(), for_kernel_gradient);
}

// (scale, shift[, residual]) from argument `first` on, for the last axis of `target`.
Finish read_finish(const Call& call, std::size_t first, const Array& target) {
  const Index channels = target.dimensions().back(), count = target.element_count();
  const bool has_residual = first + 2 < call.arguments.size();
  return {call.argument(first, {channels}).typed_data(),
          call.argument(first + 1, {channels}).typed_data(),
          has_residual ? call.argument(first + 2, {count}).typed_data() : nullptr,
          call.attribute<bool>("relu")};
}

// (pixels, scale, shift[, residual]) → pixels
void run_finish(const Call& call) {
  const Array source = call.argument(0, {kAny, kAny});
  const Array target = call.result(0, {size(source, 0), size(source, 1)});
  read_finish(call, 1, target)
      .apply_to_all(call.threads, source.typed_data(), target.typed_data(), size(source, 0),
                    size(source, 1));
}

// (source, whether a tap is masked, kernel[, rule][, scale, shift[, residual]]) → target
void run_convolve(const Call& call) {
  std::size_t next = first_operand(call);
  const Array source = call.argument(next++, kImages), target = call.result(0, kImages);
  const bool is_masked = *call.argument(next++, {}).typed_data() != 0;
  const Array kernel = call.argument(next++, kKernel);
  const auto rule = call.attribute<bool>("has_rule") ? std::optional(next++) : std::nullopt;
  const bool transposed = call.attribute<bool>("transposed");
  const auto passes = read_passes(call, source, target, kernel, transposed, rule, is_masked, false);
  const Finish finish = next < call.arguments.size() ? read_finish(call, next, target) : Finish();
  for (const Pass& pass : passes) {
    convolve(call.threads, pass.convolution, pass.schedule, source.typed_data(),
             kernel.typed_data(), finish, target.typed_data());
  }
}

// (source, target's gradient[, kernel, rule]) → (kernel's gradient[, rule's gradient])
void run_kernel_gradient(const Call& call) {
  const std::size_t first = first_operand(call);
  const Array source = call.argument(first, kImages), kernel = call.result(0, kKernel);
  const Array target = call.argument(first + 1, kImages);
  const auto rule = call.attribute<bool>("has_rule") ? std::optional(first + 3) : std::nullopt;
  const auto passes = read_passes(call, source, target, kernel, false, rule, false, true);
  KernelGradient gradient{kernel.typed_data()};
  if (rule) {
    const auto shape = kernel.dimensions();
    gradient.rule = call.result(1, {shape[0], shape[0], shape[0]}).typed_data();
    gradient.at_kernel =
        call.argument(first + 2, {shape[0], shape[1], shape[2], shape[3], shape[4]}).typed_data();
  }
  kernel_gradient(call.threads, passes, source.typed_data(), target.typed_data(), gradient);
}

// (the source's algebra, the target's, source, matrices) → target
void run_few_rows(const Call& call) {
  const Transform from = read_transform(call, 0), to = read_transform(call, 1);
  const Array source = call.argument(2, {kAny, kAny});
  const Array target = call.result(0, {size(source, 0), kAny});
  require(from.outputs() == to.outputs(), "the input and the output differ in their products");
  require(size(source, 1) % from.inputs() == 0 && size(target, 1) % to.inputs() == 0,
          "the channels do not divide into components");
  const FewRows layer{from, to, size(source, 0), size(source, 1) / from.inputs(),
                      size(target, 1) / to.inputs()};
  const Array matrices =
      call.argument(3, {divide_up(layer.outputs, kPanel), from.outputs(), layer.inputs, kPanel});
  multiply_few_rows(call.threads, layer, source.typed_data(), matrices.typed_data(),
                    target.typed_data());
}

// (images, kernel, bias, dense)
Front read_front(const Call& call) {
  const Array images = call.argument(kMatrices, kImages);
  const Array kernel = call.argument(kMatrices + 1, kKernel);
  const Array bias = call.argument(kMatrices + 2, {size(kernel, 4)});
  const Array dense = call.argument(kMatrices + 3, {kAny, kAny, size(kernel, 4), kAny});
  const std::int64_t map[] = {size(images, 0), size(dense, 0), size(dense, 1), size(dense, 2)};
  Convolution conv = read_convolution(call, kFast, images.dimensions(), Integers(map, 4), kernel);
  require(conv.source.algebra.forward.is_one() && conv.target.algebra.forward.is_one(),
          "the front takes real numbers");
  require(conv.target.is_partition(), "the front's tiles must not overlap");
  require(size(dense, 3) % kLine == 0, "the front's outputs must fill whole cache lines");
  return {std::move(conv),     size(dense, 3),    images.typed_data(),
          kernel.typed_data(), bias.typed_data(), dense.typed_data()};
}

void run_front(const Call& call) {
  const Front front = read_front(call);
  const Array result = call.result(0, {front.convolution.target.batch, front.outputs});
  apply_front(call.threads, front, result.typed_data());
}

// (the front's operands, its result's gradient) → the gradients of the kernel, bias and dense
void run_front_gradients(const Call& call) {
  const Front front = read_front(call);
  const Tiles& map = front.convolution.target;
  const Filters& filters = front.convolution.filters;
  const Array gradient = call.argument(kMatrices + 4, {map.batch, front.outputs});
  const Array kernel = call.result(0, {filters.algebra.inputs(), filters.down.inputs(),
                                       filters.across.inputs(), filters.inputs, filters.outputs});
  const Array bias = call.result(1, {map.channels});
  const Array dense = call.result(2, {map.down.size, map.across.size, map.channels, front.outputs});
  front_gradients(call.threads, front, gradient.typed_data(),
                  {kernel.typed_data(), bias.typed_data(), dense.typed_data()});
}

// (capsules, transforms, agreed)
Routing read_routing(const Call& call) {
  const Array capsules = call.argument(0, {kAny, kAny, kAny});
  const Index batch = size(capsules, 0), inputs = size(capsules, 1), input_dim = size(capsules, 2);
  const Array transforms = call.argument(1, {inputs, kAny, input_dim, kAny});
  const Index outputs = size(transforms, 1), dim = size(transforms, 3);
  const Array agreed = call.argument(2, {batch, outputs, dim});
  return {batch,
          inputs,
          outputs,
          input_dim,
          dim,
          capsules.typed_data(),
          transforms.typed_data(),
          agreed.typed_data()};
}

void run_sum_votes(const Call& call) {
  const Routing r = read_routing(call);
  sum_votes(call.threads, r, call.result(0, {r.batch, r.outputs, r.dim}).typed_data());
}

// (the routing's operands, its result's gradient) → the operands' gradients
void run_sum_votes_gradients(const Call& call) {
  const Routing r = read_routing(call);
  sum_votes_gradients(call.threads, r, call.argument(3, {r.batch, r.outputs, r.dim}).typed_data(),
                      {call.result(0, {r.batch, r.inputs, r.input_dim}).typed_data(),
                       call.result(1, {r.inputs, r.outputs, r.input_dim, r.dim}).typed_data(),
                       call.result(2, {r.batch, r.outputs, r.dim}).typed_data()});
}

void run(const Call& call) {
  const auto name = call.attribute<std::string_view>("kernel");
  if (name == "convolve") return run_convolve(call);
  if (name == "kernel_gradient") return run_kernel_gradient(call);
  if (name == "few_rows") return run_few_rows(call);
  if (name == "finish") return run_finish(call);
  if (name == "front") return run_front(call);
  if (name == "front_gradients") return run_front_gradients(call);
  if (name == "sum_votes") return run_sum_votes(call);
  if (name == "sum_votes_gradients") return run_sum_votes_gradients(call);
  throw std::invalid_argument("there is no kernel " + std::string(name));
}

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    const auto schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
    run({{pool.num_threads(), schedule}, arguments, results, attributes});
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "Out of memory in a hyperjax kernel."};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("In a hyperjax kernel, ") + error.what() + ".");
  }
}

}  // namespace
}  // namespace hyperjax

HYPERJAX_EXPORT XLA_FFI_Error* hyperjax_kernel(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    hyperjax_kernel, hyperjax::handle,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

// Goes up, as does `_INTERFACE` in library.py, whenever the arguments of a kernel change.
HYPERJAX_EXPORT int hyperjax_interface() { return 1; }

// How many of the instruction sets beyond the baseline, AVX2 and then AVX-512, this processor has.
HYPERJAX_EXPORT int hyperjax_instruction_sets() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? 2 : 1;
  }
#endif
  return 0;
}
