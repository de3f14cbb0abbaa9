// The second sweep: the centres' gradient, by one matrix product a chunk, written out or applied in place.
//
// The gradient by a logit is its exponential times a factor of the image. Weighing the features by that
// factor lets the product take the exponentials as the first sweep left them, with no second pass over them.
#pragma once

#include <optional>

#include "exponentials.cuh"

namespace plsc::gpu {

// The weights are scaled to this sum, whatever the loss scale is. The product then lies high in float16's
// range and cannot leave it, which matters because the update comes after the overflow check.
constexpr float kSumOfWeights = 1 << 14;

// What the first sweep left, and the loss's gradient by its statistics.
struct Upstream {
  const float* statistics;  // [2, batch]
  const float* gradient;    // [2, batch]
  void* cache;
};

// Each warp takes one image in one chunk, and no block has two chunks. The product with a chunk's `weighed`,
// `stride` numbers apart, is to be multiplied by its `unit`.
template <class Product>
__global__ void weigh_features(Problem p, Upstream up, const Sums* sums, int64_t stride, Product* weighed,
                               float* units) {
  const int64_t warps = round_up(p.batch, kThreads / kWarp);
  const int64_t chunk = warp_index() / warps;
  const int64_t b = warp_index() % warps;
  auto weight = [&](int64_t b) {
    return up.gradient[b] * p.scale * expf(sums[chunk * p.batch + b].top - up.statistics[b]);
  };
  float sum = 0;
  for (int64_t other = threadIdx.x; other < p.batch; other += blockDim.x) {
    sum += fabsf(weight(other));
  }
  sum = over_block<Sum>(sum, 0.0f);
  if (b == 0 && lane() == 0) {
    units[chunk] = sum / kSumOfWeights;
  }
  if (b >= p.batch) {
    return;
  }
  const float factor = sum == 0 ? 0 : weight(b) / sum * kSumOfWeights;
  for (int64_t at = b * p.dim + lane(); at < (b + 1) * p.dim; at += kWarp) {
    narrow(p.features[at] * factor, weighed[chunk * stride + at]);
  }
}

// What the images pull at their own centres, in float32. The first image of each such centre owns its sum.
struct TargetPulls {
  int32_t* owner;  // [classes * sub_centers]: an image, or -1
  float* sums;     // [batch, dim]
};

// Each warp takes one image.
static __global__ void sum_target_pulls(Problem p, const int64_t* target_centers, const float* by_target,
                                        TargetPulls pulls) {
  const int64_t b = warp_index();
  if (b >= p.batch || target_centers[b] < 0) {
    return;
  }
  float* sum = pulls.sums + b * p.dim;
  for (int64_t first = 0; first < p.batch; first += kWarp) {
    const int64_t seen = first + lane();
    unsigned alike = __ballot_sync(kAllLanes, seen < p.batch && target_centers[seen] == target_centers[b]);
    // Each round takes the lowest lane whose bit is set, and then clears that bit.
    for (; alike; alike &= alike - 1) {
      const int64_t other = first + __ffs(alike) - 1;
      if (other < b) {
        return;
      }
      for (int d = lane(); d < p.dim; d += kWarp) {
        sum[d] = (other == b ? 0 : sum[d]) + by_target[other] * p.features[other * p.dim + d];
      }
    }
  }
  if (lane() == 0) {
    pulls.owner[target_centers[b]] = int32_t(b);
  }
}

// The two uses of a gradient. `with` calls work(take), and take(column, gradient, elements) is for one class.
struct WriteOut {
  float* out;  // [classes, sub_centers * dim]

  template <class Row, class Work>
  __device__ void with(const Table& table, const Row&, int64_t place, Work work) const {
    work([to = out + place * table.width](int column, const auto& gradient, auto) {
      save(gradient, to + column);
    });
  }
  __device__ void end(const Table&, int64_t) const {}
  __device__ bool is_skipped() const { return false; }
};

struct TakeStep {
  Update update;

