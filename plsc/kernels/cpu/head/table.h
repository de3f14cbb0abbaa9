// A shard's centres in memory: filling them, and reading and writing a row with its catch-up.
#pragma once

#include <sys/mman.h>

#include "common/math.h"
#include "product.h"

namespace plsc {

// Stored is float or BFloat16. A row is one class: its sub-centres side by side.
template <class Stored>
struct Table {
  Stored* weights;
  Stored* velocity;        // null without momentum
  int32_t* last_step;      // null unless the table is lazy
  const double* products;  // the ring that last_step points into
  int64_t width;

  // Columns [first, first + count) of a row as they are now. `v` may be null.
  void read(int64_t row, int64_t first, int64_t count, float* __restrict w, float* __restrict v) const {
    const CatchUp missed = last_step ? CatchUp::at(products, last_step[row]) : CatchUp{};
    const Stored* __restrict old_w = weights + row * width + first;
    if (!velocity || (!v && !last_step)) {
      for (int64_t i = 0; i < count; ++i) w[i] = missed.weight(widened(old_w[i]), 0);
      return;
    }
    const Stored* __restrict old_v = velocity + row * width + first;
    for (int64_t i = 0; i < count; ++i) w[i] = missed.weight(widened(old_w[i]), widened(old_v[i]));
    if (!v) return;
    for (int64_t i = 0; i < count; ++i) v[i] = missed.velocity(widened(old_w[i]), widened(old_v[i]));
  }

  void look_ahead(int64_t row, bool needs_velocity, Lookahead& ahead) const {
    ahead.add(weights + row * width);
    if (velocity && (needs_velocity || last_step)) ahead.add(velocity + row * width);
    if (last_step) __builtin_prefetch(last_step + row);
  }
};

// Writes rows back, with this step's rounding noise.
template <class Stored>
class RowWriter {
 public:
  RowWriter(const Table<Stored>& table, RoundingNoise noise) : table_(table), noise_(noise) {
    for (int64_t column = 0; column < table.width; ++column) columns_.push_back(noise.column(column));
  }

  void write(int64_t row, int64_t first, int64_t count, const float* w, const float* v) const {
    const int64_t offset = row * table_.width + first;
    narrow(w, noise_.weight_row(row), first, count, table_.weights + offset);
    if (table_.velocity) narrow(v, noise_.velocity_row(row), first, count, table_.velocity + offset);
  }

 private:
  void narrow(const float* __restrict values, uint16_t row_noise, int64_t first, int64_t count,
              Stored* __restrict out) const {
    const uint16_t* __restrict columns = columns_.data() + first;
    for (int64_t i = 0; i < count; ++i) store(values[i], columns[i] ^ row_noise, out[i]);
  }

  Table<Stored> table_;
  RoundingNoise noise_;
  std::vector<uint16_t> columns_;
};

// Brings the rows (no repeats) up to date in place and marks them with `slot`.
template <class Stored>
void refresh(const Table<Stored>& table, const int64_t* rows, int64_t count, int32_t slot, RoundingNoise noise) {
  const RowWriter<Stored> writer(table, noise);
  in_parts(count, parts_for(count), [&](int, int64_t first, int64_t end) {
    Buffer w(table.width), v(table.width);
    for (int64_t i = first; i < end; ++i) {
      table.read(rows[i], 0, table.width, w.data(), v.data());
      writer.write(rows[i], 0, table.width, w.data(), v.data());
      table.last_step[rows[i]] = slot;
    }
  });
}

// Sampled rows lie all over the table; with small pages each would miss the TLB.
inline void ask_for_huge_pages(void* memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 1 << 21, start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + page - 1) & ~(page - 1), end = (start + bytes) & ~(page - 1);
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

template <class Stored>
void fill_centers(Stored* table, int64_t rows, int64_t width, int64_t first_class, uint64_t key) {
  ask_for_huge_pages(table, rows * width * sizeof(Stored));
  std::vector<uint64_t> columns;
  for (int64_t column = 0; column < width; ++column) columns.push_back(hash(key, 2 * column));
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
