// What the CPU and the CUDA binding of the head's operators have in common.
#pragma once

#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor.h"

namespace plsc {

using paddle::DataType;
using paddle::Tensor;
using MaybeTensor = paddle::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;

struct SoftmaxSettings {
  int64_t sub_centers;
  float scale, threshold;  // a threshold of 0 filters nothing
  bool normalize;
  int64_t cache_bytes;
  bool half_products;  // for a GPU's tensor cores; the CPU kernels always multiply in float32
};

// Paddle hands attributes over one by one.
#define PLSC_SOFTMAX_ATTRIBUTES                                                                          \
  "sub_centers: int64_t", "scale: float", "threshold: float", "normalize: bool", "cache_bytes: int64_t", \
      "half_products: bool"
#define PLSC_SOFTMAX_PARAMETERS \
  int64_t sub_centers, float scale, float threshold, bool normalize, int64_t cache_bytes, bool half_products
#define PLSC_SOFTMAX_SETTINGS SoftmaxSettings{sub_centers, scale, threshold, normalize, cache_bytes, half_products}

inline Tensor empty(const Shape& shape, DataType dtype, const Tensor& beside) {
  return paddle::experimental::empty(shape, dtype, beside.place());
}

// Not PD_CHECK, whose message the executor drops.
inline void require_one_label_each(const Tensor& features, const Tensor& target) {
  if (features.shape()[0] == target.numel()) return;
  throw common::enforce::EnforceNotMet(
      common::errors::InvalidArgument("there are %d features for %d labels", features.shape()[0], target.numel()),
      __FILE__, __LINE__);
}

template <class Element>
Element* data_of(const Tensor& tensor) {
  return static_cast<Element*>(const_cast<void*>(tensor.data()));
}

template <class Element>
Element* data_or_null(const MaybeTensor& tensor) {
  return tensor && tensor->initialized() ? data_of<Element>(*tensor) : nullptr;
}

}  // namespace plsc
