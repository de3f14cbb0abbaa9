// The second sweep: the centres' gradient, by one matrix product, written out or applied in place.
#pragma once

#include "tiles.h"

namespace plsc {

// What the first sweep left, and the loss's gradient by its statistics.
struct Upstream {
  const float* statistics;  // [3, batch]
  const float* gradient;    // [2, batch]
  float* cache;
};

// The same numbers for each sample, padded to whole panels. The padding has gradients of zero.
struct PaddedUpstream {
  Buffer lse, by_negatives, by_target;
  Buffer features;  // [dim / kPanel, padded batch, kPanel]

  PaddedUpstream(const Problem& p, const Upstream& up, int64_t padded)
      : lse(padded, -kNoLogit),
        by_negatives(padded),
        by_target(padded),
        features(divide_up(p.dim, kPanel) * padded * kPanel) {
    float* packed = features.data();
    for (int64_t b = 0; b < p.batch; ++b) {
      lse.data()[b] = up.statistics[b];
      by_negatives.data()[b] = up.gradient[b] * p.scale;
      by_target.data()[b] = up.gradient[p.batch + b];
      for (int64_t d = 0; d < p.dim; ++d) {
        packed[(d / kPanel * padded + b) * kPanel + d % kPanel] = p.features[b * p.dim + d];
      }
    }
    if (p.paired) {
      for (int64_t d = 0; d < p.dim; d += kPanel) {
        pair_rows(packed + d * padded, padded, kPanel, kPanel, packed + d * padded);
      }
    }
  }
};

// The product takes this many samples at a time, so that storing its sums costs little. The number must be a
// multiple of kPanel.
constexpr int64_t kSamples = 64;
constexpr int64_t kFactorStride = kSamples + 16;

// The loss's gradient by the tile's cosines with the kLanes samples from `sample`, as [centre,
// kFactorStride].
template <class Stored, class Count>
void cosine_gradient(const Problem p, Count sub_centers, const Batch& batch, const PaddedUpstream& up,
                     const Tile<Stored>& tile, int64_t sample, const float* cosines, float* out) {
  const Ints target = vector_at(batch.target.data() + sample) - int32_t(tile.first);
  const Vec lse = vector_at(up.lse.data() + sample);
  const Vec by_target = vector_at(up.by_target.data() + sample);
  const Vec by_negatives = vector_at(up.by_negatives.data() + sample);
  const int32_t classes = tile.classes;
  const int32_t first = tile.first;
  const int32_t stride = sub_centers * kPanel;
  for (int32_t c = 0; c < classes; ++c) {
    const Nearest nearest(cosines + c * stride, sub_centers);
    const Vec negative =
        by_negatives * exponential(nearest.cosine * p.scale - lse + p.correction.at(first + c));
    const Vec kept = is_filtered(nearest.cosine, p.threshold) ? Vec{} : negative;
    for (int32_t k = 0; k < sub_centers; ++k) {
      store(out + (c * sub_centers + k) * kFactorStride, nearest.only_at(k, target == c ? by_target : kept));
    }
  }
}

// For every centre of the sample calls use(place, column, center, gradient), where `center` is open and
// gradient(i, weights) gives a vector's worth. A row is read once, while its tile's product runs.
template <class Stored, class Use>
void sweep_backward(const Problem& p, const Table<Stored>& table, const Upstream& upstream,
                    RoundingNoise noise, Use use) {
  const int64_t padded = p.panels() * kPanel;
  const int64_t panel_size = p.tile_centers() * kPanel;
  const Batch batch(p);
  const PaddedUpstream up(p, upstream, padded);
  in_parts(p.tiles(), parts_for(p.tiles()), [&](int, int64_t first, int64_t end) {
    Tile<Stored> tile(p, table);
    OpenCenter<Stored> open(table, p.dim, noise);
    Buffer scratch(panel_size);
    Buffer factors(p.tile_centers() * kFactorStride);
    Buffer pulls(p.tile_centers() * p.stride());
    for (int64_t t = first; t < end; ++t) {
      const float* kept = p.kept(upstream.cache, t);
      const float* next = t + 1 < end ? p.kept(upstream.cache, t + 1) : nullptr;
      tile.move_to(t);
      tile.ahead.restart();
      if (kept) {
        tile.look_ahead(table, t);
      } else {
        tile.load();
      }
      if (next) {
        tile.ahead.add(next, 4 * p.tile_cosines());
      } else if (t + 1 < end) {
        tile.look_ahead(table, t + 1);
      }
      tile.ahead.pace((kept ? 1 : 2) * p.tile_cosines() * p.depth(p.dim));
      for (int64_t start = 0; start < p.batch; start += kSamples) {
        const int64_t samples = std::min(kSamples, p.batch - start);
        for (int64_t sample = start; sample < start + samples; sample += kPanel) {
          if (!kept) {
            tile.cosines(batch, sample / kPanel, scratch.data());
          }
          const float* cosines = kept ? kept + sample / kPanel * panel_size : scratch.data();
          for (int lane = 0; lane < kPanel; lane += kLanes) {
            with_sub_centers(p, [&](auto count) {
              cosine_gradient(p, count, batch, up, tile, sample + lane, cosines + lane,
                              factors.data() + sample - start + lane);
            });
          }
        }
        if (p.paired) {
          pair_columns(factors.data(), tile.centers, samples, kFactorStride, factors.data());
        }
        for (int64_t d = 0; d < p.dim; d += kPanel) {
          multiply_panel({factors.data(), kFactorStride, 1, p.paired}, tile.centers,
                         up.features.data() + d * padded + p.depth(start) * kPanel, p.depth(samples),
                         pulls.data() + d, p.stride(), start > 0, tile.ahead);
        }
      }
      for (int64_t center = 0; center < tile.centers; ++center) {
        const float* pull = pulls.data() + center * p.stride();
        Sum squares, products;
        open.open(tile.row_of(center), tile.column_of(center),
                  [&](int64_t i, auto w) __attribute__((always_inline)) {
                    squares.add(w * w);
                    products.add(w * get(pull + i, w));
                  });
        const float inverse = p.normalize ? inverse_norm(squares.value()) : 1;
        const float along = p.normalize ? products.value() * inverse * inverse * inverse : 0;
        use(tile.place_of(center), tile.column_of(center), open,
            [=](int64_t i, auto w) { return through_normalisation(get(pull + i, w) * inverse, w, along); });
      }
    }
  });
}

// Writes the gradient to `out`, which is [classes, sub_centers * dim].
template <class Stored>
void center_gradient(const Problem& p, const Table<Stored>& table, const Upstream& upstream, float* out) {
  sweep_backward(p, table.weights_alone(), upstream, {},
                 [&](int64_t place, int64_t column, auto& center, auto gradient) {
                   float* to = out + place * table.width + column;
                   by_vectors(p.dim, [&](int64_t i, auto like) {
                     put(to + i, gradient(i, get(center.weights() + i, like)));
                   });
                 });
}

// Takes one step on the sampled rows, which are then marked with `slot` if the table is lazy.
template <class Stored>
void update_centers(const Problem& p, const Table<Stored>& table, const Upstream& upstream, const Rule& rule,
                    int32_t slot, RoundingNoise noise) {
  sweep_backward(p, table, upstream, noise, [&](int64_t place, int64_t column, auto& center, auto gradient) {
    rule.with([&](auto optimizer) {
      center.close([=](int64_t i, auto& now) { optimizer.step(gradient(i, now.w), now); });
    });
    if (table.last_step && column + p.dim == table.width) {
      table.last_step[p.row(place)] = slot;
    }
  });
}

}  // namespace plsc
