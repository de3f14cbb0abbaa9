// Runs the head's kernels on buffers of exactly the right size, for AddressSanitizer, and writes inputs and
// results for test_head_kernels.py: head_driver FILE BATCH DIM CLASSES QUOTA SUB_CENTERS CACHE_BYTES PAIRED
#include <cstdio>
#include <cstdlib>

#include "cpu/head/backward.h"
#include "cpu/head/forward.h"
#include "cpu/head/sampler.h"

using namespace plsc;

int main(int, char** arguments) {
  int64_t batch, dim, classes, quota, sub_centers, cache_bytes, paired, next = 2;
  for (int64_t* size : {&batch, &dim, &classes, &quota, &sub_centers, &cache_bytes, &paired}) *size = atol(arguments[next++]);
  FILE* file = fopen(arguments[1], "wb");
  auto save = [&](const auto& values) {
    for (double value : values) fwrite(&value, 8, 1, file);
  };

  const int64_t width = sub_centers * dim;
  std::vector<float> weights(classes * width), velocity(classes * width), features(batch * dim);
  fill_centers(weights.data(), classes, width, 0, 1);
  fill_centers(features.data(), batch, dim, 0, 2);
  for (int64_t b = 0; b < batch; ++b) {
    const float factor = inverse_norm(dot(&features[b * dim], &features[b * dim], dim));
    for (int64_t d = 0; d < dim; ++d) features[b * dim + d] *= factor;
  }
  std::vector<int64_t> labels(batch), target(batch);
  for (int64_t b = 0; b < batch; ++b) labels[b] = hash(3, b) % classes;
  const auto index = draw_sample(labels.data(), batch, 0, classes, quota, 4, target.data());
  save(features), save(labels), save(weights);

  std::vector<int32_t> last_step(classes);
  const std::vector<double> products{1, 0, 0, 1};
  const Table<float> table{weights.data(), velocity.data(), nullptr, last_step.data(), products.data(), width, 4};
  const Problem p{features.data(), target.data(), index.data(), batch, dim, int64_t(index.size()),
                  sub_centers,     16,            INFINITY,     true,  cache_bytes, {}, bool(paired)};
  std::vector<float> statistics(3 * batch), directions(2 * batch * dim), cache(p.cache_size()), slopes(2 * batch);
  std::vector<float> losses(batch), by_features(batch * dim), by_rows(index.size() * width);
  sweep_forward(p, table, statistics.data(), directions.data(), cache.data());
  for (int64_t b = 0; b < batch; ++b) {
    const double odds = exp(statistics[b] - 16 * (statistics[batch + b] - 0.3));  // CosFace
    losses[b] = log1p(odds), slopes[b] = odds / (1 + odds) / batch, slopes[batch + b] = -16 * slopes[b];
    for (int64_t d = b * dim; d < (b + 1) * dim; ++d)
      by_features[d] = slopes[b] * directions[d] + slopes[batch + b] * directions[batch * dim + d];
  }
  const Upstream upstream{statistics.data(), slopes.data(), cache.data()};
  center_gradient(p, table, upstream, by_rows.data());
  rewrite(table, index.data(), index.size(), 0, {5}, [](auto&&...) {});
  const float one = 1, half = 0.5;
  update_centers(p, table, upstream, {.kind = Rule::kMomentum, .beta1 = 0.9f, .lr = &one}, 0, {6});
  save(losses), save(by_features), save(velocity), save(index), save(by_rows);

  std::vector<BFloat16> narrow(classes * width);
  fill_centers(narrow.data(), classes, width, 0, 1);
  const Table<BFloat16> bare{narrow.data(), nullptr, nullptr, nullptr, nullptr, width, 0};
  sweep_forward(p, bare, statistics.data(), directions.data(), cache.data());
  update_centers(p, bare, upstream, {.kind = Rule::kMomentum, .lr = &one}, 0, {6});

  // One step of AdamW on rows that have missed some, with a polynomial of nine terms.
  std::vector<float> second(velocity);
  for (float& each : second) each *= each;
  const std::vector<double> slot{0.9, 0.5, 0.8, 1e3, 1, 0.5, 0.2, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1};
  const Table<float> adam{weights.data(), velocity.data(), second.data(), last_step.data(), slot.data(), width, 13};
  save(weights), save(slot);
  rewrite(adam, index.data(), index.size(), 0, {7}, [&](int64_t place, int64_t i, auto& now) {
    AdamW(0.01f, one, 0, 0.9f, 0.999f, 1e-3f, 0.1f, half, half).step(get(&by_rows[place * width + i], now.w), now);
  });
  save(weights);
  return fclose(file);
}
