// A shard's centres in memory: filling them, and reading and writing a row with its catch-up.
#pragma once

#include <sys/mman.h>

#include "head/formulas.h"
#include "cpu/product.h"

namespace plsc {

// Stored is float or BFloat16. A row is one class: its sub-centres side by side.
template <class Stored>
struct Table {
  Stored* weights;
  Stored *first, *second;  // the optimizer's state, or null
  int32_t* last_step;      // null unless the table is lazy
  const double* products;  // the ring that last_step points into
  int64_t width, slot_width;

  int arrays() const { return 1 + bool(first) + bool(second); }
  // Only a lazy table's state bears on its weights.
  Table weights_alone() const {
    return last_step ? *this : Table{weights, nullptr, nullptr, nullptr, nullptr, width, 0};
  }

  // Calls visit(i, element) on `count` columns of a row as they are now, by vectors.
  template <class Visit>
  [[gnu::always_inline]] void read(int64_t row, int64_t column, int64_t count, Visit visit) const {
    const int64_t start = row * width + column;
    auto through = [&](auto missed, auto arrays) __attribute__((always_inline)) {
      const Stored* w = weights + start;
      const Stored* m = arrays() > 1 ? first + start : w;
      const Stored* v = arrays() > 2 ? second + start : w;
      by_vectors(count, [&](int64_t i, auto zero) __attribute__((always_inline)) {
        visit(i, missed(Element<decltype(zero)>{get(w + i, zero), arrays() > 1 ? get(m + i, zero) : zero,
                                                arrays() > 2 ? get(v + i, zero) : zero}));
      });
    };
    const double* slot = last_step ? products + last_step[row] * slot_width : nullptr;
    if (slot && slot_width > CatchUp::kWidth) {
      return through(AdamCatchUp::in(slot, slot_width), std::integral_constant<int, 3>{});
    }
    const CatchUp missed = slot ? CatchUp::in(slot) : CatchUp{};
    if (second) {
      return through(missed, std::integral_constant<int, 3>{});
    }
    if (first) {
      through(missed, std::integral_constant<int, 2>{});
    } else {
      through(missed, std::integral_constant<int, 1>{});
    }
  }

  void look_ahead(int64_t row, Lookahead& ahead) const {
    for (const Stored* array : {weights, first, second}) {
      if (array) {
        ahead.add(array + row * width, width * sizeof(Stored));
      }
    }
    if (last_step) {
      __builtin_prefetch(last_step + row);
    }
  }
};

// One thread's copy of a centre and its state, on their way from the table through a step and back.
template <class Stored>
class OpenCenter {
 public:
  OpenCenter(const Table<Stored>& table, int64_t length, RoundingNoise noise)
      : table_(table),
        length_(length),
        stride_(divide_up(length, 16) * 16),
        noise_(noise),
        values_(3 * stride_) {
    for (int64_t column = 0; column < table.width; ++column) {
      columns_.push_back(noise.column(column));
    }
  }

  // Reads a centre, and calls also(i, weights) on the way. It is inlined, so that the caller's sums stay in
  // registers.
  template <class Also>
  [[gnu::always_inline]] void open(int64_t row, int64_t column, Also also) {
    row_ = row;
    column_ = column;
    float* w = values_.data();
    float* first = w + stride_;
    float* second = first + stride_;
    table_.read(row, column, length_, [&](int64_t i, auto now) __attribute__((always_inline)) {
      put(w + i, now.w);
      put(first + i, now.first);
      put(second + i, now.second);
      also(i, now.w);
    });
  }

  const float* weights() const { return values_.data(); }

  // Calls change(i, element) on the centre, and stores the result in the table.
  template <class Change>
  void close(Change change) {
    const float* w = values_.data();
    const float* first = w + stride_;
    const float* second = first + stride_;
    const int64_t start = row_ * table_.width + column_;
    const uint64_t of_row = noise_.row(row_);
    const uint16_t* noise = columns_.data() + column_;
    const Table<Stored> to = table_;
    by_vectors(length_, [&](int64_t i, auto zero) __attribute__((always_inline)) {
      Element<decltype(zero)> element{get(w + i, zero), get(first + i, zero), get(second + i, zero)};
      change(i, element);
      put(to.weights + start + i, element.w, noise + i, uint16_t(of_row));
      if (to.first) {
        put(to.first + start + i, element.first, noise + i, uint16_t(of_row >> 16));
      }
      if (to.second) {
        put(to.second + start + i, element.second, noise + i, uint16_t(of_row >> 32));
      }
    });
  }

 private:
  Table<Stored> table_;
  int64_t length_;
  int64_t stride_;
  int64_t row_ = 0;
  int64_t column_ = 0;
  RoundingNoise noise_;
  Buffer values_;
  std::vector<uint16_t> columns_;
};

// Brings the rows up to date in place, calls change(place, i, element), and marks them with `slot`. No row
// may be listed twice.
template <class Stored, class Change>
void rewrite(const Table<Stored>& table, const int64_t* rows, int64_t count, int32_t slot,
             RoundingNoise noise, Change change) {
  in_parts(count, parts_for(count), [&](int, int64_t first, int64_t end) {
    OpenCenter<Stored> row(table, table.width, noise);
    for (int64_t place = first; place < end; ++place) {
      row.open(rows[place], 0, [](int64_t, auto) {});
      row.close([&](int64_t i, auto& element) { change(place, i, element); });
      if (table.last_step) {
        table.last_step[rows[place]] = slot;
      }
    }
  });
}

// The rows of [0, total) that are not among `rows`, ascending.
inline std::vector<int64_t> other_rows(const int64_t* rows, int64_t count, int64_t total) {
  std::vector<bool> taken(total);
  for (int64_t place = 0; place < count; ++place) {
    taken[rows[place]] = true;
  }
  std::vector<int64_t> others;
  others.reserve(total - count);
  for (int64_t row = 0; row < total; ++row) {
    if (!taken[row]) {
      others.push_back(row);
    }
  }
  return others;
}

// Sampled rows lie all over the table; with small pages each would miss the TLB.
inline void ask_for_huge_pages(void* memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 1 << 21;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + page - 1) / page * page;
  const uintptr_t end = (start + bytes) / page * page;
  if (first < end) {
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
#endif
}

template <class Stored>
void fill_centers(Stored* table, int64_t rows, int64_t width, int64_t first_class, uint64_t key) {
  ask_for_huge_pages(table, rows * width * sizeof(Stored));
  std::vector<uint64_t> columns;
  for (int64_t column = 0; column < width; ++column) {
    columns.push_back(hash(key, 2 * column));
  }
  in_parts(rows, parts_for(rows), [&](int, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const uint64_t class_hash = hash(key, 2 * (first_class + row) + 1);
      for (int64_t column = 0; column < width; ++column) {
        const float value = initial_value(class_hash, columns[column]);
        store(value, nearest(value), table[row * width + column]);
      }
    }
  });
}

inline void fill_zeros(void* table, int64_t bytes) {
  ask_for_huge_pages(table, bytes);
  in_parts(bytes, parts_for(bytes), [&](int, int64_t first, int64_t end) {
    memset(static_cast<char*>(table) + first, 0, end - first);
  });
}

}  // namespace plsc
