// The CPU kernels of batch_norm/operators.h.
#include "batch_norm/operators.h"

#include "stage.h"

namespace plsc {
namespace {

using namespace planes;

Planes planes_of(Input tensor) {
  const Shape shape = tensor.shape();
  require(shape.size() == 4, "expected a tensor of 4 dimensions, got %d", int(shape.size()));
  return {shape[0], shape[1], shape[2], shape[3]};
}

Shape shape_of(const Planes& planes) { return {planes.batch, planes.channels, planes.height, planes.width}; }

template <class Arguments>
Activation activation_of(const Arguments& a) {
  if (a.slope) {
    return Activation::kPrelu;
  }
  return a.relu ? Activation::kRelu : Activation::kNone;
}

template <class Arguments>
Pooling pooling_of(const Arguments& a) {
  if (!a.pool) {
    return Pooling::kNone;
  }
  return a.ceil_mode ? Pooling::kRoundUp : Pooling::kRoundDown;
}

template <class Arguments>
Stage stage_of(const Arguments& a, Input statistics) {
  const Planes in = planes_of(a.input);
  require_fitting_layers(a, in.channels);
  require(a.scale || !a.shortcut, "a residual sum needs a batch norm before it");
  const float* mean = a.scale ? data_of<float>(statistics) : nullptr;
  return {.in = in,
          .mean = mean,
          .inverse_std = mean ? mean + in.channels : nullptr,
          .scale = data_or_null<float>(a.scale),
          .bias = data_or_null<float>(a.bias),
          .batch_statistics = a.from_batch,
          .shortcut = data_or_null<float>(a.shortcut),
          .activation = activation_of(a),
          .slope = data_or_null<float>(a.slope),
          .pooling = pooling_of(a)};
}

void find_statistics(const BatchNorm& a, const Planes& in, float* means, float* spreads) {
  require_floats(a.running_mean, in.channels, "running mean");
  require_floats(a.running_variance, in.channels, "running variance");
  const Running running = Running::of(data_of<float>(*a.running_mean), data_of<float>(*a.running_variance),
                                      a.momentum, a.epsilon, in.batch * in.pixels());
  if (a.from_batch && in.batch > 0) {
    measure_channels(in, data_of<float>(a.input), means, spreads);
    for (Index channel = 0; channel < in.channels; ++channel) {
      running.move(channel, means[channel], spreads[channel]);
    }
  } else {
    std::copy_n(running.mean, in.channels, means);
    std::copy_n(running.variance, in.channels, spreads);
  }
  for (Index channel = 0; channel < in.channels; ++channel) {
    spreads[channel] = running.inverse_std(spreads[channel]);
  }
}

}  // namespace

Tensors batch_norm(const BatchNorm& a) {
  const Planes in = planes_of(a.input);
  const Tensor statistics = empty({2, in.channels}, DataType::FLOAT32, a.input);
  const Stage stage = stage_of(a, statistics);
  if (a.scale) {
    find_statistics(a, in, data_of<float>(statistics), data_of<float>(statistics) + in.channels);
  }
  const Tensor output = empty(shape_of(stage.out()), DataType::FLOAT32, a.input);
  stage.forward(data_of<float>(a.input), data_of<float>(output));
  return {output, statistics};
}

Tensors batch_norm_backward(const BatchNormBackward& a) {
  const Stage stage = stage_of(a, a.statistics);
  require(a.by_output.shape() == shape_of(stage.out()),
          "the gradient's shape is not that of the layer's output");
  require_fitting_gradients(a);
  const Tensors by{empty_like(a.input, a.input), empty_like(a.scale, a.input), empty_like(a.bias, a.input),
                   empty_like(a.shortcut, a.input), empty_like(a.slope, a.input)};
  stage.backward(data_of<float>(a.input), data_of<float>(a.by_output), data_or_null<float>(a.by_other),
                 {data_of<float>(by[0]), data_of<float>(by[1]), data_of<float>(by[2]), data_of<float>(by[3]),
                  data_of<float>(by[4])});
  return by;
}

}  // namespace plsc
