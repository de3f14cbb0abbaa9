// The second sweep: the centres' gradient, by one matrix product, written out or applied in place.
#pragma once

#include "tiles.h"

namespace plsc {

// What the first sweep left, and the loss's gradient by its statistics.
struct Upstream {
  const float* statistics;  // [2, batch]
  const float* gradient;    // [2, batch]
  const float* cache;
};

// Per sample and padded to whole panels, with zero gradients in the padding.
struct PaddedUpstream {
  Buffer lse, by_negatives, by_target;
  Buffer features;  // [dim / kPanel, padded batch, kPanel]

  PaddedUpstream(const Problem& p, const Upstream& up, int64_t padded)
      : lse(padded, -kNoLogit), by_negatives(padded), by_target(padded),
        features(divide_up(p.dim, kPanel) * padded * kPanel) {
    float* packed = features.data();
    for (int64_t b = 0; b < p.batch; ++b) {
      lse.data()[b] = up.statistics[b];
      by_negatives.data()[b] = up.gradient[b] * p.scale;
      by_target.data()[b] = up.gradient[p.batch + b];
      for (int64_t d = 0; d < p.dim; ++d)
        packed[(d / kPanel * padded + b) * kPanel + d % kPanel] = p.features[b * p.dim + d];
    }
  }
};

// The loss's gradient by the tile's cosines with the kLanes samples from `sample`, over the centres' norms.
template <class Stored>
void cosine_gradient(const Problem& p, const Batch& batch, const PaddedUpstream& up, const Tile<Stored>& tile,
                     int64_t sample, const float* cosines, float* out) {
  const Ints target = vector_at(batch.target.data() + sample) - int32_t(tile.first);
  const Vec lse = vector_at(up.lse.data() + sample), by_target = vector_at(up.by_target.data() + sample);
  const Vec by_negatives = vector_at(up.by_negatives.data() + sample);
  for (int32_t c = 0; c < tile.classes; ++c) {
    const auto nearest = tile.nearest_of(cosines, c);
    const Vec negative = by_negatives * exponential(nearest.cosine * p.scale - lse);
    const Vec kept = is_filtered(nearest.cosine, p.threshold) ? Vec{} : negative;
    tile.spread(target == c ? by_target : kept, nearest, c, out);
  }
}

// Calls use(tile, center, gradient) for every centre of the sample, a tile at a time.
template <class Stored, class Use>
void sweep_backward(const Problem& p, const Table<Stored>& table, const Upstream& upstream, bool with_velocity,
                    Use use) {
  const int64_t padded = p.panels() * kPanel, panel_size = p.tile_centers() * kPanel;
  const Batch batch(p);
  const PaddedUpstream up(p, upstream, padded);
  in_parts(p.tiles(), parts_for(p.tiles()), [&](int, int64_t first, int64_t end) {
    Tile<Stored> tile(p, table, with_velocity);
    Buffer scratch(panel_size), factors(panel_size), pulls(p.tile_centers() * p.stride());
    for (int64_t t = first; t < end; ++t) {
      tile.load_tile(t, t + 1 < end);
      const int64_t kept = p.cache_offset(t);
      for (int64_t panel = 0; panel < p.panels(); ++panel) {
        if (kept < 0) tile.cosines(batch, panel, scratch.data());
        const float* cosines = kept < 0 ? scratch.data() : upstream.cache + kept + panel * panel_size;
        for (int lane = 0; lane < kPanel; lane += kLanes)
          cosine_gradient(p, batch, up, tile, panel * kPanel + lane, cosines + lane, factors.data() + lane);
        for (int64_t d = 0; d < p.dim; d += kPanel)
          multiply_panel({factors.data(), kPanel, 1}, tile.centers, up.features.data() + d * padded + panel * kPanel * kPanel,
                         std::min<int64_t>(kPanel, p.batch - panel * kPanel), pulls.data() + d, p.stride(), panel > 0, tile.ahead);
      }
      for (int64_t center = 0; center < tile.centers; ++center) {
        float* __restrict pull = pulls.data() + center * p.stride();
        const float* __restrict w = tile.weight(center);
        if (p.normalize) {
          const float inverse = tile.inverse_norm_of(center), along = dot(pull, w, p.dim) * inverse * inverse;
          for (int64_t d = 0; d < p.dim; ++d) pull[d] = through_normalisation(pull[d], w[d], along);
        }
        use(tile, center, pull);
      }
    }
  });
}

// out [classes, sub_centers * dim]
template <class Stored>
void center_gradient(const Problem& p, const Table<Stored>& table, const Upstream& upstream, float* out) {
  sweep_backward(p, table, upstream, false, [&](Tile<Stored>& tile, int64_t center, const float* gradient) {
    std::copy_n(gradient, p.dim, out + (tile.first * p.sub_centers + center) * p.dim);
  });
}

// One momentum step on the sampled rows, which are then marked with `slot` if the table is lazy.
template <class Stored>
void update_centers(const Problem& p, const Table<Stored>& table, const Upstream& upstream, Momentum momentum,
                    int32_t slot, RoundingNoise noise) {
  const RowWriter<Stored> writer(table, noise);
  sweep_backward(p, table, upstream, true, [&](Tile<Stored>& tile, int64_t center, const float* gradient) {
    const Momentum rule = momentum;
    float* __restrict w = tile.weight(center);
    float* __restrict v = tile.velocity(center);
#pragma omp simd
    for (int64_t d = 0; d < p.dim; ++d) rule.step(gradient[d], w[d], v[d]);
    const int64_t row = tile.row_of(center);
    writer.write(row, tile.column_of(center), p.dim, w, v);
    if (table.last_step) table.last_step[row] = slot;
  });
}

}  // namespace plsc
