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
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(fill), (1u << count) - 1, from);
#elif defined(__AVX__)
  const Ints wanted = kLane < int(count);
  return wanted ? Vec(_mm256_maskload_ps(from, __m256i(wanted))) : splat(fill);
#else
  Vec value = splat(fill);
  for (Index lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
}

inline void store(float* to, Vec value, Index count) {
  if (count >= kLanes) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#elif defined(__AVX__)
  _mm256_maskstore_ps(to, __m256i(kLane < int(count)), value);
#else
  for (Index lane = 0; lane < count; ++lane) to[lane] = value[lane];
#endif
}

// Calls visit(start, count) on each vector's worth of `size` floats; count is constant but for the last.
template <typename Visit>
[[gnu::always_inline]] inline void sweep(Index size, Visit visit) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) visit(start, Index{kLanes});
  if (start < size) visit(start, size - start);
}

// a0 b0 a1 b1 ... takes two vectors: these are the first and the second.
inline Vec zip_low(Vec a, Vec b) { return __builtin_shuffle(a, b, kLane / 2 + kLane % 2 * kLanes); }
inline Vec zip_high(Vec a, Vec b) {
  return __builtin_shuffle(a, b, (kLane + kLanes) / 2 + kLane % 2 * kLanes);
}

// The inverse: the even and the odd lanes of `low` followed by `high`.
inline Vec evens(Vec low, Vec high) { return __builtin_shuffle(low, high, kLane * 2); }
inline Vec odds(Vec low, Vec high) { return __builtin_shuffle(low, high, kLane * 2 + 1); }

[[gnu::always_inline]] inline void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      zipped[2 * row] = zip_low(square[row], square[row + kLanes / 2]);
      zipped[2 * row + 1] = zip_high(square[row], square[row + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[row] = zipped[row];
  }
}

// exp(x) for x up to about 80, to 2 units in the last place; 0 below -80, and NaN for NaN.
inline Vec exponential(Vec x) {
  const float to_integer = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + to_integer, n = shifted - to_integer;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.0f / 5040);
  for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + coefficient;
  const Vec power_of_two = (Vec)((((Ints)shifted + 127) & 0xFF) << 23);
  return x < -80.0f ? Vec{} : series * power_of_two;
}

inline float dot(const float* a, const float* b, int64_t length) {
  Vec even{}, odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
    even += vector_at(a + i) * vector_at(b + i);
    odd += vector_at(a + i + kLanes) * vector_at(b + i + kLanes);
  }
  even += odd;
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += even[lane];
  for (; i < length; ++i) sum += a[i] * b[i];
  return sum;
}

// Floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(int64_t size, float value = 0) : storage_(size + 16, value) {}
  float* data() { return storage_.data() + (-reinterpret_cast<uintptr_t>(storage_.data()) & 63) / 4; }
  const float* data() const { return const_cast<Buffer*>(this)->data(); }

 private:
  std::vector<float> storage_;
};

// A long sum of short float sums, kept in double so that its error does not grow with the batch.
class Total {
 public:
  void add(Vec part) {
    for (int lane = 0; lane < kLanes; ++lane) lanes_[lane] += part[lane];
  }
  double value() const {
    double sum = 0;
    for (double lane : lanes_) sum += lane;
    return sum;
  }

 private:
  double lanes_[kLanes] = {};
};

}  // namespace plsc
