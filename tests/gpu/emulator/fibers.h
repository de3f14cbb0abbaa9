// Just enough of CUDA's threads to run our kernels, unchanged, on a CPU.
//
// Blocks run one after another, and a block's threads are fibers. Each runs as far as it can before the next
// starts, which is the schedule that shows a missing barrier. PLSC_EMULATOR_REVERSED=1 takes blocks, warps
// and lanes backwards: a result that then differs in any bit comes from a race. This says nothing about
// speed, streams, or what nvcc makes of the code.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __expf expf

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

struct dim3 {
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

constexpr unsigned kLanes = 32;
constexpr unsigned kMostThreads = 1024;
constexpr unsigned kStackBytes = 128 << 10;

enum class State { kReady, kAtWarpBarrier, kAtBlockBarrier, kFinished };

struct Fiber {
  void* context[5];
  bool exists;
  State state;
  uint64_t offered;
};

inline Fiber fibers[kMostThreads];
alignas(64) inline char stacks[kMostThreads][kStackBytes];
inline void* scheduler[5];
inline uint64_t exchanged[kLanes];  // what the running warp's lanes offered at their last barrier
inline void (*kernel)(void*);
inline void* kernel_arguments;

[[noreturn]] inline void fail(const char* message) {
  fprintf(stderr, "emulated CUDA: %s (block %u)\n", message, blockIdx.x);
  abort();
}

// swapcontext would make a system call at every shuffle. GCC wants the jump in another function than its
// mark.
[[gnu::noinline, gnu::no_sanitize_address]] inline void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] inline void switch_context(void** from, void** to) {
  if (!__builtin_setjmp(from)) {
    jump(to);
  }
}

inline void pause(State state) {
  fibers[threadIdx.x].state = state;
  switch_context(fibers[threadIdx.x].context, scheduler);
}

inline void run_kernels_for_ever() {
  for (;;) {
    kernel(kernel_arguments);
    pause(State::kFinished);
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] inline void create_and_run(Fiber& fiber) {
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[threadIdx.x], 0, kStackBytes};
  makecontext(&start, run_kernels_for_ever, 0);
  fiber.exists = true;
  if (!__builtin_setjmp(scheduler)) {
    setcontext(&start);
  }
}

inline unsigned in_order(unsigned i, unsigned count, bool reversed) { return reversed ? count - 1 - i : i; }

// Runs a warp until all its lanes have finished or wait for the block.
inline State run_warp(unsigned warp, bool reversed) {
  Fiber* lanes = fibers + warp * kLanes;
  for (;;) {
    for (unsigned i = 0; i < kLanes; ++i) {
      threadIdx.x = warp * kLanes + in_order(i, kLanes, reversed);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.exists) {
        switch_context(scheduler, fiber.context);
      } else {
        create_and_run(fiber);
      }
    }
    for (unsigned i = 0; i < kLanes; ++i) {
      if (lanes[i].state != lanes[0].state) {
        fail("only some lanes of a warp reach a barrier or a shuffle");
      }
      exchanged[i] = lanes[i].offered;
    }
    if (lanes[0].state != State::kAtWarpBarrier) {
      return lanes[0].state;
    }
  }
}

inline void run_block(bool reversed) {
  const unsigned warps = blockDim.x / kLanes;
  for (unsigned finished = 0; finished == 0;) {
    for (unsigned i = 0; i < warps; ++i) {
      finished += run_warp(in_order(i, warps, reversed), reversed) == State::kFinished;
    }
    if (finished != 0 && finished != warps) {
      fail("only some warps of a block reach a barrier");
    }
  }
}

// Returns false if no GPU could launch that many blocks or threads.
template <class Work>
bool run_grid(unsigned blocks, dim3 threads, Work work) {
  if (!blocks || blocks > INT32_MAX || !threads.x || threads.x > kMostThreads || threads.x % kLanes) {
    return false;
  }
  const char* order = getenv("PLSC_EMULATOR_REVERSED");
  const bool reversed = order && *order == '1';
  kernel = [](void* given) { (*static_cast<Work*>(given))(); };
  kernel_arguments = &work;
  blockDim = threads;
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx.x = in_order(i, blocks, reversed);
    run_block(reversed);
  }
  return true;
}

template <class Value>
void exchange(unsigned mask, Value value) {
  if (mask != 0xFFFFFFFF) {
    fail("only whole warps are emulated");
  }
  memcpy(&fibers[threadIdx.x].offered, &value, sizeof value);
  pause(State::kAtWarpBarrier);
}

}  // namespace emulator

inline void __syncthreads() { emulator::pause(emulator::State::kAtBlockBarrier); }
inline void __syncwarp() { emulator::pause(emulator::State::kAtWarpBarrier); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance) {
  emulator::exchange(mask, value);
  memcpy(&value, &emulator::exchanged[(threadIdx.x ^ distance) % emulator::kLanes], sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  emulator::exchange(mask, uint64_t(vote));
  unsigned votes = 0;
  for (unsigned i = 0; i < emulator::kLanes; ++i) {
    votes |= unsigned(emulator::exchanged[i]) << i;
  }
  return votes;
}

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
constexpr unsigned cudaStreamNonBlocking = 1;
constexpr unsigned cudaEventBlockingSync = 1;
constexpr unsigned cudaEventDisableTiming = 2;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

// The emulator reports few multiprocessors, so that a thread takes several rows even of a small tensor.
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
inline cudaError_t cudaGetDevice(int* card) {
  *card = 0;
  return cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* count, cudaDeviceAttr, int) {
  *count = 3;
  return cudaSuccess;
}
