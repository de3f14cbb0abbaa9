// Batch norm in training, then a residual sum, then an activation, on NHWC images in half precision. The last
// two are optional.
//
// Each direction is two sweeps over the image: one sums over its rows, and one applies the totals. The
// backward sweeps compute the activation again, so only x is kept.
#pragma once

#include "batch_norm/formulas.h"
#include "cuda/columns.cuh"

namespace plsc::gpu::norm {

using namespace columns;
using columns::Shape;

// Each of these is float32, with one number for each channel.
struct Parameters {
  const float *scale, *bias;
  const float* slope;         // PReLU's; null with an activation means ReLU
  float *mean, *inverse_std;  // of the batch: written forward, read backward
};

struct Gradients {
  float *scale, *bias, *slope;
};

// norm(x) = x * factor + offset. Every kernel must round this alike, to agree on which values are above 0.
struct Line {
  float factor, offset;

  __device__ static Line of(float scale, float bias, float mean, float inverse_std) {
    return {scale * inverse_std, fmaf(-mean, scale * inverse_std, bias)};
  }
  __device__ float operator()(float x) const { return fmaf(x, factor, offset); }
};

// Moments are taken about the first row, so that a mean far from zero does not cancel the variance's digits.
template <class Half>
__global__ void __launch_bounds__(kBlock, 1) sum_moments(Shape shape, const Half* x, float* out) {
  const Channels origin = own_channels(shape, x);
  Channels sums[2] = {};
  for_rows<1>(shape, &x, true, [&](int64_t, const Channels* v) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float distance = v[0].at[i] - origin.at[i];
      sums[0].at[i] += distance;
      sums[1].at[i] += distance * distance;
    }
  });
  publish(shape, sums, out);
}

template <class Half>
struct Forward {
  const Half *x, *shortcut;
  Half* y;
};

template <class Half, bool kActivates, bool kAdds>
__global__ void __launch_bounds__(kBlock, 1)
    normalize(Shape shape, Forward<Half> io, Parameters p, Running running, const float* sums) {
  const Channels slope = own_channels(shape, p.slope);
  Channels line[2];
  derive_factors<2>(shape, sums, line, [&](int c, const float* totals, float* out) {
    const float shift = totals[0] / shape.rows;
    const float mean = widened(io.x[c]) + shift;
    const float spread = totals[1] / shape.rows - shift * shift;
    const float variance = spread < 0 ? 0 : spread;  // fmaxf would drop a NaN
    const float inverse_std = running.inverse_std(variance);
    const Line own = Line::of(p.scale[c], p.bias[c], mean, inverse_std);
    out[0] = own.factor;
    out[1] = own.offset;
    if (shape.part() != 0) {
      return;
    }
    p.mean[c] = mean;
    p.inverse_std[c] = inverse_std;
    running.move(c, mean, variance);
  });
  const Half* inputs[] = {io.x, io.shortcut};
  for_rows<1 + kAdds>(shape, inputs, false, [&](int64_t at, const Channels* v) {
    Channels y;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      float z = Line{line[0].at[i], line[1].at[i]}(v[0].at[i]);
      if constexpr (kAdds) {
        z += v[1].at[i];
      }
      y.at[i] = kActivates && !(z > 0) ? z * slope.at[i] : z;
    }
    save(y, io.y + at);
  });
}

template <class Half>
struct Backward {
  const Half *by_y, *x;
  const Half* by_other;  // x's gradient from another reader, to be added; or null
  Half* by_x;
  // These two are null unless there is both a shortcut and an activation. Without an activation, by_y is
  // the shortcut's gradient.
  const Half* shortcut;
  Half* by_shortcut;
};

