// From a chunk of the table to the exponentials of its logits: gather, one matrix product, one pass over it.
#pragma once

#include "problem.cuh"

namespace plsc::gpu {

template <class Product>
__global__ void convert_features(const float* features, int64_t count, Product* out) {
  if (thread_index() < count) {
    narrow(features[thread_index()], out[thread_index()]);
  }
}

// A thread keeps this many of its loads from a centre in registers, which covers 512 columns. It reads any
// further columns again each time.
constexpr int kHeld = 4;

// Calls visit(number, column) for those of the held loads that lie before `end`.
template <class Visit>
__device__ __forceinline__ void each_held(int own, int stride, int end, Visit visit) {
#pragma unroll
  for (int h = 0; h < kHeld; ++h) {
    if (own + h * stride < end) {
      visit(h, own + h * stride);
    }
  }
}

// Each warp takes one centre.
template <class Row, class Product, int N>
__global__ void gather_centers(Problem p, Table table, Chunk chunk, Product* centers) {
  if (warp_index() >= int64_t(chunk.padded) * p.sub_centers) {
    return;
  }
  const int center = int(warp_index());
  const int in_chunk = center % chunk.padded;
  const int first = center / chunk.padded * p.dim;
  Product* out = centers + int64_t(center) * p.dim;
  if (in_chunk >= chunk.classes) {
    for (int d = lane() * N; d < p.dim; d += kWarp * N) {
      save(Floats<N>{}, out + d);
    }
    return;
  }
  const Row row(table, p.row(chunk.first + in_chunk));
  const int own = lane() * N;
  const int stride = kWarp * N;
  Elements<N> held[kHeld];
  each_held(own, stride, p.dim, [&](int h, int d) { held[h] = row.template stored<N>(first + d); });
  each_held(own, stride, p.dim, [&](int h, int) { held[h] = row.caught_up(held[h]); });
  auto each_column = [&](auto visit) {
    each_held(own, stride, p.dim, [&](int h, int d) { visit(d, held[h]); });
#pragma unroll 1
    for (int d = own + kHeld * stride; d < p.dim; d += stride) {
      visit(d, row.template read<N>(first + d));
    }
  };
  float squares = 0;
  if (p.normalize) {
    each_column([&](int, const Elements<N>& now) {
      for (int i = 0; i < N; ++i) {
        squares += now.at[i].w * now.at[i].w;
      }
    });
  }
  const float inverse = p.normalize ? inverse_norm(over_warp<Sum>(squares)) : 1;
  each_column([&](int d, const Elements<N>& now) {
    Floats<N> unit;
    for (int i = 0; i < N; ++i) {
      unit.at[i] = now.at[i].w * inverse;
    }
    save(unit, out + d);
  });
}

// The logits of kLogitPack classes with one image. A class's logit is that of its nearest sub-centre, or of
// the first one if several tie.
struct Negatives {
  float logit[kLogitPack];  // kNoLogit for the target and the padding
  int pulled[kLogitPack];   // the sub-centre that gets a gradient; -1 if the class is filtered

