// The head's mathematics, element by element, for the CPU and the CUDA kernels alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PLSC_INLINE __host__ __device__ __forceinline__
#define PLSC_UNROLL _Pragma("unroll")
#else
#define PLSC_INLINE inline
#define PLSC_UNROLL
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

// A step's key in the stream `stream`. The step stays in the device's memory, so that nothing waits for it.
struct StepKey {
  uint64_t stream;
  const int64_t* step;

  PLSC_INLINE uint64_t operator*() const { return hash(stream, uint64_t(*step)); }
};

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
template <class Real>
PLSC_INLINE Real through_normalisation(Real pull, Real w, float along) {
  return pull - along * w;
}

// What the negatives' cosines go through. These two also take SIMD vectors.
template <class Real>
PLSC_INLINE auto is_filtered(Real cosine, float threshold) {
  return cosine > threshold;
}

template <class Real>
PLSC_INLINE Real negative_logit(Real cosine, float scale, float threshold) {
  return is_filtered(cosine, threshold) ? Real{} : cosine * scale;
}

// With sampling_correction, the logits of the classes behind the sample's positives are raised by `shift`.
struct Correction {
  int64_t positives = 0;
  float shift = 0;

  PLSC_INLINE static Correction of(const float* pair) { return pair ? Correction{int64_t(pair[0]), pair[1]} : Correction{}; }
  PLSC_INLINE float at(int64_t place) const { return place < positives ? 0 : shift; }
};

// cpu/simd.h has these for vectors.
template <size_t Bytes>
struct Arithmetic {
  PLSC_INLINE static float root(float x) { return sqrtf(x); }
  PLSC_INLINE static float reciprocal(float x) { return 1 / x; }
};

// A weight and the optimizer's state for it: a velocity, Adam's two moments, or Adagrad's sum of squares.
template <class Real>
struct Element {
  Real w, first, second;
};

// What the steps that a row missed do to it: passes/momentum_law.py, and then passes/adam_law.py.
struct CatchUp {
  static constexpr int kWidth = 4;
  float ww = 1, wv = 0, vw = 0, vv = 1;

  PLSC_INLINE static CatchUp in(const double* slot) { return {float(slot[0]), float(slot[1]), float(slot[2]), float(slot[3])}; }
  template <class Real>
  PLSC_INLINE Element<Real> operator()(Element<Real> old) const {
    return {ww * old.w + wv * old.first, vw * old.w + vv * old.first, old.second};
  }
};

struct AdamCatchUp {
  static constexpr int kLeading = 4, kMostTerms = 16;
  float keep, first, second, inverse_floor, terms[kMostTerms];
  int count;  // of the terms that float32 can tell from 0, which are few once the first steps are over

  PLSC_INLINE static AdamCatchUp in(const double* slot, int64_t width) {
    AdamCatchUp missed{float(slot[0]), float(slot[1]), float(slot[2]), float(slot[3]), {}, 0};
    PLSC_UNROLL
    for (int i = 0; i < kMostTerms; ++i) {
      missed.terms[i] = kLeading + i < width ? float(slot[kLeading + i]) : 0;
      if (!(fabsf(missed.terms[i]) <= 0x1p-25f * fabsf(missed.terms[0]))) missed.count = i + 1;
    }
    return missed;
  }
  template <class Real>
  PLSC_INLINE Element<Real> operator()(Element<Real> old) const {
    const Real u = Arithmetic<sizeof(Real)>::reciprocal(Arithmetic<sizeof(Real)>::root(old.second) * inverse_floor + 1), x = 2 * u - 1;
    Real sum{};
    if (count > 4) {  // Indices stay constant, so that a GPU keeps the terms in registers.
      PLSC_UNROLL
      for (int i = kMostTerms - 1; i >= 8; --i)
        if (count > 8) sum = sum * x + terms[i];
      sum = (((sum * x + terms[7]) * x + terms[6]) * x + terms[5]) * x + terms[4];
      sum = sum * x;
    }
    sum = (((sum + terms[3]) * x + terms[2]) * x + terms[1]) * x + terms[0];
    return {keep * old.w - old.first * u * sum, first * old.first, second * old.second};
  }
};

// Paddle's optimizers. Each first multiplies the weight by `keep`, and then adds `l2` times it to the gradient.
struct Momentum {
  float lr, keep, l2, mu;
  bool nesterov;

  template <class Real>
  PLSC_INLINE void step(Real gradient, Element<Real>& e) const {
    e.w *= keep;
    gradient += l2 * e.w;
    e.first = mu * e.first + gradient;
    e.w -= lr * (nesterov ? gradient + mu * e.first : e.first);
  }
};

struct AdamW {
  float keep, l2, beta1, beta2, loss, rate, floor;

  // The powers are the betas to the power of this step's number.
  PLSC_INLINE AdamW(float lr, float keep, float l2, float beta1, float beta2, float epsilon, float decay, float first_power,
                    float second_power)
      : keep(keep), l2(l2), beta1(beta1), beta2(beta2), loss(lr * decay),
        rate(lr * sqrtf(1 - second_power) / (1 - first_power)), floor(epsilon * sqrtf(1 - second_power)) {}

  template <class Real>
  PLSC_INLINE void step(Real gradient, Element<Real>& e) const {
    e.w *= keep;
    gradient += l2 * e.w;
    e.first = beta1 * e.first + (1 - beta1) * gradient;
    e.second = beta2 * e.second + (1 - beta2) * gradient * gradient;
    e.w -= loss * e.w + rate * e.first * Arithmetic<sizeof(Real)>::reciprocal(Arithmetic<sizeof(Real)>::root(e.second) + floor);
  }
};

struct Adagrad {
  float lr, keep, l2, epsilon;

  template <class Real>
  PLSC_INLINE void step(Real gradient, Element<Real>& e) const {
    e.w *= keep;
    gradient += l2 * e.w;
    e.first += gradient * gradient;
    e.w -= lr * gradient * Arithmetic<sizeof(Real)>::reciprocal(Arithmetic<sizeof(Real)>::root(e.first) + epsilon);
  }
};

// One of them, as an operator gets it. What changes from step to step lies in the device's memory.
struct Rule {
  enum Kind : int { kMomentum, kAdamW, kAdagrad } kind;
  bool nesterov;
  float l2, beta1, beta2, epsilon, decay;  // beta1 is also the momentum
  const float *lr, *keep, *first_power, *second_power;  // all but the first may be null

  // Calls use(Momentum), use(AdamW) or use(Adagrad).
  template <class Use>
  PLSC_INLINE void with(Use use) const {
    const float kept = keep ? *keep : 1;
    if (kind == kAdamW) use(AdamW(*lr, kept, l2, beta1, beta2, epsilon, decay, *first_power, *second_power));
    else if (kind == kAdagrad) use(Adagrad{*lr, kept, l2, epsilon});
    else use(Momentum{*lr, kept, l2, beta1, nesterov});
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
  // 16 bits for each field of an Element, from the lowest.
  PLSC_INLINE uint64_t row(int64_t row) const { return hash(key, 2 * row + 1); }
};

}  // namespace plsc
