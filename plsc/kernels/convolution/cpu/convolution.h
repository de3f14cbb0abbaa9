// Two-dimensional convolution of NCHW tensors and its gradients.
//
// Each thread takes a fixed slice of the batch and works through it a few images at a time. The filter's
// gradient is summed within each slice and then over the slices in order, so timing never changes a result.
// In the forward pass of a single image, the threads share its channels.
#pragma once

#include <omp.h>

#include "finish.h"
#include "panels.h"

namespace plsc::convolution {

struct Axis {
  Index size, kernel, stride, dilation, pad_before, pad_after;

  Index padded() const { return pad_before + size + pad_after; }
  Index reach() const { return dilation * (kernel - 1) + 1; }
  Index out() const { return (padded() - reach()) / stride + 1; }
};

struct ConvShape {
  Index batch, channels, filters, groups;
  Axis y, x;
};

// One group of a convolution. A depthwise convolution is handled as a single group.
class Convolution {
 public:
  Convolution(const ConvShape& shape, bool sums_filter_grad)
      : depthwise_(shape.groups == shape.channels && shape.groups == shape.filters),
        groups_(depthwise_ ? 1 : shape.groups),
        batch_(shape.batch),
        channels_(shape.channels / groups_),
        filters_(shape.filters / groups_),
        in_pixels_(shape.y.size * shape.x.size),
        out_pixels_(shape.y.out() * shape.x.out()),
        taps_(shape.y.kernel * shape.x.kernel),
        depth_(depthwise_ ? taps_ : channels_ * taps_) {
    slices_ = std::min<Index>(omp_get_max_threads(), batch_);
    if (sums_filter_grad) {
      slices_ = std::min(slices_, kPartialFloats / (depth_ * filters_));
    }
    slices_ = std::max<Index>(slices_, 1);
    const Index enough_images = divide_up(kChunkPixels, out_pixels_);
    const Index slice_images = divide_up(batch_, slices_);
    chunk_ = std::max<Index>(std::min(enough_images, slice_images), 1);

    const Axis y = shape.y;
    const Axis x = shape.x;
    const auto padded_row = [&](Index image, Index down, Index across) {
      return ((image * y.padded() + down) * x.padded() + across) * kPanel;
    };
    padded_rows_ = chunk_ * y.padded() * x.padded();
    interior_ = grid(chunk_, y.size, x.size, [&](Index image, Index down, Index across) {
      return padded_row(image, down + y.pad_before, across + x.pad_before);
    });
    windows_ = grid(chunk_, y.out(), x.out(), [&](Index image, Index down, Index across) {
      return padded_row(image, down * y.stride, across * x.stride);
    });
    window_ = grid(depth_ / taps_, y.kernel, x.kernel, [&](Index channel, Index down, Index across) {
      return Panels::offset(padded_rows_, channel) + padded_row(0, down * y.dilation, across * x.dilation);
    });
    consecutive_ = consecutive_rows(std::max(chunk_ * out_pixels_, depth_));
    out_channels_ =
        tabulate(filters_, [&](Index filter) { return Panels::offset(chunk_ * out_pixels_, filter); });
  }

  void forward(const float* input, const float* filter, const Finish& finish, float* output) const {
    for (Index group = 0; group < groups_; ++group) {
      const Panels weights = by_filter(filter + group * filters_ * depth_);
      if (slices_ == 1) {
        forward_slice(0, group, input, weights, finish, output);
        continue;
      }
#pragma omp parallel for schedule(static)
      for (Index slice = 0; slice < slices_; ++slice) {
        forward_slice(slice, group, input, weights, finish, output);
      }
    }
  }

  // A gradient whose pointer is null is not computed.
  void backward(const float* input, const float* filter, const float* output_grad, float* input_grad,
                float* filter_grad) const {
    for (Index group = 0; group < groups_; ++group) {
      const float* group_filter = filter + group * filters_ * depth_;
      const Panels weights = input_grad ? for_input_grad(group_filter) : Panels(0, 0);
      std::vector<Panels> partials;
      for (Index slice = 0; slice < slices_; ++slice) {
        partials.emplace_back(filter_grad ? depth_ : 0, filters_);
      }
#pragma omp parallel for schedule(static)
      for (Index slice = 0; slice < slices_; ++slice) {
        Panels in(filter_grad ? padded_rows_ : 0, channels_);
        Panels in_grad(input_grad ? padded_rows_ : 0, channels_);
        Panels out_grad(chunk_ * out_pixels_, filters_);
        in.clear();
        partials[slice].clear();
        for_chunks(slice, [&](Index first, Index images) {
          for (Index i = 0; i < images; ++i) {
            out_grad.read(output_grad + out_start(first + i, group), out_pixels_,
                          &consecutive_[i * out_pixels_]);
          }
          if (filter_grad) {
            for (Index i = 0; i < images; ++i) {
              in.read(input + in_start(first + i, group), in_pixels_, &interior_[i * in_pixels_]);
            }
            add_filter_grad(in, out_grad, images * out_pixels_, partials[slice]);
          }
          if (input_grad) {
            in_grad.clear();
            add_input_grad(out_grad, weights, images * out_pixels_, in_grad);
            for (Index i = 0; i < images; ++i) {
              in_grad.write(input_grad + in_start(first + i, group), in_pixels_, &interior_[i * in_pixels_]);
            }
          }
        });
      }
      if (filter_grad) {
        write_sum(partials, filter_grad + group * filters_ * depth_);
      }
    }
  }

