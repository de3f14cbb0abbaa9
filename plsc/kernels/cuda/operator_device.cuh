// The Device of one call of an operator, and that call's tensors as pointers.
#pragma once

#include "columns.cuh"
#include "common/arguments.h"

namespace plsc {

class OperatorDevice : public gpu::Device {
 public:
  // The stream is the executor's main one, which is the only one that Paddle shows to a custom operator.
  explicit OperatorDevice(const Tensor& beside)
      : Device(static_cast<cudaStream_t>(beside.stream())), beside_(beside) {}

  gpu::Buffer allocate(int64_t bytes) override { return held(empty({bytes}, DataType::UINT8, beside_)); }

  gpu::Buffer multiply(gpu::Precision precision, gpu::Matrix left, gpu::Matrix right) override {
    const DataType dtype = dtype_of(precision);
    auto view = [&](const gpu::Matrix& m) {
      return tensor_on(const_cast<void*>(m.data), {m.rows, m.columns}, dtype, beside_);
    };
    return held(matmul(view(left), view(right), left.transposed, right.transposed));
  }

  // The executor copies no input of a custom operator to the device, and may have left a small one on the
  // host.
  template <class Element>
  const Element* input(const Tensor& tensor) {
    if (is_beside(tensor, beside_)) {
      return data_of<Element>(tensor);
    }
    return data_of<Element>(copies_.emplace_back(copied_beside(tensor, beside_)));
  }

  template <class Element>
  const Element* input(Optional tensor) {
    return tensor && tensor->initialized() ? input<Element>(*tensor) : nullptr;
  }

  // What a kernel updates in place cannot be copied over.
  float* state(const Tensor& tensor) {
    if (!is_beside(tensor, beside_)) {
      fail("a variable that it updates is not on the device");
    }
    return data_of<float>(tensor);
  }

  // The tensor as a matrix whose columns are its last axis.
  gpu::columns::Shape columns_of(const Tensor& tensor) {
    const int64_t channels = tensor.shape().back();
    require(channels > 0 && channels % gpu::columns::kPack == 0,
            "the last axis should be a multiple of 8, not %d", int(channels));
    const int64_t rows = tensor.numel() / channels;
    require(rows > 0 && rows < int64_t(1) << 32, "a batch should have from 1 to 2^32 pixels or tokens");
    return gpu::columns::Shape::of(rows, int(channels), processors());
  }

 private:
  static DataType dtype_of(gpu::Precision precision) {
    if (precision == gpu::Precision::kFloat32) {
      return DataType::FLOAT32;
    }
    return precision == gpu::Precision::kFloat16 ? DataType::FLOAT16 : DataType::BFLOAT16;
  }

  static gpu::Buffer held(const Tensor& tensor) {
    return {std::make_shared<Tensor>(tensor), data_of<void>(tensor)};
  }

  void fail(const char* message) override { require(false, "a CUDA kernel failed: %s", message); }

  Tensor beside_;
  Tensors copies_;
};

// Calls use(__half{}) or use(__nv_bfloat16{}).
template <class Use>
void with_half_type(DataType dtype, Use use) {
  require(dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16,
          "this operator takes float16 or bfloat16");
  if (dtype == DataType::FLOAT16) {
    use(__half{});
  } else {
    use(__nv_bfloat16{});
  }
}

// Calls use(float{}), use(__half{}) or use(__nv_bfloat16{}).
template <class Use>
void with_float_type(DataType dtype, Use use) {
  if (dtype == DataType::FLOAT32) {
    use(float{});
  } else {
    with_half_type(dtype, use);
  }
}

}  // namespace plsc
