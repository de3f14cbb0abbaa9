// Checks the backbone's kernels against plain loops in double, on buffers of exactly the stated sizes.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "cpu/backbone/convolution.h"
#include "cpu/backbone/stage.h"

using namespace plsc;
using namespace plsc::backbone;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

std::mt19937 generator(0);

Index pick(Index low, Index high) { return std::uniform_int_distribution<Index>(low, high)(generator); }

Floats noise(Index count) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

Floats unwritten(Index count) { return Floats(count, NAN); }

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("wrong: %s\n", what);
  std::exit(1);
}

void expect_near(const Floats& ours, const Doubles& truth, const char* what) {
  double largest = 1;
  for (double value : truth) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < truth.size(); ++i) expect(std::abs(ours[i] - truth[i]) <= 1e-5 * largest, what);
}

Axis random_axis() {
  Axis axis{pick(1, 9), pick(1, 3), pick(1, 3), pick(1, 2), pick(0, 2), pick(0, 2)};
  return axis.padded() >= axis.reach() ? axis : random_axis();
}

void check_convolution(Index groups, Index group_channels, Index group_filters) {
  const ConvShape shape{pick(0, 7), groups * group_channels, groups * group_filters,
                        groups,     random_axis(),           random_axis()};
  const Axis y = shape.y, x = shape.x;
  const Floats input = noise(shape.batch * shape.channels * y.size * x.size);
  const Floats filter = noise(shape.filters * group_channels * y.kernel * x.kernel);
  const Floats grad = noise(shape.batch * shape.filters * y.out() * x.out());

  Doubles output(grad.size()), input_grad(input.size()), filter_grad(filter.size());
  const Index taps = y.kernel * x.kernel, depth = group_channels * taps, pixels = y.out() * x.out();
  for (Index out = 0; out < Index(grad.size()); ++out) {
    const Index image = out / pixels / shape.filters, f = out / pixels % shape.filters;
    for (Index tap = 0; tap < taps; ++tap) {
      const Index down = out % pixels / x.out() * y.stride + tap / x.kernel * y.dilation - y.pad_before;
      const Index across = out % x.out() * x.stride + tap % x.kernel * x.dilation - x.pad_before;
      if (down < 0 || down >= y.size || across < 0 || across >= x.size) continue;
      for (Index c = 0; c < group_channels; ++c) {
        const Index channel = f / group_filters * group_channels + c, weight = f * depth + c * taps + tap;
        const Index in = ((image * shape.channels + channel) * y.size + down) * x.size + across;
        output[out] += double(input[in]) * filter[weight];
        input_grad[in] += double(grad[out]) * filter[weight];
        filter_grad[weight] += double(grad[out]) * input[in];
      }
    }
  }

  Floats ours = unwritten(grad.size()), to_input = unwritten(input.size()),
         to_filter = unwritten(filter.size());
  Convolution(shape, false).forward(input.data(), filter.data(), ours.data());
  Convolution(shape, true)
      .backward(input.data(), filter.data(), grad.data(), to_input.data(), to_filter.data());
  expect_near(ours, output, "convolution");
  expect_near(to_input, input_grad, "convolution's input gradient");
  expect_near(to_filter, filter_grad, "convolution's filter gradient");

  Floats input_alone = unwritten(input.size()), filter_alone = unwritten(filter.size());
  Convolution(shape, false).backward(input.data(), filter.data(), grad.data(), input_alone.data(), nullptr);
  Convolution(shape, true).backward(input.data(), filter.data(), grad.data(), nullptr, filter_alone.data());
  expect(input_alone == to_input && filter_alone == to_filter, "gradients differ from run to run");
}

