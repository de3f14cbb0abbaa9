// The CPU kernels of tokens/operators.h.
#include "tokens/operators.h"

#include "rows.h"

namespace plsc {
namespace {

tokens::Matrix matrix_of(Input tensor) {
  require(tensor.dtype() == DataType::FLOAT32, "a CPU takes tokens in float32");
  return {tensor.numel() / width_of(tensor), width_of(tensor)};
}

template <class Arguments>
tokens::Branch branch_of(const Arguments& a, Input stream) {
  return {data_or_null<float>(a.branch), data_or_null<float>(a.branch_bias),
          data_or_null<float>(a.branch_scale), data_or_null<float>(a.keep),
          matrix_of(stream).rows / std::max<Index>(stream.shape()[0], 1)};
}

}  // namespace

Tensors activation(const Activating& a) {
  require_floats(a.bias, width_of(a.input), "bias");
  const Tensor output = empty_like(a.input, a.input);
  const auto activate = a.gelu ? tokens::activate<Gelu> : tokens::activate<Relu6>;
  activate(matrix_of(a.input), data_of<float>(a.input), data_or_null<float>(a.bias), data_of<float>(output));
  return {output};
}

Tensors activation_backward(const ActivationBackward& a) {
  const Tensors by = empty_gradients(a);
  const auto differentiate =
      a.gelu ? tokens::differentiate_activation<Gelu> : tokens::differentiate_activation<Relu6>;
  differentiate(matrix_of(a.input), data_of<float>(a.input), data_or_null<float>(a.bias),
                data_of<float>(a.by_output), data_of<float>(by[0]), data_of<float>(by[1]));
  return by;
}

Tensors residual_norm(const ResidualNorm& a) {
  const Tensors results = empty_results(a);
  tokens::add_and_normalize(
      matrix_of(results[1]), data_of<float>(a.stream), branch_of(a, a.stream), data_of<float>(a.scale),
      data_of<float>(a.bias), a.epsilon,
      {data_of<float>(results[0]), data_of<float>(results[1]), data_of<float>(results[2])});
  return results;
}

Tensors residual_norm_backward(const ResidualNormBackward& a) {
  const Tensors by = empty_gradients(a);
  tokens::differentiate_residual(matrix_of(a.by_output), data_of<float>(a.sum), data_of<float>(a.statistics),
                                 data_of<float>(a.scale), branch_of(a, a.sum), data_of<float>(a.by_output),
                                 data_or_null<float>(a.by_sum),
                                 {data_of<float>(by[0]), data_of<float>(by[1]), data_of<float>(by[2]),
                                  data_of<float>(by[3]), data_of<float>(by[4]), data_of<float>(by[5])});
  return by;
}

}  // namespace plsc
