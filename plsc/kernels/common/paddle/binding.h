// What an operator needs from Paddle. The tests have a binding.h of their own, with which the same operators
// run without Paddle. The include path chooses between the two.
#pragma once

#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/api/include/tensor_utils.h"

namespace plsc {

using paddle::DataType;
using paddle::optional;
using paddle::Tensor;
using Shape = std::vector<int64_t>;

inline std::string optional_name(const std::string& name) { return paddle::Optional(name); }
inline std::string list_name(const std::string& name) { return paddle::Vec(name); }

inline Tensor empty(const Shape& shape, DataType dtype, const Tensor& beside) {
  return paddle::experimental::empty(shape, dtype, beside.place());
}

// A tensor on memory that the caller has. If there is a `release`, it gets the memory when the tensor is
// gone.
inline Tensor tensor_on(void* memory, const Shape& shape, DataType dtype, const Tensor& beside,
                        const std::function<void(void*)>& release = nullptr) {
  return paddle::from_blob(memory, shape, dtype, phi::DataLayout::NCHW, beside.place(), release);
}

inline Tensor matmul(const Tensor& left, const Tensor& right, bool transpose_left, bool transpose_right) {
  return paddle::experimental::matmul(left, right, transpose_left, transpose_right);
}

inline bool is_beside(const Tensor& tensor, const Tensor& other) { return tensor.place() == other.place(); }
inline Tensor copied_beside(const Tensor& tensor, const Tensor& other) {
  return tensor.copy_to(other.place(), true);
}

// This does not use PD_CHECK, because the executor drops that macro's message.
template <class... Values>
void require(bool holds, const char* format, Values... values) {
  if (!holds) {
    throw common::enforce::EnforceNotMet(common::errors::InvalidArgument(format, values...), __FILE__,
                                         __LINE__);
  }
}

}  // namespace plsc

using plsc::DataType;
using plsc::Shape;

// Registers the function plsc::name, which takes `Arguments`, as the operator plsc_name_cpu or plsc_name_gpu.
// Paddle has one kernel for a name, and a process that trains on a GPU may also run a model on the CPU.
#define PLSC_BUILD_OP(name, device) PD_BUILD_OP(plsc_##name##_##device)
#define PLSC_BUILD_OP_FOR(name, device) PLSC_BUILD_OP(name, device)
#define PLSC_OPERATOR(name, Arguments)            \
  PLSC_BUILD_OP_FOR(name, PLSC_DEVICE)            \
      .Inputs(plsc::Arguments::names().inputs)    \
      .Attrs(plsc::Arguments::names().attributes) \
      .SetKernelFn(PD_KERNEL(plsc::Arguments::Gather::run<plsc::name>))

// These two give the shapes and the types of the results that are not written in place. `in` has the inputs'
// shapes, and `number(i)` is the i-th attribute.
#define PLSC_SHAPES(...)                                                                            \
  SetInferShapeFn([](const std::vector<Shape>& in, const std::vector<std::vector<Shape>>&,          \
                     const std::vector<paddle::any>& attributes) -> std::vector<Shape> {            \
    [[maybe_unused]] auto number = [&](int i) { return paddle::any_cast<int64_t>(attributes[i]); }; \
    return {__VA_ARGS__};                                                                           \
  })
#define PLSC_DTYPES(...)                                                                      \
  SetInferDtypeFn([](const std::vector<DataType>&, const std::vector<std::vector<DataType>>&, \
                     const std::vector<paddle::any>&) -> std::vector<DataType> { return {__VA_ARGS__}; })
