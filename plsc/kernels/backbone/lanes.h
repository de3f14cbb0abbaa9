// Vectors of floats as wide as the target's registers, on GCC's vector extensions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX__)
#include <immintrin.h>
#endif

namespace plsc::backbone {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr Ints kLane = lane_numbers(std::make_integer_sequence<int, kLanes>{});

inline Vec splat(float value) { return value - Vec{}; }

inline Vec load(const float* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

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

}  // namespace plsc::backbone
