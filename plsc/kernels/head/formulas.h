// The head's mathematics, element by element, for the CPU and the CUDA kernels alike.
#pragma once

#include "common/optimizers.h"

namespace plsc {

// A logit that counts for nothing. It is finite, so that differences of it are not NaN.
constexpr float kNoLogit = -1e30f;
constexpr float kMinSquaredNorm = 1e-12f;
constexpr int kShuffleRounds = 8;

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
  int64_t high = position / side;
  int64_t low = position % side;
  for (int round = 0; round < kShuffleRounds; ++round) {
    // This maps 32 random bits to [0, side) without a division.
    const uint64_t random_bits = hash(key, round * side + low) >> 32;
    const int64_t sum = high + int64_t((random_bits * side) >> 32);
    high = low;
    low = sum < side ? sum : sum - side;
  }
  return high * side + low;
}

// A uniform number with a standard deviation of 0.01, from the hashes of a class and of a column. Both
// hashes are made odd, so that their product, which wraps around, loses no bits.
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

  PLSC_INLINE static Correction of(const float* pair) {
    return pair ? Correction{int64_t(pair[0]), pair[1]} : Correction{};
  }
  PLSC_INLINE float at(int64_t place) const { return place < positives ? 0 : shift; }
};

// What the steps that a row missed do to it: see momentum.py and adamw.py in passes/optimizers.
struct CatchUp {
  static constexpr int kWidth = 4;
  float ww = 1;
  float wv = 0;
  float vw = 0;
  float vv = 1;

  PLSC_INLINE static CatchUp in(const double* slot) {
    return {float(slot[0]), float(slot[1]), float(slot[2]), float(slot[3])};
  }
  template <class Real>
  PLSC_INLINE Element<Real> operator()(Element<Real> old) const {
    return {ww * old.w + wv * old.first, vw * old.w + vv * old.first, old.second};
  }
};

struct AdamCatchUp {
  static constexpr int kLeading = 4;
  static constexpr int kMostTerms = 16;
  float keep, first, second, inverse_floor, terms[kMostTerms];
  int count;  // of the terms that float32 can tell from 0, which are few once the first steps are over

  PLSC_INLINE static AdamCatchUp in(const double* slot, int64_t width) {
    AdamCatchUp missed{float(slot[0]), float(slot[1]), float(slot[2]), float(slot[3]), {}, 0};
    PLSC_UNROLL
    for (int i = 0; i < kMostTerms; ++i) {
      missed.terms[i] = kLeading + i < width ? float(slot[kLeading + i]) : 0;
      if (!(fabsf(missed.terms[i]) <= 0x1p-25f * fabsf(missed.terms[0]))) {
        missed.count = i + 1;
      }
    }
    return missed;
  }
  template <class Real>
  PLSC_INLINE Element<Real> operator()(Element<Real> old) const {
    const Real u =
        Arithmetic<sizeof(Real)>::reciprocal(Arithmetic<sizeof(Real)>::root(old.second) * inverse_floor + 1);
    const Real x = 2 * u - 1;
    Real sum{};
    if (count > 4) {  // Indices stay constant, so that a GPU keeps the terms in registers.
      PLSC_UNROLL
      for (int i = kMostTerms - 1; i >= 8; --i) {
        if (count > 8) {
          sum = sum * x + terms[i];
        }
      }
      sum = (((sum * x + terms[7]) * x + terms[6]) * x + terms[5]) * x + terms[4];
      sum = sum * x;
    }
    sum = (((sum + terms[3]) * x + terms[2]) * x + terms[1]) * x + terms[0];
    return {keep * old.w - old.first * u * sum, first * old.first, second * old.second};
  }
};

// An optimizer, as an operator gets it. What changes from step to step lies in the device's memory.
struct Rule {
  enum Kind : int { kMomentum, kAdamW, kAdagrad } kind;
  bool nesterov;
  float l2, beta1, beta2, epsilon, decay;               // beta1 is also the momentum
  const float *lr, *keep, *first_power, *second_power;  // all but the first may be null

  // Calls use(Momentum), use(AdamW) or use(Adagrad).
  template <class Use>
  PLSC_INLINE void with(Use use) const {
    const float kept = keep ? *keep : 1;
    if (kind == kAdamW) {
      use(AdamW(*lr, kept, l2, beta1, beta2, epsilon, decay, *first_power, *second_power));
    } else if (kind == kAdagrad) {
      use(Adagrad{*lr, kept, l2, epsilon});
    } else {
      use(Momentum{*lr, kept, l2, beta1, nesterov});
    }
  }
};

// An element's noise is its row's bits XOR its column's: uniform, fresh each step, and pairwise independent.
struct RoundingNoise {
  uint64_t key;

  PLSC_INLINE uint16_t column(int64_t column) const { return uint16_t(hash(key, 2 * column)); }
  // 16 bits for each field of an Element, from the lowest.
  PLSC_INLINE uint64_t row(int64_t row) const { return hash(key, 2 * row + 1); }
};

}  // namespace plsc
