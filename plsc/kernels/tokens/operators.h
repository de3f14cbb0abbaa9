// What lies between a transformer's matrix products, on tokens as [images, ..., width].
//
// The residual stream and all parameters are float32. What a product reads or writes is float32 on a CPU. On
// a GPU it may also be in half precision, and the width is a multiple of 8, and at most 2,048 for a layer
// norm.
#pragma once

#include "common/arguments.h"
#include "tokens/formulas.h"

namespace plsc {

// GELU or ReLU6 of input + bias.
#define PLSC_ACTIVATION(X) X(Input, input) X(Optional, bias) X(bool, gelu)
PLSC_ARGUMENTS(Activating, Tensors, PLSC_ACTIVATION)
Tensors activation(const Activating&);

#define PLSC_ACTIVATION_BACKWARD(X) X(Input, input) X(Optional, bias) X(Input, by_output) X(bool, gelu)
PLSC_ARGUMENTS(ActivationBackward, Tensors, PLSC_ACTIVATION_BACKWARD)
Tensors activation_backward(const ActivationBackward&);

// sum = stream + keep * branch_scale * (branch + branch_bias), where `keep` has one number for each image.
// Gives the sum, its layer norm, and statistics [rows, 2]: each row's mean and inverse deviation.
// The layer norm and the branch have the `type` 0 (float32), 1 (float16) or 2 (bfloat16).
#define PLSC_BRANCH(X) \
  X(Optional, branch) X(Optional, branch_bias) X(Optional, branch_scale) X(Optional, keep)
#define PLSC_RESIDUAL_NORM(X) \
  X(Input, stream) X(Input, scale) X(Input, bias) PLSC_BRANCH(X) X(float, epsilon) X(int, type)
PLSC_ARGUMENTS(ResidualNorm, Tensors, PLSC_RESIDUAL_NORM)
Tensors residual_norm(const ResidualNorm&);

// Gives the gradients of the stream, the scale, the bias, the branch, its bias and its scale. `by_sum` is
// left out if only the layer norm reads the sum. `branch` is needed only with a `branch_scale`.
#define PLSC_RESIDUAL_NORM_BACKWARD(X) \
  X(Input, sum) X(Input, statistics) X(Input, scale) PLSC_BRANCH(X) X(Input, by_output) X(Optional, by_sum)
PLSC_ARGUMENTS(ResidualNormBackward, Tensors, PLSC_RESIDUAL_NORM_BACKWARD)
Tensors residual_norm_backward(const ResidualNormBackward&);

inline int64_t width_of(Input tokens) { return tokens.shape().back(); }

template <class Arguments>
void require_fitting_branch(const Arguments& a, Input stream, DataType type) {
  require(stream.dtype() == DataType::FLOAT32, "the residual stream should be float32");
  require(!a.branch || (a.branch->shape() == stream.shape() && a.branch->dtype() == type),
          "the branch should have the stream's shape and the layer norm's type");
  require(a.branch || !a.branch_scale, "a branch's scale needs the branch");
  require_floats(a.scale, width_of(stream), "layer norm's scale");
  require_floats(a.branch_bias, width_of(stream), "branch's bias");
  require_floats(a.branch_scale, width_of(stream), "branch's scale");
  require_floats(a.keep, stream.shape()[0], "factors of stochastic depth");
}

inline Tensors empty_results(const ResidualNorm& a) {
  const DataType types[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
  require(0 <= a.type && a.type < 3, "there is no type %d", a.type);
  require_fitting_branch(a, a.stream, types[a.type]);
  require_floats(a.bias, width_of(a.stream), "layer norm's bias");
  return {empty_like(a.stream, a.stream), empty(a.stream.shape(), types[a.type], a.stream),
          empty({a.stream.numel() / width_of(a.stream), 2}, DataType::FLOAT32, a.stream)};
}

inline Tensors empty_gradients(const ResidualNormBackward& a) {
  require_fitting_branch(a, a.sum, a.by_output.dtype());
  require(a.by_output.shape() == a.sum.shape(), "the gradient's shape is not that of the layer norm");
  require_floats(a.statistics, 2 * (a.sum.numel() / width_of(a.sum)), "statistics");
  require_like(a.by_sum, a.sum, "sum's gradient");
  auto row = [&] { return empty({width_of(a.sum)}, DataType::FLOAT32, a.sum); };
  return {empty_like(a.sum, a.sum), row(), row(), empty_like(a.by_output, a.sum), row(), row()};
}

inline Tensors empty_gradients(const ActivationBackward& a) {
  require_floats(a.bias, width_of(a.input), "bias");
  require_like(a.by_output, a.input, "output's gradient");
  return {empty_like(a.input, a.input), empty({width_of(a.input)}, DataType::FLOAT32, a.input)};
}

}  // namespace plsc

PLSC_OPERATOR(activation, Activating).Outputs({"output"}).PLSC_PLACEHOLDERS(1);
PLSC_OPERATOR(activation_backward, ActivationBackward).Outputs({"by_input", "by_bias"}).PLSC_PLACEHOLDERS(2);
PLSC_OPERATOR(residual_norm, ResidualNorm).Outputs({"sum", "output", "statistics"}).PLSC_PLACEHOLDERS(3);
PLSC_OPERATOR(residual_norm_backward, ResidualNormBackward)
    .Outputs({"by_stream", "by_scale", "by_bias", "by_branch", "by_branch_bias", "by_branch_scale"})
    .PLSC_PLACEHOLDERS(6);
