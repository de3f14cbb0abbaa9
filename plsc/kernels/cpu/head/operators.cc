// The CPU kernels of the head's operators. common/operators.h says what each takes and gives.
#include "common/operators.h"

#include "backward.h"
#include "forward.h"
#include "sampler.h"

namespace plsc {
namespace {

template <class Arguments>
Problem problem_of(const Arguments& a) {
  return {.features = data_of<float>(a.features), .target = data_of<int64_t>(a.target), .index = data_or_null<int64_t>(a.index),
          .batch = a.features.shape()[0], .dim = a.features.shape()[1], .classes = a.index ? a.index->numel() : a.table.shape()[0],
          .sub_centers = a.sub_centers, .scale = a.scale, .threshold = a.threshold > 0 ? a.threshold : INFINITY,
          .normalize = a.normalize, .cache_bytes = a.cache_bytes};
}

template <class Arguments>
Upstream upstream_of(const Arguments& a) {
  return {data_of<float>(a.statistics), data_of<float>(a.by_statistics), data_of<float>(a.cache)};
}

// Calls use(Table<float>) or use(Table<BFloat16>).
template <class Use>
void with_table(Input weights, Optional velocity, Optional last_step, Optional products, Use use) {
  auto call = [&](auto stored) {
    using Stored = decltype(stored);
    use(Table<Stored>{data_of<Stored>(weights), data_or_null<Stored>(velocity), data_or_null<int32_t>(last_step),
                      data_or_null<double>(products), weights.shape()[1]});
  };
  weights.dtype() == DataType::BFLOAT16 ? call(BFloat16{}) : call(float{});
}

}  // namespace

void start_values(const StartValues& a) {
  with_table(a.table, {}, {}, {}, [&](const auto& rows) {
    if (a.key)
      fill_centers(rows.weights, a.table.shape()[0], rows.width, a.first_class, *data_of<int64_t>(*a.key));
    else
      fill_zeros(rows.weights, a.table.numel() * sizeof *rows.weights);
  });
}

Tensors sample(const Sampling& a) {
  Tensor target = empty(a.labels.shape(), DataType::INT64, a.labels);
  const auto rows = draw_sample(data_of<int64_t>(a.labels), a.labels.numel(), a.first_class, a.classes, a.quota,
                                *data_of<int64_t>(a.key), data_of<int64_t>(target));
  Tensor index = empty({int64_t(rows.size())}, DataType::INT64, a.labels);
  std::copy(rows.begin(), rows.end(), data_of<int64_t>(index));
  return {index, target};
}

Tensors softmax(const Softmax& a) {
  require_one_label_each(a);
  const Problem p = problem_of(a);
  Tensor statistics = empty({3, p.batch}, DataType::FLOAT32, a.features);
  Tensor directions = empty({2, p.batch, p.dim}, DataType::FLOAT32, a.features);
  Tensor cache = empty({p.cache_size() + 1}, DataType::FLOAT32, a.features);
  ask_for_huge_pages(cache.data(), 4 * cache.numel());
  with_table(a.table, a.velocity, a.last_step, a.products, [&](const auto& rows) {
    sweep_forward(p, rows, data_of<float>(statistics), data_of<float>(directions), data_of<float>(cache));
  });
  return {statistics, directions, cache};
}

Tensors by_rows(const ByRows& a) {
  Tensor gradient = empty(a.table.shape(), DataType::FLOAT32, a.table);
  const Table<float> rows{data_of<float>(a.table), nullptr, nullptr, nullptr, a.table.shape()[1]};
  center_gradient(problem_of(a), rows, upstream_of(a), data_of<float>(gradient));
  return {gradient};
}

void update(const Updating& a) {
  const Momentum momentum{*data_of<float>(a.lr), a.mu, a.l2, a.keep ? *data_of<float>(*a.keep) : 1.0f, a.nesterov};
  const uint64_t key = *data_of<int64_t>(a.rounding_key);
  const int64_t ring = a.products ? a.products->shape()[0] : 1, now = a.steps ? *data_of<int64_t>(*a.steps) : 0;
  with_table(a.table, a.velocity, a.last_step, a.products, [&](const auto& rows) {
    if (a.stale) refresh(rows, data_of<int64_t>(*a.stale), a.stale->numel(), now % ring, {hash(key, 0)});
    update_centers(problem_of(a), rows, upstream_of(a), momentum, (now + 1) % ring, {hash(key, 1)});
  });
}

}  // namespace plsc
