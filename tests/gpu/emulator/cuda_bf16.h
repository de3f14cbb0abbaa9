// See fibers.h.
#pragma once

#include "common/math.h"

struct __nv_bfloat16 {
  plsc::BFloat16 value;
};

inline float __bfloat162float(__nv_bfloat16 half) { return plsc::widened(half.value); }

inline __nv_bfloat16 __float2bfloat16(float value) {
  __nv_bfloat16 half{{0x7FFF}};
  if (!std::isnan(value)) {
    plsc::store(value, plsc::nearest(value), half.value);
  }
  return half;
}
