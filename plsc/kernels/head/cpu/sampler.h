// The sample of one step; plsc/head/sampler.py draws the same one with built-in ops.
#pragma once

#include <algorithm>
#include <bitset>
#include <numeric>
#include <vector>

#include "head/formulas.h"

namespace plsc {

// The shard's rows to use: the positives in ascending order, then negatives up to the quota.
// `target` receives each label's place among them, or -1 if another shard owns it.
inline std::vector<int64_t> draw_sample(const int64_t* labels, int64_t batch, int64_t first_class,
                                        int64_t classes, int64_t quota, uint64_t key, int64_t* target) {
  auto owned = [&](int64_t label) { return label >= first_class && label < first_class + classes; };
  std::vector<int64_t> sample;
  if (quota >= classes) {
    sample.resize(classes);
    std::iota(sample.begin(), sample.end(), 0);
  } else {
    for (int64_t i = 0; i < batch; ++i) {
      if (owned(labels[i])) {
        sample.push_back(labels[i] - first_class);
      }
    }
    std::sort(sample.begin(), sample.end());
    sample.erase(std::unique(sample.begin(), sample.end()), sample.end());
  }
  for (int64_t i = 0; i < batch; ++i) {
    const auto place = std::lower_bound(sample.begin(), sample.end(), labels[i] - first_class);
    target[i] = owned(labels[i]) ? place - sample.begin() : -1;
  }
  const int64_t positives = sample.size();
  if (positives >= quota) {
    return sample;
  }

  // A filter on the rows' low bits spares nearly every candidate the binary search.
  constexpr int64_t kLowBits = 0xFFFF;
  std::bitset<kLowBits + 1> maybe_positive;
  for (int64_t row : sample) {
    maybe_positive.set(row & kLowBits);
  }
  int64_t side = int64_t(std::sqrt(double(classes)));
  while (side * side < classes) {
    ++side;
  }
  sample.reserve(quota);
  for (int64_t position = 0; int64_t(sample.size()) < quota; ++position) {
    const int64_t row = shuffled(position, side, key);
    const bool taken =
        maybe_positive[row & kLowBits] && std::binary_search(sample.begin(), sample.begin() + positives, row);
    if (row < classes && !taken) {
      sample.push_back(row);
    }
  }
  return sample;
}

}  // namespace plsc
