// The head's operators as a program sees them. The CPU and the CUDA binding each define these functions.
#pragma once

#include "common/arguments.h"
#include "head/formulas.h"

namespace plsc {

// Fills `table`, in place, with a shard's centres from the stream `key`, or with zeros if there is none.
#define PLSC_START_VALUES(X) X(Input, table) X(Optional, key) X(int64_t, first_class)
PLSC_ARGUMENTS(StartValues, void, PLSC_START_VALUES)
void start_values(const StartValues&);

// The rows to use, and each label's place among them or -1. `step` and `stream` are those of StepKey. With
// `aside`, a GPU draws the rows on a CUDA stream of its own, and they may be read only behind plsc_join.
#define PLSC_SAMPLE(X)                                                                          \
  X(Input, labels) X(Input, step) X(int64_t, first_class) X(int64_t, classes) X(int64_t, quota) \
  X(bool, aside) X(int64_t, stream)
PLSC_ARGUMENTS(Sampling, Tensors, PLSC_SAMPLE)
Tensors sample(const Sampling&);

// A table with the optimizer's state (see Element in common/optimizers.h) and, if it is lazy, its history.
#define PLSC_TABLE(X) \
  X(Input, table) X(Optional, first) X(Optional, second) X(Optional, last_step) X(Optional, products)
// Both sweeps go over the rows `index` of the table, or else over all. `correction` holds Correction's two
// numbers.
#define PLSC_ROWS(X) \
  X(Input, features) X(Input, target) X(Optional, index) X(Optional, correction) PLSC_TABLE(X)
// A threshold of 0 filters nothing. Half products are for a GPU's tensor cores, or a CPU's bfloat16
// instruction.
#define PLSC_SETTINGS(X)                                                                                 \
  X(int64_t, sub_centers) X(float, scale) X(float, threshold) X(bool, normalize) X(int64_t, cache_bytes) \
  X(bool, half_products)
#define PLSC_UPSTREAM(X) X(Input, statistics) X(Input, by_statistics) X(Input, cache)

// The first sweep. It has three results:
// - statistics [3, batch] has the negatives' log-sum-exp, the target's cosine and the largest negative logit.
// - directions [2, batch, dim] has the gradients of the first two statistics by the feature.
// - cache is for the second sweep.
#define PLSC_SOFTMAX(X) PLSC_ROWS(X) PLSC_SETTINGS(X)
PLSC_ARGUMENTS(Softmax, Tensors, PLSC_SOFTMAX)
Tensors softmax(const Softmax&);

// The second sweep where others need the rows' gradient itself.
#define PLSC_BY_ROWS(X) PLSC_ROWS(X) PLSC_UPSTREAM(X) PLSC_SETTINGS(X)
PLSC_ARGUMENTS(ByRows, Tensors, PLSC_BY_ROWS)
Tensors by_rows(const ByRows&);

// The optimizer's step, in place: the fields of Rule. For a lazy table it first refreshes the rows `stale`.
// Advancing `products`, `steps` and the powers is left to the program (see passes/lazy/history.py). With
// `every_row`, the rows that are not in `index` take the step too, with a gradient of zero. `step` and
// `stream` key the rounding to bfloat16. On a GPU, nothing moves if the flag `skip` is set.
#define PLSC_STEP(X)                                                                                    \
  X(Optional, skip) X(Optional, steps) X(Optional, stale) X(Input, step) X(Input, lr) X(Optional, keep) \
  X(Optional, first_power) X(Optional, second_power) X(int64_t, kind) X(bool, nesterov) X(float, l2)    \
  X(float, beta1) X(float, beta2) X(float, epsilon) X(float, decay) X(bool, every_row) X(int64_t, stream)

// The second sweep with that step.
#define PLSC_UPDATE(X) PLSC_ROWS(X) PLSC_UPSTREAM(X) PLSC_STEP(X) PLSC_SETTINGS(X)
PLSC_ARGUMENTS(Updating, void, PLSC_UPDATE)
void update(const Updating&);

// That step alone, on the rows `index`. On a GPU, an index of -1 stands for no row.
#define PLSC_APPLY(X) X(Input, index) X(Input, gradient) PLSC_TABLE(X) PLSC_STEP(X)
PLSC_ARGUMENTS(Applying, void, PLSC_APPLY)
void apply(const Applying&);

// `read` gives the address at which a kernel finds an input.
template <class Arguments, class Read>
Rule rule_of(const Arguments& a, Read read) {
  return {Rule::Kind(a.kind),  a.nesterov, a.l2,       a.beta1,      a.beta2,
          a.epsilon,           a.decay,    read(a.lr), read(a.keep), read(a.first_power),
          read(a.second_power)};
}

inline void require_one_label_each(const Softmax& a) {
  require(a.features.shape()[0] == a.target.numel(), "there are %d features for %d labels",
          a.features.shape()[0], a.target.numel());
}

}  // namespace plsc

PLSC_OPERATOR(start_values, StartValues).Outputs({"table_out"}).SetInplaceMap({{"table", "table_out"}});

PLSC_OPERATOR(sample, Sampling)
    .Outputs({"index", "target"})
    .PLSC_SHAPES(Shape{(0 <= in[0][0] && in[0][0] <= number(2)) || number(2) == number(1) ? number(2) : -1},
                 in[0])
    .PLSC_DTYPES(DataType::INT64, DataType::INT64);

PLSC_OPERATOR(softmax, Softmax)
    .Outputs({"statistics", "directions", "cache"})
    .PLSC_SHAPES(Shape{3, in[0][0]}, Shape{2, in[0][0], in[0][1]}, Shape{-1})
    .PLSC_DTYPES(DataType::FLOAT32, DataType::FLOAT32, DataType::FLOAT32);

PLSC_OPERATOR(by_rows, ByRows)
    .Outputs({"by_rows"})
    .PLSC_SHAPES(Shape{-1, in[4][1]})
    .PLSC_DTYPES(DataType::FLOAT32);

#define PLSC_WRITES_TABLE                                                                                   \
  Outputs({"table_out", PLSC_OPTIONAL_OUT(first), PLSC_OPTIONAL_OUT(second), PLSC_OPTIONAL_OUT(last_step)}) \
      .SetInplaceMap({{"table", "table_out"},                                                               \
                      PLSC_OPTIONAL_IN_PLACE(first),                                                        \
                      PLSC_OPTIONAL_IN_PLACE(second),                                                       \
                      PLSC_OPTIONAL_IN_PLACE(last_step)})

PLSC_OPERATOR(update, Updating).PLSC_WRITES_TABLE;
PLSC_OPERATOR(apply, Applying).PLSC_WRITES_TABLE;
