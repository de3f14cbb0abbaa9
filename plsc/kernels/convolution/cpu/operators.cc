// The CPU kernels of convolution/operators.h.
#include "convolution/operators.h"

#include "convolution.h"

namespace plsc {
namespace {

using namespace convolution;

// Sizes that the program leaves open are only known here, and the kernels trust them.
template <class Arguments>
ConvShape conv_shape(const Arguments& a) {
  const Shape in = a.input.shape();
  const Shape kernel = a.filter.shape();
  require(in.size() == 4 && kernel.size() == 4, "a convolution takes tensors of 4 dimensions");
  const Axis y{in[2], kernel[2], a.strides[0], a.dilations[0], a.paddings[0], a.paddings[1]};
  const Axis x{in[3], kernel[3], a.strides[1], a.dilations[1], a.paddings[2], a.paddings[3]};
  require(in[1] == kernel[1] * a.groups, "the convolution takes %d channels, got %d",
          int(kernel[1] * a.groups), int(in[1]));
  require(in[2] * in[3] > 0 && y.padded() >= y.reach() && x.padded() >= x.reach(),
          "an input of %dx%d is smaller than the convolution's kernel", int(in[2]), int(in[3]));
  require_floats(a.bias, kernel[0], "convolution's bias");
  return {in[0], in[1], kernel[0], a.groups, y, x};
}

Shape output_shape(const ConvShape& shape) {
  return {shape.batch, shape.filters, shape.y.out(), shape.x.out()};
}

Tensor unclipped_gradient(const ConvBackward& a) {
  require(bool(a.output), "the gradient of a ReLU needs its output");
  require_like(a.output, a.by_output, "convolution's output");
  const Tensor gradient = empty(a.by_output.shape(), DataType::FLOAT32, a.input);
  const Finish finish{nullptr, true, a.ceiling};
  finish.unclip(data_of<float>(*a.output), data_of<float>(a.by_output), gradient.numel(),
                data_of<float>(gradient));
  return gradient;
}

}  // namespace

Tensors conv(const Conv& a) {
  const ConvShape shape = conv_shape(a);
  const Tensor output = empty(output_shape(shape), DataType::FLOAT32, a.input);
  const Finish finish{data_or_null<float>(a.bias), a.relu, a.ceiling};
  Convolution(shape, false)
      .forward(data_of<float>(a.input), data_of<float>(a.filter), finish, data_of<float>(output));
  return {output};
}

Tensors conv_backward(const ConvBackward& a) {
  const ConvShape shape = conv_shape(a);
  require(a.by_output.shape() == output_shape(shape),
          "the gradient's shape is not that of the convolution's output");
  const Tensor by_input = empty(a.for_input ? a.input.shape() : Shape{1}, DataType::FLOAT32, a.input);
  const Tensor by_filter = empty(a.for_filter ? a.filter.shape() : Shape{1}, DataType::FLOAT32, a.input);
  const Tensor by_bias = empty_like(a.bias, a.input);
  const Tensor by_sum = a.relu ? unclipped_gradient(a) : a.by_output;
  const Index pixels = shape.y.out() * shape.x.out();
  if (a.bias) {
    sum_planes(data_of<float>(by_sum), shape.batch, shape.filters, pixels, data_of<float>(by_bias));
  }
  Convolution(shape, a.for_filter)
      .backward(data_of<float>(a.input), data_of<float>(a.filter), data_of<float>(by_sum),
                a.for_input ? data_of<float>(by_input) : nullptr,
                a.for_filter ? data_of<float>(by_filter) : nullptr);
  return {by_input, by_filter, by_bias};
}

}  // namespace plsc
