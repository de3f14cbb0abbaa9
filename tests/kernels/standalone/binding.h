// What an operator needs, without Paddle: the counterpart of plsc/kernels/common/paddle/binding.h. The caller
// brings memory, matrix products and a stream through the C interface at the end, which library.py uses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#else
#include "cuda/device.cuh"
#endif

namespace plsc {

using std::optional;
using Shape = std::vector<int64_t>;

// In the order of DTYPES in memory.py.
enum class DataType : int64_t { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT32, INT64, UINT8, BOOL };

// A tensor or a number. An argument that is a list is several records with one name.
struct Record {
  const char* name;
  void* data;
  DataType dtype;
  int64_t rank;  // -1 for a number
  int64_t shape[8];
  int64_t integer;  // the number, or else the caller's handle for memory that it allocated
  double real;
};

// The first two fill in the result's `data` and `integer`, and say whether they could.
using Allocate = bool (*)(Record* result);
using Multiply = bool (*)(const Record* left, const Record* right, bool transpose_left, bool transpose_right,
                          Record* result);
using Release = void (*)(int64_t handle);
using Receive = void (*)(const Record* result);

inline struct {
  Allocate allocate;
  Multiply multiply;
  Release release;
  void* stream;
  int64_t chunk_logits;  // 0 for the head's own choice
} caller;

// Each value takes the place of a % and the letter behind it.
template <class... Values>
void require(bool holds, const char* format, Values... values) {
  if (holds) {
    return;
  }
  std::ostringstream message;
  [[maybe_unused]] auto write = [&](auto value) {
    while (*format != '%') {
      message << *format++;
    }
    message << value;
    format += 2;
  };
  (write(values), ...);
  throw std::invalid_argument(message.str() + format);
}

class Tensor {
 public:
  explicit Tensor(const Record& record, std::shared_ptr<void> owner = nullptr)
      : record_(record), owner_(std::move(owner)) {}

  const Record& record() const { return record_; }
  Shape shape() const { return Shape(record_.shape, record_.shape + record_.rank); }
  DataType dtype() const { return record_.dtype; }
  const void* data() const { return record_.data; }
  bool initialized() const { return true; }
  void* stream() const { return caller.stream; }

  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : shape()) {
      count *= size;
    }
    return count;
  }

  Tensor slice(int64_t begin, int64_t end) const {
    constexpr int64_t kBytes[] = {4, 2, 2, 8, 4, 8, 1, 1};
    Tensor rows = *this;
    rows.record_.shape[0] = begin;
    rows.record_.data = static_cast<char*>(record_.data) + rows.numel() * kBytes[int(record_.dtype)];
    rows.record_.shape[0] = end - begin;
    return rows;
  }

 private:
  Record record_;
  std::shared_ptr<void> owner_;
};

inline Record record_of(const Shape& shape, DataType dtype, void* memory = nullptr) {
  Record record{nullptr, memory, dtype, int64_t(shape.size()), {}, 0, 0};
  std::copy(shape.begin(), shape.end(), record.shape);
  return record;
}

inline Tensor borrowed(const Record& record) {
  auto give_back = [release = caller.release, handle = record.integer](void*) { release(handle); };
  return Tensor(record, std::shared_ptr<void>(record.data, give_back));
}

inline Tensor empty(const Shape& shape, DataType dtype, const Tensor&) {
  Record result = record_of(shape, dtype);
  require(caller.allocate(&result), "the caller gave no memory");
  return borrowed(result);
}

inline Tensor tensor_on(void* memory, const Shape& shape, DataType dtype, const Tensor&,
                        const std::function<void(void*)>& release = nullptr) {
  return Tensor(record_of(shape, dtype, memory), release ? std::shared_ptr<void>(memory, release) : nullptr);
}

inline Tensor matmul(const Tensor& left, const Tensor& right, bool transpose_left, bool transpose_right) {
  Record result = record_of({left.shape()[transpose_left], right.shape()[!transpose_right]}, left.dtype());
  require(caller.multiply(&left.record(), &right.record(), transpose_left, transpose_right, &result),
          "the caller gave no product");
  return borrowed(result);
}

// The caller keeps all tensors in one place.
inline bool is_beside(const Tensor&, const Tensor&) { return true; }
inline Tensor copied_beside(const Tensor& tensor, const Tensor&) { return tensor; }

inline std::string optional_name(const std::string& name) { return name; }
inline std::string list_name(const std::string& name) { return name; }

// The records of one keyword.
struct Given {
  std::string name;
  std::vector<Record> records;

