// The first sweep: each sample's log-sum-exp over the negatives, its target's cosine, and their gradients
// by the feature. Two matrix products, and no temporary the size of the sample.
#pragma once

#include "tiles.h"

namespace plsc {

// One thread's sums, relative to the largest logit that it has met, so that no scale overflows.
struct RunningSoftmax {
  Buffer top, total;
  Buffer pull;  // [panel, dim, kPanel]: the unit centres, weighted by their exponentials

  explicit RunningSoftmax(const Problem& p)
      : top(p.panels() * kPanel, kNoLogit), total(p.panels() * kPanel), pull(p.panels() * p.dim * kPanel) {}
};

// Adds a tile to the sums of the kLanes samples from `sample`, and leaves their weights in `weights`.
template <class Stored, class Count>
void add_exponentials(const Problem p, Count sub_centers, const Batch& batch, const Tile<Stored>& tile,
                      int64_t sample, const float* cosines, RunningSoftmax& sums, float* weights) {
  const Ints target = vector_at(batch.target.data() + sample) - int32_t(tile.first);
  const Vec old_top = vector_at(sums.top.data() + sample);
  const int32_t classes = tile.classes;
  const int32_t first = tile.first;
  const int32_t stride = sub_centers * kPanel;
  const float* inverse_norms = tile.inverse_norms();
  Vec top = old_top;
  for (int32_t c = 0; c < classes; ++c) {
    const Vec logit = negative_logit(Nearest(cosines + c * stride, sub_centers).cosine, p.scale, p.threshold);
    top = (logit > top) & (target != c) ? logit : top;
  }
  if (memcmp(&top, &old_top, sizeof top)) {
    const Vec shrink = exponential(old_top - top);
    float* pull = sums.pull.data() + sample / kPanel * p.dim * kPanel + sample % kPanel;
    for (int64_t d = 0; d < p.dim; ++d) {
      vector_at(pull + d * kPanel) *= shrink;
    }
    vector_at(sums.total.data() + sample) *= shrink;
    vector_at(sums.top.data() + sample) = top;
  }
  Vec total{};
  for (int32_t c = 0; c < classes; ++c) {
    const Nearest nearest(cosines + c * stride, sub_centers);
    const Vec logit = negative_logit(nearest.cosine, p.scale, p.threshold);
    // The whole shift is subtracted, so that `top` stays the largest logit without the correction.
    const float offset = p.correction.at(first + c) - p.correction.shift;
    const Vec weight = exponential(target == c ? splat(kNoLogit) : logit - top + offset);
    total += weight;
    const Vec kept = is_filtered(nearest.cosine, p.threshold) ? Vec{} : weight;
    for (int32_t k = 0; k < sub_centers; ++k) {
      store(weights + c * stride + k * kPanel, nearest.only_at(k, kept * inverse_norms[c * sub_centers + k]));
    }
  }
  vector_at(sums.total.data() + sample) += total;
}

inline void merge_negatives(const Problem& p, const std::vector<RunningSoftmax>& parts, int64_t b, float& lse,
                            float& top, float* gradient) {
  top = kNoLogit;
  for (const auto& part : parts) {
    top = std::max(top, part.top.data()[b]);
  }
  double total = 0;
  for (const auto& part : parts) {
    total += part.total.data()[b] * std::exp(double(part.top.data()[b]) - top);
  }
  std::fill_n(gradient, p.dim, 0.0f);
  lse = total == 0 ? kNoLogit : float(top + std::log(total) + p.correction.shift);
  if (total == 0) {
    return;  // the target is the whole sample
  }
  for (const auto& part : parts) {
    const float share = float(p.scale * std::exp(double(part.top.data()[b]) - top) / total);
    const float* pull = part.pull.data() + b / kPanel * p.dim * kPanel + b % kPanel;
    for (int64_t d = 0; d < p.dim; ++d) {
      gradient[d] += share * pull[d * kPanel];
    }
  }
}

template <class Stored>
void measure_target(const Problem& p, Tile<Stored>& tile, int64_t b, float& cosine, float* gradient) {
  cosine = 0;
  std::fill_n(gradient, p.dim, 0.0f);
  if (p.target[b] < 0) {
    return;
  }
  tile.move_to(p.target[b], 1);
  tile.load();
  for (int64_t k = 0; k < p.sub_centers; ++k) {
    const float candidate = dot(tile.weight(k), p.features + b * p.dim, p.dim) * tile.inverse_norms()[k];
    if (k > 0 && !(candidate > cosine)) {
      continue;
    }
    cosine = candidate;
    for (int64_t d = 0; d < p.dim; ++d) {
      gradient[d] = tile.weight(k)[d] * tile.inverse_norms()[k];
    }
  }
}

// The results:
// - statistics [3, batch] has the negatives' log-sum-exp, the target's cosine (0 if another shard has the
//   target), and the largest negative logit.
// - directions [2, batch, dim] has the gradients of the first two statistics by the feature.
// - cache [p.cache_size()] is for the second sweep.
template <class Stored>
void sweep_forward(const Problem& p, const Table<Stored>& table, float* statistics, float* directions,
                   float* cache) {
  const Batch batch(p);
  std::vector<RunningSoftmax> parts;
  for (int part = 0; part < parts_for(p.tiles()); ++part) {
    parts.emplace_back(p);
  }
  in_parts(p.tiles(), parts.size(), [&](int part, int64_t first, int64_t end) {
    Tile<Stored> tile(p, table);
    const int64_t panel_size = p.tile_centers() * kPanel;
    Buffer scratch(panel_size);
    Buffer weights(panel_size);
    for (int64_t t = first; t < end; ++t) {
      tile.move_to(t);
      tile.load();
      tile.ahead.restart();
      if (t + 1 < end) {
        tile.look_ahead(table.weights_alone(), t + 1);
      }
      tile.ahead.pace(2 * p.tile_cosines() * p.depth(p.dim));
      const Strided centers = tile.transposed();
      float* kept = p.kept(cache, t);
      for (int64_t panel = 0; panel < p.panels(); ++panel) {
        float* cosines = scratch.data();
        tile.cosines(batch, panel, cosines);
        for (int64_t i = 0, count = kept ? tile.centers * kPanel : 0; i < count; i += kLanes) {
          stream(kept + panel * panel_size + i, load(cosines + i));
        }
        for (int lane = 0; lane < kPanel; lane += kLanes) {
          with_sub_centers(p, [&](auto count) {
            add_exponentials(p, count, batch, tile, panel * kPanel + lane, cosines + lane, parts[part],
                             weights.data() + lane);
          });
        }
        if (p.paired) {
          pair_rows(weights.data(), tile.centers, kPanel, kPanel, weights.data());
        }
        multiply_panel(centers, p.dim, weights.data(), p.depth(tile.centers),
                       parts[part].pull.data() + panel * p.dim * kPanel, kPanel, true, tile.ahead);
      }
    }
  });
  in_parts(p.batch, parts_for(p.batch), [&](int, int64_t first, int64_t end) {
    Tile<Stored> tile(p, table);
    for (int64_t b = first; b < end; ++b) {
      merge_negatives(p, parts, b, statistics[b], statistics[2 * p.batch + b], directions + b * p.dim);
      measure_target(p, tile, b, statistics[p.batch + b], directions + (p.batch + b) * p.dim);
    }
  });
}

}  // namespace plsc
