// A shard's centres in device memory: filling them, and reading and writing a row with its catch-up.
#pragma once

#include <type_traits>

#include "cuda/threads.cuh"
#include "head/formulas.h"

namespace plsc::gpu {

// A row is one class: its sub-centres side by side.
struct Table {
  void* weights;
  void *first, *second;    // the optimizer's state, or null
  int32_t* last_step;      // null unless the table is lazy
  const double* products;  // the ring that last_step points into
  int64_t width, slot_width;
  bool bfloat16;

  // Only a lazy table's state bears on its weights.
  Table weights_alone() const {
    return last_step ? *this : Table{weights, nullptr, nullptr, nullptr, nullptr, width, 0, bfloat16};
  }
};

// Calls use(float{}) or use(BFloat16{}).
template <class Use>
void with_stored_type(const Table& table, Use use) {
  if (table.bfloat16) {
    use(BFloat16{});
  } else {
    use(float{});
  }
}

// A row's type: what it is stored in, and its catch-up. Choosing the latter for each element would make a
// thread's loads wait for each other, and cost every table Adam's registers.
template <class Stored, class Law>
class StoredRow;

template <class Type>
struct Tag {
  using type = Type;
};

// Calls use(Tag<the table's StoredRow>{}).
template <class Use>
void with_row_type(const Table& table, Use use) {
  with_stored_type(table, [&](auto stored) {
    using Stored = decltype(stored);
    const bool is_adam = table.last_step && table.slot_width > CatchUp::kWidth;
    if (is_adam) {
      use(Tag<StoredRow<Stored, AdamCatchUp>>{});
    } else {
      use(Tag<StoredRow<Stored, CatchUp>>{});
    }
  });
}

// N neighbouring columns of a row.
template <int N>
struct Elements {
  Element<float> at[N];
};

template <class Stored, class Law>
class StoredRow {
 public:
  __device__ StoredRow(const Table& table, int64_t row) : row_(row) {
    auto start = [&](void* array) {
      return array ? static_cast<Stored*>(array) + row * table.width : nullptr;
    };
    weights_ = start(table.weights);
    first_ = start(table.first);
    second_ = start(table.second);
    const double* slot = table.last_step ? table.products + table.last_step[row] * table.slot_width : nullptr;
    if constexpr (std::is_same_v<Law, AdamCatchUp>) {
      catch_up_ = Law::in(slot, table.slot_width);
    } else if (slot) {
      catch_up_ = Law::in(slot);
    }
  }

  // N columns as they are stored. A thread loads all that it needs before it uses any, so that the loads
  // overlap.
  template <int N>
  __device__ __forceinline__ Elements<N> stored(int column) const {
    const Floats<N> w = load<N>(weights_ + column);
    const Floats<N> first = first_ ? load<N>(first_ + column) : Floats<N>{};
    const Floats<N> second = second_ ? load<N>(second_ + column) : Floats<N>{};
    Elements<N> old;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      old.at[i] = {w.at[i], first.at[i], second.at[i]};
    }
    return old;
  }

  template <int N>
  __device__ __forceinline__ Elements<N> caught_up(Elements<N> elements) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      elements.at[i] = catch_up_(elements.at[i]);
    }
    return elements;
  }

  // N columns as they are now.
  template <int N>
  __device__ __forceinline__ Elements<N> read(int column) const {
    return caught_up(stored<N>(column));
  }

  template <int N>
  __device__ __forceinline__ Floats<N> weights(int column) const {
    const Elements<N> now = read<N>(column);
    Floats<N> w;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      w.at[i] = now.at[i].w;
    }
    return w;
  }

  template <int N>
  __device__ __forceinline__ void write(int column, const Elements<N>& now, RoundingNoise noise) const {
    Pack<Stored, N> w, first, second;
    const uint64_t of_row = noise.row(row_);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint16_t of_column = noise.column(column + i);
      store(now.at[i].w, of_column ^ uint16_t(of_row), w.at[i]);
      store(now.at[i].first, of_column ^ uint16_t(of_row >> 16), first.at[i]);
      store(now.at[i].second, of_column ^ uint16_t(of_row >> 32), second.at[i]);
    }
    *reinterpret_cast<Pack<Stored, N>*>(weights_ + column) = w;
    if (first_) {
      *reinterpret_cast<Pack<Stored, N>*>(first_ + column) = first;
    }
    if (second_) {
      *reinterpret_cast<Pack<Stored, N>*>(second_ + column) = second;
    }
  }

 private:
  int64_t row_;
  Stored *weights_, *first_, *second_;
  Law catch_up_;
};

