// The CPU kernels of attention/operators.h.
#include "attention/operators.h"

#include "heads.h"

namespace plsc {
namespace {

template <class Arguments>
heads::Problem problem_of(const Arguments& a) {
  const Shape shape = a.input.shape();
  require(shape.size() == 3 && a.input.dtype() == DataType::FLOAT32,
          "attention takes [images, tokens, 3 * width] in float32");
  require(a.heads > 0 && shape[2] % (3 * a.heads) == 0, "%d columns cannot hold %d heads", int(shape[2]),
          a.heads);
  require(a.scale > 0, "attention's scale should be above 0");
  require_floats(a.bias, shape[2], "bias");
  return {shape[0],
          shape[1],
          a.heads,
          shape[2] / (3 * a.heads),
          data_of<float>(a.input),
          data_or_null<float>(a.bias),
          a.scale};
}

}  // namespace

Tensors attention(const Attending& a) {
  const heads::Problem p = problem_of(a);
  const Tensor output = empty({p.images, p.tokens, p.width()}, DataType::FLOAT32, a.input);
  heads::forward(p, data_of<float>(output));
  return {output};
}

Tensors attention_backward(const AttentionBackward& a) {
  const heads::Problem p = problem_of(a);
  require(a.by_output.shape() == Shape{p.images, p.tokens, p.width()},
          "the gradient's shape is not that of attention's output");
  const Tensor by_input = empty_like(a.input, a.input);
  const Tensor by_bias = empty({3 * p.width()}, DataType::FLOAT32, a.input);
  heads::backward(p, data_of<float>(a.by_output), data_of<float>(by_input), data_of<float>(by_bias));
  return {by_input, by_bias};
}

}  // namespace plsc
