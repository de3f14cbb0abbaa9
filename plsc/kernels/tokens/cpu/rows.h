// The transformer's operators on float32 tokens as [rows, width]. A row stays in the first-level cache for
// all of its sweeps.
#pragma once

#include <array>

#include "cpu/threads.h"
#include "tokens/formulas.h"

namespace plsc::tokens {

struct Matrix {
  Index rows, width;
};

// Numbers of a row that may be null, and then are all `otherwise`.
template <class Real>
[[gnu::always_inline]] inline Real get_or(const float* row, Index column, Real like, float otherwise) {
  return row ? get(row + column, like) : Real{} + otherwise;
}

template <class Real>
[[gnu::always_inline]] inline void add_to(float* total, Real value) {
  put(total, get(total, value) + value);
}

template <class Work>
void each_row(Matrix m, Work work) {
  in_parts(m.rows, parts_for(m.rows), [&](int, Index first, Index end) {
    for (Index row = first; row < end; ++row) {
      work(row);
    }
  });
}

// Calls work(row, sums), which adds to N rows of sums, and writes their totals over all rows. Short runs of
// rows are summed in float32, and those sums in double, so that the error does not grow with the batch.
template <size_t N, class Work>
void sum_over_rows(Matrix m, std::array<float*, N> totals, Work work) {
  constexpr Index kRun = 64;
  const int parts = parts_for(m.rows);
  std::vector<std::vector<double>> of_part(parts, std::vector<double>(N * m.width));
  in_parts(m.rows, parts, [&](int part, Index first, Index end) {
    for (; first < end; first += kRun) {
      std::vector<float> sums(N * m.width);
      for (Index row = first; row < std::min(first + kRun, end); ++row) {
        work(row, sums.data());
      }
      for (size_t i = 0; i < sums.size(); ++i) {
        of_part[part][i] += sums[i];
      }
    }
  });
  for (size_t i = 0; i < N * m.width; ++i) {
    double total = 0;
    for (const std::vector<double>& sums : of_part) {
      total += sums[i];
    }
    totals[i / m.width][i % m.width] = float(total);
  }
}

template <class Activation>
void activate(Matrix m, const float* x, const float* bias, float* y) {
  each_row(m, [=](Index row) {
    const Index start = row * m.width;
    by_vectors(m.width, [=](Index i, auto like) {
      put(y + start + i, Activation::value(get(x + start + i, like) + get_or(bias, i, like, 0)));
    });
  });
}

template <class Activation>
void differentiate_activation(Matrix m, const float* x, const float* bias, const float* by_y, float* by_x,
                              float* by_bias) {
  sum_over_rows<1>(m, {by_bias}, [=](Index row, float* sums) {
    const Index start = row * m.width;
    by_vectors(m.width, [=](Index i, auto like) {
      const auto g = get(by_y + start + i, like) *
                     Activation::slope(get(x + start + i, like) + get_or(bias, i, like, 0));
      put(by_x + start + i, g);
      add_to(sums + i, g);
    });
  });
}

// All four pointers may be null.
struct Branch {
  const float *values, *bias, *scale, *keep;
  Index tokens;  // rows of an image

  float kept(Index row) const { return keep ? keep[row / tokens] : 1; }
};

struct Normalized {
  float *sum, *y, *statistics;
};

inline void add_and_normalize(Matrix m, const float* stream, Branch branch, const float* scale,
                              const float* bias, float epsilon, Normalized out) {
  each_row(m, [=](Index row) {
    const Index start = row * m.width;
    const float kept = branch.kept(row);
    float* sum = out.sum + start;
    Sum total;
    by_vectors(m.width, [&](Index i, auto like) {
      const auto factor = kept * get_or(branch.scale, i, like, 1);
      const auto added =
          residual(get_or(branch.values, start + i, like, 0), get_or(branch.bias, i, like, 0), factor);
      const auto value = get(stream + start + i, like) + added;
      put(sum + i, value);
      total.add(value);
    });
    const float mean = total.value() / m.width;
    Sum squares;
    by_vectors(m.width, [&](Index i, auto like) {
      const auto centered = get(sum + i, like) - mean;
      squares.add(centered * centered);
    });
    const float inverse_std = 1 / sqrtf(squares.value() / m.width + epsilon);
    by_vectors(m.width, [&](Index i, auto like) {
      put(out.y + start + i,
          (get(sum + i, like) - mean) * inverse_std * get(scale + i, like) + get(bias + i, like));
    });
    out.statistics[2 * row] = mean;
    out.statistics[2 * row + 1] = inverse_std;
  });
}

struct ResidualGradients {
  float *stream, *scale, *bias, *branch, *branch_bias, *branch_scale;
};

// `by_sum` may be null.
inline void differentiate_residual(Matrix m, const float* sum, const float* statistics, const float* scale,
                                   Branch branch, const float* by_y, const float* by_sum,
                                   ResidualGradients by) {
  sum_over_rows<4>(m, {by.scale, by.bias, by.branch_bias, by.branch_scale}, [=](Index row, float* sums) {
    const Index start = row * m.width;
    const float mean = statistics[2 * row];
    const float inverse_std = statistics[2 * row + 1];
    auto unit_at = [=](Index i, auto like) { return (get(sum + start + i, like) - mean) * inverse_std; };
    Sum plain, along;
    by_vectors(m.width, [&](Index i, auto like) {
      const auto g = get(by_y + start + i, like);
      const auto unit = unit_at(i, like);
      add_to(sums + i, g * unit);
      add_to(sums + m.width + i, g);
      plain.add(g * get(scale + i, like));
      along.add(g * get(scale + i, like) * unit);
    });
    const float plain_sum = plain.value();
    const float along_sum = along.value();
    const float kept = branch.kept(row);
    by_vectors(m.width, [=](Index i, auto like) {
      const auto g = get(by_y + start + i, like) * get(scale + i, like);
      const auto total =
          get_or(by_sum, start + i, like, 0) +
          through_layer_norm(g, unit_at(i, like), plain_sum, along_sum, 1.0f / m.width, inverse_std);
      const auto by_branch = kept * total * get_or(branch.scale, i, like, 1);
      put(by.stream + start + i, total);
      put(by.branch + start + i, by_branch);
      add_to(sums + 2 * m.width + i, by_branch);
      add_to(sums + 3 * m.width + i, residual(get_or(branch.values, start + i, like, 0),
                                              get_or(branch.bias, i, like, 0), kept * total));
    });
  });
}

}  // namespace plsc::tokens
