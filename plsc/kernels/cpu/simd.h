// Vectors of floats as wide as the target's registers, on GCC's vector extensions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "common/math.h"

namespace plsc {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr Ints kLane = lane_numbers(std::make_integer_sequence<int, kLanes>{});

inline Vec splat(float value) { return value - Vec{}; }

inline Vec& vector_at(float* address) { return *reinterpret_cast<Vec*>(address); }
inline const Vec& vector_at(const float* address) { return *reinterpret_cast<const Vec*>(address); }
inline const Ints& vector_at(const int32_t* address) { return *reinterpret_cast<const Ints*>(address); }
inline Vec load(const float* from) { return vector_at(from); }
inline void store(float* to, Vec value) { vector_at(to) = value; }

// Reads `count` floats, at most a vector's worth, and no memory past them; the other lanes get `fill`.
inline Vec load(const float* from, Index count, float fill = 0) {
  if (count >= kLanes) {
    return load(from);
  }
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(fill), (1u << count) - 1, from);
#elif defined(__AVX__)
  const Ints wanted = kLane < int(count);
  return wanted ? Vec(_mm256_maskload_ps(from, __m256i(wanted))) : splat(fill);
#else
  Vec value = splat(fill);
  for (Index lane = 0; lane < count; ++lane) {
    value[lane] = from[lane];
  }
  return value;
#endif
}

inline void store(float* to, Vec value, Index count) {
  if (count >= kLanes) {
    return store(to, value);
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#elif defined(__AVX__)
  _mm256_maskstore_ps(to, __m256i(kLane < int(count)), value);
#else
  for (Index lane = 0; lane < count; ++lane) {
    to[lane] = value[lane];
  }
#endif
}

// Calls visit(start, count) on each vector's worth of `size` floats; count is constant but for the last.
template <typename Visit>
[[gnu::always_inline]] inline void sweep(Index size, Visit visit) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) {
    visit(start, Index{kLanes});
  }
  if (start < size) {
    visit(start, size - start);
  }
}

// Interleaving a and b as a0 b0 a1 b1 ... fills two vectors. These functions give the first and the second.
inline Vec zip_low(Vec a, Vec b) { return __builtin_shuffle(a, b, kLane / 2 + kLane % 2 * kLanes); }
inline Vec zip_high(Vec a, Vec b) {
  return __builtin_shuffle(a, b, (kLane + kLanes) / 2 + kLane % 2 * kLanes);
}

// These undo that. They give the even and the odd lanes of `low` followed by `high`.
inline Vec evens(Vec low, Vec high) { return __builtin_shuffle(low, high, kLane * 2); }
inline Vec odds(Vec low, Vec high) { return __builtin_shuffle(low, high, kLane * 2 + 1); }

// Each round swaps the off-diagonal blocks of one size. Few of these shuffles cross a register's 128-bit
// halves.
template <int Block = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Vec (&square)[kLanes]) {
  constexpr Ints upper = kLane + (kLane & Block) / Block * (kLanes - Block);
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Block) {
      continue;
    }
    const Vec first = square[row];
    const Vec second = square[row + Block];
    square[row] = __builtin_shuffle(first, second, upper);
    square[row + Block] = __builtin_shuffle(first, second, upper + Block);
  }
  if constexpr (Block > 1) {
    transpose<Block / 2>(square);
  }
}

// exp(x) for x up to about 80, to 2 units in the last place; 0 below -80, and NaN for NaN.
inline Vec exponential(Vec x) {
  const float to_integer = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + to_integer;
  const Vec n = shifted - to_integer;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.0f / 5040);
  for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + coefficient;
  }
  // A float32 stores its exponent plus 127, in the 8 bits above its 23 bits of fraction.
  const Ints biased_exponent = ((Ints)shifted + 127) & 0xFF;
  const Vec power_of_two = (Vec)(biased_exponent << 23);
  return x < -80.0f ? Vec{} : series * power_of_two;
}

