// See fibers.h. _Float16 needs GCC 12.
#pragma once

struct __half {
  _Float16 value;
};

inline float __half2float(__half half) { return half.value; }
inline __half __float2half(float value) { return {_Float16(value)}; }
