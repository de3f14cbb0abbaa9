// Number types and arithmetic that every family uses, on a CPU and on a GPU alike.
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

PLSC_INLINE constexpr int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

// cpu/simd.h has these for vectors.
template <size_t Bytes>
struct Arithmetic {
  PLSC_INLINE static float root(float x) { return sqrtf(x); }
  PLSC_INLINE static float reciprocal(float x) { return 1 / x; }
  PLSC_INLINE static float erf(float x) { return erff(x); }
#ifdef __CUDA_ARCH__
  PLSC_INLINE static float exp(float x) { return __expf(x); }
#else
  PLSC_INLINE static float exp(float x) { return expf(x); }
#endif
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

// Returns the noise with which `store` rounds to nearest, ties to even.
PLSC_INLINE uint16_t nearest(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return uint16_t(0x7FFF + ((bits >> 16) & 1));
}

}  // namespace plsc
