// The head's operators as a program sees them. The CPU and the CUDA binding each define these functions.
#pragma once

#include "arguments.h"

namespace plsc {

// Fills `table`, in place, with a shard's centres from the stream `key`, or with zeros if there is none.
#define PLSC_START_VALUES(X) X(Input, table) X(Optional, key) X(int64_t, first_class)
PLSC_ARGUMENTS(StartValues, void, PLSC_START_VALUES)
void start_values(const StartValues&);

// The rows to use, and each label's place among them or -1. With `aside`, a GPU draws them on a stream of its
// own, and they may be read only behind plsc_join.
#define PLSC_SAMPLE(X) X(Input, labels) X(Input, key) X(int64_t, first_class) X(int64_t, classes) X(int64_t, quota) X(bool, aside)
PLSC_ARGUMENTS(Sampling, Tensors, PLSC_SAMPLE)
Tensors sample(const Sampling&);

// Both sweeps go over the rows `index` of `table`, caught up if it is lazy, or else over all its rows.
#define PLSC_ROWS(X) \
  X(Input, features) X(Input, target) X(Input, table) X(Optional, index) X(Optional, velocity) X(Optional, last_step) X(Optional, products)
// A threshold of 0 filters nothing. Half products are for a GPU's tensor cores.
#define PLSC_SETTINGS(X) \
  X(int64_t, sub_centers) X(float, scale) X(float, threshold) X(bool, normalize) X(int64_t, cache_bytes) X(bool, half_products)
#define PLSC_UPSTREAM(X) X(Input, statistics) X(Input, by_statistics) X(Input, cache)

// The first sweep. It gives statistics [3, batch]: the negatives' log-sum-exp, the target's cosine and the largest
// negative logit; directions [2, batch, dim], the first two's gradients by the feature; and a cache for the second sweep.
#define PLSC_SOFTMAX(X) PLSC_ROWS(X) PLSC_SETTINGS(X)
PLSC_ARGUMENTS(Softmax, Tensors, PLSC_SOFTMAX)
Tensors softmax(const Softmax&);

// The second sweep where others need the gradient itself: that of a `table` of gathered float32 rows.
#define PLSC_BY_ROWS(X) PLSC_ROWS(X) PLSC_UPSTREAM(X) PLSC_SETTINGS(X)
PLSC_ARGUMENTS(ByRows, Tensors, PLSC_BY_ROWS)
Tensors by_rows(const ByRows&);

// The second sweep with the momentum step, in place. For a lazy table it first refreshes the rows `stale`, and it
// leaves advancing `products` and `steps` to the program (see passes/history.py).
#define PLSC_UPDATE(X)                                                                                               \
  PLSC_ROWS(X) PLSC_UPSTREAM(X) X(Optional, steps) X(Optional, stale) X(Input, lr) X(Optional, keep) X(Input, rounding_key) \
  PLSC_SETTINGS(X) X(float, mu) X(float, l2) X(bool, nesterov)
PLSC_ARGUMENTS(Updating, void, PLSC_UPDATE)
void update(const Updating&);

inline void require_one_label_each(const Softmax& a) {
  require(a.features.shape()[0] == a.target.numel(), "there are %d features for %d labels", a.features.shape()[0], a.target.numel());
}

}  // namespace plsc

PLSC_OPERATOR(start_values, StartValues).Outputs({"table_out"}).SetInplaceMap({{"table", "table_out"}});

PLSC_OPERATOR(sample, Sampling)
    .Outputs({"index", "target"})
    .PLSC_SHAPES(Shape{(0 <= in[0][0] && in[0][0] <= number(2)) || number(2) == number(1) ? number(2) : -1}, in[0])
    .PLSC_DTYPES(DataType::INT64, DataType::INT64);

PLSC_OPERATOR(softmax, Softmax)
    .Outputs({"statistics", "directions", "cache"})
    .PLSC_SHAPES(Shape{3, in[0][0]}, Shape{2, in[0][0], in[0][1]}, Shape{-1})
    .PLSC_DTYPES(DataType::FLOAT32, DataType::FLOAT32, DataType::FLOAT32);

PLSC_OPERATOR(by_rows, ByRows).Outputs({"by_rows"}).PLSC_SHAPES(in[2]).PLSC_DTYPES(DataType::FLOAT32);

PLSC_OPERATOR(update, Updating)
    .Outputs({"table_out", paddle::Optional("velocity_out"), paddle::Optional("last_step_out")})
    .SetInplaceMap({{"table", "table_out"},
                    {paddle::Optional("velocity"), paddle::Optional("velocity_out")},
                    {paddle::Optional("last_step"), paddle::Optional("last_step_out")}});