  template <class Field>
  Field as() const {
    if constexpr (std::is_same_v<Field, std::vector<Tensor>> || std::is_same_v<Field, std::vector<int>>) {
      Field items;
      for (const Record& record : records) {
        items.push_back(Given{name, {record}}.as<typename Field::value_type>());
      }
      return items;
    } else if constexpr (std::is_same_v<Field, optional<Tensor>>) {
      return records.empty() ? Field() : Field(as<Tensor>());
    } else {
      constexpr bool is_tensor = std::is_same_v<Field, Tensor>;
      require(records.size() == 1 && (records[0].rank >= 0) == is_tensor, "%s should be a %s", name,
              is_tensor ? "tensor" : "number");
      if constexpr (is_tensor) {
        return Tensor(records[0]);
      } else if constexpr (std::is_floating_point_v<Field>) {
        return Field(records[0].real);
      } else {
        return Field(records[0].integer);
      }
    }
  }
};

template <class Result, class... Fields, size_t... kPlaces>
std::vector<Tensor> run_with(Result (*kernel)(Fields...), const std::vector<Given>& given,
                             std::index_sequence<kPlaces...>) {
  if constexpr (std::is_void_v<Result>) {
    kernel(given[kPlaces].template as<std::decay_t<Fields>>()...);
    return {};
  } else {
    return kernel(given[kPlaces].template as<std::decay_t<Fields>>()...);
  }
}

struct Operator {
  std::vector<Given> keywords;
  std::vector<std::string> outputs;
  std::function<std::vector<Tensor>(const std::vector<Given>&)> run;

  Operator& Outputs(const std::vector<std::string>& names) {
    outputs = names;
    return *this;
  }
  // Only a program needs to know what is written in place, and the results' shapes and types.
  Operator& SetInplaceMap(const std::map<std::string, std::string>&) { return *this; }
  Operator& unchanged() { return *this; }

  void call(const Record* records, int64_t count, Receive receive) const {
    std::vector<Given> given = keywords;
    for (const Record* record = records; record < records + count; ++record) {
      const auto found = std::find_if(given.begin(), given.end(),
                                      [&](const Given& each) { return each.name == record->name; });
      require(found != given.end(), "there is no argument %s", record->name);
      found->records.push_back(*record);
    }
    const std::vector<Tensor> results = run(given);
    for (size_t i = 0; i < results.size(); ++i) {
      Record result = results[i].record();
      result.name = outputs.at(i).c_str();
      receive(&result);
    }
  }
};

inline std::map<std::string, Operator> operators;

template <class Names, class Result, class... Fields>
Operator& declare(const char* name, const Names& names, Result (*kernel)(Fields...)) {
  Operator& declared = operators[name];
  for (const std::string& input : names.inputs) {
    declared.keywords.push_back({input, {}});
  }
  for (const std::string& attribute : names.attributes) {
    declared.keywords.push_back({attribute.substr(0, attribute.find(':')), {}});
  }
  declared.run = [kernel](const std::vector<Given>& given) {
    return run_with(kernel, given, std::index_sequence_for<Fields...>());
  };
  return declared;
}

}  // namespace plsc

#define PLSC_OPERATOR(name, Arguments) \
  plsc::Operator& declared_##name =    \
      plsc::declare(#name, plsc::Arguments::names(), &plsc::Arguments::Gather::run<plsc::name>)
#define PLSC_SHAPES(...) unchanged()
#define PLSC_DTYPES(...) unchanged()
#define PLSC_CHUNK_LOGITS(usual) (plsc::caller.chunk_logits ? plsc::caller.chunk_logits : usual)

// A family is one translation unit, so these may be defined here. All other symbols are hidden.
#pragma GCC visibility push(default)
extern "C" {

// Returns null, or the reason why it failed.
const char* plsc_call(const char* name, const plsc::Record* arguments, int64_t count, plsc::Allocate allocate,
                      plsc::Multiply multiply, plsc::Release release, plsc::Receive receive, void* stream,
                      int64_t chunk_logits) {
  static std::string message;
  try {
    plsc::caller = {allocate, multiply, release, stream, chunk_logits};
    plsc::require(plsc::operators.count(name), "there is no such operator");
    plsc::operators.at(name).call(arguments, count, receive);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

#ifdef _OPENMP
// Returns the previous number of threads.
int plsc_set_threads(int count) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(count);
  return before;
}
#else
int64_t plsc_launches() { return plsc::gpu::Device::launches; }
#endif
}
#pragma GCC visibility pop
