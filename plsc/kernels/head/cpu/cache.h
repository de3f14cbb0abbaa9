// Memory for the cosines that are kept between the two sweeps.
#pragma once

#include <mutex>
#include <unordered_map>

#include "common/arguments.h"
#include "table.h"

namespace plsc {

// Blocks are used again from step to step, outside the heap. There, small allocations would break up the last
// step's block, and the process would come to hold two. Only the pages that were written take memory.
inline Tensor cosine_cache(int64_t floats, int64_t budget_bytes, Input beside) {
  static auto& lock = *new std::mutex;  // Both outlive the tensors that Paddle frees at exit.
  static auto& spare = *new std::unordered_multimap<int64_t, void*>;
  const int64_t bytes = std::max(4 * floats, budget_bytes + 64);
  std::unique_lock taking(lock);
  const auto found = spare.extract(bytes);
  taking.unlock();  // tensor_on takes a lock of Paddle's, under which another thread may be in the deleter.
  void* block = found ? found.mapped()
                      : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) {
    throw std::bad_alloc();
  }
  ask_for_huge_pages(block, 4 * floats);
  return tensor_on(block, {floats}, DataType::FLOAT32, beside, [bytes](void* freed) {
    const std::lock_guard held(lock);
    spare.emplace(bytes, freed);
  });
}

}  // namespace plsc
