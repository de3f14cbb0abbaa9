// The CUDA kernels as Paddle operators. head_signatures.h says what each takes and gives.
#include "backward.cuh"
#include "forward.cuh"
#include "head_binding.h"
#include "many_updates.cuh"
#include "paddle/phi/api/include/tensor_utils.h"
#include "sampler.cuh"

namespace plsc {
namespace {

// The executor's main stream, which is the only one that Paddle shows to a custom operator.
cudaStream_t stream_of(const Tensor& tensor) { return static_cast<cudaStream_t>(tensor.stream()); }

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

  // What a kernel updates in place cannot be copied over.
  float* state(const Tensor& tensor) {
    if (tensor.place() != beside_.place()) fail("the optimizer's state is not on the device");
    return data_of<float>(tensor);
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

// The sampler's. Its memory is held until the main stream has waited for it.
gpu::SideStream side_stream;
std::vector<gpu::Buffer>& side_memory = *new std::vector<gpu::Buffer>;

}  // namespace

void start_values(Tensor& table, const MaybeTensor& key, int64_t first_class) {
  PaddleDevice device(table);
  gpu::fill_table(device, table_of(table), table.shape()[0], first_class, device.input<int64_t>(key));
}

Tensors sample(const Tensor& labels, const Tensor& key, int64_t first_class, int64_t classes, int64_t quota, bool aside) {
  const auto kept = std::make_shared<PaddleDevice>(key);
  PaddleDevice& device = *kept;
  Tensor target = empty(labels.shape(), DataType::INT64, key);
  Tensor index = empty({gpu::longest_sample(labels.numel(), classes, quota)}, DataType::INT64, key);
  const int64_t *label_data = device.input<int64_t>(labels), *key_data = device.input<int64_t>(key);
  const gpu::Buffer scratch = device.allocate(gpu::sampler_bytes(labels.numel(), classes, quota));
  if (aside) device.fork(side_stream), side_memory.insert(side_memory.end(), {scratch, kept});
  const int64_t length = gpu::draw_sample(device, label_data, labels.numel(), {first_class, classes}, quota, key_data,
                                          scratch, data_of<int64_t>(index), data_of<int64_t>(target));
  return {length == index.numel() ? index : index.slice(0, length), target};
}

void join(Tensor& index, Tensor&, const Tensor&, const Tensor&) {
  PaddleDevice(index).join(side_stream);
  side_memory.clear();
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

void many_momentum(Tensors& weights, const Tensors& gradients, Tensors& velocities, const Tensor& lr, float mu, float l2,
                   bool nesterov) {
  PaddleDevice device(weights[0]);
  std::vector<gpu::Parameter> parameters;
  for (size_t i = 0; i < weights.size(); ++i)
    parameters.push_back({device.state(weights[i]), device.input<float>(gradients[i]), device.state(velocities[i]), nullptr,
                          nullptr, nullptr, weights[i].numel()});
  gpu::update_many(device, parameters, device.input<float>(lr), gpu::MomentumRule{mu, l2, nesterov});
}

void many_adamw(Tensors& weights, const Tensors& gradients, Tensors& firsts, Tensors& seconds, Tensors& first_powers,
                Tensors& second_powers, const Tensor& lr, float beta1, float beta2, float epsilon, float decay) {
  PaddleDevice device(weights[0]);
  std::vector<gpu::Parameter> parameters;
  for (size_t i = 0; i < weights.size(); ++i)
    parameters.push_back({device.state(weights[i]), device.input<float>(gradients[i]), device.state(firsts[i]),
                          device.state(seconds[i]), device.state(first_powers[i]), device.state(second_powers[i]),
                          weights[i].numel()});
  gpu::update_many(device, parameters, device.input<float>(lr), gpu::AdamWRule{beta1, beta2, epsilon, decay});
}

}  // namespace plsc

#include "head_signatures.h"

// Makes the main stream wait for a sample drawn aside. It takes the sampler's inputs so that they live until then.
PD_BUILD_OP(plsc_join)
    .Inputs({"Index", "Target", "Labels", "Key"})
    .Outputs({"IndexOut", "TargetOut"})
    .SetInplaceMap({{"Index", "IndexOut"}, {"Target", "TargetOut"}})
    .SetKernelFn(PD_KERNEL(plsc::join));

#define PLSC_IN_PLACE(name) {paddle::Vec(name), paddle::Vec(name "Out")}

// Paddle's `momentum_` and `adamw_`, each for a list of parameters.
PD_BUILD_OP(plsc_many_momentum)
    .Inputs({paddle::Vec("Weights"), paddle::Vec("Gradients"), paddle::Vec("Velocities"), "LearningRate"})
    .Outputs({paddle::Vec("WeightsOut"), paddle::Vec("VelocitiesOut")})
    .Attrs({"mu: float", "l2: float", "nesterov: bool"})
    .SetInplaceMap({PLSC_IN_PLACE("Weights"), PLSC_IN_PLACE("Velocities")})
    .SetKernelFn(PD_KERNEL(plsc::many_momentum));

PD_BUILD_OP(plsc_many_adamw)
    .Inputs({paddle::Vec("Weights"), paddle::Vec("Gradients"), paddle::Vec("Firsts"), paddle::Vec("Seconds"),
             paddle::Vec("FirstPowers"), paddle::Vec("SecondPowers"), "LearningRate"})
    .Outputs({paddle::Vec("WeightsOut"), paddle::Vec("FirstsOut"), paddle::Vec("SecondsOut"),
              paddle::Vec("FirstPowersOut"), paddle::Vec("SecondPowersOut")})
    .Attrs({"beta1: float", "beta2: float", "epsilon: float", "decay: float"})
    .SetInplaceMap({PLSC_IN_PLACE("Weights"), PLSC_IN_PLACE("Firsts"), PLSC_IN_PLACE("Seconds"),
                    PLSC_IN_PLACE("FirstPowers"), PLSC_IN_PLACE("SecondPowers")})
    .SetKernelFn(PD_KERNEL(plsc::many_adamw));
