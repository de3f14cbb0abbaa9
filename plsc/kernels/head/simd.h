// Vectors of the widest kind that the target has, and the threads that work on them.
#pragma once

#include <omp.h>

#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace plsc {

// A register block is kBlockRows x kBlockVectors accumulators: 24 of 32 registers, or 12 of 16.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kBlockVectors = 4;
#elif defined(__AVX__)
constexpr int kLanes = 8, kBlockVectors = 2;
#else
constexpr int kLanes = 4, kBlockVectors = 2;
#endif
constexpr int kBlockRows = 6;
constexpr int kPanel = kLanes * kBlockVectors;

typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Floats& vector_at(float* address) { return *reinterpret_cast<Floats*>(address); }
inline const Floats& vector_at(const float* address) { return *reinterpret_cast<const Floats*>(address); }
inline const Ints& vector_at(const int32_t* address) { return *reinterpret_cast<const Ints*>(address); }
inline Floats splat(float value) { return value - Floats{}; }
inline int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

// exp(x) for x up to about 80, to 2 units in the last place; 0 below -80, and NaN for NaN.
inline Floats exponential(Floats x) {
  const float to_integer = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Floats shifted = x * 1.44269504f + to_integer, n = shifted - to_integer;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + coefficient;
  const Floats power_of_two = (Floats)((((Ints)shifted + 127) & 0xFF) << 23);
  return x < -80.0f ? Floats{} : series * power_of_two;
}

inline float dot(const float* a, const float* b, int64_t length) {
  Floats even{}, odd{};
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

// Runs work(part, first, end) on `parts` contiguous shares of [0, count), one thread each. The shares do
// not depend on timing, so sums over them come out the same in every run.
template <class Work>
void in_parts(int64_t count, int parts, Work work) {
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
#ifdef __SSE2__
    // A converged softmax is full of denormals, which some processors multiply a hundred times slower.
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
#endif
    work(part, count * part / parts, count * (part + 1) / parts);
#ifdef __SSE2__
    _mm_setcsr(mode);
#endif
  }
}

inline int parts_for(int64_t count) {
  const int threads = omp_get_max_threads();
  return count < threads ? (count < 1 ? 1 : int(count)) : threads;
}

}  // namespace plsc
