// Binds the backbone's kernels to Paddle. Every tensor is float32 and every image tensor NCHW.
#include <cmath>

#include "common/arguments.h"
#include "convolution.h"
#include "stage.h"

namespace plsc {

using namespace backbone;

#define PLSC_WINDOW(X) X(Sizes, strides) X(Sizes, paddings) X(Sizes, dilations) X(int, groups)
#define PLSC_CONV(X) X(Input, input) X(Input, filter) PLSC_WINDOW(X)
PLSC_ARGUMENTS(Conv, Tensors, PLSC_CONV)
#define PLSC_CONV_BACKWARD(X) X(Input, input) X(Input, filter) X(Input, out_grad) PLSC_WINDOW(X) X(bool, for_input) X(bool, for_filter)
PLSC_ARGUMENTS(ConvBackward, Tensors, PLSC_CONV_BACKWARD)

#define PLSC_STATISTICS(X) \
  X(Input, input) X(Input, running_mean) X(Input, running_variance) X(float, momentum) X(float, epsilon) X(bool, from_batch)
PLSC_ARGUMENTS(Statistics, Tensors, PLSC_STATISTICS)

#define PLSC_STAGE(X)                                                                                                \
  X(Input, input) X(Optional, mean) X(Optional, inverse_std) X(Optional, scale) X(Optional, bias) X(Optional, slope) \
  X(bool, from_batch) X(bool, relu) X(bool, pool) X(bool, ceil_mode)
PLSC_ARGUMENTS(StageForward, Tensors, PLSC_STAGE)
#define PLSC_STAGE_BACKWARD(X) X(Input, out_grad) PLSC_STAGE(X)
PLSC_ARGUMENTS(StageBackward, Tensors, PLSC_STAGE_BACKWARD)

namespace {

Tensor allocate(const Shape& shape) { return paddle::experimental::empty(shape); }

Planes planes_of(Input tensor) {
  const Shape shape = tensor.shape();
  require(shape.size() == 4, "expected a tensor of 4 dimensions, got %d", shape.size());
  return {shape[0], shape[1], shape[2], shape[3]};
}

// Sizes that the program leaves open are only known here, and the kernels trust them.
template <class Arguments>
ConvShape conv_shape(const Arguments& a) {
  const Planes in = planes_of(a.input), kernel = planes_of(a.filter);
  const Axis y{in.height, kernel.height, a.strides[0], a.dilations[0], a.paddings[0], a.paddings[1]};
  const Axis x{in.width, kernel.width, a.strides[1], a.dilations[1], a.paddings[2], a.paddings[3]};
  require(in.channels == kernel.channels * a.groups, "the convolution takes %d channels, got %d", kernel.channels * a.groups, in.channels);
  require(in.pixels() > 0 && y.padded() >= y.reach() && x.padded() >= x.reach(),
          "an input of %dx%d is smaller than the convolution's kernel", in.height, in.width);
  return {in.batch, in.channels, kernel.batch, a.groups, y, x};
}

Tensors conv(const Conv& a) {
  const ConvShape shape = conv_shape(a);
  Tensor output = allocate({shape.batch, shape.filters, shape.y.out(), shape.x.out()});
  Convolution(shape, false).forward(a.input.data<float>(), a.filter.data<float>(), output.data<float>());
  return {output};
}

Tensors conv_backward(const ConvBackward& a) {
  const ConvShape shape = conv_shape(a);
  require(a.out_grad.shape() == Shape{shape.batch, shape.filters, shape.y.out(), shape.x.out()},
          "the gradient's shape is not that of the convolution's output");
  Tensor input_grad = allocate(a.for_input ? a.input.shape() : Shape{1});
  Tensor filter_grad = allocate(a.for_filter ? a.filter.shape() : Shape{1});
  Convolution(shape, a.for_filter)
      .backward(a.input.data<float>(), a.filter.data<float>(), a.out_grad.data<float>(),
                a.for_input ? input_grad.data<float>() : nullptr, a.for_filter ? filter_grad.data<float>() : nullptr);
  return {input_grad, filter_grad};
}

// The mean and inverse standard deviation to normalise by: the batch's, which also move the running
// statistics, or else the running ones.
Tensors statistics(const Statistics& a) {
  const Planes shape = planes_of(a.input);
  require(a.running_mean.numel() == shape.channels && a.running_variance.numel() == shape.channels,
          "the batch norm takes %d channels, got %d", a.running_mean.numel(), shape.channels);
  Tensor mean = allocate({shape.channels}), inverse_std = allocate({shape.channels});
  float *means = mean.data<float>(), *spreads = inverse_std.data<float>();
  float *running_means = data_of<float>(a.running_mean), *running_variances = data_of<float>(a.running_variance);
  if (a.from_batch && shape.batch > 0) {
    measure_channels(shape, a.input.data<float>(), means, spreads);
    for (Index channel = 0; channel < shape.channels; ++channel) {
      running_means[channel] = running_means[channel] * a.momentum + means[channel] * (1 - a.momentum);
      running_variances[channel] = running_variances[channel] * a.momentum + spreads[channel] * (1 - a.momentum);
    }
  } else {
    std::copy_n(running_means, shape.channels, means);
    std::copy_n(running_variances, shape.channels, spreads);
  }
  for (Index channel = 0; channel < shape.channels; ++channel) spreads[channel] = 1 / std::sqrt(spreads[channel] + a.epsilon);
  return {mean, inverse_std};
}

template <class Arguments>
Stage stage_of(const Arguments& a) {
  const Planes shape = planes_of(a.input);
  const bool shared_slope = a.slope && a.slope->numel() == 1;
  for (Optional parameter : {a.scale, a.bias, shared_slope ? paddle::optional<Tensor>() : a.slope})
    if (parameter) require(parameter->numel() == shape.channels, "the layer takes %d channels, got %d", parameter->numel(), shape.channels);
  const Activation activation = a.slope ? Activation::kPrelu : a.relu ? Activation::kRelu : Activation::kNone;
  const Pooling pooling = !a.pool ? Pooling::kNone : a.ceil_mode ? Pooling::kRoundUp : Pooling::kRoundDown;
  const auto values = data_or_null<const float>;
  return {shape,        values(a.mean), values(a.inverse_std), values(a.scale), values(a.bias),
          a.from_batch, activation,     values(a.slope),       shared_slope,    pooling};
}

Tensors stage(const StageForward& a) {
  const Stage stage = stage_of(a);
  const Planes out = stage.out();
  Tensor output = allocate({out.batch, out.channels, out.height, out.width});
  stage.forward(a.input.data<float>(), output.data<float>());
  return {output};
}

Tensors stage_backward(const StageBackward& a) {
  const Stage stage = stage_of(a);
  const Planes out = stage.out();
  require(a.out_grad.shape() == Shape{out.batch, out.channels, out.height, out.width},
          "the gradient's shape is not that of the layer's output");
  const auto like = [](Optional parameter) { return allocate(parameter ? parameter->shape() : Shape{1}); };
  Tensors grads{allocate(a.input.shape()), like(a.scale), like(a.bias), like(a.slope)};
  stage.backward(a.input.data<float>(), a.out_grad.data<float>(), grads[0].data<float>(), grads[1].data<float>(),
                 grads[2].data<float>(), grads[3].data<float>());
  return grads;
}

}  // namespace
}  // namespace plsc

// The pass gives each result the type of the stock result that it replaces, and the kernels size their own
// outputs, so Paddle needs only placeholders. An in-place result has no entry.
#define PLSC_PLACEHOLDERS(count) \
  PLSC_SHAPES(std::vector<Shape>(count, Shape{1})).PLSC_DTYPES(std::vector<DataType>(count, DataType::FLOAT32))

PLSC_OPERATOR(conv, Conv).Outputs({"output"}).PLSC_PLACEHOLDERS(1);
PLSC_OPERATOR(conv_backward, ConvBackward).Outputs({"input_grad", "filter_grad"}).PLSC_PLACEHOLDERS(2);
PLSC_OPERATOR(statistics, Statistics)
    .Outputs({"running_mean_out", "running_variance_out", "mean", "inverse_std"})
    .SetInplaceMap({{"running_mean", "running_mean_out"}, {"running_variance", "running_variance_out"}})
    .PLSC_PLACEHOLDERS(2);
PLSC_OPERATOR(stage, StageForward).Outputs({"output"}).PLSC_PLACEHOLDERS(1);
PLSC_OPERATOR(stage_backward, StageBackward).Outputs({"input_grad", "scale_grad", "bias_grad", "slope_grad"}).PLSC_PLACEHOLDERS(4);
