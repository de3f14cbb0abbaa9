// Self-attention in float32. Only a CPU has these operators, because Paddle has a fused one for a GPU.
#pragma once

#include "common/arguments.h"

namespace plsc {

// input + bias is [images, tokens, 3 * width]: a token's queries, keys and values, each with its heads side
// by side. Gives softmax(scale * queries * keys) * values, as [images, tokens, width].
#define PLSC_HEADS(X) X(int, heads) X(float, scale)
#define PLSC_ATTENTION(X) X(Input, input) X(Optional, bias) PLSC_HEADS(X)
PLSC_ARGUMENTS(Attending, Tensors, PLSC_ATTENTION)
Tensors attention(const Attending&);

// It computes the softmax again, so that nothing of size tokens * tokens is kept.
#define PLSC_ATTENTION_BACKWARD(X) X(Input, input) X(Optional, bias) X(Input, by_output) PLSC_HEADS(X)
PLSC_ARGUMENTS(AttentionBackward, Tensors, PLSC_ATTENTION_BACKWARD)
Tensors attention_backward(const AttentionBackward&);

}  // namespace plsc

PLSC_OPERATOR(attention, Attending).Outputs({"output"}).PLSC_PLACEHOLDERS(1);
PLSC_OPERATOR(attention_backward, AttentionBackward).Outputs({"by_input", "by_bias"}).PLSC_PLACEHOLDERS(2);
