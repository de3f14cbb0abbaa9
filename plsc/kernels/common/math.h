// The head's mathematics, element by element, for the CPU and the CUDA kernels alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PLSC_INLINE __host__ __device__ __forceinline__
#else
#define PLSC_INLINE inline
#endif

namespace plsc {

// A logit that counts for nothing. It is finite, so that differences of it are not NaN.
constexpr float kNoLogit = -1e30f;
constexpr float kMinSquaredNorm = 1e-12f;
constexpr int kShuffleRounds = 8;

PLSC_INLINE constexpr int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

// The n-th number of the SplitMix64 stream `key`; plsc/distributed/hashing.py computes the same.
PLSC_INLINE uint64_t hash(uint64_t key, uint64_t n) {
  uint64_t z = key + (n + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

// A keyed permutation of [0, side * side): a Feistel network on the two digits of a number.
PLSC_INLINE int64_t shuffled(int64_t position, int64_t side, uint64_t key) {
  int64_t high = position / side, low = position % side;
  for (int round = 0; round < kShuffleRounds; ++round) {
    const int64_t sum = high + int64_t(((hash(key, round * side + low) >> 32) * side) >> 32);
    high = low;
    low = sum < side ? sum : sum - side;
  }
  return high * side + low;
}

// Uniform with a standard deviation of 0.01, from the hashes of a class and of a column.
PLSC_INLINE float initial_value(uint64_t class_hash, uint64_t column_hash) {
  return float(int64_t((class_hash | 1) * (column_hash | 1))) * float(0.01 * 1.7320508075688772 / 0x1p63);
}

PLSC_INLINE float inverse_norm(float squared_norm) {
  return 1.0f / sqrtf(squared_norm < kMinSquaredNorm ? kMinSquaredNorm : squared_norm);
}

// The gradient of a centre w, from the gradient `pull` of w / |w| (already divided by |w|) and from
// along = dot(pull, w) / |w|^2.
PLSC_INLINE float through_normalisation(float pull, float w, float along) { return pull - along * w; }

// What the negatives' cosines go through. These two also take SIMD vectors.
template <class Real>
PLSC_INLINE auto is_filtered(Real cosine, float threshold) {
  return cosine > threshold;
}

template <class Real>
PLSC_INLINE Real negative_logit(Real cosine, float scale, float threshold) {
  return is_filtered(cosine, threshold) ? Real{} : cosine * scale;
}

// What the steps that a row missed do to its weight and velocity.
struct CatchUp {
  float ww = 1, wv = 0, vw = 0, vv = 1;

  PLSC_INLINE static CatchUp at(const double* products, int64_t slot) {
    const double* p = products + 4 * slot;
    return {float(p[0]), float(p[1]), float(p[2]), float(p[3])};
  }
  PLSC_INLINE float weight(float w, float v) const { return ww * w + wv * v; }
  PLSC_INLINE float velocity(float w, float v) const { return vw * w + vv * v; }
};

// Paddle's momentum step, after decoupled decay by the factor `keep`.
struct Momentum {
  float lr, mu, l2, keep;
  bool nesterov;

  PLSC_INLINE void step(float gradient, float& w, float& v) const {
    w *= keep;
    gradient += l2 * w;
    v = mu * v + gradient;
    w -= lr * (nesterov ? gradient + mu * v : v);
  }
};

// Paddle's AdamW step. The powers are the betas to the power of this step's number.
struct AdamW {
  float lr, beta1, beta2, epsilon, decay, first_power, second_power;

  PLSC_INLINE void step(float gradient, float& w, float& first, float& second) const {
    first = beta1 * first + (1 - beta1) * gradient;
    second = beta2 * second + (1 - beta2) * gradient * gradient;
    w *= 1 - lr * decay;
    w -= lr / (1 - first_power) * first / (sqrtf(second) / sqrtf(1 - second_power) + epsilon);
  }
};

struct BFloat16 {
  uint16_t bits;
};

PLSC_INLINE float widened(float stored) { return stored; }

PLSC_INLINE float widened(BFloat16 stored) {
  const uint32_t bits = uint32_t(stored.bits) << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

// With 16 uniform bits of noise a value rounds up or down so that its mean is unchanged.
PLSC_INLINE void store(float value, uint16_t /*noise*/, float& stored) { stored = value; }

PLSC_INLINE void store(float value, uint16_t noise, BFloat16& stored) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  stored.bits = uint16_t((bits + noise) >> 16);
}

// The noise with which `store` rounds to nearest, ties to even.
PLSC_INLINE uint16_t nearest(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return uint16_t(0x7FFF + ((bits >> 16) & 1));
}

// An element's noise is its row's bits XOR its column's: uniform, fresh each step, and pairwise independent.
struct RoundingNoise {
  uint64_t key;

  PLSC_INLINE uint16_t column(int64_t column) const { return uint16_t(hash(key, 2 * column)); }
  PLSC_INLINE uint16_t weight_row(int64_t row) const { return uint16_t(hash(key, 2 * row + 1)); }
  PLSC_INLINE uint16_t velocity_row(int64_t row) const { return uint16_t(hash(key, 2 * row + 1) >> 16); }
};

}  // namespace plsc