  __device__ bool is_skipped() const { return update.is_skipped(); }
  template <class Row, class Work>
  __device__ void with(const Table&, const Row& row, int64_t, Work work) const {
    const RoundingNoise noise = update.noise(1);
    update.rule.with([&](auto optimizer) {
      work([&](int column, const auto& gradient, auto now) {
        for (int i = 0; i < int(sizeof gradient.at / sizeof(float)); ++i) {
          optimizer.step(gradient.at[i], now.at[i]);
        }
        row.write(column, now, noise);
      });
    });
  }
  __device__ void end(const Table& table, int64_t row) const { update.mark(table, row, 1); }
};

// Each warp takes one class, since its sub-centres share one mark. `negative_pulls` is the chunk's product.
template <class Row, class Product, int N, class Use>
__global__ void __launch_bounds__(kThreads, 2)
    use_gradients(Problem p, Table table, Chunk chunk, const Product* negative_pulls, const float* unit,
                  TargetPulls targets, Use use) {
  if (warp_index() >= chunk.classes || use.is_skipped()) {
    return;
  }
  const int64_t place = chunk.first + warp_index();
  const int64_t index = p.row(place);
  const Row row(table, index);
  const float negative_unit = *unit;
  for (int k = 0; k < p.sub_centers; ++k) {
    const Product* negative = negative_pulls + (int64_t(k) * chunk.padded + warp_index()) * p.dim;
    const int64_t owner = targets.owner[place * p.sub_centers + k];
    auto whole_pull = [&](Floats<N> pull, int d) {
      const Floats<N> own = owner >= 0 ? load<N>(targets.sums + owner * p.dim + d) : Floats<N>{};
      for (int i = 0; i < N; ++i) {
        pull.at[i] = pull.at[i] * negative_unit + own.at[i];
      }
      return pull;
    };
    const int own = lane() * N;
    const int stride = kWarp * N;
    Elements<N> held[kHeld];
    Floats<N> pulls[kHeld];
    each_held(own, stride, p.dim, [&](int h, int d) {
      held[h] = row.template stored<N>(k * p.dim + d);
      pulls[h] = load<N>(negative + d);
    });
    each_held(own, stride, p.dim, [&](int h, int d) {
      held[h] = row.caught_up(held[h]);
      pulls[h] = whole_pull(pulls[h], d);
    });
    auto each_column = [&](auto visit) {
      each_held(own, stride, p.dim, [&](int h, int d) { visit(d, held[h], pulls[h]); });
#pragma unroll 1
      for (int d = own + kHeld * stride; d < p.dim; d += stride) {
        visit(d, row.template read<N>(k * p.dim + d), whole_pull(load<N>(negative + d), d));
      }
    };
    float inverse = 1;
    float along = 0;
    if (p.normalize) {
      float squares = 0;
      each_column([&](int, const Elements<N>& now, const Floats<N>& pull) {
        for (int i = 0; i < N; ++i) {
          squares += now.at[i].w * now.at[i].w;
          along += pull.at[i] * now.at[i].w;
        }
      });
      inverse = inverse_norm(over_warp<Sum>(squares));
      along = over_warp<Sum>(along) * inverse * inverse * inverse;
    }
    use.with(table, row, place, [&](auto take) {
      each_column([&](int d, const Elements<N>& now, Floats<N> gradient) {
        for (int i = 0; i < N; ++i) {
          gradient.at[i] = through_normalisation(gradient.at[i] * inverse, now.at[i].w, along);
        }
        take(k * p.dim + d, gradient, now);
      });
    });
  }
  use.end(table, index);
}

template <class Row, class Product, int N, class Use>
void sweep_chunks(Device& device, const Problem& p, const Table& table, const Upstream& up, Use use) {
  const Cache cache(p, up.cache);
  const int64_t owner_bytes = p.classes * p.sub_centers * sizeof(int32_t);
  const int64_t elements = p.batch * p.dim;
  const Buffer owners = device.allocate(owner_bytes);
  const Buffer sums = device.allocate(elements * sizeof(float));
  const int64_t group = std::min(p.chunks(), kChunksAtOnce);
  const int64_t stride = round_up(elements, 128);
  const Buffer weighed = device.allocate(group * stride * sizeof(Product));
  const Buffer units = device.allocate(group * sizeof(float));
  const TargetPulls targets{as<int32_t>(owners), as<float>(sums)};
  device.set_bytes(targets.owner, 0xFF, owner_bytes);
  device.launch_warps(sum_target_pulls, p.batch, p, cache.target_centers(), up.gradient + p.batch, targets);

  std::optional<Exponentials<Row, Product, N>> again;
  for (int64_t number = 0; number < p.chunks(); ++number) {
    const Chunk chunk = p.chunk(number);
    const void* exponentials = cache.exponentials(chunk);
    const int64_t in_group = number % group;
    if (in_group == 0) {
      device.launch_warps(weigh_features<Product>,
                          std::min(group, p.chunks() - number) * round_up(p.batch, kThreads / kWarp), p, up,
                          cache.sums(number), stride, as<Product>(weighed), as<float>(units));
    }
    if (!exponentials) {
      if (!again) {
        again.emplace(device, p, table);
      }
      exponentials = again->compute(chunk, nullptr, cache.sums(number)).data;  // the same Sums as before
    }
    const Buffer pulls = device.multiply(p.precision(), {exponentials, p.batch, p.centers_in(chunk), true},
                                         {as<Product>(weighed) + in_group * stride, p.batch, p.dim});
    device.launch_warps(use_gradients<Row, Product, N, Use>, chunk.classes, p, table, chunk,
                        as<Product>(pulls), as<float>(units) + in_group, targets, use);
  }
}

template <class Use>
void sweep_backward(Device& device, const Problem& p, const Table& table, const Upstream& up, Use use) {
  with_row_type(table, [&](auto row) {
    with_product_type(p, table, [&](auto product, auto width) {
      sweep_chunks<typename decltype(row)::type, decltype(product), decltype(width)::value>(device, p, table,
                                                                                            up, use);
    });
  });
}

// Writes the gradient to `out`, which is [classes, sub_centers * dim].
inline void center_gradient(Device& device, const Problem& p, const Table& table, const Upstream& up,
                            float* out) {
  sweep_backward(device, p, table.weights_alone(), up, WriteOut{out});
}

// Refreshes the stale rows of a lazy table, then takes one step on the sampled rows.
inline void update_centers(Device& device, const Problem& p, const Table& table, const Upstream& up,
                           const Update& update) {
  rewrite(device, table, update, update.stale, update.stale_count);
  sweep_backward(device, p, table, up, TakeStep{update});
}

}  // namespace plsc::gpu