// Roots and reciprocals refine the processor's estimates with one step of Newton's method. Its divider would
// take several times as long.
template <>
struct Arithmetic<sizeof(Vec)> {
#if defined(__AVX512F__)
  // GCC 12 wrongly reports an uninitialised value in the forms without a mask.
  static constexpr __mmask16 all_lanes = 0xFFFF;
  static Vec rough_inverse_root(Vec x) { return _mm512_maskz_rsqrt14_ps(all_lanes, x); }
  static Vec rough_reciprocal(Vec x) { return _mm512_maskz_rcp14_ps(all_lanes, x); }
#elif defined(__AVX__)
  static Vec rough_inverse_root(Vec x) { return _mm256_rsqrt_ps(x); }
  static Vec rough_reciprocal(Vec x) { return _mm256_rcp_ps(x); }
#else
  static Vec rough_inverse_root(Vec x) { return 1 / Vec{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
  static Vec rough_reciprocal(Vec x) { return 1 / x; }
#endif
  static Vec root(Vec x) {
    const Vec inverse = rough_inverse_root(x + 2e-38f);
    const Vec rough = x * inverse;
    return rough * (1.5f - 0.5f * inverse * rough);
  }
  static Vec reciprocal(Vec x) {
    const Vec rough = rough_reciprocal(x);
    return rough + rough * (1 - x * rough);
  }
  static Vec exp(Vec x) { return exponential(x); }
  // Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
  static Vec erf(Vec x) {
    const Vec t = 1 / (1 + 0.3275911f * (x < 0 ? -x : x));
    const Vec series =
        ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
    const Vec size = 1 - series * exponential(-x * x);
    return x < 0 ? -size : size;
  }
};

// Calls visit(start, Vec{}) on each whole vector of `size` numbers, and visit(start, float{}) on each number
// left.
template <class Visit>
[[gnu::always_inline]] inline void by_vectors(Index size, Visit visit) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) {
    visit(start, Vec{});
  }
  for (; start < size; ++start) {
    visit(start, float{});
  }
}

// Such a `visit` uses `get` and `put`. `get` reads as many stored numbers as `like` holds. `put` stores them,
// and rounds to bfloat16 with `noise` XOR `more_noise`.
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Bits bits_at(const void* from) {
  return __builtin_convertvector(*static_cast<const Shorts*>(from), Bits);
}
template <class Stored>
float get(const Stored* from, float /*like*/) {
  return widened(*from);
}
inline Vec get(const float* from, Vec) { return load(from); }
inline Vec get(const BFloat16* from, Vec) { return Vec(bits_at(from) << 16); }

template <class Stored>
void put(Stored* to, float value, const uint16_t* noise = nullptr, uint16_t more_noise = 0) {
  store(value, noise ? *noise ^ more_noise : 0, *to);
}
inline void put(float* to, Vec value, const uint16_t* = nullptr, uint16_t = 0) { store(to, value); }
inline void put(BFloat16* to, Vec value, const uint16_t* noise, uint16_t more_noise) {
  *reinterpret_cast<Shorts*>(to) =
      __builtin_convertvector((Bits(value) + (bits_at(noise) ^ more_noise)) >> 16, Shorts);
}

// A sum of vectors and of single numbers.
struct Sum {
  Vec lanes{};
  float rest = 0;

  void add(Vec part) { lanes += part; }
  void add(float part) { rest += part; }
  float value() const {
    Vec all = lanes;
#pragma GCC unroll 4
    for (int distance = kLanes / 2; distance; distance /= 2) {
      all += __builtin_shuffle(all, kLane ^ distance);
    }
    return all[0] + rest;
  }
};

// Writes a vector, on its own boundary, past the caches.
inline void stream(float* to, Vec value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, value);
#elif defined(__AVX__)
  _mm256_stream_ps(to, value);
#else
  store(to, value);
#endif
}

inline float dot(const float* a, const float* b, int64_t length) {
  Vec even{};
  Vec odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
    even += vector_at(a + i) * vector_at(b + i);
    odd += vector_at(a + i + kLanes) * vector_at(b + i + kLanes);
  }
  even += odd;
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    sum += even[lane];
  }
  for (; i < length; ++i) {
    sum += a[i] * b[i];
  }
  return sum;
}

// How many floats lie between `address` and the next start of a cache line, which has 64 bytes.
inline uintptr_t floats_to_cache_line(const float* address) {
  return (-reinterpret_cast<uintptr_t>(address) & 63) / 4;
}

// Floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(int64_t size, float value = 0) : storage_(size + 16, value) {}
  float* data() { return storage_.data() + floats_to_cache_line(storage_.data()); }
  const float* data() const { return const_cast<Buffer*>(this)->data(); }

 private:
  std::vector<float> storage_;
};

// A long sum of short float sums, kept in double so that its error does not grow with the batch.
class Total {
 public:
  void add(Vec part) {
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes_[lane] += part[lane];
    }
  }
  double value() const {
    double sum = 0;
    for (double lane : lanes_) {
      sum += lane;
    }
    return sum;
  }

 private:
  double lanes_[kLanes] = {};
};

}  // namespace plsc
