// Attention, with one head of one image at a time in each thread's cache.
#pragma once

#include <limits>

#include "cpu/product.h"

namespace plsc::heads {

// A matrix whose rows are padded to whole panels, which is what a product writes.
class Padded {
 public:
  Padded(Index rows, Index columns)
      : rows(rows), columns(columns), stride(divide_up(columns, kPanel) * kPanel), values_(rows * stride) {}

  float* row(Index number) { return values_.data() + number * stride; }
  Strided plain() const { return {values_.data(), stride, 1, false}; }
  Strided transposed() const { return {values_.data(), 1, stride, false}; }

  // `bias` is one row, or null.
  void read(const float* from, Index from_stride, const float* bias = nullptr) {
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < columns; ++c) {
        row(r)[c] = from[r * from_stride + c] + (bias ? bias[c] : 0);
      }
    }
  }

  void write(float* to, Index to_stride) {
    for (Index r = 0; r < rows; ++r) {
      std::copy_n(row(r), columns, to + r * to_stride);
    }
  }

  // Sets this matrix to left [rows, depth] times right [depth, columns].
  void multiply(Strided left, Strided right, Index depth) {
    Buffer panel(depth * kPanel);
    Lookahead nothing;
    for (Index first = 0; first < columns; first += kPanel) {
      const Index count = std::min<Index>(kPanel, columns - first);
      for (Index k = 0; k < depth; ++k) {
        for (Index c = 0; c < count; ++c) {
          panel.data()[k * kPanel + c] = right.data[k * right.row_stride + (first + c) * right.depth_stride];
        }
      }
      multiply_panel(left, rows, panel.data(), depth, row(0) + first, stride, false, nothing);
    }
  }

  const Index rows, columns, stride;

 private:
  Buffer values_;
};

struct Problem {
  Index images, tokens, heads, depth;  // `depth` is the length of a head's query
  const float *input, *bias;
  float scale;

  Index width() const { return heads * depth; }
  // Where a head of an image begins in the output, and where its queries (0), keys (1) or values (2) do in
  // the input.
  Index in_output(Index pair) const { return pair / heads * tokens * width() + pair % heads * depth; }
  Index in_bias(Index pair, int third) const { return third * width() + pair % heads * depth; }
  Index in_input(Index pair, int third) const {
    return pair / heads * tokens * 3 * width() + in_bias(pair, third);
  }
};

struct Head {
  Padded queries, keys, values, weights;

  explicit Head(const Problem& p)
      : queries(p.tokens, p.depth), keys(queries), values(queries), weights(p.tokens, p.tokens) {}

  void attend(const Problem& p, Index pair) {
    Padded* thirds[] = {&queries, &keys, &values};
    for (int third = 0; third < 3; ++third) {
      thirds[third]->read(p.input + p.in_input(pair, third), 3 * p.width(),
                          p.bias ? p.bias + p.in_bias(pair, third) : nullptr);
    }
    weights.multiply(queries.plain(), keys.transposed(), p.depth);
    for (Index token = 0; token < p.tokens; ++token) {
      softmax(weights.row(token), p.tokens, p.scale);
    }
  }

  static void softmax(float* row, Index size, float scale) {
    constexpr float kNone = -std::numeric_limits<float>::infinity();
    Vec tops = splat(kNone);
    sweep(size, [&](Index i, Index count) {
      const Vec logits = load(row + i, count, kNone);
      tops = logits > tops ? logits : tops;
    });
    float top = kNone;
    for (int lane = 0; lane < kLanes; ++lane) {
      top = std::max(top, tops[lane]);
    }
    Sum total;
    sweep(size, [&](Index i, Index count) {
      const Vec weights = exponential((load(row + i, count, kNone) - top) * scale);
      store(row + i, weights, count);
      total.add(weights);
    });
    const float share = 1 / total.value();
    sweep(size, [&](Index i, Index count) { store(row + i, load(row + i, count) * share, count); });
  }
};

inline void forward(const Problem& p, float* output) {
  const Index pairs = p.images * p.heads;
  in_parts(pairs, parts_for(pairs), [&](int, Index first, Index end) {
    Head head(p);
    Padded mixed(p.tokens, p.depth);
    for (Index pair = first; pair < end; ++pair) {
      head.attend(p, pair);
      mixed.multiply(head.weights.plain(), head.values.plain(), p.tokens);
      mixed.write(output + p.in_output(pair), p.width());
    }
  });
}

inline void backward(const Problem& p, const float* by_output, float* by_input, float* by_bias) {
  const Index pairs = p.images * p.heads;
  const Index row_size = 3 * p.width();
  std::vector<float> by_image_bias(p.images * row_size);
  in_parts(pairs, parts_for(pairs), [&](int, Index first, Index end) {
    Head head(p);
    Padded by_mixed(p.tokens, p.depth);
    Padded by_logits(p.tokens, p.tokens);
    Padded by_third(p.tokens, p.depth);
    for (Index pair = first; pair < end; ++pair) {
      head.attend(p, pair);
      by_mixed.read(by_output + p.in_output(pair), p.width());
      by_logits.multiply(by_mixed.plain(), head.values.transposed(), p.depth);
      for (Index token = 0; token < p.tokens; ++token) {
        const float* weights = head.weights.row(token);
        float* gradient = by_logits.row(token);
        const float along = dot(weights, gradient, p.tokens);
        for (Index i = 0; i < p.tokens; ++i) {
          gradient[i] = p.scale * weights[i] * (gradient[i] - along);
        }
      }
      auto give = [&](int third, Strided left, const Padded& right) {
        by_third.multiply(left, right.plain(), p.tokens);
        by_third.write(by_input + p.in_input(pair, third), row_size);
        float* sums = by_image_bias.data() + pair / p.heads * row_size + p.in_bias(pair, third);
        for (Index token = 0; token < p.tokens; ++token) {
          for (Index i = 0; i < p.depth; ++i) {
            sums[i] += by_third.row(token)[i];
          }
        }
      };
      give(0, by_logits.plain(), head.keys);
      give(1, by_logits.transposed(), head.queries);
      give(2, head.weights.transposed(), by_mixed);
    }
  });
  for (Index i = 0; i < row_size; ++i) {
    double total = 0;
    for (Index image = 0; image < p.images; ++image) {
      total += by_image_bias[image * row_size + i];
    }
    by_bias[i] = float(total);
  }
}

}  // namespace plsc::heads