 private:
  static constexpr Index kChunkPixels = 192;        // enough output pixels to pay for fetching the weights
  static constexpr Index kPartialFloats = 1 << 26;  // bounds the slices' copies of the filter's gradient

  template <typename OffsetOf>
  static Offsets grid(Index layers, Index height, Index width, OffsetOf offset_of) {
    Offsets offsets;
    offsets.reserve(layers * height * width);
    for (Index layer = 0; layer < layers; ++layer) {
      for (Index down = 0; down < height; ++down) {
        for (Index across = 0; across < width; ++across) {
          offsets.push_back(offset_of(layer, down, across));
        }
      }
    }
    return offsets;
  }

  template <typename Visit>
  void for_chunks(Index slice, Visit visit) const {
    const Index stop = batch_ * (slice + 1) / slices_;
    for (Index first = batch_ * slice / slices_; first < stop; first += chunk_) {
      visit(first, std::min(chunk_, stop - first));
    }
  }

  // Calls visit(first) for every `step` of `count` channels, on all threads if there is only one slice.
  template <typename Visit>
  void for_channels(Index count, Index step, Visit visit) const {
    if (slices_ > 1) {
      for (Index first = 0; first < count; first += step) {
        visit(first);
      }
      return;
    }
#pragma omp parallel for schedule(static)
    for (Index first = 0; first < count; first += step) {
      visit(first);
    }
  }

  void forward_slice(Index slice, Index group, const float* input, const Panels& weights,
                     const Finish& finish, float* output) const {
    Panels in(padded_rows_, channels_);
    Panels out(chunk_ * out_pixels_, filters_);
    if (padded_rows_ > chunk_ * in_pixels_) {
      in.clear();
    }
    for_chunks(slice, [&](Index first, Index images) {
      const auto read = [&](Index panel) {
        for (Index i = 0; i < images; ++i) {
          for (Index channel = panel; channel < std::min(panel + kPanel, channels_); channel += kLanes) {
            in.read(input + in_start(first + i, group), in_pixels_, &interior_[i * in_pixels_], channel);
          }
        }
      };
      const auto write = [&](Index panel) {
        const Index stop = std::min(panel + kPanel, filters_);
        for (Index i = 0; i < images; ++i) {
          float* planes = output + out_start(first + i, group);
          for (Index f = panel; f < stop; f += kLanes) {
            out.write(planes, out_pixels_, &consecutive_[i * out_pixels_], f);
          }
          for (Index f = panel; f < stop; ++f) {
            finish.apply(group * filters_ + f, planes + f * out_pixels_, out_pixels_);
          }
        }
      };
      // A panel goes through all its steps while it is in the cache. That holds for reading it only if the
      // convolution is depthwise, because other convolutions need all panels of the input.
      if (!depthwise_) {
        for_channels(channels_, kPanel, read);
      }
      for_channels(filters_, kPanel, [&](Index panel) {
        if (depthwise_) {
          read(panel);
        }
        correlate(in, weights, images * out_pixels_, panel, out);
        write(panel);
      });
    });
  }

  Index in_start(Index image, Index group) const {
    return (image * groups_ + group) * channels_ * in_pixels_;
  }
  Index out_start(Index image, Index group) const {
    return (image * groups_ + group) * filters_ * out_pixels_;
  }

  // The weights as rows [channel, tap] of filters.
  Panels by_filter(const float* filter) const {
    Panels weights(depth_, filters_);
#pragma omp parallel for schedule(static)
    for (Index first = 0; first < filters_; first += kLanes) {
      weights.read(filter, depth_, consecutive_.data(), first);
    }
    return weights;
  }

  // The weights as rows [tap, filter] of channels.
  Panels by_channel(const float* filter) const {
    Panels weights(taps_ * filters_, channels_);
    const Offsets rows =
        grid(1, filters_, taps_, [&](Index, Index f, Index tap) { return (tap * filters_ + f) * kPanel; });
#pragma omp parallel for schedule(static)
    for (Index f = 0; f < filters_; ++f) {
      weights.read(filter + f * depth_, taps_, &rows[f * taps_]);
    }
    return weights;
  }

  // The weights in the layout that add_input_grad reads.
  Panels for_input_grad(const float* filter) const {
    return depthwise_ ? by_filter(filter) : by_channel(filter);
  }

