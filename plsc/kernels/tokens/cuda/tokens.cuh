// What lies between a transformer's matrix products, on tokens as [rows, width]. The residual stream is
// float32, and what a product reads or writes has the type Half, which is float32 too without mixed
// precision.
#pragma once

#include "cuda/columns.cuh"
#include "tokens/formulas.h"

namespace plsc::gpu::tokens {

using namespace columns;
using columns::Shape;

// Adds up the parts that a kernel left in `sums`, for the results that are not null. A block takes a tile.
struct Totals {
  float* of[kMostSums];
};

template <int kSums>
__global__ void __launch_bounds__(kBlock) add_parts(Shape shape, const float* sums, Totals out) {
  Channels unused[1];
  derive_factors<kSums>(shape, sums, unused, [&](int column, const float* totals, float* factor) {
    for (int s = 0; s < kSums; ++s) {
      if (out.of[s]) {
        out.of[s][column] = totals[s];
      }
    }
    *factor = 0;
  });
}

// y = activation(x + bias), with the width a multiple of kPack.

template <class Half, class Activation>
__global__ void __launch_bounds__(kBlock, 1)
    activate(Shape shape, const Half* x, const float* bias, Half* y) {
  const Channels own = own_channels(shape, bias);
  for_rows<1>(shape, &x, true, [&](int64_t at, const Channels* v) {
    Channels result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      result.at[i] = Activation::value(v[0].at[i] + own.at[i]);
    }
    save(result, y + at);
  });
}

template <class Half, class Activation>
__global__ void __launch_bounds__(kBlock, 1)
    differentiate_activation(Shape shape, const Half* by_y, const Half* x, const float* bias, Half* by_x,
                             float* out) {
  const Channels own = own_channels(shape, bias);
  Channels sums[1] = {};
  const Half* inputs[] = {by_y, x};
  for_rows<2>(shape, inputs, true, [&](int64_t at, const Channels* v) {
    Channels g;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      g.at[i] = v[0].at[i] * Activation::slope(v[1].at[i] + own.at[i]);
      sums[0].at[i] += g.at[i];
    }
    save(g, by_x + at);
  });
  publish(shape, sums, out);
}

template <class Activation, class Half>
void activation_forward(Device& device, Shape shape, const Half* x, const float* bias, Half* y) {
  device.launch(activate<Half, Activation>, shape.blocks(), kBlock, shape, x, bias, y);
}

// `sums` is scratch memory for shape.sums_size() floats.
template <class Activation, class Half>
void activation_backward(Device& device, Shape shape, const Half* by_y, const Half* x, const float* bias,
                         Half* by_x, float* by_bias, float* sums) {
  device.launch(differentiate_activation<Half, Activation>, shape.blocks(), kBlock, shape, by_y, x, bias,
                by_x, sums);
  device.launch(add_parts<1>, shape.tiles(), kBlock, shape, sums, Totals{{by_bias}});
}

// sum = stream + keep * branch_scale * (branch + branch_bias), and y = layer_norm(sum).
// A thread has kColumns columns of kRows rows at a time, and a block has whole rows.

constexpr int kColumns = 4;
constexpr int kRows = 4;
constexpr int kMostThreads = 512;
constexpr int kMostWidth = kColumns * kMostThreads;
constexpr int kThreadsPerProcessor = 512;  // of the backward kernel, which has 127 registers
using Columns = Floats<kColumns>;

inline int threads_for(int width) { return int(round_up(width / kColumns, kWarp)); }

// The width is a multiple of kColumns, and at most kMostWidth. A block is a part.
inline Shape rows_of(int64_t rows, int width, int processors) {
  const int resident_blocks = processors * (kThreadsPerProcessor / threads_for(width));
  return {rows, width, int(std::min<int64_t>(resident_blocks, divide_up(rows, kRows)))};
}

// Replaces each value by its sum over the block.
template <int N>
__device__ __forceinline__ void over_block_each(float (&values)[N]) {
  __shared__ Floats<N> of_warp[kMostThreads / kWarp];
  Floats<N> own;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    own.at[i] = over_warp<Sum>(values[i]);
    values[i] = 0;
  }
  if (lane() == 0) {
    of_warp[threadIdx.x / kWarp] = own;
  }
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] += of_warp[warp].at[i];
    }
  }
  __syncthreads();  // the next call writes of_warp again
}

