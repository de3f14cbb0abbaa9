// The CPU kernels of the head's operators. head_signatures.h says what each takes and gives.
#include "backward.h"
#include "forward.h"
#include "head_binding.h"
#include "sampler.h"

namespace plsc {
namespace {

Problem problem_of(const Tensor& features, const Tensor& target, const Tensor& table, const MaybeTensor& index,
                   const SoftmaxSettings& s) {
  const int64_t classes = index ? index->numel() : table.shape()[0];
  return {features.data<float>(), target.data<int64_t>(), data_or_null<int64_t>(index),
          features.shape()[0],    features.shape()[1],    classes,
          s.sub_centers,          s.scale,                s.threshold > 0 ? s.threshold : INFINITY,
          s.normalize,            s.cache_bytes};
}

// Calls use(Table<float>) or use(Table<BFloat16>).
template <class Use>
void with_table(const Tensor& weights, const MaybeTensor& velocity, const MaybeTensor& last_step,
                const MaybeTensor& products, Use use) {
  auto call = [&](auto stored) {
    using Stored = decltype(stored);
    use(Table<Stored>{data_of<Stored>(weights), data_or_null<Stored>(velocity), data_or_null<int32_t>(last_step),
                      data_or_null<double>(products), weights.shape()[1]});
  };
  weights.dtype() == DataType::BFLOAT16 ? call(BFloat16{}) : call(float{});
}

}  // namespace

void start_values(Tensor& table, const MaybeTensor& key, int64_t first_class) {
  with_table(table, {}, {}, {}, [&](const auto& rows) {
    if (key)
      fill_centers(rows.weights, table.shape()[0], rows.width, first_class, *key->data<int64_t>());
    else
      fill_zeros(rows.weights, table.numel() * sizeof *rows.weights);
  });
}

Tensors sample(const Tensor& labels, const Tensor& key, int64_t first_class, int64_t classes, int64_t quota, bool) {
  Tensor target = empty(labels.shape(), DataType::INT64, labels);
  const auto rows = draw_sample(labels.data<int64_t>(), labels.numel(), first_class, classes, quota,
                                *key.data<int64_t>(), target.data<int64_t>());
  Tensor index = empty({int64_t(rows.size())}, DataType::INT64, labels);
  std::copy(rows.begin(), rows.end(), index.data<int64_t>());
  return {index, target};
}

Tensors softmax(const Tensor& features, const Tensor& target, const Tensor& table, const MaybeTensor& index,
                const MaybeTensor& velocity, const MaybeTensor& last_step, const MaybeTensor& products,
                PLSC_SOFTMAX_PARAMETERS) {
  require_one_label_each(features, target);
  const Problem p = problem_of(features, target, table, index, PLSC_SOFTMAX_SETTINGS);
  Tensor statistics = empty({2, p.batch}, DataType::FLOAT32, features);
  Tensor directions = empty({2, p.batch, p.dim}, DataType::FLOAT32, features);
  Tensor cache = empty({p.cache_size() + 1}, DataType::FLOAT32, features);
  ask_for_huge_pages(cache.data(), 4 * cache.numel());
  with_table(table, velocity, last_step, products, [&](const auto& rows) {
    sweep_forward(p, rows, statistics.data<float>(), directions.data<float>(), cache.data<float>());
  });
  return {statistics, directions, cache};
}

Tensors margin_loss(const Tensor& statistics, const Tensor& margins, int64_t own, float m1, float scale) {
  const int64_t ranks = statistics.shape()[0], batch = statistics.shape()[2], given = margins.shape()[1];
  Tensor losses = empty({batch}, DataType::FLOAT32, statistics), slopes = empty({2, batch}, DataType::FLOAT32, statistics);
  for (int64_t b = 0; b < batch; ++b) {
    const float* m = margins.data<float>() + b % given;
    const SampleLoss result = sample_loss(statistics.data<float>() + b, batch, ranks, own, scale, m1, m[0], m[given]);
    losses.data<float>()[b] = result.loss;
    slopes.data<float>()[b] = result.by_negatives;
    slopes.data<float>()[batch + b] = result.by_target;
  }
  return {losses, slopes};
}

Tensors row_gradient(const Tensor& features, const Tensor& target, const Tensor& rows, const Tensor& statistics,
                     const Tensor& by_statistics, const Tensor& cache, PLSC_SOFTMAX_PARAMETERS) {
  Tensor gradient = empty(rows.shape(), DataType::FLOAT32, rows);
  center_gradient(problem_of(features, target, rows, {}, PLSC_SOFTMAX_SETTINGS),
                  Table<float>{data_of<float>(rows), nullptr, nullptr, nullptr, rows.shape()[1]},
                  {statistics.data<float>(), by_statistics.data<float>(), cache.data<float>()}, gradient.data<float>());
  return {gradient};
}

void update(Tensor& table, MaybeTensor& velocity, MaybeTensor& last_step, const MaybeTensor& products,
            const MaybeTensor& steps, const MaybeTensor& stale, const Tensor& index, const Tensor& features,
            const Tensor& target, const Tensor& statistics, const Tensor& by_statistics, const Tensor& cache,
            const Tensor& lr, const MaybeTensor& keep, const Tensor& rounding_key, PLSC_SOFTMAX_PARAMETERS, float mu,
            float l2, bool nesterov) {
  const Problem p = problem_of(features, target, table, index, PLSC_SOFTMAX_SETTINGS);
  const Momentum momentum{*lr.data<float>(), mu, l2, keep ? *keep->data<float>() : 1.0f, nesterov};
  const uint64_t key = *rounding_key.data<int64_t>();
  const int64_t ring = products ? products->shape()[0] : 1, now = steps ? *steps->data<int64_t>() : 0;
  with_table(table, velocity, last_step, products, [&](const auto& rows) {
    if (stale) refresh(rows, stale->data<int64_t>(), stale->numel(), now % ring, {hash(key, 0)});
    update_centers(p, rows, {statistics.data<float>(), by_statistics.data<float>(), cache.data<float>()}, momentum,
                   (now + 1) % ring, {hash(key, 1)});
  });
}

}  // namespace plsc

#include "head_signatures.h"
