// The sample, cut into tiles that fit the cache, and the cosines of a tile with a panel of the batch.
//
// Cosines lie as [centre, kPanel samples], so that every sum of the softmax runs down the vector lanes.
#pragma once

#include <algorithm>

#include "table.h"

namespace plsc {

constexpr int64_t kTileCenters = 96;
// A longer product is cut up, so that its right factor stays in the second-level cache.
constexpr int64_t kDepth = 512;

struct Problem {
  const float* features;  // [batch, dim]
  const int64_t* target;  // [batch]: the label's place in the sample, or -1
  const int64_t* index;   // [classes]: rows of the table, without repeats; null for 0, 1, 2, ...
  int64_t batch, dim, classes, sub_centers;
  float scale;
  float threshold;  // of inter-class filtering; infinity for none
  bool normalize;
  int64_t cache_bytes;  // cosines beyond this are not kept between the sweeps, but computed again

  int64_t row(int64_t place) const { return index ? index[place] : place; }
  int64_t panels() const { return divide_up(batch, kPanel); }
  int64_t tile_classes() const { return std::max<int64_t>(1, kTileCenters / sub_centers); }
  int64_t tile_centers() const { return tile_classes() * sub_centers; }
  int64_t tiles() const { return divide_up(classes, tile_classes()); }
  int64_t tile_cosines() const { return tile_centers() * panels() * kPanel; }
  // The budget is spread over the sample, so that every thread computes as much again.
  int64_t cached_tiles() const { return std::min(tiles(), cache_bytes / 4 / tile_cosines()); }
  int64_t cache_size() const { return cached_tiles() * tile_cosines(); }
  int64_t cache_offset(int64_t tile) const {
    const int64_t before = tile * cached_tiles() / tiles(), after = (tile + 1) * cached_tiles() / tiles();
    return after > before ? before * tile_cosines() : -1;
  }
  // One line more than needed, or rows of 512 floats would all fall into the same few cache sets.
  int64_t stride() const { return divide_up(dim, kPanel) * kPanel + 16; }
};

// The batch as the products want it, padded to whole panels.
struct Batch {
  Buffer by_panel;  // [panel, dim, kPanel]
  std::vector<int32_t> target;

  explicit Batch(const Problem& p) : by_panel(p.panels() * p.dim * kPanel), target(p.panels() * kPanel, -1) {
    float* packed = by_panel.data();
    for (int64_t b = 0; b < p.batch; ++b) {
      target[b] = int32_t(p.target[b]);
      for (int64_t d = 0; d < p.dim; ++d)
        packed[(b / kPanel * p.dim + d) * kPanel + b % kPanel] = p.features[b * p.dim + d];
    }
  }
};

// One thread's current tile: its centres, up to date but not normalised.
template <class Stored>
class Tile {
 public:
  int64_t first = 0, classes = 0, centers = 0;
  Lookahead ahead;

  Tile(const Problem& p, const Table<Stored>& table, bool with_velocity)
      : p_(p), table_(table), with_velocity_(with_velocity), weights_(p.tile_centers() * p.stride()),
        velocity_(with_velocity ? p.tile_centers() * p.stride() : 0), inverse_norms_(p.tile_centers(), 1) {}

  float* weight(int64_t center) { return weights_.data() + center * p_.stride(); }
  float* velocity(int64_t center) { return with_velocity_ ? velocity_.data() + center * p_.stride() : nullptr; }
  float inverse_norm_of(int64_t center) const { return inverse_norms_[center]; }

  // Classes [start, start + count) of the sample.
  void load(int64_t start, int64_t count) {
    first = start, classes = count, centers = count * p_.sub_centers;
    for (int64_t center = 0; center < centers; ++center) {
      float* w = weight(center);
      table_.read(row_of(center), column_of(center), p_.dim, w, velocity(center));
      if (p_.normalize) inverse_norms_[center] = inverse_norm(dot(w, w, p_.dim));
    }
  }

  void load_tile(int64_t tile, bool another_follows) {
    const int64_t size = p_.tile_classes(), start = tile * size;
    load(start, std::min(size, p_.classes - start));
    ahead.restart(table_.width * sizeof(Stored));
    if (!another_follows) return;
    for (int64_t place = start + size; place < std::min(start + 2 * size, p_.classes); ++place)
      table_.look_ahead(p_.row(place), with_velocity_, ahead);
  }

  int64_t row_of(int64_t center) const { return p_.row(first + center / p_.sub_centers); }
  int64_t column_of(int64_t center) const { return center % p_.sub_centers * p_.dim; }

  // out[center, kPanel]
  void cosines(const Batch& batch, int64_t panel, float* out) {
    for (int64_t d = 0; d < p_.dim; d += kDepth)
      multiply_panel({weight(0) + d, p_.stride(), 1}, centers, batch.by_panel.data() + (panel * p_.dim + d) * kPanel,
                     std::min(kDepth, p_.dim - d), out, kPanel, d > 0, ahead);
    for (int64_t center = 0; center < centers; ++center)
      for (int lane = 0; lane < kPanel; lane += kLanes) vector_at(out + center * kPanel + lane) *= inverse_norms_[center];
  }

  // A class's cosine with one vector of samples: that of its nearest sub-centre, the first if they tie.
  struct Nearest {
    Vec cosine;
    Ints sub_center;
  };
  Nearest nearest_of(const float* cosines, int64_t in_tile) const {
    cosines += in_tile * p_.sub_centers * kPanel;
    Nearest best{vector_at(cosines), Ints{}};
    for (int32_t k = 1; k < p_.sub_centers; ++k) {
      const Vec cosine = vector_at(cosines + k * kPanel);
      best.sub_center = cosine > best.cosine ? k - Ints{} : best.sub_center;
      best.cosine = cosine > best.cosine ? cosine : best.cosine;
    }
    return best;
  }

  // Gives a class's factor to its nearest sub-centre, divided by that centre's norm, and 0 to the others.
  void spread(Vec factor, const Nearest& nearest, int64_t in_tile, float* out) const {
    for (int32_t k = 0; k < p_.sub_centers; ++k) {
      const int64_t center = in_tile * p_.sub_centers + k;
      vector_at(out + center * kPanel) = nearest.sub_center == k ? factor * inverse_norms_[center] : Vec{};
    }
  }

 private:
  const Problem& p_;
  const Table<Stored>& table_;
  bool with_velocity_;
  Buffer weights_, velocity_;
  std::vector<float> inverse_norms_;
};

}  // namespace plsc