// One update. What changes from step to step stays on the device, so that nothing waits for it.
struct Update {
  Rule rule;
  StepKey rounding_key;
  const int64_t* steps;  // this and the rest only if the table is lazy
  int64_t ring;
  const int64_t* stale;
  int64_t stale_count;
  const bool* skip;  // or null

  __device__ bool is_skipped() const { return skip && *skip; }
  // `ahead` is 0 for rows that are refreshed before the step, and 1 for those that take it.
  __device__ RoundingNoise noise(int ahead) const { return {hash(*rounding_key, ahead)}; }
  // The whole warp that wrote the row must call this.
  __device__ void mark(const Table& table, int64_t row, int ahead) const {
    __syncwarp();  // every lane has read the old mark
    if (table.last_step && lane() == 0) {
      table.last_step[row] = int32_t((*steps + ahead) % ring);
    }
  }
};

// A warp for each of `rows` brings it up to date and, if there is a `gradient`, takes the step.
template <class Row>
__global__ void rewrite_rows(Table table, Update update, const int64_t* rows, int64_t count,
                             const float* gradient) {
  if (warp_index() >= count || update.is_skipped()) {
    return;
  }
  const int64_t index = rows[warp_index()];
  if (index < 0) {
    return;
  }
  const Row row(table, index);
  const int ahead = gradient != nullptr;
  update.rule.with([&](auto optimizer) {
    for (int column = lane(); column < table.width; column += kWarp) {
      Elements<1> now = row.template read<1>(column);
      if (gradient) {
        optimizer.step(gradient[warp_index() * table.width + column], now.at[0]);
      }
      row.write(column, now, update.noise(ahead));
    }
  });
  update.mark(table, index, ahead);
}

inline void rewrite(Device& device, const Table& table, const Update& update, const int64_t* rows,
                    int64_t count, const float* gradient = nullptr) {
  with_row_type(table, [&](auto row) {
    device.launch_warps(rewrite_rows<typename decltype(row)::type>, count, table, update, rows, count,
                        gradient);
  });
}

static __global__ void flag_rows(const int64_t* rows, int64_t count, bool* flags) {
  if (thread_index() < count && rows[thread_index()] >= 0) {
    flags[rows[thread_index()]] = true;
  }
}

template <class Row>
__global__ void step_unflagged_rows(Table table, Update update, const bool* flags, int64_t total) {
  if (warp_index() >= total || flags[warp_index()] || update.is_skipped()) {
    return;
  }
  const Row row(table, warp_index());
  update.rule.with([&](auto optimizer) {
    for (int column = lane(); column < table.width; column += kWarp) {
      Elements<1> now = row.template read<1>(column);
      optimizer.step(0.0f, now.at[0]);
      row.write(column, now, update.noise(1));
    }
  });
}

// Takes the step, with a gradient of zero, on those of the `total` rows that are not among `rows`.
inline void step_other_rows(Device& device, const Table& table, const Update& update, const int64_t* rows,
                            int64_t count, int64_t total) {
  const Buffer flags = device.allocate(total);
  device.set_bytes(flags.get(), 0, total);
  device.launch_threads(flag_rows, count, rows, count, as<bool>(flags));
  with_row_type(table, [&](auto row) {
    device.launch_warps(step_unflagged_rows<typename decltype(row)::type>, total, table, update,
                        as<const bool>(flags), total);
  });
}

template <class Stored>
__global__ void fill_rows(Stored* table, int64_t rows, int64_t width, int64_t first_class,
                          const int64_t* key) {
  const int64_t row = warp_index();
  if (row >= rows) {
    return;
  }
  const uint64_t class_hash = hash(uint64_t(*key), 2 * (first_class + row) + 1);
  for (int64_t column = lane(); column < width; column += kWarp) {
    const float value = initial_value(class_hash, hash(uint64_t(*key), 2 * column));
    store(value, nearest(value), table[row * width + column]);
  }
}

// Writes the initial values from the stream `key`, or zeros if it is null.
inline void fill_table(Device& device, const Table& table, int64_t rows, int64_t first_class,
                       const int64_t* key) {
  with_stored_type(table, [&](auto stored) {
    using Stored = decltype(stored);
    if (!key) {
      return device.set_bytes(table.weights, 0, rows * table.width * sizeof(Stored));
    }
    device.launch_warps(fill_rows<Stored>, rows, static_cast<Stored*>(table.weights), rows, table.width,
                        first_class, key);
  });
}

}  // namespace plsc::gpu
