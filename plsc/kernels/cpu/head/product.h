// The matrix product of a tile, which fetches the next tile's rows from memory while it computes.
#pragma once

#include "cpu/threads.h"

namespace plsc {

// A register block is kBlockRows x kBlockVectors accumulators: 24 of 32 registers, or 12 of 16.
constexpr int kBlockRows = 6, kBlockVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanel = kLanes * kBlockVectors;

// Rows to bring into the cache a few lines at a time, so that memory and arithmetic overlap.
class Lookahead {
 public:
  void restart(int64_t row_bytes) {
    rows_.clear();
    row_ = 0;
    offset_ = 0;
    row_bytes_ = row_bytes;
  }
  void add(const void* row) { rows_.push_back(static_cast<const char*>(row)); }

  void fetch_some() {
    if (row_ == rows_.size()) return;
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(rows_[row_] + offset_ + 64 * line, 0, 2);
    if ((offset_ += 64 * kLines) >= row_bytes_) offset_ = 0, ++row_;
  }

 private:
  static constexpr int kLines = 4;
  std::vector<const char*> rows_;
  size_t row_ = 0;
  int64_t offset_ = 0, row_bytes_ = 0;
};

// Element (i, k) of the left factor is data[i * row_stride + k * depth_stride].
struct Strided {
  const float* data;
  int64_t row_stride, depth_stride;
};

template <int Rows>
inline void multiply_block(Strided left, const float* right, int64_t depth, float* out, int64_t out_stride,
                           bool accumulate, Lookahead& ahead) {
  Vec sums[Rows][kBlockVectors];
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < kBlockVectors; ++j) sums[i][j] = Vec{};
  for (int64_t k = 0; k < depth; ++k, left.data += left.depth_stride, right += kPanel) {
    if (k % 8 == 0) ahead.fetch_some();
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const Vec factor = splat(left.data[i * left.row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < kBlockVectors; ++j) sums[i][j] += factor * vector_at(right + j * kLanes);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < kBlockVectors; ++j) {
      float* place = out + i * out_stride + j * kLanes;
      vector_at(place) = accumulate ? sums[i][j] + vector_at(place) : sums[i][j];
    }
}

// out[rows, kPanel] (+)= left[rows, depth] @ right[depth, kPanel], with `right` contiguous.
inline void multiply_panel(Strided left, int64_t rows, const float* right, int64_t depth, float* out,
                           int64_t out_stride, bool accumulate, Lookahead& ahead) {
  auto blocks_of = [&](auto multiply, int size) {
    for (; rows >= size; rows -= size, left.data += size * left.row_stride, out += size * out_stride)
      multiply(left, right, depth, out, out_stride, accumulate, ahead);
  };
  blocks_of([](auto&&... arguments) { multiply_block<kBlockRows>(arguments...); }, kBlockRows);
  blocks_of([](auto&&... arguments) { multiply_block<2>(arguments...); }, 2);
  blocks_of([](auto&&... arguments) { multiply_block<1>(arguments...); }, 1);
}

}  // namespace plsc