// Sums g, g * (x - mean) and by_y * min(z, 0) over the rows, where z is the activation's input and g is the
// gradient of z.
template <class Half, bool kActivates, bool kAdds>
__global__ void __launch_bounds__(kBlock, 1)
    sum_gradients(Shape shape, Backward<Half> io, Parameters p, float* out) {
  const Channels mean = own_channels(shape, p.mean);
  const Channels inverse_std = own_channels(shape, p.inverse_std);
  const Channels scale = own_channels(shape, p.scale);
  const Channels bias = own_channels(shape, p.bias);
  const Channels slope = own_channels(shape, p.slope);
  Line line[kPack];
  for (int i = 0; i < kPack; ++i) {
    line[i] = Line::of(scale.at[i], bias.at[i], mean.at[i], inverse_std.at[i]);
  }
  Channels sums[3] = {};
  const Half* inputs[] = {io.by_y, io.x, io.shortcut};
  for_rows<2 + kAdds>(shape, inputs, true, [&](int64_t at, const Channels* v) {
    Channels g = v[0];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      float z = line[i](v[1].at[i]);
      if constexpr (kAdds) {
        z += v[2].at[i];
      }
      if (kActivates && !(z > 0)) {
        sums[2].at[i] += g.at[i] * z;
        g.at[i] *= slope.at[i];
      }
      sums[0].at[i] += g.at[i];
      sums[1].at[i] += g.at[i] * (v[1].at[i] - mean.at[i]);
    }
    if constexpr (kAdds) {
      save(g, io.by_shortcut + at);
    }
  });
  publish(shape, sums, out);
}

template <class Half, bool kActivates, bool kAddsOther>
__global__ void __launch_bounds__(kBlock, 1)
    differentiate(Shape shape, Backward<Half> io, Parameters p, Gradients by, const float* sums) {
  const Channels slope = own_channels(shape, p.slope);
  Channels f[4];  // the Line, and then by_x = f[0] * g + f[2] * x + f[3]
  derive_factors<3>(shape, sums, f, [&](int c, const float* totals, float* out) {
    const float inverse_std = p.inverse_std[c];
    const float by_scale = totals[1] * inverse_std;
    const Line own = Line::of(p.scale[c], p.bias[c], p.mean[c], inverse_std);
    out[0] = own.factor;
    out[1] = own.offset;
    out[2] = -own.factor * inverse_std * by_scale / shape.rows;
    out[3] = -own.factor * totals[0] / shape.rows - out[2] * p.mean[c];
    if (shape.part() != 0) {
      return;
    }
    by.scale[c] = by_scale;
    by.bias[c] = totals[0];
    if (by.slope) {
      by.slope[c] = totals[2];
    }
  });
  const Half* inputs[] = {io.by_y, io.x, io.by_other};
  for_rows<2 + kAddsOther>(shape, inputs, false, [&](int64_t at, const Channels* v) {
    Channels by_x;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float x = v[1].at[i];
      const float z = Line{f[0].at[i], f[1].at[i]}(x);
      const float g = kActivates && !(z > 0) ? v[0].at[i] * slope.at[i] : v[0].at[i];
      by_x.at[i] = f[0].at[i] * g + (f[2].at[i] * x + f[3].at[i]);
      if constexpr (kAddsOther) {
        by_x.at[i] += v[2].at[i];
      }
    }
    save(by_x, io.by_x + at);
  });
}

// `sums` is scratch memory for shape.sums_size() floats.
template <class Half>
void forward(Device& device, Shape shape, Forward<Half> io, Parameters p, Running running, bool activates,
             float* sums) {
  device.launch(sum_moments<Half>, shape.blocks(), kBlock, shape, io.x, sums);
  with_flags(activates, io.shortcut, [&](auto activation, auto adds) {
    device.launch(normalize<Half, activation, adds>, shape.blocks(), kBlock, shape, io, p, running, sums);
  });
}

template <class Half>
void backward(Device& device, Shape shape, Backward<Half> io, Parameters p, Gradients by, bool activates,
              float* sums) {
  with_flags(activates, io.shortcut, [&](auto activation, auto adds) {
    device.launch(sum_gradients<Half, activation, adds>, shape.blocks(), kBlock, shape, io, p, sums);
  });
  if (io.shortcut) {  // The first sweep has already taken the gradient through the activation.
    io.by_y = io.by_shortcut;
    activates = false;
  }
  with_flags(activates, io.by_other, [&](auto activation, auto adds) {
    device.launch(differentiate<Half, activation, adds>, shape.blocks(), kBlock, shape, io, p, by, sums);
  });
}

}  // namespace plsc::gpu::norm
