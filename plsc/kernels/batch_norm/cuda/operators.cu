// The CUDA kernels of batch_norm/operators.h.
#include "batch_norm/operators.h"

#include "cuda/operator_device.cuh"
#include "norm.cuh"

namespace plsc {
namespace {

namespace norm = gpu::norm;

template <class Arguments>
norm::Shape shape_of(OperatorDevice& device, const Arguments& a) {
  require(a.scale && a.bias && a.from_batch && !a.pool,
          "a GPU's batch norm takes the batch's statistics, and does not pool");
  const norm::Shape shape = device.columns_of(a.input);
  require_fitting_layers(a, shape.channels);
  return shape;
}

template <class Arguments>
norm::Parameters parameters_of(OperatorDevice& device, const Arguments& a, Input statistics) {
  float* mean = data_of<float>(statistics);
  return {device.input<float>(a.scale), device.input<float>(a.bias), device.input<float>(a.slope), mean,
          mean + statistics.numel() / 2};
}

}  // namespace

Tensors batch_norm(const BatchNorm& a) {
  OperatorDevice device(a.input);
  const norm::Shape shape = shape_of(device, a);
  require_floats(a.running_mean, shape.channels, "running mean");
  require_floats(a.running_variance, shape.channels, "running variance");
  const Running running = Running::of(device.state(*a.running_mean), device.state(*a.running_variance),
                                      a.momentum, a.epsilon, shape.rows);
  const Tensor output = empty_like(a.input, a.input);
  // An allocation costs the host about as much as a launch, so the small results and the scratch memory share
  // one.
  const Tensor small =
      empty({2 + shape.sums_size() / shape.channels, shape.channels}, DataType::FLOAT32, a.input);
  const Tensor statistics = small.slice(0, 2);
  float* sums = data_of<float>(small) + 2 * shape.channels;
  with_half_type(a.input.dtype(), [&](auto half) {
    using Half = decltype(half);
    const norm::Forward<Half> io{data_of<Half>(a.input), device.input<Half>(a.shortcut),
                                 data_of<Half>(output)};
    norm::forward(device, shape, io, parameters_of(device, a, statistics), running, a.relu || a.slope, sums);
  });
  return {output, statistics};
}

Tensors batch_norm_backward(const BatchNormBackward& a) {
  OperatorDevice device(a.input);
  const norm::Shape shape = shape_of(device, a);
  require_like(a.by_output, a.input, "output's gradient");
  require_fitting_gradients(a);
  const Tensor small = empty({3 * shape.channels + shape.sums_size()}, DataType::FLOAT32, a.input);
  auto row = [&](int number) { return small.slice(number * shape.channels, (number + 1) * shape.channels); };
  const Tensors by{empty_like(a.input, a.input), row(0), row(1),
                   a.shortcut ? empty_like(a.input, a.input) : row(2), row(2)};
  const norm::Gradients by_parameters{data_of<float>(by[1]), data_of<float>(by[2]), data_of<float>(by[4])};
  float* sums = data_of<float>(small) + 3 * shape.channels;
  with_half_type(a.input.dtype(), [&](auto half) {
    using Half = decltype(half);
    const norm::Backward<Half> io{.by_y = device.input<Half>(a.by_output),
                                  .x = data_of<Half>(a.input),
                                  .by_other = device.input<Half>(a.by_other),
                                  .by_x = data_of<Half>(by[0]),
                                  .shortcut = device.input<Half>(a.shortcut),
                                  .by_shortcut = a.shortcut ? data_of<Half>(by[3]) : nullptr};
    norm::backward(device, shape, io, parameters_of(device, a, a.statistics), by_parameters,
                   a.relu || a.slope, sums);
  });
  return by;
}

}  // namespace plsc
