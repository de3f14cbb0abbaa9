// Batch norm, a residual sum, ReLU or PReLU, and 2x2 max pooling, in that order, as one operator.
//
// On a CPU the images are float32 in NCHW, and each of the four is optional. On a GPU they are in half
// precision and NHWC, with a multiple of 8 channels. There, the norm is required and uses the batch's
// statistics, and nothing pools. Parameters and statistics are float32 on both, with one number for each
// channel.
#pragma once

#include "batch_norm/formulas.h"
#include "common/arguments.h"

namespace plsc {

// A `slope` means PReLU. Without `from_batch`, the running statistics normalise and stay as they are.
#define PLSC_LAYERS(X) \
  X(Input, input) X(Optional, scale) X(Optional, bias) X(Optional, shortcut) X(Optional, slope)
#define PLSC_FORM(X) X(bool, from_batch) X(bool, relu) X(bool, pool) X(bool, ceil_mode)

// Gives the output, and statistics [2, channels]: the mean and the inverse deviation that normalised it.
#define PLSC_BATCH_NORM(X)                                                                               \
  PLSC_LAYERS(X) X(Optional, running_mean) X(Optional, running_variance) PLSC_FORM(X) X(float, momentum) \
  X(float, epsilon)
PLSC_ARGUMENTS(BatchNorm, Tensors, PLSC_BATCH_NORM)
Tensors batch_norm(const BatchNorm&);

// Gives the gradients of the five inputs in PLSC_LAYERS, of which those of absent inputs mean nothing.
// `by_other` is the input's gradient from its other readers, which is added. If nothing follows the sum,
// leave the shortcut out: its gradient is then `by_output` itself.
#define PLSC_BATCH_NORM_BACKWARD(X) \
  PLSC_LAYERS(X) X(Input, statistics) X(Input, by_output) X(Optional, by_other) PLSC_FORM(X)
PLSC_ARGUMENTS(BatchNormBackward, Tensors, PLSC_BATCH_NORM_BACKWARD)
Tensors batch_norm_backward(const BatchNormBackward&);

template <class Arguments>
void require_fitting_layers(const Arguments& a, int64_t channels) {
  require_floats(a.scale, channels, "batch norm's scale");
  require_floats(a.bias, channels, "batch norm's bias");
  require_floats(a.slope, channels, "slope of PReLU");
  require_like(a.shortcut, a.input, "shortcut");
}

inline void require_fitting_gradients(const BatchNormBackward& a) {
  require(!a.scale || a.statistics.numel() == 2 * a.scale->numel(),
          "the statistics are not those of this batch norm");
  require_like(a.by_other, a.input, "other readers' gradient");
  require(!a.shortcut || a.slope || a.relu || a.pool, "the shortcut's gradient is the output's");
}

}  // namespace plsc

PLSC_OPERATOR(batch_norm, BatchNorm)
    .Outputs({"output", "statistics", PLSC_OPTIONAL_OUT(running_mean), PLSC_OPTIONAL_OUT(running_variance)})
    .SetInplaceMap({PLSC_OPTIONAL_IN_PLACE(running_mean), PLSC_OPTIONAL_IN_PLACE(running_variance)})
    .PLSC_PLACEHOLDERS(2);

PLSC_OPERATOR(batch_norm_backward, BatchNormBackward)
    .Outputs({"by_input", "by_scale", "by_bias", "by_shortcut", "by_slope"})
    .PLSC_PLACEHOLDERS(5);
