// What follows a convolution: batch norm, a residual sum, ReLU or PReLU, and 2x2 max pooling, each optional.
//
// A plane goes through all of them while it is in the first-level cache, and the backward pass recomputes it
// there, so the tensors between them never exist. The steps stay separate loops: a stage gives the same bits
// however it is cut up. One thread owns a channel, so the thread count does not change them either.
#pragma once

#include <limits>
#include <vector>

#include "cpu/simd.h"

namespace plsc::planes {

struct Planes {
  Index batch, channels, height, width;

  Index pixels() const { return height * width; }
  Index start(Index image, Index channel) const { return (image * channels + channel) * pixels(); }
};

// Each channel's mean and biased variance over the batch.
inline void measure_channels(const Planes& shape, const float* x, float* means, float* variances) {
  const double values = double(shape.batch) * shape.pixels();
#pragma omp parallel for schedule(static)
  for (Index channel = 0; channel < shape.channels; ++channel) {
    Total sum, squares;
    for (Index image = 0; image < shape.batch; ++image) {
      const float* plane = x + shape.start(image, channel);
      Vec part{};
      sweep(shape.pixels(), [&](Index i, Index count) { part += load(plane + i, count); });
      sum.add(part);
    }
    const float mean = sum.value() / values;
    // The variance takes a second sweep, because E[x^2] - E[x]^2 loses its digits in float32.
    for (Index image = 0; image < shape.batch; ++image) {
      const float* plane = x + shape.start(image, channel);
      Vec part{};
      sweep(shape.pixels(), [&](Index i, Index count) {
        const Vec centered = load(plane + i, count, mean) - mean;
        part += centered * centered;
      });
      squares.add(part);
    }
    means[channel] = mean;
    variances[channel] = squares.value() / values;
  }
}

// 2x2 windows at stride 2. The output's size says whether a last odd row or column has windows of its own.
class MaxPool {
 public:
  MaxPool(const Planes& in, const Planes& out) : in_(in), out_(out) {}

  void forward(const float* plane, float* pooled) const {
    for_windows(plane, [&](Index out, Index count, Index, Index, Index, const Vec(&corners)[4]) {
      store(pooled + out, largest(corners), count);
    });
  }

  // As in Paddle, the first of equal maxima takes the whole gradient.
  void backward(const float* plane, const float* pooled_grad, float* grad) const {
    if (in_.height > 2 * out_.height || in_.width > 2 * out_.width) {
      std::fill_n(grad, in_.pixels(), 0.f);
    }
    // The top row is written last, because the bottom row may be the same row.
    for_windows(plane,
                [&](Index out, Index count, Index top, Index bottom, Index width, const Vec(&corners)[4]) {
                  const Vec maximum = largest(corners);
                  Vec unclaimed = load(pooled_grad + out, count);
                  Vec shares[4];
                  for (int i = 0; i < 4; ++i) {
                    shares[i] = corners[i] == maximum ? unclaimed : Vec{};
                    unclaimed = corners[i] == maximum ? Vec{} : unclaimed;
                  }
                  store_pairs(grad + bottom, width, shares[2], shares[3]);
                  store_pairs(grad + top, width, shares[0], shares[1]);
                });
  }

 private:
  static constexpr float kOutside = -std::numeric_limits<float>::infinity();

  // It keeps a NaN, which is the only value that differs from itself.
  static Vec larger(Vec a, Vec b) { return (b > a) | (b != b) ? b : a; }
  static Vec largest(const Vec (&v)[4]) { return larger(larger(v[0], v[1]), larger(v[2], v[3])); }

  static void load_pairs(const float* row, Index width, Vec& left, Vec& right) {
    const Vec low = load(row, width, kOutside);
    const Vec high = width > kLanes ? load(row + kLanes, width - kLanes, kOutside) : low;
    left = evens(low, high);
    right = odds(low, high);
  }