  // Computes one panel of the output, which starts at the filter `panel`.
  void correlate(const Panels& in, const Panels& weights, Index pixels, Index panel, Panels& out) const {
    if (!depthwise_) {
      multiply({in.at(0), windows_.data(), window_.data(), weights.at(panel), out.at(panel),
                consecutive_.data(), pixels, depth_, false},
               filters_ - panel);
      return;
    }
    for (Index channel = panel; channel < std::min(panel + kPanel, channels_); channel += kLanes) {
      correlate_depthwise(in.at(channel), weights.at(channel), pixels, out.at(channel));
    }
  }

  // It sums several pixels at once, because each sum must wait for its previous term.
  void correlate_depthwise(const float* in, const float* weights, Index pixels, float* out) const {
    constexpr int kPixels = 8;
    for (Index first = 0; first < pixels; first += kPixels) {
      const float* windows[kPixels];
#pragma GCC unroll 8
      for (int i = 0; i < kPixels; ++i) {
        windows[i] = in + windows_[std::min(first + i, pixels - 1)];
      }
      Vec sums[kPixels] = {};
      for (Index tap = 0; tap < taps_; ++tap) {
        const Vec weight = load(weights + tap * kPanel);
        const Index offset = window_[tap];
#pragma GCC unroll 8
        for (int i = 0; i < kPixels; ++i) {
          sums[i] += load(windows[i] + offset) * weight;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kPixels; ++i) {
        if (first + i < pixels) {
          store(out + (first + i) * kPanel, sums[i]);
        }
      }
    }
  }

  void add_filter_grad(const Panels& in, const Panels& out_grad, Index pixels, Panels& sums) const {
    if (depthwise_) {
      for (Index channel = 0; channel < channels_; channel += kLanes) {
        for (Index tap = 0; tap < taps_; ++tap) {
          const float* from = in.at(channel) + window_[tap];
          const float* grad = out_grad.at(channel);
          float* to = sums.at(channel) + tap * kPanel;
          Vec sum{};
          for (Index pixel = 0; pixel < pixels; ++pixel) {
            sum += load(from + windows_[pixel]) * load(grad + pixel * kPanel);
          }
          store(to, load(to) + sum);
        }
      }
      return;
    }
    for (Index f = 0; f < filters_; f += kPanel) {
      multiply({in.at(0), window_.data(), windows_.data(), out_grad.at(f), sums.at(f), consecutive_.data(),
                depth_, pixels, true},
               filters_ - f);
    }
  }

  // Each tap adds its share to the pixels that it read, which serves every stride alike.
  void add_input_grad(const Panels& out_grad, const Panels& weights, Index pixels, Panels& sums) const {
    if (depthwise_) {
      for (Index channel = 0; channel < channels_; channel += kLanes) {
        for (Index tap = 0; tap < taps_; ++tap) {
          const Vec weight = load(weights.at(channel) + tap * kPanel);
          const float* grad = out_grad.at(channel);
          float* to = sums.at(channel) + window_[tap];
          for (Index pixel = 0; pixel < pixels; ++pixel) {
            store(to + windows_[pixel], load(to + windows_[pixel]) + weight * load(grad + pixel * kPanel));
          }
        }
      }
      return;
    }
    for (Index channel = 0; channel < channels_; channel += kPanel) {
      for (Index tap = 0; tap < taps_; ++tap) {
        multiply({out_grad.at(0), consecutive_.data(), out_channels_.data(),
                  weights.at(channel) + tap * filters_ * kPanel, sums.at(channel) + window_[tap],
                  windows_.data(), pixels, filters_, true},
                 channels_ - channel);
      }
    }
  }

  void write_sum(const std::vector<Panels>& partials, float* filter_grad) const {
#pragma omp parallel for schedule(static)
    for (Index first = 0; first < filters_; first += kLanes) {
      float* sums = partials[0].at(first);
      for (Index slice = 1; slice < slices_; ++slice) {
        const float* part = partials[slice].at(first);
        for (Index row = 0; row < depth_ * kPanel; row += kPanel) {
          store(sums + row, load(sums + row) + load(part + row));
        }
      }
      partials[0].write(filter_grad, depth_, consecutive_.data(), first);
    }
  }

  bool depthwise_;
  Index groups_, batch_, channels_, filters_, in_pixels_, out_pixels_, taps_;
  Index depth_;  // weights per filter
  Index slices_, chunk_, padded_rows_;
  Offsets interior_;      // where a chunk's input pixels lie among its padded rows
  Offsets windows_;       // where each output pixel's window starts there
  Offsets window_;        // from a window's start to each input that a weight multiplies
  Offsets consecutive_;   // rows one after another
  Offsets out_channels_;  // from an output row's start to each of its channels
};

}  // namespace plsc::convolution