struct Residual {
  const float *scale, *bias;  // the norm's: [width]
  const float* branch_bias;   // [width], or null
  const float* branch_scale;  // [width], or null
  const float* keep;          // stochastic depth's factor for each image, or null
  float* sum;                 // written forward and read backward, like the next
  float* statistics;          // [rows, 2]: the mean and the inverse deviation
  int tokens;                 // rows of an image
  float epsilon;

  __device__ float kept(int64_t row) const { return keep ? keep[uint32_t(row) / tokens] : 1; }
};

template <class Element>
__device__ __forceinline__ Columns own_columns(Shape shape, const Element* matrix, int64_t row = 0) {
  const int first = threadIdx.x * kColumns;
  return matrix && first < shape.channels && row < shape.rows
             ? load<kColumns>(matrix + row * shape.channels + first)
             : Columns{};
}

template <class Element>
__device__ __forceinline__ void save_columns(Shape shape, const Columns& values, Element* matrix,
                                             int64_t row) {
  const int first = threadIdx.x * kColumns;
  if (first < shape.channels && row < shape.rows) {
    save(values, matrix + row * shape.channels + first);
  }
}

template <class Half, bool kScales>
__global__ void __launch_bounds__(kMostThreads)
    add_and_normalize(Shape shape, Residual p, const float* stream, const Half* branch, Half* y) {
  const Columns scale = own_columns(shape, p.scale);
  const Columns bias = own_columns(shape, p.bias);
  const Columns branch_bias = own_columns(shape, p.branch_bias);
  const Columns branch_scale = kScales ? own_columns(shape, p.branch_scale) : Columns{};
  const bool has_columns = threadIdx.x * kColumns < shape.channels;
  const int64_t first = int64_t(blockIdx.x) * kRows;
  Columns sum[kRows], added[kRows];
  float totals[kRows] = {};
  float squares[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    sum[r] = own_columns(shape, stream, first + r);
    added[r] = own_columns(shape, branch, first + r);
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float kept = first + r < shape.rows ? p.kept(first + r) : 0;
    for (int i = 0; i < kColumns; ++i) {
      const float factor = kScales ? kept * branch_scale.at[i] : kept;
      sum[r].at[i] += residual(added[r].at[i], branch_bias.at[i], factor);
      totals[r] += sum[r].at[i];
    }
    save_columns(shape, sum[r], p.sum, first + r);
  }
  over_block_each(totals);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    for (float& value : sum[r].at) {
      value -= totals[r] / shape.channels;
      squares[r] += has_columns ? value * value : 0;
    }
  }
  over_block_each(squares);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float inverse_std = rsqrtf(squares[r] / shape.channels + p.epsilon);
    for (int i = 0; i < kColumns; ++i) {
      sum[r].at[i] = sum[r].at[i] * inverse_std * scale.at[i] + bias.at[i];
    }
    save_columns(shape, sum[r], y, first + r);
    if (threadIdx.x == 0 && first + r < shape.rows) {
      save(Floats<2>{totals[r] / shape.channels, inverse_std}, p.statistics + 2 * (first + r));
    }
  }
}

template <class Half>
struct ResidualGradients {
  const Half* by_y;
  const float* by_sum;  // from the rest of the stream; null after the last block
  float* by_stream;
  Half* by_branch;
};

