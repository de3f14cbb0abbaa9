// An operator's arguments as a struct. One list gives the struct's fields, the names that Paddle knows them by,
// and the keywords of `call` in build.py.
#pragma once

#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor.h"

namespace plsc {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;

// The kinds of input. Attributes follow them, as plain numbers or Sizes.
using Input = const Tensor&;
using Optional = const paddle::optional<Tensor>&;
using List = const Tensors&;
using Sizes = const std::vector<int>&;

struct Names {
  std::vector<std::string> inputs, attributes;

  void add(const std::string& type, const std::string& name) {
    if (type == "Input") inputs.push_back(name);
    else if (type == "Optional") inputs.push_back(paddle::Optional(name));
    else if (type == "List") inputs.push_back(paddle::Vec(name));
    else attributes.push_back(name + ": " + (type == "Sizes" ? "std::vector<int>" : type));
  }
};

// Paddle hands the arguments over one by one.
template <class Arguments, class Result, class... Fields>
struct Gathering {
  template <Result (*kernel)(const Arguments&)>
  static Result run(Fields... fields) {
    return kernel(Arguments{fields...});
  }
};

#define PLSC_FIELD(Type, name) Type name;
#define PLSC_FIELD_TYPE(Type, name) , Type
#define PLSC_FIELD_NAME(Type, name) all.add(#Type, #name);
#define PLSC_ARGUMENTS(Arguments, Result, FIELDS)                       \
  struct Arguments {                                                    \
    FIELDS(PLSC_FIELD)                                                  \
    using Gather = Gathering<Arguments, Result FIELDS(PLSC_FIELD_TYPE)>; \
    static Names names() {                                              \
      Names all;                                                        \
      FIELDS(PLSC_FIELD_NAME)                                           \
      return all;                                                       \
    }                                                                   \
  };

// Registers the function plsc::name, which takes `Arguments`, as the operator plsc_name.
#define PLSC_OPERATOR(name, Arguments)             \
  PD_BUILD_OP(plsc_##name)                         \
      .Inputs(plsc::Arguments::names().inputs)     \
      .Attrs(plsc::Arguments::names().attributes)  \
      .SetKernelFn(PD_KERNEL(plsc::Arguments::Gather::run<plsc::name>))

inline Tensor empty(const Shape& shape, DataType dtype, const Tensor& beside) {
  return paddle::experimental::empty(shape, dtype, beside.place());
}

// Not PD_CHECK, whose message the executor drops.
template <class... Values>
void require(bool holds, const char* format, Values... values) {
  if (!holds) throw common::enforce::EnforceNotMet(common::errors::InvalidArgument(format, values...), __FILE__, __LINE__);
}

template <class Element>
Element* data_of(Input tensor) {
  return static_cast<Element*>(const_cast<void*>(tensor.data()));
}

template <class Element>
Element* data_or_null(Optional tensor) {
  return tensor && tensor->initialized() ? data_of<Element>(*tensor) : nullptr;
}

}  // namespace plsc

using plsc::DataType;
using plsc::Shape;

#define PLSC_SHAPES(...)                                                                            \
  SetInferShapeFn([](const std::vector<Shape>& in, const std::vector<std::vector<Shape>>&,          \
                     const std::vector<paddle::any>& attributes) -> std::vector<Shape> {            \
    [[maybe_unused]] auto number = [&](int i) { return paddle::any_cast<int64_t>(attributes[i]); }; \
    return {__VA_ARGS__};                                                                           \
  })
#define PLSC_DTYPES(...)                                                                      \
  SetInferDtypeFn([](const std::vector<DataType>&, const std::vector<std::vector<DataType>>&, \
                     const std::vector<paddle::any>&) -> std::vector<DataType> { return {__VA_ARGS__}; })
