// An optimizer's step on many float32 parameters, a few dozen in each launch.
#pragma once

#include <vector>

#include "common/optimizers.h"
#include "cuda/threads.cuh"

namespace plsc::gpu {

struct Parameter {
  float* weights;
  const float* gradient;
  float *first, *second;              // the velocity and null, or Adam's moments
  float *first_power, *second_power;  // Adam's betas to the power of its step
  int64_t size;
};

// It holds as many parameters as fit in a kernel's 4 KiB of arguments.
struct Parameters {
  static constexpr int kMost = 60;
  static constexpr int64_t kBlockElements = 16 * kThreads;

  Parameter at[kMost];
  int end_block[kMost];
  int count;
};

struct MomentumRule {
  float mu, l2;
  bool nesterov;

  __device__ auto on(const Parameter& p, float lr) const {
    return [p, rule = Momentum{lr, 1, l2, mu, nesterov}](int64_t i) {
      Element<float> now{p.weights[i], p.first[i], 0};
      rule.step(p.gradient[i], now);
      p.weights[i] = now.w;
      p.first[i] = now.first;
    };
  }
};

struct AdamWRule {
  float beta1, beta2, epsilon, decay;

  __device__ auto on(const Parameter& p, float lr) const {
    const AdamW rule(lr, 1, 0, beta1, beta2, epsilon, decay, *p.first_power, *p.second_power);
    return [p, rule](int64_t i) {
      Element<float> now{p.weights[i], p.first[i], p.second[i]};
      rule.step(p.gradient[i], now);
      p.weights[i] = now.w;
      p.first[i] = now.first;
      p.second[i] = now.second;
    };
  }
};

template <class Rule>
__global__ void step_parameters(Parameters all, const float* lr, const bool* skip, Rule rule) {
  if (skip && *skip) {
    return;
  }
  int which = 0;
  while (all.end_block[which] <= int(blockIdx.x)) {
    ++which;
  }
  const Parameter parameter = all.at[which];
  const int64_t start = (blockIdx.x - (which ? all.end_block[which - 1] : 0)) * Parameters::kBlockElements;
  const int64_t stop = start + Parameters::kBlockElements < parameter.size
                           ? start + Parameters::kBlockElements
                           : parameter.size;
  const auto step = rule.on(parameter, *lr);
  for (int64_t i = start + threadIdx.x; i < stop; i += blockDim.x) {
    step(i);
  }
}

static __global__ void advance_powers(Parameters all, const bool* skip, AdamWRule rule) {
  if (thread_index() >= all.count || (skip && *skip)) {
    return;
  }
  *all.at[thread_index()].first_power *= rule.beta1;
  *all.at[thread_index()].second_power *= rule.beta2;
}

// Nothing moves if `skip` is set. It may be null.
template <class Rule>
void update_many(Device& device, const std::vector<Parameter>& parameters, const float* lr, const bool* skip,
                 Rule rule) {
  for (size_t next = 0; next < parameters.size();) {
    Parameters all{};
    int blocks = 0;
    for (; all.count < Parameters::kMost && next < parameters.size(); ++all.count, ++next) {
      all.at[all.count] = parameters[next];
      blocks += int(divide_up(parameters[next].size, Parameters::kBlockElements));
      all.end_block[all.count] = blocks;
    }
    device.launch(step_parameters<Rule>, blocks, kThreads, all, lr, skip, rule);
    if constexpr (std::is_same_v<Rule, AdamWRule>) {
      device.launch_threads(advance_powers, all.count, all, skip, rule);
    }
  }
}

}  // namespace plsc::gpu