  static void store_pairs(float* row, Index width, Vec left, Vec right) {
    store(row, zip_low(left, right), width);
    if (width > kLanes) {
      store(row + kLanes, zip_high(left, right), width - kLanes);
    }
  }

  template <typename Visit>
  void for_windows(const float* plane, Visit visit) const {
    const Planes in = in_;
    const Planes out = out_;
    for (Index down = 0; down < out.height; ++down) {
      for (Index across = 0; across < out.width; across += kLanes) {
        const Index count = out.width - across;
        const Index width = std::min(2 * count, in.width - 2 * across);
        const Index top = 2 * (down * in.width + across);
        const Index bottom = 2 * down + 1 < in.height ? top + in.width : top;
        Vec corners[4];
        load_pairs(plane + top, width, corners[0], corners[1]);
        load_pairs(plane + bottom, width, corners[2], corners[3]);
        visit(down * out.width + across, count, top, bottom, width, corners);
      }
    }
  }

  Planes in_, out_;
};

enum class Activation { kNone, kRelu, kPrelu };
enum class Pooling { kNone, kRoundDown, kRoundUp };

// All but the first are written only if the stage has such an input.
struct Gradients {
  float *x, *scale, *bias, *shortcut, *slope;
};

struct Stage {
  Planes in;
  const float *mean, *inverse_std, *scale, *bias;  // all null without batch norm
  bool batch_statistics;                           // whether mean and inverse_std depend on the input
  const float* shortcut;                           // or null
  Activation activation;
  const float* slope;
  Pooling pooling;

  Planes out() const {
    if (pooling == Pooling::kNone) {
      return in;
    }
    // Paddle pools a side of 1 to 1 either way.
    const auto halve = [&](Index side) {
      const bool rounds_up = pooling == Pooling::kRoundUp || side == 1;
      return (side + rounds_up) / 2;
    };
    return {in.batch, in.channels, halve(in.height), halve(in.width)};
  }

  void forward(const float* x, float* y) const {
    const Planes out = this->out();
    const bool pools = pooling != Pooling::kNone;
    const bool activates = activation != Activation::kNone;
#pragma omp parallel
    {
      std::vector<float> scratch(in.pixels());
#pragma omp for schedule(static) collapse(2)
      for (Index image = 0; image < in.batch; ++image) {
        for (Index channel = 0; channel < in.channels; ++channel) {
          const float* plane = x + in.start(image, channel);
          float* result = y + out.start(image, channel);
          float* work = pools ? scratch.data() : result;
          if (mean) {
            plane = normalize(channel, plane, work);
          }
          if (shortcut) {
            add(shortcut + in.start(image, channel), work);
          }
          if (activates) {
            plane = activate(channel, plane, work);
          }
          if (pools) {
            MaxPool(in, out).forward(plane, result);
          }
        }
      }
    }
  }

  // `other_grad` is added to x's gradient, unless it is null. A stage that has a shortcut must activate or
  // pool, since y_grad is otherwise the shortcut's gradient.
  void backward(const float* x, const float* y_grad, const float* other_grad, Gradients by) const {
    const Planes out = this->out();
    const bool pools = pooling != Pooling::kNone;
    const bool activates = activation != Activation::kNone;
    float* z_grad = shortcut ? by.shortcut : by.x;
#pragma omp parallel
    {
      std::vector<float> normalized(in.pixels());
      std::vector<float> activated(in.pixels());
#pragma omp for schedule(static)
      for (Index channel = 0; channel < in.channels; ++channel) {
        Total slope_sum, sum, weighted_sum;
        for (Index image = 0; image < in.batch; ++image) {
          const float* plane = x + in.start(image, channel);
          const float* grad = y_grad + out.start(image, channel);
          float* result = z_grad + in.start(image, channel);
          const float* z =
              mean && (activates || pools) ? normalize(channel, plane, normalized.data()) : plane;
          if (shortcut) {
            add(shortcut + in.start(image, channel), normalized.data());
          }
          if (pools) {
            MaxPool(in, out).backward(activates ? activate(channel, z, activated.data()) : z, grad, result);
            grad = result;
          }
          if (activates) {
            grad = activate_backward(channel, z, grad, result, slope_sum);
          }
          if (mean) {
            add_norm_sums(channel, plane, grad, sum, weighted_sum);
          }
        }
        if (activation == Activation::kPrelu) {
          by.slope[channel] = slope_sum.value();
        }
        if (mean) {
          by.bias[channel] = sum.value();
          by.scale[channel] = weighted_sum.value() * inverse_std[channel];
          normalize_backward(channel, x, activates || pools ? z_grad : y_grad, by.scale[channel],
                             by.bias[channel], by.x);
        }
        if (other_grad) {
          for (Index image = 0; image < in.batch; ++image) {
            add(other_grad + in.start(image, channel), by.x + in.start(image, channel));
          }
        }
      }
    }
  }

