// The mathematics between a transformer's matrix products, element by element. `Real` is float, or a CPU's
// vector.
#pragma once

#include "common/math.h"

namespace plsc {

struct Relu6 {
  template <class Real>
  PLSC_INLINE static Real value(Real z) {
    const Real capped = z > 6 ? 6 : z;
    return z < 0 ? 0 : capped;
  }
  template <class Real>
  PLSC_INLINE static Real slope(Real z) {
    return z > 0 && z < 6 ? Real{} + 1 : Real{};
  }
};

struct Gelu {
  // The share of the normal distribution below z.
  template <class Real>
  PLSC_INLINE static Real below(Real z) {
    return 0.5f + 0.5f * Arithmetic<sizeof(Real)>::erf(z * 0.70710678f);
  }
  template <class Real>
  PLSC_INLINE static Real value(Real z) {
    return z * below(z);
  }
  template <class Real>
  PLSC_INLINE static Real slope(Real z) {
    return below(z) + z * 0.39894228f * Arithmetic<sizeof(Real)>::exp(-0.5f * z * z);
  }
};

// What a branch adds to the residual stream.
template <class Real>
PLSC_INLINE Real residual(Real branch, Real bias, Real factor) {
  return factor * (branch + bias);
}

// The gradient of a layer norm's input. `unit` is the normalised input and `g` its gradient. `sum` and
// `along` are the row's sums of g and of g * unit, and `share` is one over the row's length.
template <class Real>
PLSC_INLINE Real through_layer_norm(Real g, Real unit, float sum, float along, float share,
                                    float inverse_std) {
  return inverse_std * (g - share * (sum + along * unit));
}

}  // namespace plsc