// Batch norm, PReLU and pooling. Its ReLU and partial forms are checked against Paddle's ops.
void check_stage(Pooling pooling) {
  const Planes in{pick(3, 5), pick(1, 4), pick(1, 6), pick(3, 70)};
  const Index channels = in.channels, values = in.batch * in.pixels();
  const Floats x = noise(channels * values), scale = noise(channels), bias = noise(channels),
               slope = noise(channels);
  Floats mean = unwritten(channels), inverse_std = unwritten(channels);
  measure_channels(in, x.data(), mean.data(), inverse_std.data());
  for (float& variance : inverse_std) variance = 1 / std::sqrt(variance);
  const Stage stage{in,   mean.data(),        inverse_std.data(), scale.data(), bias.data(),
                    true, Activation::kPrelu, slope.data(),       false,        pooling};
  const Planes out = stage.out();
  const Floats grad = noise(out.batch * channels * out.pixels());

  Doubles y(grad.size()), x_grad(x.size()), scale_grad(channels), bias_grad(channels), slope_grad(channels);
  const Index window = pooling == Pooling::kNone ? 1 : 2;
  for (Index c = 0; c < channels; ++c) {
    const auto at = [&](Index i) { return in.start(i / in.pixels(), c) + i % in.pixels(); };
    double center = 0, variance = 0;
    for (Index i = 0; i < values; ++i) center += double(x[at(i)]) / values;
    for (Index i = 0; i < values; ++i) variance += std::pow(x[at(i)] - center, 2) / values;
    const auto unit = [&](Index i) { return (x[i] - center) / std::sqrt(variance); };
    const auto z = [&](Index i) { return unit(i) * scale[c] + bias[c]; };
    const auto activated = [&](Index i) { return z(i) > 0 ? z(i) : slope[c] * z(i); };
    for (Index i = 0; i < out.batch * out.pixels(); ++i) {
      const Index image = i / out.pixels(), top = i % out.pixels() / out.width * window,
                  left = i % out.width * window;
      Index best = -1;
      for (Index down = top; down < std::min(top + window, in.height); ++down)
        for (Index across = left; across < std::min(left + window, in.width); ++across) {
          const Index candidate = in.start(image, c) + down * in.width + across;
          if (best < 0 || activated(candidate) > activated(best)) best = candidate;
        }
      const Index result = out.start(image, c) + i % out.pixels();
      y[result] = activated(best);
      x_grad[best] = grad[result] * (z(best) > 0 ? 1.0 : slope[c]);
      slope_grad[c] += grad[result] * std::min(z(best), 0.0);
      bias_grad[c] += x_grad[best];
      scale_grad[c] += x_grad[best] * unit(best);
    }
    for (Index i = 0; i < values; ++i)
      x_grad[at(i)] = (x_grad[at(i)] - (bias_grad[c] + unit(at(i)) * scale_grad[c]) / values) * scale[c] /
                      std::sqrt(variance);
  }

  Floats ours = unwritten(y.size()), to_x = unwritten(x.size());
  Floats to_scale = unwritten(channels), to_bias = unwritten(channels), to_slope = unwritten(channels);
  stage.forward(x.data(), ours.data());
  stage.backward(x.data(), grad.data(), to_x.data(), to_scale.data(), to_bias.data(), to_slope.data());
  expect_near(ours, y, "stage");
  expect_near(to_x, x_grad, "stage's input gradient");
  expect_near(to_scale, scale_grad, "scale's gradient");
  expect_near(to_bias, bias_grad, "bias's gradient");
  expect_near(to_slope, slope_grad, "slope's gradient");
}

int main() {
  for (int trial = 0; trial < 24; ++trial) {
    omp_set_num_threads(1 + trial % 3);
    check_convolution(1, pick(1, 140), pick(1, 20));
    check_convolution(1, pick(1, 20), pick(1, 140));
    check_convolution(pick(2, 3), pick(1, 9), pick(1, 9));
    check_convolution(pick(1, 140), 1, 1);
    for (Pooling pooling : {Pooling::kNone, Pooling::kRoundDown, Pooling::kRoundUp}) check_stage(pooling);
  }
  std::printf("right with %d lanes\n", kLanes);
}
