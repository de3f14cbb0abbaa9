// The CUDA kernels as Paddle operators. common/operators.h says what each takes and gives.
#include "backward.cuh"
#include "common/operators.h"
#include "forward.cuh"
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
  const Element* input(Optional tensor) {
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

template <class Arguments>
gpu::Problem problem_of(PaddleDevice& device, const Arguments& a) {
  return {.features = device.input<float>(a.features), .target = device.input<int64_t>(a.target),
          .index = device.input<int64_t>(a.index), .batch = a.features.shape()[0],
          .classes = a.index ? a.index->numel() : a.table.shape()[0], .dim = int(a.features.shape()[1]),
          .sub_centers = int(a.sub_centers), .scale = a.scale, .threshold = a.threshold > 0 ? a.threshold : INFINITY,
          .normalize = a.normalize, .half_products = a.half_products, .cache_bytes = a.cache_bytes,
          .chunk_logits = gpu::kChunkLogits, .correction = device.input<float>(a.correction)};
}

template <class Arguments>
gpu::Table table_of(PaddleDevice& device, const Arguments& a) {
  return {data_of<void>(a.table), data_or_null<void>(a.first), data_or_null<void>(a.second), data_or_null<int32_t>(a.last_step),
          device.input<double>(a.products), a.table.shape()[1], a.products ? a.products->shape()[1] : 0, a.table.dtype() == DataType::BFLOAT16};
}

template <class Arguments>
gpu::Upstream upstream_of(PaddleDevice& device, const Arguments& a) {
  return {data_of<float>(a.statistics), device.input<float>(a.by_statistics), data_of<void>(a.cache)};
}

template <class Arguments>
gpu::Update update_of(PaddleDevice& device, const Arguments& a) {
  return {.rule = rule_of(a, [&](const auto& input) { return device.input<float>(input); }),
          .rounding_key = {uint64_t(a.stream), device.input<int64_t>(a.step)}, .steps = device.input<int64_t>(a.steps),
          .ring = a.products ? a.products->shape()[0] : 1, .stale = device.input<int64_t>(a.stale),
          .stale_count = a.stale ? a.stale->numel() : 0};
}

template <class Arguments>
void step_idle_rows(PaddleDevice& device, const Arguments& a, Input index) {
  if (!a.every_row) return;
  gpu::step_other_rows(device, table_of(device, a), update_of(device, a), device.input<int64_t>(index), index.numel(),
                       a.table.shape()[0]);
}

// The sampler's. Its memory is held until the main stream has waited for it.
gpu::SideStream side_stream;
std::vector<gpu::Buffer>& side_memory = *new std::vector<gpu::Buffer>;

}  // namespace

void start_values(const StartValues& a) {
  PaddleDevice device(a.table);
  const gpu::Table table{data_of<void>(a.table), nullptr, nullptr, nullptr, nullptr, a.table.shape()[1], 0, a.table.dtype() == DataType::BFLOAT16};
  gpu::fill_table(device, table, a.table.shape()[0], a.first_class, device.input<int64_t>(a.key));
}

Tensors sample(const Sampling& a) {
  const auto device = std::make_shared<PaddleDevice>(a.step);
  const int64_t batch = a.labels.numel(), *labels = device->input<int64_t>(a.labels);
  Tensor target = empty(a.labels.shape(), DataType::INT64, a.step);
  Tensor index = empty({gpu::longest_sample(batch, a.classes, a.quota)}, DataType::INT64, a.step);
  const gpu::Buffer scratch = device->allocate(gpu::sampler_bytes(batch, a.classes, a.quota));
  const StepKey key{uint64_t(a.stream), data_of<int64_t>(a.step)};
  if (a.aside) device->fork(side_stream), side_memory.insert(side_memory.end(), {scratch, device});
  const int64_t length = gpu::draw_sample(*device, labels, batch, {a.first_class, a.classes}, a.quota, key, scratch,
                                          data_of<int64_t>(index), data_of<int64_t>(target));
  return {length == index.numel() ? index : index.slice(0, length), target};
}

Tensors softmax(const Softmax& a) {
  require_one_label_each(a);
  PaddleDevice device(a.table);
  const gpu::Problem p = problem_of(device, a);
  Tensor statistics = empty({3, p.batch}, DataType::FLOAT32, a.table);
  Tensor directions = empty({2, p.batch, p.dim}, DataType::FLOAT32, a.table);
  Tensor cache = empty({divide_up(gpu::Cache::bytes(p), 4)}, DataType::FLOAT32, a.table);
  gpu::sweep_forward(device, p, table_of(device, a), data_of<float>(statistics), data_of<float>(directions), data_of<void>(cache));
  return {statistics, directions, cache};
}

