// The CUDA kernels of the head's operators. head/operators.h says what each takes and gives.
#include "head/operators.h"

#include "backward.cuh"
#include "cuda/operator_device.cuh"
#include "forward.cuh"
#include "sampler.cuh"
#include "window.cuh"

// The tests' binding can make chunks small, so that a small sample has several.
#ifndef PLSC_CHUNK_LOGITS
#define PLSC_CHUNK_LOGITS(usual) usual
#endif

namespace plsc {
namespace {

template <class Arguments>
gpu::Problem problem_of(OperatorDevice& device, const Arguments& a) {
  return {.features = device.input<float>(a.features),
          .target = device.input<int64_t>(a.target),
          .index = device.input<int64_t>(a.index),
          .batch = a.features.shape()[0],
          .classes = a.index ? a.index->numel() : a.table.shape()[0],
          .dim = int(a.features.shape()[1]),
          .sub_centers = int(a.sub_centers),
          .scale = a.scale,
          .threshold = a.threshold > 0 ? a.threshold : INFINITY,
          .normalize = a.normalize,
          .half_products = a.half_products,
          .cache_bytes = a.cache_bytes,
          .chunk_logits = PLSC_CHUNK_LOGITS(gpu::kChunkLogits),
          .correction = device.input<float>(a.correction)};
}

template <class Arguments>
gpu::Table table_of(OperatorDevice& device, const Arguments& a) {
  return {data_of<void>(a.table),
          data_or_null<void>(a.first),
          data_or_null<void>(a.second),
          data_or_null<int32_t>(a.last_step),
          device.input<double>(a.products),
          a.table.shape()[1],
          a.products ? a.products->shape()[1] : 0,
          a.table.dtype() == DataType::BFLOAT16};
}

template <class Arguments>
gpu::Upstream upstream_of(OperatorDevice& device, const Arguments& a) {
  return {data_of<float>(a.statistics), device.input<float>(a.by_statistics), data_of<void>(a.cache)};
}

template <class Arguments>
gpu::Update update_of(OperatorDevice& device, const Arguments& a) {
  return {.rule = rule_of(a, [&](const auto& input) { return device.input<float>(input); }),
          .rounding_key = {uint64_t(a.stream), device.input<int64_t>(a.step)},
          .steps = device.input<int64_t>(a.steps),
          .ring = a.products ? a.products->shape()[0] : 1,
          .stale = device.input<int64_t>(a.stale),
          .stale_count = a.stale ? a.stale->numel() : 0,
          .skip = device.input<bool>(a.skip)};
}

template <class Arguments>
void step_idle_rows(OperatorDevice& device, const Arguments& a, Input index) {
  if (!a.every_row) {
    return;
  }
  gpu::step_other_rows(device, table_of(device, a), update_of(device, a), device.input<int64_t>(index),
                       index.numel(), a.table.shape()[0]);
}

// The sampler's stream. Its memory is held until the main stream has waited for it.
gpu::SideStream side_stream;
std::vector<gpu::Buffer>& side_memory = *new std::vector<gpu::Buffer>;

}  // namespace

void start_values(const StartValues& a) {
  OperatorDevice device(a.table);
  const gpu::Table table{data_of<void>(a.table),
                         nullptr,
                         nullptr,
                         nullptr,
                         nullptr,
                         a.table.shape()[1],
                         0,
                         a.table.dtype() == DataType::BFLOAT16};
  gpu::fill_table(device, table, a.table.shape()[0], a.first_class, device.input<int64_t>(a.key));
}

Tensors sample(const Sampling& a) {
  const auto device = std::make_shared<OperatorDevice>(a.step);
  const int64_t batch = a.labels.numel();
  const int64_t* labels = device->input<int64_t>(a.labels);
  Tensor target = empty(a.labels.shape(), DataType::INT64, a.step);
  Tensor index = empty({gpu::longest_sample(batch, a.classes, a.quota)}, DataType::INT64, a.step);
  const gpu::Buffer scratch = device->allocate(gpu::sampler_bytes(batch, a.classes, a.quota));
  const StepKey key{uint64_t(a.stream), data_of<int64_t>(a.step)};
  if (a.aside) {
    device->fork(side_stream);
    side_memory.insert(side_memory.end(), {scratch, device});
  }
  const int64_t length = gpu::draw_sample(*device, labels, batch, {a.first_class, a.classes}, a.quota, key,
                                          scratch, data_of<int64_t>(index), data_of<int64_t>(target));
  return {length == index.numel() ? index : index.slice(0, length), target};
}

Tensors softmax(const Softmax& a) {
  require_one_label_each(a);
  OperatorDevice device(a.table);
  const gpu::Problem p = problem_of(device, a);
  Tensor statistics = empty({3, p.batch}, DataType::FLOAT32, a.table);
  Tensor directions = empty({2, p.batch, p.dim}, DataType::FLOAT32, a.table);
  Tensor cache = empty({divide_up(gpu::Cache::bytes(p), 4)}, DataType::FLOAT32, a.table);
  gpu::sweep_forward(device, p, table_of(device, a), data_of<float>(statistics), data_of<float>(directions),
                     data_of<void>(cache));
  return {statistics, directions, cache};
}

Tensors by_rows(const ByRows& a) {
  OperatorDevice device(a.table);
  const gpu::Problem p = problem_of(device, a);
  Tensor gradient = empty({p.classes, a.table.shape()[1]}, DataType::FLOAT32, a.table);
  gpu::center_gradient(device, p, table_of(device, a), upstream_of(device, a), data_of<float>(gradient));
  return {gradient};
}

void update(const Updating& a) {
  OperatorDevice device(a.table);
  gpu::update_centers(device, problem_of(device, a), table_of(device, a), upstream_of(device, a),
                      update_of(device, a));
  step_idle_rows(device, a, *a.index);
}

void apply(const Applying& a) {
  OperatorDevice device(a.table);
  const gpu::Table table = table_of(device, a);
  const gpu::Update update = update_of(device, a);
  gpu::rewrite(device, table, update, update.stale, update.stale_count);
  gpu::rewrite(device, table, update, device.input<int64_t>(a.index), a.index.numel(),
               device.input<float>(a.gradient));
  step_idle_rows(device, a, a.index);
}

// Only a GPU has the operators below.

// Makes the main stream wait for a sample drawn aside, and takes the sampler's
// inputs so that they live until then.
#define PLSC_JOIN(X) X(Input, index) X(Input, target) X(Input, labels) X(Input, step)
PLSC_ARGUMENTS(Joining, void, PLSC_JOIN)
void join(const Joining& a) {
  OperatorDevice(a.index).join(side_stream);
  side_memory.clear();
}

// Adds the rows of the `run`-th run to the first three inputs, in place. They are the fields of Window.
#define PLSC_ACCUMULATE(X) \
  X(Input, all_index) X(Input, all_rows) X(Input, place_of) X(Input, run) X(Input, index) X(Input, rows)
PLSC_ARGUMENTS(Accumulating, void, PLSC_ACCUMULATE)
void accumulate(const Accumulating& a) {
  OperatorDevice device(a.all_rows);
  const gpu::Window window{data_of<int64_t>(a.all_index), data_of<float>(a.all_rows),
                           data_of<int64_t>(a.place_of), a.index.numel(), a.all_rows.shape()[1]};
  require_floats(a.rows, window.count * window.width, "rows' gradient");
  require(a.all_index.numel() % window.count == 0, "every run should sample as many rows");
  device.launch_warps(gpu::add_to_window, window.count, window, device.input<int64_t>(a.run),
                      device.input<int64_t>(a.index), device.input<float>(a.rows));
}

}  // namespace plsc

PLSC_OPERATOR(join, Joining)
    .Outputs({"index_out", "target_out"})
    .SetInplaceMap({{"index", "index_out"}, {"target", "target_out"}});

PLSC_OPERATOR(accumulate, Accumulating)
    .Outputs({"all_index_out", "all_rows_out", "place_of_out"})
    .SetInplaceMap({{"all_index", "all_index_out"},
                    {"all_rows", "all_rows_out"},
                    {"place_of", "place_of_out"}});
