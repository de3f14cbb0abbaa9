// The CUDA kernels as Paddle operators. head_signatures.h says what each takes and gives.
#include "backward.cuh"
#include "forward.cuh"
#include "head_binding.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "sampler.cuh"

namespace plsc {
namespace {

cudaStream_t stream_of([[maybe_unused]] const Tensor& tensor) {
#ifdef PADDLE_WITH_CUDA
  return tensor.stream();
#else
  return nullptr;  // emulated, in the tests
#endif
}

class PaddleDevice : public gpu::Device {
 public:
  explicit PaddleDevice(const Tensor& beside) : Device(stream_of(beside)), beside_(beside) {}

  gpu::Buffer allocate(int64_t bytes) override { return held(empty({bytes}, DataType::UINT8, beside_)); }

  gpu::Buffer multiply(gpu::Precision precision, gpu::Matrix left, gpu::Matrix right) override {
    const DataType dtype = precision == gpu::Precision::kFloat32   ? DataType::FLOAT32
                           : precision == gpu::Precision::kFloat16 ? DataType::FLOAT16
                                                                   : DataType::BFLOAT16;
    auto view = [&](const gpu::Matrix& m) {
      return paddle::from_blob(const_cast<void*>(m.data), Shape{m.rows, m.columns}, dtype, phi::DataLayout::NCHW,
                               beside_.place());
    };
    return held(paddle::experimental::matmul(view(left), view(right), left.transposed, right.transposed));
  }

  // The executor copies no input of a custom operator to the device, and may have left a small one on the host.
  template <class Element>
  const Element* input(const Tensor& tensor) {
    if (tensor.place() == beside_.place()) return data_of<Element>(tensor);
    return data_of<Element>(copies_.emplace_back(tensor.copy_to(beside_.place(), true)));
  }

  template <class Element>
  const Element* input(const MaybeTensor& tensor) {
    return tensor && tensor->initialized() ? input<Element>(*tensor) : nullptr;
  }

 private:
  static gpu::Buffer held(const Tensor& tensor) { return {std::make_shared<Tensor>(tensor), data_of<void>(tensor)}; }

  void fail(const char* message) override {
    throw common::enforce::EnforceNotMet(common::errors::External("a CUDA kernel of the head failed: %s", message),
                                         __FILE__, __LINE__);
  }