// Leaves in `out` the parts of the gradients of the scale, the bias and the branch's bias. It has no
// registers to spare for a branch's scale, which differentiate_scale applies afterwards.
template <class Half>
__global__ void __launch_bounds__(kMostThreads)
    differentiate_residual(Shape shape, Residual p, ResidualGradients<Half> io, float* out) {
  const Columns scale = own_columns(shape, p.scale);
  Columns sums[kMostSums] = {};
  for (int64_t first = int64_t(blockIdx.x) * kRows; first < shape.rows;
       first += int64_t(shape.parts) * kRows) {
    Columns g[kRows], unit[kRows], by_sum[kRows];
    Floats<2> statistics[kRows];
    float kept[kRows];
    float along[2 * kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = first + r;
      g[r] = own_columns(shape, io.by_y, row);
      unit[r] = own_columns(shape, p.sum, row);
      by_sum[r] = own_columns(shape, io.by_sum, row);
      statistics[r] = row < shape.rows ? load<2>(p.statistics + 2 * row) : Floats<2>{};
      kept[r] = row < shape.rows ? p.kept(row) : 0;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      for (int i = 0; i < kColumns; ++i) {
        unit[r].at[i] = (unit[r].at[i] - statistics[r].at[0]) * statistics[r].at[1];
        sums[0].at[i] += g[r].at[i] * unit[r].at[i];
        sums[1].at[i] += g[r].at[i];
        g[r].at[i] *= scale.at[i];
        along[2 * r] += g[r].at[i];
        along[2 * r + 1] += g[r].at[i] * unit[r].at[i];
      }
    }
    over_block_each(along);
    const float share = 1.0f / shape.channels;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      for (int i = 0; i < kColumns; ++i) {
        by_sum[r].at[i] += through_layer_norm(g[r].at[i], unit[r].at[i], along[2 * r], along[2 * r + 1],
                                              share, statistics[r].at[1]);
        g[r].at[i] = kept[r] * by_sum[r].at[i];
        sums[2].at[i] += g[r].at[i];
      }
      save_columns(shape, by_sum[r], io.by_stream, first + r);
      save_columns(shape, g[r], io.by_branch, first + r);
    }
  }
  for (int s = 0; s < kMostSums; ++s) {
    save_columns(shape, sums[s], out + (blockIdx.x * kMostSums + s) * shape.channels, 0);
  }
}

template <class Half>
void residual_forward(Device& device, Shape shape, Residual p, const float* stream, const Half* branch,
                      Half* y) {
  const auto kernel = p.branch_scale ? add_and_normalize<Half, true> : add_and_normalize<Half, false>;
  device.launch(kernel, divide_up(shape.rows, kRows), threads_for(shape.channels), shape, p, stream, branch,
                y);
}

// `by` is for the scale, the bias and the branch's bias. `sums` is scratch memory for shape.sums_size()
// floats.
template <class Half>
void residual_backward(Device& device, Shape shape, Residual p, ResidualGradients<Half> io, Totals by,
                       float* sums) {
  device.launch(differentiate_residual<Half>, shape.parts, threads_for(shape.channels), shape, p, io, sums);
  device.launch(add_parts<kMostSums>, shape.tiles(), kBlock, shape, sums, by);
}

// Takes `gradient` through branch_scale * (branch + branch_bias), in place. Leaves in `out` the parts of the
// gradients of that scale and that bias.
template <class Half>
__global__ void __launch_bounds__(kBlock, 1)
    differentiate_scale(Shape shape, Residual p, const Half* branch, Half* gradient, float* out) {
  const Channels scale = own_channels(shape, p.branch_scale);
  const Channels bias = own_channels(shape, p.branch_bias);
  Channels sums[2] = {};
  const Half* inputs[] = {gradient, branch};
  for_rows<2>(shape, inputs, true, [&](int64_t at, const Channels* v) {
    Channels g;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      g.at[i] = v[0].at[i] * scale.at[i];
      sums[0].at[i] += residual(v[1].at[i], bias.at[i], v[0].at[i]);
      sums[1].at[i] += g.at[i];
    }
    save(g, gradient + at);
  });
  publish(shape, sums, out);
}

// `shape` comes from Shape::of, and `sums` is scratch memory for its sums_size() floats.
template <class Half>
void scale_backward(Device& device, Shape shape, Residual p, const Half* branch, Half* gradient, Totals by,
                    float* sums) {
  device.launch(differentiate_scale<Half>, shape.blocks(), kBlock, shape, p, branch, gradient, sums);
  device.launch(add_parts<2>, shape.tiles(), kBlock, shape, sums, by);
}

}  // namespace plsc::gpu::tokens
