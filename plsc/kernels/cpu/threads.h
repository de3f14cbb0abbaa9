// Sharing work among threads.
#pragma once

#include <omp.h>

#include "simd.h"

namespace plsc {

// Runs work(part, first, end) on `parts` contiguous shares of [0, count), one thread each. The shares do
// not depend on timing, so sums over them come out the same in every run.
template <class Work>
void in_parts(int64_t count, int parts, Work work) {
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
#ifdef __SSE2__
    // A converged softmax is full of denormals, which some processors multiply a hundred times slower.
    constexpr unsigned kFlushToZero = 0x8000;
    constexpr unsigned kDenormalsAreZero = 0x40;
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | kFlushToZero | kDenormalsAreZero);
#endif
    work(part, count * part / parts, count * (part + 1) / parts);
#ifdef __SSE2__
    _mm_setcsr(mode);
    _mm_sfence();  // Other threads must see what `stream` has written.
#endif
  }
}

inline int parts_for(int64_t count) {
  const int threads = omp_get_max_threads();
  if (count >= threads) {
    return threads;
  }
  return count < 1 ? 1 : int(count);
}

}  // namespace plsc