  Tensor beside_;
  Tensors copies_;
};

gpu::Problem problem_of(PaddleDevice& device, const Tensor& features, const Tensor& target, const Tensor& table,
                        const MaybeTensor& index, const SoftmaxSettings& s) {
  return {device.input<float>(features), device.input<int64_t>(target), device.input<int64_t>(index),
          features.shape()[0], index ? index->numel() : table.shape()[0], int(features.shape()[1]), int(s.sub_centers),
          s.scale, s.threshold > 0 ? s.threshold : INFINITY, s.normalize, s.half_products, s.cache_bytes,
          gpu::kChunkLogits};
}

gpu::Table table_of(const Tensor& weights, const MaybeTensor& velocity = {}, const MaybeTensor& last_step = {},
                    const double* products = nullptr) {
  return {data_of<void>(weights), data_or_null<void>(velocity), data_or_null<int32_t>(last_step), products,
          weights.shape()[1], weights.dtype() == DataType::BFLOAT16};
}

}  // namespace

void start_values(Tensor& table, const MaybeTensor& key, int64_t first_class) {
  PaddleDevice device(table);
  gpu::fill_table(device, table_of(table), table.shape()[0], first_class, device.input<int64_t>(key));
}

Tensors sample(const Tensor& labels, const Tensor& key, int64_t first_class, int64_t classes, int64_t quota) {
  const Tensor& beside = labels.is_gpu() ? labels : key;
  PaddleDevice device(beside);
  Tensor target = empty(labels.shape(), DataType::INT64, beside);
  Tensor index = empty({gpu::longest_sample(labels.numel(), classes, quota)}, DataType::INT64, beside);
  const int64_t length = gpu::draw_sample(device, device.input<int64_t>(labels), labels.numel(), {first_class, classes},
                                          quota, device.input<int64_t>(key), data_of<int64_t>(index), data_of<int64_t>(target));
  return {length == index.numel() ? index : index.slice(0, length), target};
}

Tensors softmax(const Tensor& features, const Tensor& target, const Tensor& table, const MaybeTensor& index,
                const MaybeTensor& velocity, const MaybeTensor& last_step, const MaybeTensor& products,
                PLSC_SOFTMAX_PARAMETERS) {
  require_one_label_each(features, target);
  PaddleDevice device(table);
  const gpu::Problem p = problem_of(device, features, target, table, index, PLSC_SOFTMAX_SETTINGS);
  Tensor statistics = empty({2, p.batch}, DataType::FLOAT32, table);
  Tensor directions = empty({2, p.batch, p.dim}, DataType::FLOAT32, table);
  Tensor cache = empty({gpu::divide_up(gpu::Cache::bytes(p), 4)}, DataType::FLOAT32, table);
  gpu::sweep_forward(device, p, table_of(table, velocity, last_step, device.input<double>(products)),
                     data_of<float>(statistics), data_of<float>(directions), data_of<void>(cache));
  return {statistics, directions, cache};
}

Tensors margin_loss(const Tensor& statistics, const Tensor& margins, int64_t own, float m1, float scale) {
  PaddleDevice device(statistics);
  const int64_t batch = statistics.shape()[2];
  Tensor losses = empty({batch}, DataType::FLOAT32, statistics), slopes = empty({2, batch}, DataType::FLOAT32, statistics);
  device.launch_threads(gpu::margin_losses, batch, data_of<float>(statistics), batch, int(statistics.shape()[0]), int(own),
                        device.input<float>(margins), margins.shape()[1], m1, scale, data_of<float>(losses),
                        data_of<float>(slopes));
  return {losses, slopes};
}

Tensors row_gradient(const Tensor& features, const Tensor& target, const Tensor& rows, const Tensor& statistics,
                     const Tensor& by_statistics, const Tensor& cache, PLSC_SOFTMAX_PARAMETERS) {
  PaddleDevice device(rows);
  Tensor gradient = empty(rows.shape(), DataType::FLOAT32, rows);
  gpu::center_gradient(device, problem_of(device, features, target, rows, {}, PLSC_SOFTMAX_SETTINGS), table_of(rows),
                       {data_of<float>(statistics), device.input<float>(by_statistics), data_of<void>(cache)},
                       data_of<float>(gradient));
  return {gradient};
}

void update(Tensor& table, MaybeTensor& velocity, MaybeTensor& last_step, const MaybeTensor& products,
            const MaybeTensor& steps, const MaybeTensor& stale, const Tensor& index, const Tensor& features,
            const Tensor& target, const Tensor& statistics, const Tensor& by_statistics, const Tensor& cache,
            const Tensor& lr, const MaybeTensor& keep, const Tensor& rounding_key, PLSC_SOFTMAX_PARAMETERS, float mu,
            float l2, bool nesterov) {
  PaddleDevice device(table);
  const gpu::Update step{device.input<float>(lr), device.input<float>(keep), mu, l2, nesterov,
                         device.input<int64_t>(rounding_key), device.input<int64_t>(steps),
                         products ? products->shape()[0] : 1, device.input<int64_t>(stale), stale ? stale->numel() : 0};
  gpu::update_centers(device, problem_of(device, features, target, table, index, PLSC_SOFTMAX_SETTINGS),
                      table_of(table, velocity, last_step, device.input<double>(products)),
                      {data_of<float>(statistics), device.input<float>(by_statistics), data_of<void>(cache)}, step);
}

}  // namespace plsc

#include "head_signatures.h"
