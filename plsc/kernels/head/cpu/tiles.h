// The sample, cut into tiles that fit the cache, and the cosines of a tile with a panel of the batch.
//
// Cosines lie as [centre, kPanel samples], so that every sum of the softmax runs down the vector lanes.
#pragma once

#include <unistd.h>

#include <algorithm>

#include "table.h"

namespace plsc {

// A longer product is cut up, so that its right factor stays in the second-level cache.
constexpr int64_t kDepth = 512;

inline int64_t second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) {
    return reported;
  }
#endif
  return 1 << 20;
}

struct Problem {
  const float* features;  // [batch, dim]
  const int64_t* target;  // [batch]: the label's place in the sample, or -1
  const int64_t* index;   // [classes]: rows of the table, without repeats; null for 0, 1, 2, ...
  int64_t batch, dim, classes, sub_centers;
  float scale;
  float threshold;  // of inter-class filtering; infinity for none
  bool normalize;
  int64_t cache_bytes;  // cosines beyond this are not kept between the sweeps, but computed again
  Correction correction;
  bool paired;  // The products are in bfloat16: see pairs.h.

  int64_t depth(int64_t numbers) const { return paired ? divide_up(numbers, 2) : numbers; }
  int64_t row(int64_t place) const { return index ? index[place] : place; }
  int64_t panels() const { return divide_up(batch, kPanel); }
  // Half the cache holds five arrays: a tile, its product, and the next tile's rows with their state.
  // A tile is also the depth of the second product, whose sums cost too much to store below 48.
  int64_t tile_classes() const {
    const int64_t fitting = second_level_cache_bytes() / 2 / (5 * 4 * dim);
    const int64_t centers = std::clamp<int64_t>(fitting, 48, 192) / kBlockRows * kBlockRows;
    return std::max<int64_t>(1, centers / sub_centers);
  }
  int64_t tile_centers() const { return tile_classes() * sub_centers; }
  int64_t tiles() const { return divide_up(classes, tile_classes()); }
  int64_t tile_cosines() const { return tile_centers() * panels() * kPanel; }
  // The budget is spread over the sample, so that all threads recompute equally many cosines.
  int64_t cached_tiles() const { return std::min(tiles(), cache_bytes / 4 / tile_cosines()); }
  int64_t cache_size() const { return cached_tiles() * tile_cosines() + 16; }
  // Where a tile's cosines are kept, from the start of a cache line, or null.
  float* kept(float* cache, int64_t tile) const {
    const int64_t before = tile * cached_tiles() / tiles();
    const int64_t after = (tile + 1) * cached_tiles() / tiles();
    return after > before ? cache + floats_to_cache_line(cache) + before * tile_cosines() : nullptr;
  }
  // A row gets one spare cache line. Otherwise, rows of 512 floats would all fall into a few cache sets.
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
      for (int64_t d = 0; d < p.dim; ++d) {
        packed[(b / kPanel * p.dim + d) * kPanel + b % kPanel] = p.features[b * p.dim + d];
      }
    }
    if (p.paired) {
      for (int64_t panel = 0; panel < p.panels(); ++panel, packed += p.dim * kPanel) {
        pair_rows(packed, p.dim, kPanel, kPanel, packed);
      }
    }
  }
};

// One thread's current tile: its centres, up to date but not normalised.
template <class Stored>
class Tile {
 public:
  int64_t first = 0;
  int64_t classes = 0;
  int64_t centers = 0;
  Lookahead ahead;

  Tile(const Problem& p, const Table<Stored>& table)
      : p_(p),
        length_(p.tile_classes()),
        table_(table.weights_alone()),
        weights_(p.tile_centers() * p.stride()),
        pairs_(p.paired ? p.tile_centers() * p.stride() : 0),
        inverse_norms_(p.tile_centers(), 1) {}

  float* weight(int64_t center) { return weights_.data() + center * p_.stride(); }
  const float* inverse_norms() const { return inverse_norms_.data(); }

