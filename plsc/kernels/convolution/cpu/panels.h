// The layout that convolutions compute in, and the matrix product on it.
//
// A tensor's planes [channel][pixel] become rows [pixel][channel], cut into panels of kPanel channels.
// Rows are addressed through tables of offsets, so padding, strides and dilation are only other tables,
// and no im2col matrix is ever written.
#pragma once

#include <memory>
#include <vector>

#include "cpu/simd.h"

namespace plsc::convolution {

// A tile of sums fills the registers: 24 of AVX-512's 32, otherwise 12 of 16.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr Index kPanel = kTileVectors * kLanes;
constexpr Index kDepthBlock = 128;  // this many rows of a panel stay in the first-level cache

using Offsets = std::vector<Index>;

template <typename OffsetOf>
Offsets tabulate(Index count, OffsetOf offset_of) {
  Offsets offsets(count);
  for (Index i = 0; i < count; ++i) {
    offsets[i] = offset_of(i);
  }
  return offsets;
}

inline Offsets consecutive_rows(Index count) {
  return tabulate(count, [](Index row) { return row * kPanel; });
}

class Panels {
 public:
  // The memory starts undefined.
  Panels(Index rows, Index channels)
      : rows_(rows), channels_(channels), vectors_(new Aligned[size() / kLanes]) {}

  static Index offset(Index rows, Index channel) {
    return channel / kPanel * rows * kPanel + channel % kPanel;
  }
  Index size() const { return divide_up(channels_, kPanel) * rows_ * kPanel; }
  float* at(Index channel) const { return reinterpret_cast<float*>(vectors_.get()) + offset(rows_, channel); }
  void clear() { std::memset(at(0), 0, size() * sizeof(float)); }

  // Pixel p of every plane goes to the row at offset rows[p]. Lanes past the last channel become zero.
  void read(const float* planes, Index pixels, const Index* rows) {
    for (Index channel = 0; channel < channels_; channel += kLanes) {
      read(planes, pixels, rows, channel);
    }
  }

  // Does the same for the kLanes channels from `channel` on.
  void read(const float* planes, Index pixels, const Index* rows, Index channel) {
    const Index present = channels_ - channel;
    const float* from = planes + channel * pixels;
    float* to = at(channel);
    sweep(pixels, [=](Index pixel, Index count) __attribute__((always_inline)) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < present ? load(from + i * pixels + pixel, count) : Vec{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < count) {
          store(to + rows[pixel + i], square[i]);
        }
      }
    });
  }

  // These two are the inverses of `read`.
  void write(float* planes, Index pixels, const Index* rows) const {
    for (Index channel = 0; channel < channels_; channel += kLanes) {
      write(planes, pixels, rows, channel);
    }
  }

  void write(float* planes, Index pixels, const Index* rows, Index channel) const {
    const Index present = channels_ - channel;
    const float* from = at(channel);
    float* to = planes + channel * pixels;
    sweep(pixels, [=](Index pixel, Index count) __attribute__((always_inline)) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < count ? load(from + rows[pixel + i]) : Vec{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < present) {
          store(to + i * pixels + pixel, square[i], count);
        }
      }
    });
  }

 private:
  struct alignas(sizeof(Vec)) Aligned {
    float lanes[kLanes];
  };
  Index rows_, channels_;
  std::unique_ptr<Aligned[]> vectors_;
};

// out[out_rows[i] + j] (+)= sum over k of left[left_rows[i] + left_columns[k]] * right[k * kPanel + j]
struct Product {
  const float* left;
  const Index* left_rows;
  const Index* left_columns;
  const float* right;
  float* out;
  const Index* out_rows;
  Index rows, depth;
  bool accumulate;
};

template <int Vectors>
void multiply_tile(const Product& product, Index row, Index first, Index last) {
  const float* left[kTileRows];
// A short tile repeats its last row. The repeats are not stored.
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    left[i] = product.left + product.left_rows[std::min(row + i, product.rows - 1)];
  }
  Vec sums[kTileRows][Vectors] = {};
  for (Index k = first; k < last; ++k) {
    const Index column = product.left_columns[k];
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      right[j] = load(product.right + k * kPanel + j * kLanes);
    }
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        sums[i][j] += left[i][column] * right[j];
      }
    }
  }
  const bool accumulate = product.accumulate || first > 0;
  const Index rows = product.rows - row;
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
    if (i >= rows) {
      break;
    }
    float* out = product.out + product.out_rows[row + i];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      store(out + j * kLanes, accumulate ? load(out + j * kLanes) + sums[i][j] : sums[i][j]);
    }
  }
}

// Computes the first `columns` columns of one panel, rounded up to whole vectors.
template <int Vectors = kTileVectors>
void multiply(const Product& product, Index columns) {
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kLanes) {
      return multiply<Vectors - 1>(product, columns);
    }
  }
  const Index block = divide_up(product.depth, divide_up(product.depth, kDepthBlock));
  for (Index first = 0; first < product.depth; first += block) {
    for (Index row = 0; row < product.rows; row += kTileRows) {
      multiply_tile<Vectors>(product, row, first, std::min(first + block, product.depth));
    }
  }
}

}  // namespace plsc::convolution
