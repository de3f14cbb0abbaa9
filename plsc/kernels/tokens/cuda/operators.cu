// The CUDA kernels of tokens/operators.h.
#include "tokens/operators.h"

#include "cuda/operator_device.cuh"
#include "tokens.cuh"

namespace plsc {
namespace {

namespace tokens = gpu::tokens;

// Calls use(Half{}, Gelu{}) or use(Half{}, Relu6{}).
template <class Arguments, class Use>
void with_activation(const Arguments& a, Use use) {
  with_float_type(a.input.dtype(), [&](auto half) {
    if (a.gelu) {
      use(half, Gelu{});
    } else {
      use(half, Relu6{});
    }
  });
}

tokens::Shape rows_of(OperatorDevice& device, Input stream) {
  const tokens::Shape all = device.columns_of(stream);
  require(all.channels <= tokens::kMostWidth, "a layer norm may be %d wide, not %d", tokens::kMostWidth,
          all.channels);
  return tokens::rows_of(all.rows, all.channels, device.processors());
}

template <class Arguments>
tokens::Residual residual_of(OperatorDevice& device, const Arguments& a, Input sum, Input statistics) {
  tokens::Residual p{};
  p.scale = device.input<float>(a.scale);
  p.branch_bias = device.input<float>(a.branch_bias);
  p.branch_scale = device.input<float>(a.branch_scale);
  p.keep = device.input<float>(a.keep);
  p.sum = data_of<float>(sum);
  p.statistics = data_of<float>(statistics);
  p.tokens = int(sum.numel() / width_of(sum) / sum.shape()[0]);
  return p;
}

gpu::Buffer sums_for(OperatorDevice& device, tokens::Shape shape) {
  return device.allocate(shape.sums_size() * sizeof(float));
}

}  // namespace

Tensors activation(const Activating& a) {
  OperatorDevice device(a.input);
  const tokens::Shape shape = device.columns_of(a.input);
  require_floats(a.bias, shape.channels, "bias");
  const Tensor output = empty_like(a.input, a.input);
  with_activation(a, [&](auto half, auto function) {
    using Half = decltype(half);
    tokens::activation_forward<decltype(function)>(device, shape, data_of<Half>(a.input),
                                                   device.input<float>(a.bias), data_of<Half>(output));
  });
  return {output};
}

Tensors activation_backward(const ActivationBackward& a) {
  OperatorDevice device(a.input);
  const tokens::Shape shape = device.columns_of(a.input);
  const Tensors by = empty_gradients(a);
  const gpu::Buffer sums = sums_for(device, shape);
  with_activation(a, [&](auto half, auto function) {
    using Half = decltype(half);
    tokens::activation_backward<decltype(function)>(
        device, shape, device.input<Half>(a.by_output), data_of<Half>(a.input), device.input<float>(a.bias),
        data_of<Half>(by[0]), data_of<float>(by[1]), gpu::as<float>(sums));
  });
  return by;
}

Tensors residual_norm(const ResidualNorm& a) {
  OperatorDevice device(a.stream);
  const tokens::Shape shape = rows_of(device, a.stream);
  const Tensors results = empty_results(a);
  tokens::Residual p = residual_of(device, a, results[0], results[2]);
  p.bias = device.input<float>(a.bias);
  p.epsilon = a.epsilon;
  with_float_type(results[1].dtype(), [&](auto half) {
    using Half = decltype(half);
    tokens::residual_forward(device, shape, p, data_of<float>(a.stream), device.input<Half>(a.branch),
                             data_of<Half>(results[1]));
  });
  return results;
}

Tensors residual_norm_backward(const ResidualNormBackward& a) {
  OperatorDevice device(a.sum);
  const tokens::Shape shape = rows_of(device, a.sum);
  const Tensors by = empty_gradients(a);
  const tokens::Residual p = residual_of(device, a, a.sum, a.statistics);
  float* by_branch_bias = data_of<float>(by[4]);
  with_float_type(a.by_output.dtype(), [&](auto half) {
    using Half = decltype(half);
    const tokens::ResidualGradients<Half> io{device.input<Half>(a.by_output), device.input<float>(a.by_sum),
                                             data_of<float>(by[0]), data_of<Half>(by[3])};
    const tokens::Totals of_norm{{data_of<float>(by[1]), data_of<float>(by[2]), by_branch_bias}};
    tokens::residual_backward(device, shape, p, io, of_norm, gpu::as<float>(sums_for(device, shape)));
    if (!a.branch_scale) {
      return;
    }
    const tokens::Shape columns = device.columns_of(a.sum);
    const tokens::Totals of_branch{{data_of<float>(by[5]), by_branch_bias}};
    tokens::scale_backward(device, columns, p, device.input<Half>(a.branch), io.by_branch, of_branch,
                           gpu::as<float>(sums_for(device, columns)));
  });
  return by;
}

}  // namespace plsc
