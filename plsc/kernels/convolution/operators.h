// A convolution of float32 images in NCHW, with an optional bias and ReLU after it.
// Only a CPU has it, because a GPU has cuDNN.
#pragma once

#include "common/arguments.h"

namespace plsc {

// The paddings are those at the top, the bottom, the left and the right.
#define PLSC_WINDOW(X) X(Sizes, strides) X(Sizes, paddings) X(Sizes, dilations) X(int, groups)

// A ReLU also clips at `ceiling`, which may be infinite.
#define PLSC_ACTIVATION(X) X(bool, relu) X(float, ceiling)

#define PLSC_CONV(X) X(Input, input) X(Input, filter) X(Optional, bias) PLSC_WINDOW(X) PLSC_ACTIVATION(X)
PLSC_ARGUMENTS(Conv, Tensors, PLSC_CONV)
Tensors conv(const Conv&);

// Only a ReLU needs the `output`. The last two say which gradients to compute.
#define PLSC_CONV_BACKWARD(X)                                                                               \
  X(Input, input) X(Input, filter) X(Optional, bias) X(Optional, output) X(Input, by_output) PLSC_WINDOW(X) \
  PLSC_ACTIVATION(X) X(bool, for_input) X(bool, for_filter)
PLSC_ARGUMENTS(ConvBackward, Tensors, PLSC_CONV_BACKWARD)
Tensors conv_backward(const ConvBackward&);

}  // namespace plsc

PLSC_OPERATOR(conv, Conv).Outputs({"output"}).PLSC_PLACEHOLDERS(1);
PLSC_OPERATOR(conv_backward, ConvBackward).Outputs({"by_input", "by_filter", "by_bias"}).PLSC_PLACEHOLDERS(3);
