// Sweeps over a matrix in which a thread keeps its columns, and sums over the rows. Batch norm and the
// transformer's operators are built from these. Sums have a fixed order on a given card.
#pragma once

#include <algorithm>
#include <type_traits>

#include "threads.cuh"

namespace plsc::gpu::columns {

constexpr int kPack = 8;   // channels of a thread: 16 bytes
constexpr int kTile = 64;  // channels of a block: one cache line of each row
// These two were tuned on an H100, with one block on each multiprocessor.
constexpr int kBlock = 512;
constexpr int kLoadsInFlight = 8;
constexpr int kLanes = kTile / kPack;
constexpr int kRowsAtOnce = kBlock / kLanes;
constexpr int kMostSums = 3;

using Channels = Floats<kPack>;

// Images or tokens as [rows, channels], with fewer than 2^32 rows, and channels a multiple of kPack. A block
// takes one part of the rows in one tile of the channels.
struct Shape {
  int64_t rows;
  int channels, parts;

  static Shape of(int64_t rows, int channels, int processors) {
    const int64_t fitting = processors / divide_up(channels, kTile);
    return {rows, channels, int(std::clamp<int64_t>(fitting, 1, divide_up(rows, kRowsAtOnce)))};
  }
  PLSC_INLINE int tiles() const { return int(divide_up(channels, kTile)); }
  int64_t blocks() const { return int64_t(tiles()) * parts; }
  int64_t sums_size() const { return int64_t(parts) * kMostSums * channels; }

  __device__ int part() const { return blockIdx.x / tiles(); }
  __device__ int tile_start() const { return blockIdx.x % tiles() * kTile; }
  __device__ int first_channel() const { return tile_start() + threadIdx.x % kLanes * kPack; }
  __device__ bool has_channels() const { return first_channel() < channels; }
};

// Calls use(offset, values) for this thread's channels in each of its rows. The summing sweeps go
// `backwards`, so that each sweep begins with what the one before it left in the cache.
template <int kInputs, class Half, class Use>
__device__ __forceinline__ void for_rows(Shape shape, const Half* const* inputs, bool backwards, Use use) {
  constexpr int kAtOnce = kLoadsInFlight / kInputs;
  if (!shape.has_channels()) {
    return;
  }
  const int64_t stride = int64_t(shape.parts) * kRowsAtOnce;
  const int64_t first = shape.part() * kRowsAtOnce + threadIdx.x / kLanes;
  int left = first < shape.rows ? int(uint32_t(shape.rows - first - 1) / uint32_t(stride)) + 1 : 0;
  const int64_t step = (backwards ? -stride : stride) * shape.channels;
  int64_t at = (first + (backwards ? (left - 1) * stride : 0)) * shape.channels + shape.first_channel();
  for (; left > 0; left -= kAtOnce, at += kAtOnce * step) {
    Words<Half, kPack> loaded[kAtOnce][kInputs];
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
#pragma unroll
      for (int k = 0; k < kInputs; ++k) {
        if (r < left) {
          loaded[r][k] = Words<Half, kPack>::at(inputs[k] + at + r * step);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
      if (r >= left) {
        break;
      }
      Channels values[kInputs];
#pragma unroll
      for (int k = 0; k < kInputs; ++k) {
        values[k] = loaded[r][k].widened();
      }
      use(at + r * step, values);
    }
  }
}

// Adds up the threads' sums, into this block's place in out [parts, kMostSums, channels].
template <int kSums>
__device__ __forceinline__ void publish(Shape shape, Channels (&sums)[kSums], float* out) {
  __shared__ float of_warp[kBlock / kWarp][kSums * kTile];
#pragma unroll
  for (int s = 0; s < kSums; ++s) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      float sum = sums[s].at[i];
#pragma unroll
      for (int distance = kLanes; distance < kWarp; distance *= 2) {
        sum += __shfl_xor_sync(kAllLanes, sum, distance);
      }
      if (lane() < kLanes) {
        of_warp[threadIdx.x / kWarp][s * kTile + lane() * kPack + i] = sum;
      }
    }
  }
  __syncthreads();
  const int s = threadIdx.x / kTile;
  const int channel = shape.tile_start() + threadIdx.x % kTile;
  if (s >= kSums || channel >= shape.channels) {
    return;
  }
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kBlock / kWarp; ++warp) {
    sum += of_warp[warp][threadIdx.x];
  }
  out[(shape.part() * kMostSums + s) * shape.channels + channel] = sum;
}

// Every block adds up the parts of its own tile, which is quicker than a launch that does it once. One thread
// for each channel then calls derive(channel, totals, factors), and all threads get their channels' factors.
template <int kSums, int kFactors, class Derive>
__device__ __forceinline__ void derive_factors(Shape shape, const float* sums, Channels (&factors)[kFactors],
                                               Derive derive) {
  constexpr int kAcross = kTile / 4;
  constexpr int kGroups = kBlock / kAcross;
  __shared__ Floats<4> of_group[kGroups][kSums][kAcross];
  __shared__ Channels shared[kFactors][kLanes];
  const int group = threadIdx.x / kAcross;
  const int first = shape.tile_start() + threadIdx.x % kAcross * 4;
  Floats<4> own[kSums] = {};
#pragma unroll 2
  for (int part = group; part < shape.parts && first < shape.channels; part += kGroups) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) {
      const Floats<4> found = load<4>(sums + (part * kMostSums + s) * shape.channels + first);
      for (int i = 0; i < 4; ++i) {
        own[s].at[i] += found.at[i];
      }
    }
  }
  for (int s = 0; s < kSums; ++s) {
    of_group[group][s][threadIdx.x % kAcross] = own[s];
  }
  __syncthreads();
  if (threadIdx.x < kTile && shape.tile_start() + threadIdx.x < shape.channels) {
    float totals[kSums] = {};
    float derived[kFactors];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      for (int s = 0; s < kSums; ++s) {
        totals[s] += of_group[g][s][threadIdx.x / 4].at[threadIdx.x % 4];
      }
    }
    derive(shape.tile_start() + threadIdx.x, totals, derived);
    for (int f = 0; f < kFactors; ++f) {
      shared[f][threadIdx.x / kPack].at[threadIdx.x % kPack] = derived[f];
    }
  }
  __syncthreads();
  for (int f = 0; f < kFactors; ++f) {
    factors[f] = shared[f][threadIdx.x % kLanes];
  }
}

template <class Element>
__device__ __forceinline__ Channels own_channels(Shape shape, const Element* row) {
  return row && shape.has_channels() ? load<kPack>(row + shape.first_channel()) : Channels{};
}

// Calls use with the two flags as std::bool_constant.
template <class Use>
void with_flags(bool first, bool second, Use use) {
  auto with_first = [&](auto known) {
    if (second) {
      use(known, std::true_type{});
    } else {
      use(known, std::false_type{});
    }
  };
  if (first) {
    with_first(std::true_type{});
  } else {
    with_first(std::false_type{});
  }
}

}  // namespace plsc::gpu::columns
