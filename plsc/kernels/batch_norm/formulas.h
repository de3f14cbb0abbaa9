// Batch norm's statistics, for the CPU and the CUDA kernels alike.
#pragma once

#include "common/math.h"

namespace plsc {

// A batch is normalised by its biased variance. The running variance takes the unbiased one, as in cuDNN and
// PyTorch.
struct Running {
  float *mean, *variance;
  float momentum, epsilon;
  float unbiasing;

  // `count` is the number of values in each channel.
  static Running of(float* mean, float* variance, float momentum, float epsilon, int64_t count) {
    return {mean, variance, momentum, epsilon, count > 1 ? float(double(count) / (count - 1)) : 1};
  }

  PLSC_INLINE float inverse_std(float biased_variance) const { return 1 / sqrtf(biased_variance + epsilon); }

  PLSC_INLINE void move(int64_t channel, float batch_mean, float biased_variance) const {
    mean[channel] += (1 - momentum) * (batch_mean - mean[channel]);
    variance[channel] += (1 - momentum) * (biased_variance * unbiasing - variance[channel]);
  }
};

}  // namespace plsc
