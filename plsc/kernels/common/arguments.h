// An operator's arguments as a struct. One list gives the struct's fields, the names that the binding knows
// them by, and the keywords of a call from Python.
#pragma once

#include <binding.h>

namespace plsc {

using Tensors = std::vector<Tensor>;

// The kinds of input. Attributes follow them, as plain numbers or Sizes.
using Input = const Tensor&;
using Optional = const optional<Tensor>&;
using List = const Tensors&;
using Sizes = const std::vector<int>&;

struct Names {
  std::vector<std::string> inputs, attributes;

  void add(const std::string& type, const std::string& name) {
    if (type == "Input") {
      inputs.push_back(name);
    } else if (type == "Optional") {
      inputs.push_back(optional_name(name));
    } else if (type == "List") {
      inputs.push_back(list_name(name));
    } else {
      attributes.push_back(name + ": " + (type == "Sizes" ? "std::vector<int>" : type));
    }
  }
};

// The binding hands the arguments over one by one.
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
#define PLSC_ARGUMENTS(Arguments, Result, FIELDS)                        \
  struct Arguments {                                                     \
    FIELDS(PLSC_FIELD)                                                   \
    using Gather = Gathering<Arguments, Result FIELDS(PLSC_FIELD_TYPE)>; \
    static Names names() {                                               \
      Names all;                                                         \
      FIELDS(PLSC_FIELD_NAME)                                            \
      return all;                                                        \
    }                                                                    \
  };

// For inputs that an operator changes in place: the name of the result, and the pair for SetInplaceMap.
#define PLSC_OPTIONAL_OUT(name) plsc::optional_name(#name "_out")
#define PLSC_OPTIONAL_IN_PLACE(name) {plsc::optional_name(#name), PLSC_OPTIONAL_OUT(name)}
#define PLSC_LIST_OUT(name) plsc::list_name(#name "_out")
#define PLSC_LIST_IN_PLACE(name) {plsc::list_name(#name), PLSC_LIST_OUT(name)}

// For an operator whose results get their types from the pass that puts it in a program.
#define PLSC_PLACEHOLDERS(count)                   \
  PLSC_SHAPES(std::vector<Shape>(count, Shape{1})) \
      .PLSC_DTYPES(std::vector<DataType>(count, DataType::FLOAT32))

template <class Element>
Element* data_of(Input tensor) {
  return static_cast<Element*>(const_cast<void*>(tensor.data()));
}

template <class Element>
Element* data_or_null(Optional tensor) {
  return tensor && tensor->initialized() ? data_of<Element>(*tensor) : nullptr;
}

// Room for the gradient of `tensor`. A result cannot be left out, so an absent input gets one number.
inline Tensor empty_like(Optional tensor, Input beside) {
  return tensor ? empty(tensor->shape(), tensor->dtype(), beside) : empty({1}, DataType::FLOAT32, beside);
}

// Sizes that a program leaves open are only known when it runs, and the loops trust them.
inline void require_like(Optional tensor, Input model, const char* name) {
  require(!tensor || (tensor->shape() == model.shape() && tensor->dtype() == model.dtype()),
          "the %s differs from the layer's input in its shape or its type", name);
}

inline void require_floats(Optional tensor, int64_t count, const char* name) {
  require(!tensor || (tensor->numel() == count && tensor->dtype() == DataType::FLOAT32),
          "the %s should be %d numbers in float32", name, int(count));
}

}  // namespace plsc
