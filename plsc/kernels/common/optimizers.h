// The optimizers' steps, element by element. The head and the backbone's update both take them.
#pragma once

#include "common/math.h"

namespace plsc {

// A weight and the optimizer's state for it: a velocity, Adam's two moments, or Adagrad's sum of squares.
template <class Real>
struct Element {
  Real w, first, second;
};

// Paddle's optimizers. Each first multiplies the weight by `keep`, and then adds `l2` times it to the
// gradient.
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
  PLSC_INLINE AdamW(float lr, float keep, float l2, float beta1, float beta2, float epsilon, float decay,
                    float first_power, float second_power)
      : keep(keep),
        l2(l2),
        beta1(beta1),
        beta2(beta2),
        loss(lr * decay),
        rate(lr * sqrtf(1 - second_power) / (1 - first_power)),
        floor(epsilon * sqrtf(1 - second_power)) {}

  template <class Real>
  PLSC_INLINE void step(Real gradient, Element<Real>& e) const {
    e.w *= keep;
    gradient += l2 * e.w;
    e.first = beta1 * e.first + (1 - beta1) * gradient;
    e.second = beta2 * e.second + (1 - beta2) * gradient * gradient;
    e.w -= loss * e.w +
           rate * e.first *
               Arithmetic<sizeof(Real)>::reciprocal(Arithmetic<sizeof(Real)>::root(e.second) + floor);
  }
};

struct Adagrad {
  float lr, keep, l2, epsilon;

  template <class Real>
  PLSC_INLINE void step(Real gradient, Element<Real>& e) const {
    e.w *= keep;
    gradient += l2 * e.w;
    e.first += gradient * gradient;
    e.w -= lr * gradient *
           Arithmetic<sizeof(Real)>::reciprocal(Arithmetic<sizeof(Real)>::root(e.first) + epsilon);
  }
};

}  // namespace plsc