 private:
  float slope_of(Index channel) const { return activation == Activation::kPrelu ? slope[channel] : 0; }

  void add(const float* plane, float* total) const {
    sweep(in.pixels(), [=](Index i, Index count) {
      store(total + i, load(total + i, count) + load(plane + i, count), count);
    });
  }

  float* normalize(Index channel, const float* x, float* z) const {
    const float center = mean[channel];
    const float gain = scale[channel] * inverse_std[channel];
    const float shift = bias[channel];
    sweep(in.pixels(),
          [=](Index i, Index count) { store(z + i, (load(x + i, count) - center) * gain + shift, count); });
    return z;
  }

  float* activate(Index channel, const float* z, float* y) const {
    const float leak = slope_of(channel);
    // ReLU is not computed as a slope of 0, because 0 * -inf is NaN.
    const bool leaks = activation == Activation::kPrelu;
    sweep(in.pixels(), [=](Index i, Index count) {
      const Vec value = load(z + i, count);
      const Vec if_negative = leaks ? leak * value : Vec{};
      store(y + i, value <= 0 ? if_negative : value, count);
    });
    return y;
  }

  float* activate_backward(Index channel, const float* z, const float* y_grad, float* z_grad,
                           Total& slope_sum) const {
    const float leak = slope_of(channel);
    Vec part{};
    sweep(in.pixels(), [&](Index i, Index count) {
      const Vec value = load(z + i, count);
      const Vec grad = load(y_grad + i, count);
      part += value > 0 ? Vec{} : value * grad;
      store(z_grad + i, value > 0 ? grad : leak * grad, count);
    });
    slope_sum.add(part);
    return z_grad;
  }

  void add_norm_sums(Index channel, const float* x, const float* z_grad, Total& sum,
                     Total& weighted_sum) const {
    const float center = mean[channel];
    Vec part{};
    Vec weighted_part{};
    sweep(in.pixels(), [&](Index i, Index count) {
      const Vec grad = load(z_grad + i, count);
      part += grad;
      weighted_part += grad * (load(x + i, count) - center);
    });
    sum.add(part);
    weighted_sum.add(weighted_part);
  }

  // Writes the input's gradient for the channel's planes in the whole batch.
  void normalize_backward(Index channel, const float* x, const float* z_grad, float scale_grad,
                          float bias_grad, float* x_grad) const {
    const double values = double(in.batch) * in.pixels();
    const float center = mean[channel];
    const float gain = scale[channel] * inverse_std[channel];
    const float offset = bias_grad / values;
    const float tilt = scale_grad * inverse_std[channel] / values;
    const bool coupled = batch_statistics;
    for (Index image = 0; image < in.batch; ++image) {
      const Index start = in.start(image, channel);
      sweep(in.pixels(), [=](Index i, Index count) {
        Vec grad = load(z_grad + start + i, count);
        if (coupled) {
          grad -= offset + tilt * (load(x + start + i, count) - center);
        }
        store(x_grad + start + i, gain * grad, count);
      });
    }
  }
};

}  // namespace plsc::planes