  // Moves to the classes [start, start + count) of the sample.
  void move_to(int64_t start, int64_t count) {
    first = start;
    classes = count;
    centers = count * p_.sub_centers;
  }
  void move_to(int64_t tile) { move_to(tile * length_, std::min(length_, p_.classes - tile * length_)); }

  void load() {
    for (int64_t center = 0; center < centers; ++center) {
      float* w = weight(center);
      Sum squares;
      table_.read(row_of(center), column_of(center), p_.dim,
                  [&](int64_t i, auto now) __attribute__((always_inline)) {
                    put(w + i, now.w);
                    squares.add(now.w * now.w);
                  });
      if (p_.normalize) {
        inverse_norms_[center] = inverse_norm(squares.value());
      }
    }
    if (p_.paired) {
      pair_columns(weight(0), centers, p_.dim, p_.stride(), pairs_.data());
    }
  }

  // The centres as the left factor [dim, center]. Call this once after `load`. After that, `weight` is no
  // longer valid.
  Strided transposed() {
    if (p_.paired) {
      pair_rows(weight(0), centers, p_.dim, p_.stride(), weight(0));
    }
    return {weight(0), 1, p_.stride(), p_.paired};
  }

  // Makes the matrix products prefetch a tile's rows of `table`.
  void look_ahead(const Table<Stored>& table, int64_t tile) {
    for (int64_t place = tile * length_; place < std::min((tile + 1) * length_, p_.classes); ++place) {
      table.look_ahead(p_.row(place), ahead);
    }
  }

  int64_t place_of(int32_t center) const { return first + center / int32_t(p_.sub_centers); }
  int64_t row_of(int32_t center) const { return p_.row(place_of(center)); }
  int64_t column_of(int32_t center) const { return center % int32_t(p_.sub_centers) * p_.dim; }

  // Writes the cosines with one panel of the batch to `out`, which is [center, kPanel].
  void cosines(const Batch& batch, int64_t panel, float* out) {
    const float* left = p_.paired ? pairs_.data() : weight(0);
    const float* right = batch.by_panel.data() + panel * p_.dim * kPanel;
    for (int64_t d = 0, depth = p_.depth(p_.dim); d < depth; d += kDepth) {
      multiply_panel({left + d, p_.stride(), 1, p_.paired}, centers, right + d * kPanel,
                     std::min(kDepth, depth - d), out, kPanel, d > 0, ahead);
    }
    for (const float *inverse = inverse_norms(), *end = inverse + centers; inverse < end;
         ++inverse, out += kPanel) {
      const float factor = *inverse;
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        vector_at(out + lane) *= factor;
      }
    }
  }

 private:
  const Problem& p_;
  const int64_t length_;
  Table<Stored> table_;
  Buffer weights_, pairs_;
  std::vector<float> inverse_norms_;
};

// A class's cosine with one vector of samples: that of its nearest sub-centre, the first if they tie.
struct Nearest {
  Vec cosine;
  Ints sub_center{};

  [[gnu::always_inline]] Nearest(const float* cosines, int32_t sub_centers) : cosine(vector_at(cosines)) {
    for (int32_t k = 1; k < sub_centers; ++k) {
      const Vec other = vector_at(cosines + k * kPanel);
      sub_center = other > cosine ? k - Ints{} : sub_center;
      cosine = other > cosine ? other : cosine;
    }
  }

  Vec only_at(int32_t k, Vec value) const { return sub_center == k ? value : Vec{}; }
};

// Calls work(sub_centers), which is compiled separately for the usual case of one sub-centre.
template <class Work>
void with_sub_centers(const Problem& p, Work work) {
  if (p.sub_centers == 1) {
    work(std::integral_constant<int32_t, 1>{});
  } else {
    work(int32_t(p.sub_centers));
  }
}

}  // namespace plsc
