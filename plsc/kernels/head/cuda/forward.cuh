// The first sweep: each image's log-sum-exp over the negatives, its target's cosine, and their gradients by
// the feature. The negatives take two matrix products a chunk; the target is worked out apart, in float32.
#pragma once

#include "exponentials.cuh"

namespace plsc::gpu {

// The products of some consecutive chunks, which one launch adds up.
struct Pulls {
  const void* of[kChunksAtOnce];
  int count;
};

// A warp for each image adds those chunks to its log-sum-exp, and their weighted centres to their mean.
template <class Product>
__global__ void add_chunks(Problem p, bool is_first, const Sums* sums, Pulls pulls, double* running,
                           float* statistics, float* directions) {
  const int64_t b = warp_index();
  if (b >= p.batch) {
    return;
  }
  const Sums own = lane() < pulls.count ? sums[lane() * p.batch + b] : Sums{kNoLogit, 0, kNoLogit};
  const double before = is_first ? double(kNoLogit) : running[b];
  const double top = fmax(before, double(over_warp<Largest>(own.top)));
  const double total = over_warp<Sum>(own.total * exp(own.top - top));
  const double after = total == 0 ? before : top + log(exp(before - top) + total);
  const float old_share = float(exp(before - after));
  const float own_share = own.total == 0 ? 0 : float(p.scale * exp(own.top - after));
  for (int start = 0; start < p.dim; start += kWarp) {
    const int64_t at = b * p.dim + start + lane();
    const bool inside = start + lane() < p.dim;
    float sum = is_first || !inside ? 0 : old_share * directions[at];
    for (int chunk = 0; chunk < pulls.count; ++chunk) {
      // Every lane gets the share that the lane with the number `chunk` holds.
      const float share = __shfl_xor_sync(kAllLanes, own_share, lane() ^ chunk);
      if (inside) {
        sum += share * widened(static_cast<const Product*>(pulls.of[chunk])[at]);
      }
    }
    if (inside) {
      directions[at] = sum;
    }
  }
  const float found = over_warp<Largest>(own.largest);
  __syncwarp();  // every lane has read `running`
  float& largest = statistics[2 * p.batch + b];
  if (lane() == 0) {
    running[b] = after;
    statistics[b] = float(after);
    largest = is_first ? found : fmaxf(largest, found);
  }
}

// Each warp takes one image, and finds its target's nearest sub-centre and the cosine with it.
template <class Row>
__global__ void measure_targets(Problem p, Table table, float* cosines, float* directions,
                                int64_t* target_centers) {
  const int64_t b = warp_index();
  if (b >= p.batch) {
    return;
  }
  float* direction = directions + b * p.dim;
  if (p.target[b] < 0) {
    for (int d = lane(); d < p.dim; d += kWarp) {
      direction[d] = 0;
    }
    if (lane() == 0) {
      cosines[b] = 0;
      target_centers[b] = -1;
    }
    return;
  }
  const Row row(table, p.row(p.target[b]));
  float best = 0;
  float best_inverse = 1;
  int nearest = 0;
  for (int k = 0; k < p.sub_centers; ++k) {
    float squares = 0;
    float product = 0;
    for (int d = lane(); d < p.dim; d += kWarp) {
      const float w = row.template weights<1>(k * p.dim + d).at[0];
      squares += w * w;
      product += w * p.features[b * p.dim + d];
    }
    const float inverse = p.normalize ? inverse_norm(over_warp<Sum>(squares)) : 1;
    const float cosine = over_warp<Sum>(product) * inverse;
    if (k == 0 || cosine > best) {
      best = cosine;
      best_inverse = inverse;
      nearest = k;
    }
  }
  for (int d = lane(); d < p.dim; d += kWarp) {
    direction[d] = row.template weights<1>(nearest * p.dim + d).at[0] * best_inverse;
  }
  if (lane() == 0) {
    cosines[b] = best;
    target_centers[b] = p.target[b] * p.sub_centers + nearest;
  }
}

template <class Row, class Product, int N>
void sweep_negatives(Device& device, const Problem& p, const Table& table, float* statistics,
                     float* directions, const Cache& cache) {
  Exponentials<Row, Product, N> exponentials(device, p, table);
  const Buffer running = device.allocate(p.batch * sizeof(double));
  for (int64_t first = 0; first < p.chunks(); first += kChunksAtOnce) {
    Pulls pulls{{}, int(std::min<int64_t>(kChunksAtOnce, p.chunks() - first))};
    Buffer held[kChunksAtOnce];
    for (int i = 0; i < pulls.count; ++i) {
      const Chunk chunk = p.chunk(first + i);
      const Matrix weights = exponentials.compute(chunk, cache.exponentials(chunk), cache.sums(first + i));
      held[i] = device.multiply(p.precision(), weights, exponentials.centers(chunk));
      pulls.of[i] = held[i].get();
    }
    device.launch_warps(add_chunks<Product>, p.batch, p, first == 0, cache.sums(first), pulls,
                        as<double>(running), statistics, directions);
  }
}

// The results:
// - statistics [3, batch] has the negatives' log-sum-exp, the target's cosine (0 if another shard has the
//   target), and the largest negative logit.
// - directions [2, batch, dim] has the gradients of the first two statistics by the feature.
// - cache_memory [Cache::bytes(p)] is for the second sweep.
inline void sweep_forward(Device& device, const Problem& p, const Table& table, float* statistics,
                          float* directions, void* cache_memory) {
  const Cache cache(p, cache_memory);
  with_row_type(table, [&](auto row) {
    using Row = typename decltype(row)::type;
    with_product_type(p, table, [&](auto product, auto width) {
      sweep_negatives<Row, decltype(product), decltype(width)::value>(device, p, table, statistics,
                                                                      directions, cache);
    });
    device.launch_warps(measure_targets<Row>, p.batch, p, table.weights_alone(), statistics + p.batch,
                        directions + p.batch * p.dim, cache.target_centers());
  });
}

}  // namespace plsc::gpu
