// A bias and a clipping activation, applied to a convolution's planes while they are still in the cache.
#pragma once

#include "cpu/simd.h"

namespace plsc::convolution {

struct Finish {
  const float* bias;  // one for each filter, or null
  bool relu;
  float ceiling;  // of the ReLU

  void apply(Index filter, float* plane, Index pixels) const {
    if (!bias && !relu) {
      return;
    }
    // Adding -0 changes nothing, not even the sign of a zero.
    const float shift = bias ? bias[filter] : -0.f;
    const bool clips = relu;
    const Vec top = splat(ceiling);
    sweep(pixels, [=](Index i, Index count) {
      Vec value = load(plane + i, count) + shift;
      if (clips) {  // Both comparisons keep a NaN.
        value = value <= 0 ? Vec{} : value;
        value = value >= top ? top : value;
      }
      store(plane + i, value, count);
    });
  }

  // The gradient before the ReLU, which is zero wherever the output was clipped.
  void unclip(const float* output, const float* output_grad, Index size, float* grad) const {
    const float top = ceiling;
#pragma omp parallel for schedule(static)
    for (Index i = 0; i < size; i += kLanes) {
      const Vec value = load(output + i, size - i);
      store(grad + i, (value <= 0) | (value >= top) ? Vec{} : load(output_grad + i, size - i), size - i);
    }
  }
};

// One thread owns a filter, so the thread count does not change its sum.
inline void sum_planes(const float* planes, Index batch, Index filters, Index pixels, float* sums) {
#pragma omp parallel for schedule(static)
  for (Index filter = 0; filter < filters; ++filter) {
    Total total;
    for (Index image = 0; image < batch; ++image) {
      const float* plane = planes + (image * filters + filter) * pixels;
      Vec part{};
      sweep(pixels, [&](Index i, Index count) { part += load(plane + i, count); });
      total.add(part);
    }
    sums[filter] = total.value();
  }
}

}  // namespace plsc::convolution
