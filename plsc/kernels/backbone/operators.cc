// Binds the backbone's kernels to Paddle. Every tensor is float32 and every image tensor NCHW.
#include <cmath>
#include <sstream>

#include "convolution.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "stage.h"

namespace {

using namespace plsc::backbone;
using paddle::Tensor;
using Maybe = paddle::optional<Tensor>;
using Shape = std::vector<int64_t>;
using Sizes = std::vector<int>;

// Not PD_CHECK: the executor drops that exception's message.
template <typename... Parts>
void require(bool holds, const Parts&... message) {
  if (holds) return;
  std::ostringstream text;
  (text << ... << message);
  throw common::enforce::EnforceNotMet(common::errors::InvalidArgument("%s", text.str()), __FILE__, __LINE__);
}

Tensor allocate(const Shape& shape) { return paddle::experimental::empty(shape); }
const float* values(const Maybe& tensor) { return tensor ? tensor->data<float>() : nullptr; }

// The pass gives each result the type of the stock result that it replaces, and the kernels size their own
// outputs, so Paddle needs only placeholders. An in-place result has no entry.
template <int Results>
std::vector<Shape> any_shapes(const std::vector<Shape>&, const std::vector<std::vector<Shape>>&,
                              const std::vector<paddle::any>&) {
  return std::vector<Shape>(Results, Shape{1});
}

template <int Results>
std::vector<paddle::DataType> floats(const std::vector<paddle::DataType>&,
                                     const std::vector<std::vector<paddle::DataType>>&,
                                     const std::vector<paddle::any>&) {
  return std::vector<paddle::DataType>(Results, paddle::DataType::FLOAT32);
}

Planes planes_of(const Tensor& tensor) {
  const Shape shape = tensor.shape();
  require(shape.size() == 4, "expected a tensor of 4 dimensions, got ", shape.size());
  return {shape[0], shape[1], shape[2], shape[3]};
}

// Sizes that the program leaves open are only known here, and the kernels trust them.
ConvShape conv_shape(const Tensor& input, const Tensor& filter, const Sizes& strides, const Sizes& paddings,
                     const Sizes& dilations, int groups) {
  const Planes in = planes_of(input), kernel = planes_of(filter);
  const Axis y{in.height, kernel.height, strides[0], dilations[0], paddings[0], paddings[1]};
  const Axis x{in.width, kernel.width, strides[1], dilations[1], paddings[2], paddings[3]};
  require(in.channels == kernel.channels * groups, "the convolution takes ", kernel.channels * groups,
          " channels, got ", in.channels);
  require(in.pixels() > 0 && y.padded() >= y.reach() && x.padded() >= x.reach(), "an input of ", in.height,
          "x", in.width, " is smaller than the convolution's kernel");
  return {in.batch, in.channels, kernel.batch, groups, y, x};
}

std::vector<Tensor> conv(const Tensor& input, const Tensor& filter, const Sizes& strides,
                         const Sizes& paddings, const Sizes& dilations, int groups) {
  const ConvShape shape = conv_shape(input, filter, strides, paddings, dilations, groups);
  Tensor output = allocate({shape.batch, shape.filters, shape.y.out(), shape.x.out()});
  Convolution(shape, false).forward(input.data<float>(), filter.data<float>(), output.data<float>());
  return {output};
}

std::vector<Tensor> conv_backward(const Tensor& input, const Tensor& filter, const Tensor& output_grad,
                                  const Sizes& strides, const Sizes& paddings, const Sizes& dilations,
                                  int groups, bool for_input, bool for_filter) {
  const ConvShape shape = conv_shape(input, filter, strides, paddings, dilations, groups);
  require((output_grad.shape() == Shape{shape.batch, shape.filters, shape.y.out(), shape.x.out()}),
          "the gradient's shape is not that of the convolution's output");
  Tensor input_grad = allocate(for_input ? input.shape() : Shape{1});
  Tensor filter_grad = allocate(for_filter ? filter.shape() : Shape{1});
  Convolution(shape, for_filter)
      .backward(input.data<float>(), filter.data<float>(), output_grad.data<float>(),
                for_input ? input_grad.data<float>() : nullptr,
                for_filter ? filter_grad.data<float>() : nullptr);
  return {input_grad, filter_grad};
}

// The mean and inverse standard deviation to normalise by: the batch's, which also move the running
// statistics, or else the running ones.
std::vector<Tensor> statistics(const Tensor& input, Tensor& running_mean, Tensor& running_variance,
                               float momentum, float epsilon, bool from_batch) {
  const Planes shape = planes_of(input);
  require(running_mean.numel() == shape.channels && running_variance.numel() == shape.channels,
          "the batch norm takes ", running_mean.numel(), " channels, got ", shape.channels);
  Tensor mean = allocate({shape.channels}), inverse_std = allocate({shape.channels});
  float *means = mean.data<float>(), *spreads = inverse_std.data<float>();
  float *running_means = running_mean.data<float>(), *running_variances = running_variance.data<float>();
  if (from_batch && shape.batch > 0) {
    measure_channels(shape, input.data<float>(), means, spreads);
    for (Index channel = 0; channel < shape.channels; ++channel) {
      running_means[channel] = running_means[channel] * momentum + means[channel] * (1 - momentum);
      running_variances[channel] = running_variances[channel] * momentum + spreads[channel] * (1 - momentum);
    }
  } else {
    std::copy_n(running_means, shape.channels, means);
    std::copy_n(running_variances, shape.channels, spreads);
  }
  for (Index channel = 0; channel < shape.channels; ++channel)
    spreads[channel] = 1 / std::sqrt(spreads[channel] + epsilon);
  return {mean, inverse_std};
}

Stage stage_of(const Tensor& input, const Maybe& mean, const Maybe& inverse_std, const Maybe& scale,
               const Maybe& bias, const Maybe& slope, bool from_batch, bool relu, bool pool, bool ceil_mode) {
  const Planes shape = planes_of(input);
  const bool shared_slope = slope && slope->numel() == 1;
  for (const Maybe& parameter : {scale, bias, shared_slope ? Maybe() : slope})
    if (parameter)
      require(parameter->numel() == shape.channels, "the layer takes ", parameter->numel(), " channels, got ",
              shape.channels);
  const Activation activation = slope ? Activation::kPrelu : relu ? Activation::kRelu : Activation::kNone;
  const Pooling pooling = !pool ? Pooling::kNone : ceil_mode ? Pooling::kRoundUp : Pooling::kRoundDown;
  return {shape,      values(mean), values(inverse_std), values(scale), values(bias),
          from_batch, activation,   values(slope),       shared_slope,  pooling};
}

std::vector<Tensor> stage(const Tensor& input, const Maybe& mean, const Maybe& inverse_std,
                          const Maybe& scale, const Maybe& bias, const Maybe& slope, bool from_batch,
                          bool relu, bool pool, bool ceil_mode) {
  const Stage stage =
      stage_of(input, mean, inverse_std, scale, bias, slope, from_batch, relu, pool, ceil_mode);
  const Planes out = stage.out();
  Tensor output = allocate({out.batch, out.channels, out.height, out.width});
  stage.forward(input.data<float>(), output.data<float>());
  return {output};
}

std::vector<Tensor> stage_backward(const Tensor& output_grad, const Tensor& input, const Maybe& mean,
                                   const Maybe& inverse_std, const Maybe& scale, const Maybe& bias,
                                   const Maybe& slope, bool from_batch, bool relu, bool pool,
                                   bool ceil_mode) {
  const Stage stage =
      stage_of(input, mean, inverse_std, scale, bias, slope, from_batch, relu, pool, ceil_mode);
  const Planes out = stage.out();
  require((output_grad.shape() == Shape{out.batch, out.channels, out.height, out.width}),
          "the gradient's shape is not that of the layer's output");
  const auto like = [](const Maybe& parameter) {
    return allocate(parameter ? parameter->shape() : Shape{1});
  };
  std::vector<Tensor> grads{allocate(input.shape()), like(scale), like(bias), like(slope)};
  stage.backward(input.data<float>(), output_grad.data<float>(), grads[0].data<float>(),
                 grads[1].data<float>(), grads[2].data<float>(), grads[3].data<float>());
  return grads;
}

}  // namespace

