// The CPU kernels of the head's operators. head/operators.h says what each takes and gives.
#include "head/operators.h"

#include "backward.h"
#include "cache.h"
#include "forward.h"
#include "sampler.h"

namespace plsc {
namespace {

template <class Arguments>
Problem problem_of(const Arguments& a) {
  return {.features = data_of<float>(a.features),
          .target = data_of<int64_t>(a.target),
          .index = data_or_null<int64_t>(a.index),
          .batch = a.features.shape()[0],
          .dim = a.features.shape()[1],
          .classes = a.index ? a.index->numel() : a.table.shape()[0],
          .sub_centers = a.sub_centers,
          .scale = a.scale,
          .threshold = a.threshold > 0 ? a.threshold : INFINITY,
          .normalize = a.normalize,
          .cache_bytes = a.cache_bytes,
          .correction = Correction::of(data_or_null<float>(a.correction)),
          .paired = a.half_products};
}

template <class Arguments>
Upstream upstream_of(const Arguments& a) {
  return {data_of<float>(a.statistics), data_of<float>(a.by_statistics), data_of<float>(a.cache)};
}

template <class Use>
void with_stored_type(Input table, Use use) {
  if (table.dtype() == DataType::BFLOAT16) {
    use(BFloat16{});
  } else {
    use(float{});
  }
}

// Calls use(Table<float>) or use(Table<BFloat16>).
template <class Arguments, class Use>
void with_table(const Arguments& a, Use use) {
  with_stored_type(a.table, [&](auto stored) {
    using Stored = decltype(stored);
    use(Table<Stored>{data_of<Stored>(a.table), data_or_null<Stored>(a.first), data_or_null<Stored>(a.second),
                      data_or_null<int32_t>(a.last_step), data_or_null<double>(a.products),
                      a.table.shape()[1], a.products ? a.products->shape()[1] : 0});
  });
}

// Refreshes the stale rows, and calls step(table, rule, slot, noise) for the rows `index`.
template <class Arguments, class Step>
void take_step(const Arguments& a, Input index, Step step) {
  require(!a.skip, "a CPU skips a step by a branch of its program");
  const Rule rule = rule_of(a, [](const auto& input) { return data_or_null<float>(input); });
  const uint64_t key = *StepKey{uint64_t(a.stream), data_of<int64_t>(a.step)};
  const int64_t ring = a.products ? a.products->shape()[0] : 1;
  const int64_t now = a.steps ? *data_of<int64_t>(*a.steps) : 0;
  with_table(a, [&](const auto& rows) {
    if (a.stale) {
      rewrite(rows, data_of<int64_t>(*a.stale), a.stale->numel(), now % ring, {hash(key, 0)},
              [](auto&&...) {});
    }
    step(rows, rule, (now + 1) % ring, RoundingNoise{hash(key, 1)});
    if (!a.every_row) {
      return;
    }
    const std::vector<int64_t> idle = other_rows(data_of<int64_t>(index), index.numel(), a.table.shape()[0]);
    rule.with([&](auto optimizer) {
      rewrite(rows, idle.data(), idle.size(), 0, {hash(key, 1)},
              [=](int64_t, int64_t, auto& now) { optimizer.step(decltype(now.w){}, now); });
    });
  });
}

}  // namespace

void start_values(const StartValues& a) {
  with_stored_type(a.table, [&](auto stored) {
    auto* numbers = data_of<decltype(stored)>(a.table);
    if (a.key) {
      fill_centers(numbers, a.table.shape()[0], a.table.shape()[1], a.first_class, *data_of<int64_t>(*a.key));
    } else {
      fill_zeros(numbers, a.table.numel() * sizeof stored);
    }
  });
}

Tensors sample(const Sampling& a) {
  Tensor target = empty(a.labels.shape(), DataType::INT64, a.labels);
  const auto rows =
      draw_sample(data_of<int64_t>(a.labels), a.labels.numel(), a.first_class, a.classes, a.quota,
                  *StepKey{uint64_t(a.stream), data_of<int64_t>(a.step)}, data_of<int64_t>(target));
  Tensor index = empty({int64_t(rows.size())}, DataType::INT64, a.labels);
  std::copy(rows.begin(), rows.end(), data_of<int64_t>(index));
  return {index, target};
}

Tensors softmax(const Softmax& a) {
  require_one_label_each(a);
  const Problem p = problem_of(a);
  Tensor statistics = empty({3, p.batch}, DataType::FLOAT32, a.features);
  Tensor directions = empty({2, p.batch, p.dim}, DataType::FLOAT32, a.features);
  Tensor cache = cosine_cache(p.cache_size(), p.cache_bytes, a.features);
  with_table(a, [&](const auto& rows) {
    sweep_forward(p, rows, data_of<float>(statistics), data_of<float>(directions), data_of<float>(cache));
  });
  return {statistics, directions, cache};
}

Tensors by_rows(const ByRows& a) {
  const Problem p = problem_of(a);
  Tensor gradient = empty({p.classes, a.table.shape()[1]}, DataType::FLOAT32, a.table);
  with_table(a,
             [&](const auto& rows) { center_gradient(p, rows, upstream_of(a), data_of<float>(gradient)); });
  return {gradient};
}

void update(const Updating& a) {
  take_step(a, *a.index, [&](const auto& rows, const Rule& rule, int32_t slot, RoundingNoise noise) {
    update_centers(problem_of(a), rows, upstream_of(a), rule, slot, noise);
  });
}

void apply(const Applying& a) {
  const float* gradient = data_of<float>(a.gradient);
  take_step(a, a.index, [&](const auto& rows, const Rule& rule, int32_t slot, RoundingNoise noise) {
    rule.with([&](auto optimizer) {
      rewrite(rows, data_of<int64_t>(a.index), a.index.numel(), slot, noise,
              [=](int64_t place, int64_t i, auto& now) {
                optimizer.step(get(gradient + place * rows.width + i, now.w), now);
              });
    });
  });
}

}  // namespace plsc