Tensors by_rows(const ByRows& a) {
  PaddleDevice device(a.table);
  const gpu::Problem p = problem_of(device, a);
  Tensor gradient = empty({p.classes, a.table.shape()[1]}, DataType::FLOAT32, a.table);
  gpu::center_gradient(device, p, table_of(device, a), upstream_of(device, a), data_of<float>(gradient));
  return {gradient};
}

void update(const Updating& a) {
  PaddleDevice device(a.table);
  gpu::update_centers(device, problem_of(device, a), table_of(device, a), upstream_of(device, a), update_of(device, a));
  step_idle_rows(device, a, *a.index);
}

void apply(const Applying& a) {
  PaddleDevice device(a.table);
  const gpu::Table table = table_of(device, a);
  const gpu::Update update = update_of(device, a);
  gpu::rewrite(device, table, update, update.stale, update.stale_count);
  gpu::rewrite(device, table, update, device.input<int64_t>(a.index), a.index.numel(), device.input<float>(a.gradient));
  step_idle_rows(device, a, a.index);
}

// The operators below are a GPU's alone.

// Makes the main stream wait for a sample drawn aside. It takes the sampler's inputs so that they live until then.
#define PLSC_JOIN(X) X(Input, index) X(Input, target) X(Input, labels) X(Input, step)
PLSC_ARGUMENTS(Joining, void, PLSC_JOIN)
void join(const Joining& a) {
  PaddleDevice(a.index).join(side_stream);
  side_memory.clear();
}

// Paddle's `momentum_` and `adamw_`, each for a list of parameters, and with their names for the inputs.
// A parameter's gradient begins at its `offsets` in its `grad`, which may be a whole bucket.
#define PLSC_MANY_MOMENTUM(X) \
  X(List, param) X(List, grad) X(List, velocity) X(Input, lr) X(float, mu) X(float, l2) X(bool, nesterov) X(Sizes, offsets)
PLSC_ARGUMENTS(ManyMomentum, void, PLSC_MANY_MOMENTUM)
void many_momentum(const ManyMomentum& a) {
  PaddleDevice device(a.param[0]);
  std::vector<gpu::Parameter> parameters;
  for (size_t i = 0; i < a.param.size(); ++i)
    parameters.push_back({device.state(a.param[i]), device.input<float>(a.grad[i]) + a.offsets[i], device.state(a.velocity[i]), nullptr,
                          nullptr, nullptr, a.param[i].numel()});
  gpu::update_many(device, parameters, device.input<float>(a.lr), gpu::MomentumRule{a.mu, a.l2, a.nesterov});
}

#define PLSC_MANY_ADAMW(X)                                                                                 \
  X(List, param) X(List, grad) X(List, moment1) X(List, moment2) X(List, beta1_pow) X(List, beta2_pow) X(Input, lr) \
  X(float, beta1) X(float, beta2) X(float, epsilon) X(float, decay) X(Sizes, offsets)
PLSC_ARGUMENTS(ManyAdamW, void, PLSC_MANY_ADAMW)
void many_adamw(const ManyAdamW& a) {
  PaddleDevice device(a.param[0]);
  std::vector<gpu::Parameter> parameters;
  for (size_t i = 0; i < a.param.size(); ++i)
    parameters.push_back({device.state(a.param[i]), device.input<float>(a.grad[i]) + a.offsets[i], device.state(a.moment1[i]),
                          device.state(a.moment2[i]), device.state(a.beta1_pow[i]), device.state(a.beta2_pow[i]),
                          a.param[i].numel()});
  gpu::update_many(device, parameters, device.input<float>(a.lr), gpu::AdamWRule{a.beta1, a.beta2, a.epsilon, a.decay});
}

}  // namespace plsc

PLSC_OPERATOR(join, Joining).Outputs({"index_out", "target_out"}).SetInplaceMap({{"index", "index_out"}, {"target", "target_out"}});

#define PLSC_OUT(name) paddle::Vec(#name "_out")
#define PLSC_IN_PLACE(name) {paddle::Vec(#name), PLSC_OUT(name)}

PLSC_OPERATOR(many_momentum, ManyMomentum)
    .Outputs({PLSC_OUT(param), PLSC_OUT(velocity)})
    .SetInplaceMap({PLSC_IN_PLACE(param), PLSC_IN_PLACE(velocity)});

PLSC_OPERATOR(many_adamw, ManyAdamW)
    .Outputs({PLSC_OUT(param), PLSC_OUT(moment1), PLSC_OUT(moment2), PLSC_OUT(beta1_pow), PLSC_OUT(beta2_pow)})
    .SetInplaceMap({PLSC_IN_PLACE(param), PLSC_IN_PLACE(moment1), PLSC_IN_PLACE(moment2), PLSC_IN_PLACE(beta1_pow),
                    PLSC_IN_PLACE(beta2_pow)});
