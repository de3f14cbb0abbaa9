// The sampled rows' gradients of several runs, summed class by class, without a sort and in a fixed order.
#pragma once

#include "cuda/threads.cuh"

namespace plsc::gpu {

// Each run has a place for each of its rows. The first run that samples a class keeps that class's sum in its
// place. Later ones add to it, and leave their own place with an index of -1 and a row of zeros.
struct Window {
  int64_t* index;     // [runs * count]
  float* rows;        // [runs * count, width]
  int64_t* place_of;  // [classes]. An entry counts only if that place names the class, so none is ever reset.
  int64_t count, width;
};

// Each warp takes one of the run's rows, whose classes are distinct.
static __global__ void add_to_window(Window window, const int64_t* run, const int64_t* index,
                                     const float* rows) {
  if (warp_index() >= window.count) {
    return;
  }
  const int64_t first = *run * window.count;
  const int64_t own = first + warp_index();
  const int64_t row = index[warp_index()];
  const int64_t known = window.place_of[row];
  const bool is_repeat = known < first && window.index[known] == row;
  for (int64_t column = lane(); column < window.width; column += kWarp) {
    const float value = rows[warp_index() * window.width + column];
    if (is_repeat) {
      window.rows[known * window.width + column] += value;
    }
    window.rows[own * window.width + column] = is_repeat ? 0 : value;
  }
  __syncwarp();  // every lane has read the old place
  if (lane() != 0) {
    return;
  }
  window.index[own] = is_repeat ? -1 : row;
  if (!is_repeat) {
    window.place_of[row] = own;
  }
}

}  // namespace plsc::gpu
