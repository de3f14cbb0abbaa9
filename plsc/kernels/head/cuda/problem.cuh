// The sample, cut into chunks of logits, and what the first sweep keeps for the second.
#pragma once

#include <algorithm>
#include <type_traits>

#include "table.cuh"

namespace plsc::gpu {

// On an H100, chunks of 2^23 and 2^24 logits are slower.
constexpr int64_t kChunkLogits = 1 << 25;
// A chunk's weighted sum of unit centres is at most its length, which must stay below float16's largest
// number.
constexpr int64_t kMostChunkClasses = 1 << 15;
// The work on [batch, dim] arrays is launched once for this many chunks.
constexpr int64_t kChunksAtOnce = 16;
// Tensor cores, and this code's 16-byte accesses, want lengths that are multiples of 8.
constexpr int kLogitPack = 8;

// A chunk's centres lie sub-centre by sub-centre: [sub_centers, padded, dim], with zeros in the padding.
struct Chunk {
  int64_t first;  // its place in the sample
  int classes, padded;
};

struct Problem {
  const float* features;  // [batch, dim]; unit vectors if `normalize`
  const int64_t* target;  // [batch]: the label's place in the sample, or -1
  const int64_t* index;   // [classes]: rows of the table, without repeats; null for 0, 1, 2, ...
  int64_t batch, classes;
  int dim, sub_centers;
  float scale;
  float threshold;  // of inter-class filtering; infinity for none
  bool normalize;
  bool half_products;
  int64_t cache_bytes;  // exponentials beyond this are not kept between the sweeps, but computed again
  int64_t chunk_logits;
  const float* correction;  // Correction's two numbers, or null

  __device__ int64_t row(int64_t place) const { return index ? index[place] : place; }

  // float16 has three more bits than bfloat16, and with unit vectors nothing can leave its range.
  Precision precision() const {
    if (!half_products) {
      return Precision::kFloat32;
    }
    return normalize ? Precision::kFloat16 : Precision::kBFloat16;
  }
  int64_t product_bytes() const { return half_products ? 2 : 4; }

  int64_t chunk_classes() const {
    const int64_t fitting =
        chunk_logits / (std::max<int64_t>(batch, 1) * sub_centers) / kLogitPack * kLogitPack;
    return std::clamp<int64_t>(fitting, kLogitPack, kMostChunkClasses);
  }
  int64_t chunks() const { return divide_up(classes, chunk_classes()); }
  Chunk chunk(int64_t number) const {
    const int64_t first = number * chunk_classes();
    const int64_t count = std::min(chunk_classes(), classes - first);
    return {first, int(count), int(round_up(count, kLogitPack))};
  }
  int64_t centers_in(const Chunk& chunk) const { return int64_t(chunk.padded) * sub_centers; }
};

// What one image's negatives in one chunk come to: the largest logit, the sum of exp(logit - top), and the
// largest logit without the correction.
struct Sums {
  float top, total, largest;
};

// One block of memory: each target's nearest centre, each chunk's Sums, and the exponentials of as
// many chunks as the budget holds.
class Cache {
 public:
  Cache(const Problem& p, void* memory) : p_(p), memory_(static_cast<char*>(memory)) {}

  static int64_t bytes(const Problem& p) { return header_bytes(p) + bytes_of_classes(p, kept_classes(p)); }

  // [batch]: place * sub_centers + sub-centre, or -1
  int64_t* target_centers() const { return reinterpret_cast<int64_t*>(memory_); }
  // [batch]
  Sums* sums(int64_t chunk) const {
    return reinterpret_cast<Sums*>(target_centers() + p_.batch) + chunk * p_.batch;
  }
  // [batch, centres of the chunk], or null if they are not kept
  void* exponentials(const Chunk& chunk) const {
    return chunk.first < kept_classes(p_) ? memory_ + header_bytes(p_) + bytes_of_classes(p_, chunk.first)
                                          : nullptr;
  }

 private:
  static int64_t header_bytes(const Problem& p) {
    return round_up(p.batch * (8 + sizeof(Sums) * p.chunks()) + 1, 256);
  }
  static int64_t bytes_of_classes(const Problem& p, int64_t classes) {
    return classes * p.sub_centers * p.batch * p.product_bytes();
  }
  static int64_t kept_classes(const Problem& p) {
    const int64_t all = round_up(p.classes, kLogitPack);
    if (bytes_of_classes(p, all) <= p.cache_bytes) {
      return all;
    }
    return p.cache_bytes / bytes_of_classes(p, p.chunk_classes()) * p.chunk_classes();
  }

  const Problem& p_;
  char* memory_;
};

// Calls use(Product{}, width): the products' element, and how many columns of a row a thread moves at once.
template <class Use>
void with_product_type(const Problem& p, const Table& table, Use use) {
  auto with_width = [&](auto product) {
    const uintptr_t addresses = uintptr_t(table.weights) | uintptr_t(table.first) | uintptr_t(table.second);
    if (p.dim % 4 == 0 && addresses % 16 == 0) {
      return use(product, std::integral_constant<int, 4>{});
    }
    use(product, std::integral_constant<int, 1>{});
  };
  switch (p.precision()) {
    case Precision::kFloat32:
      return with_width(float{});
    case Precision::kFloat16:
      return with_width(__half{});
    case Precision::kBFloat16:
      return with_width(__nv_bfloat16{});
  }
}

}  // namespace plsc::gpu