  template <class Product>
  __device__ __forceinline__ Negatives(const Problem& p, const Chunk& chunk, const Product* cosines,
                                       int first, int target) {
    Floats<kLogitPack> best = load<kLogitPack>(cosines + first);
#pragma unroll
    for (int i = 0; i < kLogitPack; ++i) {
      pulled[i] = 0;
    }
    for (int k = 1; k < p.sub_centers; ++k) {
      const Floats<kLogitPack> other = load<kLogitPack>(cosines + k * chunk.padded + first);
#pragma unroll
      for (int i = 0; i < kLogitPack; ++i) {
        if (other.at[i] > best.at[i]) {
          best.at[i] = other.at[i];
          pulled[i] = k;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kLogitPack; ++i) {
      const bool counts = first + i < chunk.classes && first + i != target;
      logit[i] = counts ? negative_logit(best.at[i], p.scale, p.threshold) : kNoLogit;
      if (is_filtered(best.at[i], p.threshold)) {
        pulled[i] = -1;
      }
    }
  }
};

// Each block takes one image and computes exp(logit - top), where top is the image's largest negative logit
// in this chunk. `out` may be `cosines`. The totals are summed before rounding. They include the filtered
// classes, whose `out` is 0.
template <class Product>
__global__ void __launch_bounds__(1024)
    exponentiate(Problem p, Chunk chunk, const Product* cosines, Product* out, Sums* sums) {
  const int64_t b = blockIdx.x;
  const int64_t start = b * chunk.padded * p.sub_centers;
  const int64_t place = p.target[b] - chunk.first;
  const int target = place >= 0 && place < chunk.classes ? int(place) : -1;
  const int own_first = threadIdx.x * kLogitPack;
  const int stride = blockDim.x * kLogitPack;
  const Correction correction = Correction::of(p.correction);
  float top = kNoLogit;
  float largest = kNoLogit;
  for (int first = own_first; first < chunk.padded; first += stride) {
    const Negatives negatives(p, chunk, cosines + start, first, target);
#pragma unroll
    for (int i = 0; i < kLogitPack; ++i) {
      top = fmaxf(top, negatives.logit[i] + correction.at(chunk.first + first + i));
      largest = fmaxf(largest, negatives.logit[i]);
    }
  }
  top = over_block<Largest>(top, kNoLogit);
  largest = p.correction ? over_block<Largest>(largest, kNoLogit) : top;

  const float shift = top == kNoLogit ? 0 : top;  // with no negative at all, exp(kNoLogit - top) would be 1
  float total = 0;
  for (int first = own_first; first < chunk.padded; first += stride) {
    const Negatives negatives(p, chunk, cosines + start, first, target);
    Floats<kLogitPack> weights;
#pragma unroll
    for (int i = 0; i < kLogitPack; ++i) {
      weights.at[i] = __expf(negatives.logit[i] + correction.at(chunk.first + first + i) - shift);
      total += weights.at[i];
    }
    for (int k = 0; k < p.sub_centers; ++k) {
      Floats<kLogitPack> own;
#pragma unroll
      for (int i = 0; i < kLogitPack; ++i) {
        own.at[i] = negatives.pulled[i] == k ? weights.at[i] : 0;
      }
      save(own, out + start + k * chunk.padded + first);
    }
  }
  total = over_block<Sum>(total, 0.0f);
  if (threadIdx.x == 0) {
    sums[b] = {top, total, largest};
  }
}

// The same where a class has one centre and there is neither filtering nor a correction. A block of
// divide_up(chunk.padded, kHeld * kLogitPack) threads holds its row in registers, and so reads it once.
template <class Product>
__global__ void __launch_bounds__(1024, sizeof(Product) == 2 ? kLargestBlocksAtOnce : 1)
    exponentiate_plain(Problem p, Chunk chunk, const Product* cosines, Product* out, Sums* sums) {
  const int64_t b = blockIdx.x;
  const int64_t start = b * chunk.padded;
  const int64_t place = p.target[b] - chunk.first;
  const int target = place >= 0 && place < chunk.classes ? int(place) : -1;
  const int own = threadIdx.x * kLogitPack;
  const int stride = blockDim.x * kLogitPack;
  Words<Product, kLogitPack> held[kHeld];
  each_held(own, stride, chunk.padded,
            [&](int h, int first) { held[h] = Words<Product, kLogitPack>::at(cosines + start + first); });
  auto logits = [&](int h, int first) {
    Floats<kLogitPack> logit = held[h].widened();
    for (float& one : logit.at) {
      one *= p.scale;
    }
    const bool has_target = unsigned(target - first) < kLogitPack;  // A negative difference wraps around.
    if (has_target || first + kLogitPack > chunk.classes) {
#pragma unroll
      for (int i = 0; i < kLogitPack; ++i) {
        if (first + i >= chunk.classes || first + i == target) {
          logit.at[i] = kNoLogit;
        }
      }
    }
    return logit;
  };
  float top = kNoLogit;
  float total = 0;
  each_held(own, stride, chunk.padded, [&](int h, int first) {
    for (const float logit : logits(h, first).at) {
      top = fmaxf(top, logit);
    }
  });
  top = over_block<Largest>(top, kNoLogit);
  const float shift = top == kNoLogit ? 0 : top;
  each_held(own, stride, chunk.padded, [&](int h, int first) {
    Floats<kLogitPack> weights = logits(h, first);
    for (float& weight : weights.at) {
      weight = __expf(weight - shift);
      total += weight;
    }
    save(weights, out + start + first);
  });
  total = over_block<Sum>(total, 0.0f);
  if (threadIdx.x == 0) {
    sums[b] = {top, total, top};
  }
}

// The work on a chunk that both sweeps share; the second does it only for chunks that the cache did not keep.
template <class Row, class Product, int N>
class Exponentials {
 public:
  Exponentials(Device& device, const Problem& p, const Table& table)
      : device_(device),
        p_(p),
        table_(table.weights_alone()),
        features_(device.allocate(p.batch * p.dim * sizeof(Product))),
        centers_(device.allocate(p.centers_in(p.chunk(0)) * p.dim * sizeof(Product))) {
    device.launch_threads(convert_features<Product>, p.batch * p.dim, p.features, p.batch * p.dim,
                          as<Product>(features_));
  }

  // Returns the exponentials as [batch, centres of the chunk]. They lie at `destination` if that is not null,
  // and are valid until the next call.
  Matrix compute(const Chunk& chunk, void* destination, Sums* sums) {
    cosines_.reset();
    device_.launch_warps(gather_centers<Row, Product, N>, p_.centers_in(chunk), p_, table_, chunk,
                         as<Product>(centers_));
    cosines_ = device_.multiply(p_.precision(), {features_.get(), p_.batch, p_.dim},
                                {centers_.get(), p_.centers_in(chunk), p_.dim, true});
    Product* out = destination ? static_cast<Product*>(destination) : as<Product>(cosines_);
    static_assert(kMostChunkClasses <= 1024 * kHeld * kLogitPack);
    const int threads = int(round_up(divide_up(chunk.padded, kHeld * kLogitPack), kWarp));
    const bool is_plain = p_.sub_centers == 1 && std::isinf(p_.threshold) && !p_.correction;
    device_.launch(is_plain ? exponentiate_plain<Product> : exponentiate<Product>, p_.batch, threads, p_,
                   chunk, as<Product>(cosines_), out, sums);
    return {out, p_.batch, p_.centers_in(chunk)};
  }

  // The centres of the chunk that was computed last.
  Matrix centers(const Chunk& chunk) const { return {centers_.get(), p_.centers_in(chunk), p_.dim}; }

 private:
  Device& device_;
  const Problem& p_;
  Table table_;
  Buffer features_, centers_, cosines_;
};

}  // namespace plsc::gpu
