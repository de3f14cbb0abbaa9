// What keeps a GPU's host ahead: work on many tensors in one launch, and a step that is skipped without a
// wait. Only a GPU has these operators.
#pragma once

#include "common/arguments.h"

namespace plsc {

// Paddle's `momentum_` and `adamw_`, each for a list of parameters, and with their names for the inputs.
// Nothing moves if the flag `skip` is set. A parameter's gradient lies in the `grad` that its entry in
// `buckets` names, from its entry in `offsets` on.
#define PLSC_MANY_MOMENTUM(X)                                                                             \
  X(List, param) X(List, grad) X(List, velocity) X(Input, lr) X(Optional, skip) X(float, mu) X(float, l2) \
  X(bool, nesterov) X(Sizes, buckets) X(Sizes, offsets)
PLSC_ARGUMENTS(ManyMomentum, void, PLSC_MANY_MOMENTUM)
void many_momentum(const ManyMomentum&);

#define PLSC_MANY_ADAMW(X)                                                                             \
  X(List, param) X(List, grad) X(List, moment1) X(List, moment2) X(List, beta1_pow) X(List, beta2_pow) \
  X(Input, lr) X(Optional, skip) X(float, beta1) X(float, beta2) X(float, epsilon) X(float, decay)     \
  X(Sizes, buckets) X(Sizes, offsets)
PLSC_ARGUMENTS(ManyAdamW, void, PLSC_MANY_ADAMW)
void many_adamw(const ManyAdamW&);

// Overwrites each of the `casts`, which have one half type, with its float32 part. Paddle lets an operator
// give a list only in place.
#define PLSC_MANY_CASTS(X) X(List, parts) X(List, casts)
PLSC_ARGUMENTS(ManyCasts, void, PLSC_MANY_CASTS)
void many_casts(const ManyCasts&);

// Tensors of one type, flat and joined, in float32.
#define PLSC_PACK(X) X(List, parts)
PLSC_ARGUMENTS(Packing, Tensors, PLSC_PACK)
Tensors pack(const Packing&);

// Overwrites the `parts` in turn with what `packed` holds, if `flag` has the value `wanted`. All have one
// type, of four or eight bytes.
#define PLSC_UNPACK_IF(X) X(List, parts) X(Input, packed) X(Input, flag) X(bool, wanted)
PLSC_ARGUMENTS(Unpacking, void, PLSC_UNPACK_IF)
void unpack_if(const Unpacking&);

// Sends float32 `values` to the host, which reads them later with plsc_collect. `mailbox` is from
// plsc_open_mailbox.
#define PLSC_POST(X) X(Input, values) X(int64_t, mailbox)
PLSC_ARGUMENTS(Posting, void, PLSC_POST)
void post(const Posting&);

}  // namespace plsc

PLSC_OPERATOR(many_momentum, ManyMomentum)
    .Outputs({PLSC_LIST_OUT(param), PLSC_LIST_OUT(velocity)})
    .SetInplaceMap({PLSC_LIST_IN_PLACE(param), PLSC_LIST_IN_PLACE(velocity)});

PLSC_OPERATOR(many_adamw, ManyAdamW)
    .Outputs({PLSC_LIST_OUT(param), PLSC_LIST_OUT(moment1), PLSC_LIST_OUT(moment2), PLSC_LIST_OUT(beta1_pow),
              PLSC_LIST_OUT(beta2_pow)})
    .SetInplaceMap({PLSC_LIST_IN_PLACE(param), PLSC_LIST_IN_PLACE(moment1), PLSC_LIST_IN_PLACE(moment2),
                    PLSC_LIST_IN_PLACE(beta1_pow), PLSC_LIST_IN_PLACE(beta2_pow)});

PLSC_OPERATOR(many_casts, ManyCasts)
    .Outputs({PLSC_LIST_OUT(casts)})
    .SetInplaceMap({PLSC_LIST_IN_PLACE(casts)});
PLSC_OPERATOR(pack, Packing).Outputs({"packed"}).PLSC_PLACEHOLDERS(1);
PLSC_OPERATOR(unpack_if, Unpacking)
    .Outputs({PLSC_LIST_OUT(parts)})
    .SetInplaceMap({PLSC_LIST_IN_PLACE(parts)});
PLSC_OPERATOR(post, Posting).Outputs({"values_out"}).SetInplaceMap({{"values", "values_out"}});