#define CONV_ATTRIBUTES \
  "strides: std::vector<int>", "paddings: std::vector<int>", "dilations: std::vector<int>", "groups: int"
#define STAGE_INPUTS                                                                            \
  "Input", paddle::Optional("Mean"), paddle::Optional("InverseStd"), paddle::Optional("Scale"), \
      paddle::Optional("Bias"), paddle::Optional("Slope")
#define STAGE_ATTRIBUTES "from_batch: bool", "relu: bool", "pool: bool", "ceil_mode: bool"

PD_BUILD_OP(plsc_conv)
    .Inputs({"Input", "Filter"})
    .Outputs({"Output"})
    .Attrs({CONV_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(conv))
    .SetInferShapeFn(any_shapes<1>)
    .SetInferDtypeFn(floats<1>);

PD_BUILD_OP(plsc_conv_backward)
    .Inputs({"Input", "Filter", "OutputGrad"})
    .Outputs({"InputGrad", "FilterGrad"})
    .Attrs({CONV_ATTRIBUTES, "for_input: bool", "for_filter: bool"})
    .SetKernelFn(PD_KERNEL(conv_backward))
    .SetInferShapeFn(any_shapes<2>)
    .SetInferDtypeFn(floats<2>);

PD_BUILD_OP(plsc_statistics)
    .Inputs({"Input", "RunningMean", "RunningVariance"})
    .Outputs({"RunningMeanOut", "RunningVarianceOut", "Mean", "InverseStd"})
    .Attrs({"momentum: float", "epsilon: float", "from_batch: bool"})
    .SetInplaceMap({{"RunningMean", "RunningMeanOut"}, {"RunningVariance", "RunningVarianceOut"}})
    .SetKernelFn(PD_KERNEL(statistics))
    .SetInferShapeFn(any_shapes<2>)
    .SetInferDtypeFn(floats<2>);

PD_BUILD_OP(plsc_stage)
    .Inputs({STAGE_INPUTS})
    .Outputs({"Output"})
    .Attrs({STAGE_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(stage))
    .SetInferShapeFn(any_shapes<1>)
    .SetInferDtypeFn(floats<1>);

PD_BUILD_OP(plsc_stage_backward)
    .Inputs({"OutputGrad", STAGE_INPUTS})
    .Outputs({"InputGrad", "ScaleGrad", "BiasGrad", "SlopeGrad"})
    .Attrs({STAGE_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(stage_backward))
    .SetInferShapeFn(any_shapes<4>)
    .SetInferDtypeFn(floats<4>);
