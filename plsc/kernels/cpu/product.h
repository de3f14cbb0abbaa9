// The matrix product of a tile, which fetches the next tile's rows from memory while it computes.
#pragma once

#include <tuple>

#include "cpu/threads.h"
#include "pairs.h"

namespace plsc {

// A register block is kBlockRows x kBlockVectors accumulators: 24 of 32 registers, or 12 of 16.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanel = kLanes * kBlockVectors;

// A product asks for more rows once in so many steps along its depth.
constexpr int kStepsPerFetch = 16;

// Memory to bring into the cache a few lines at a time, so that it arrives while the products compute.
class Lookahead {
 public:
  void restart() {
    spans_.clear();
    next_ = 0;
    end_ = nullptr;
    at_ = nullptr;
    lines_ = 0;
  }
  void add(const void* start, int64_t bytes) {
    spans_.push_back({static_cast<const char*>(start), static_cast<const char*>(start) + bytes});
    lines_ += divide_up(bytes, 64);
  }
  // Spreads the lines evenly over products of so many multiplications.
  void pace(int64_t multiplications) {
    const int64_t fetches = multiplications / (kBlockRows * kPanel * kStepsPerFetch);
    per_fetch_ = divide_up(lines_, std::max<int64_t>(1, fetches));
  }

  [[gnu::always_inline]] void fetch_some() {
    if (at_ >= end_) {
      if (next_ == spans_.size()) {
        return;
      }
      std::tie(at_, end_) = spans_[next_++];
    }
    for (const char* stop = std::min(end_, at_ + 64 * per_fetch_); at_ < stop; at_ += 64) {
      __builtin_prefetch(at_, 0, 2);
    }
  }

 private:
  std::vector<std::pair<const char*, const char*>> spans_;
  size_t next_ = 0;
  const char* at_ = nullptr;
  const char* end_ = nullptr;
  int64_t lines_ = 0;
  int64_t per_fetch_ = 1;
};

// Element (i, k) of the left factor is data[i * row_stride + k * depth_stride].
struct Strided {
  const float* data;
  int64_t row_stride, depth_stride;
  bool paired;  // Both factors hold pairs of bfloat16, and the depth counts pairs.
};

template <int Rows, bool Paired>
inline void multiply_block(Strided left, const float* right, int64_t depth, float* out, int64_t out_stride,
                           bool accumulate, Lookahead& ahead) {
  Vec sums[Rows][kBlockVectors];
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kBlockVectors; ++j) {
      sums[i][j] = Vec{};
    }
  }
  auto add_step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const float* factor = left.data + i * left.row_stride;
#pragma GCC unroll 4
      for (int j = 0; j < kBlockVectors; ++j) {
        if constexpr (Paired) {
          sums[i][j] = add_pair_products(sums[i][j], factor, vector_at(right + j * kLanes));
        } else {
          sums[i][j] += splat(*factor) * vector_at(right + j * kLanes);
        }
      }
    }
    left.data += left.depth_stride;
    right += kPanel;
  };
  for (; depth >= kStepsPerFetch; depth -= kStepsPerFetch) {
    ahead.fetch_some();
#pragma GCC unroll 1  // Unrolling this loop would take more instructions.
    for (int k = 0; k < kStepsPerFetch; ++k) {
      add_step();
    }
  }
  for (; depth > 0; --depth) {
    add_step();
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kBlockVectors; ++j) {
      float* place = out + i * out_stride + j * kLanes;
      vector_at(place) = accumulate ? sums[i][j] + vector_at(place) : sums[i][j];
    }
  }
}

// out[rows, kPanel] (+)= left[rows, depth] @ right[depth, kPanel], with `right` contiguous.
inline void multiply_panel(Strided left, int64_t rows, const float* right, int64_t depth, float* out,
                           int64_t out_stride, bool accumulate, Lookahead& ahead) {
  auto blocks_of = [&](auto size) {
    for (; rows >= size; rows -= size, left.data += size * left.row_stride, out += size * out_stride) {
      if (left.paired) {
        multiply_block<size(), true>(left, right, depth, out, out_stride, accumulate, ahead);
      } else {
        multiply_block<size(), false>(left, right, depth, out, out_stride, accumulate, ahead);
      }
    }
  };
  blocks_of(std::integral_constant<int, kBlockRows>{});
  blocks_of(std::integral_constant<int, 2>{});
  blocks_of(std::integral_constant<int, 1>{});
}

}  // namespace plsc
