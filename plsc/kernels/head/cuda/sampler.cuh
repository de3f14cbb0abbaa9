// The sample of one step: the same rows in the same order as head/cpu/sampler.h draws on a CPU.
#pragma once

#include <algorithm>

#include "cuda/threads.cuh"
#include "head/formulas.h"

namespace plsc::gpu {

struct Shard {
  int64_t first_class, classes;

  // A label's row, or -1 if another shard owns it.
  __device__ int64_t row_of(int64_t label) const {
    return label >= first_class && label < first_class + classes ? label - first_class : -1;
  }
};

static __global__ void take_all_rows(const int64_t* labels, int64_t batch, Shard shard, int64_t* index,
                                     int64_t* target) {
  const int64_t i = thread_index();
  if (i < shard.classes) {
    index[i] = i;
  }
  if (i < batch) {
    target[i] = shard.row_of(labels[i]);
  }
}

// The positives are sorted by counting, a warp for each label: a batch is too short for a sort to pay.
// distinct[b] is the label's row if it is here and no earlier label has it, else -1.
static __global__ void drop_repeats(const int64_t* labels, int64_t batch, Shard shard, int64_t* distinct) {
  const int64_t b = warp_index();
  if (b >= batch) {
    return;
  }
  const int64_t row = shard.row_of(labels[b]);
  int repeats = 0;
  for (int64_t other = lane(); row >= 0 && other < b; other += kWarp) {
    repeats += labels[other] == labels[b];
  }
  repeats = over_warp<Sum>(repeats);
  if (lane() == 0) {
    distinct[b] = repeats ? -1 : row;
  }
}

// Each warp places one label, and one further warp counts the positives.
static __global__ void place_positives(const int64_t* labels, int64_t batch, Shard shard,
                                       const int64_t* distinct, int64_t* index, int64_t* target,
                                       int64_t* positives) {
  const int64_t b = warp_index();
  if (b > batch) {
    return;
  }
  const int64_t row = b < batch ? shard.row_of(labels[b]) : shard.classes;
  int smaller = 0;
  for (int64_t other = lane(); row >= 0 && other < batch; other += kWarp) {
    smaller += distinct[other] >= 0 && distinct[other] < row;
  }
  smaller = over_warp<Sum>(smaller);
  if (lane() != 0) {
    return;
  }
  if (b == batch) {
    *positives = smaller;
    return;
  }
  target[b] = row >= 0 ? smaller : -1;
  if (distinct[b] >= 0) {
    index[smaller] = row;
  }
}

__device__ inline bool contains(const int64_t* ascending, int64_t count, int64_t value) {
  int64_t low = 0;
  int64_t high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (ascending[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low < count && ascending[low] == value;
}

// The start of the step's permutation, with -1 for what is positive or past the shard, and each block's
// number of negatives.
static __global__ void offer_negatives(int64_t offers, int64_t side, int64_t classes, StepKey key,
                                       const int64_t* index, const int64_t* positives, int64_t* offered,
                                       int* counts) {
  const int64_t position = thread_index();
  const int64_t row = position < offers ? shuffled(position, side, *key) : classes;
  const bool is_negative = row < classes && !contains(index, *positives, row);
  offered[position] = is_negative ? row : -1;
  const int count = over_block<Sum>(int(is_negative), 0);
  if (threadIdx.x == 0) {
    counts[blockIdx.x] = count;
  }
}

static __global__ void append_negatives(const int64_t* offered, const int* counts, const int64_t* positives,
                                        int64_t quota, int64_t* index) {
  __shared__ int in_warp[kThreads / kWarp];
  const int64_t row = offered[thread_index()];
  const unsigned negatives = __ballot_sync(kAllLanes, row >= 0);
  if (lane() == 0) {
    in_warp[threadIdx.x / kWarp] = __popc(negatives);
  }
  long long earlier = 0;
  for (unsigned block = threadIdx.x; block < blockIdx.x; block += blockDim.x) {
    earlier += counts[block];
  }
  int64_t place = *positives + over_block<Sum>(earlier, 0ll);  // its barrier also publishes in_warp
  for (unsigned warp = 0; warp < threadIdx.x / kWarp; ++warp) {
    place += in_warp[warp];
  }
  const unsigned earlier_lanes = (1u << lane()) - 1;
  place += __popc(negatives & earlier_lanes);
  if (row >= 0 && place < quota) {
    index[place] = row;
  }
}

inline int64_t longest_sample(int64_t batch, int64_t classes, int64_t quota) {
  return std::min(std::max(batch, quota), classes);
}

// The start of a step's permutation that holds `quota` rows of the shard, however it falls.
struct Offers {
  int64_t side, count, blocks;

  Offers(int64_t classes, int64_t quota) : side(int64_t(std::sqrt(double(classes)))) {
    while (side * side < classes) {
      ++side;
    }
    count = quota + side * side - classes;
    blocks = divide_up(count, kThreads);
  }
};

inline int64_t sampler_bytes(int64_t batch, int64_t classes, int64_t quota) {
  const int64_t blocks = quota < classes ? Offers(classes, quota).blocks : 0;
  return 8 * (1 + batch + blocks * kThreads) + 4 * blocks;
}

// Fills target [batch] and the start of index [longest_sample], and returns the sample's length. Only a batch
// above the quota, whose positives may outnumber it, makes that wait for the device.
inline int64_t draw_sample(Device& device, const int64_t* labels, int64_t batch, Shard shard, int64_t quota,
                           StepKey key, const Buffer& scratch, int64_t* index, int64_t* target) {
  if (quota >= shard.classes) {
    device.launch_threads(take_all_rows, std::max(batch, shard.classes), labels, batch, shard, index, target);
    return shard.classes;
  }
  const auto [side, offers, blocks] = Offers(shard.classes, quota);
  int64_t* positives = as<int64_t>(scratch);
  int64_t* distinct = positives + 1;
  int64_t* offered = distinct + batch;
  int* counts = reinterpret_cast<int*>(offered + blocks * kThreads);

  device.launch_warps(drop_repeats, batch, labels, batch, shard, distinct);
  device.launch_warps(place_positives, batch + 1, labels, batch, shard, distinct, index, target, positives);
  device.launch_threads(offer_negatives, offers, offers, side, shard.classes, key, index, positives, offered,
                        counts);
  device.launch_threads(append_negatives, offers, offered, counts, positives, quota, index);
  return batch <= quota ? quota : std::max(quota, device.fetch(positives));
}

}  // namespace plsc::gpu
