// CUDA's runtime on the card, for the emulator's threads.
//
// Code that includes this is compiled with a call before each load and store (-fsanitize=kernel-address). The
// calls book a kernel's accesses with the card, and so catch a host pointer, an overrun or a race.
#pragma once

#include <exception>

#include "../card.h"
#include "fibers.h"

#define STAND_IN_UNWATCHED [[gnu::no_sanitize_address]]

extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace stand_in {

inline Stream& stream_of(cudaStream_t stream) { return *reinterpret_cast<Stream*>(stream); }

struct Launch {
  Stream* stream;  // null between launches
  const char* caller;
  Span booked[2][16];  // read, and written
  int count[2];
};
static Launch launch;

STAND_IN_UNWATCHED static void touch(const char* address, size_t bytes, bool writes) {
  if (!launch.stream) {
    return;
  }
  // The threads' stacks and shared memory lie in this library, and their arguments on the caller's stack.
  constexpr size_t kStackReach = 32768;
  if (address >= __ehdr_start && address < _end) {
    return;
  }
  if (size_t(address - launch.caller + kStackReach) < 2 * kStackReach) {
    return;
  }
  for (int i = 0; i < launch.count[writes] && i < 16; ++i) {
    if (address >= launch.booked[writes][i].start && address + bytes <= launch.booked[writes][i].end) {
      return;
    }
  }
  Stream* const stream = launch.stream;
  launch.stream = nullptr;
  try {
    launch.booked[writes][launch.count[writes]++ % 16] = access(*stream, address, bytes, writes);
  } catch (const std::exception& error) {
    emulator::fail(error.what());
  }
  launch.stream = stream;
}

}  // namespace stand_in

#define STAND_IN_WATCH(name, writes, bytes, ...)                                            \
  extern "C" [[gnu::visibility("hidden")]] STAND_IN_UNWATCHED void __asan_##name##_noabort( \
      void* at, ##__VA_ARGS__) {                                                            \
    stand_in::touch(static_cast<const char*>(at), bytes, writes);                           \
  }
#define STAND_IN_WATCH_SIZE(bytes)          \
  STAND_IN_WATCH(load##bytes, false, bytes) \
  STAND_IN_WATCH(store##bytes, true, bytes)
STAND_IN_WATCH_SIZE(1)
STAND_IN_WATCH_SIZE(2)
STAND_IN_WATCH_SIZE(4)
STAND_IN_WATCH_SIZE(8)
STAND_IN_WATCH_SIZE(16)
STAND_IN_WATCH(loadN, false, bytes, long bytes)
STAND_IN_WATCH(storeN, true, bytes, long bytes)
extern "C" [[gnu::visibility("hidden")]] void __asan_handle_no_return() {}
extern "C" [[gnu::visibility("hidden")]] void __asan_before_dynamic_init(const void*) {}
extern "C" [[gnu::visibility("hidden")]] void __asan_after_dynamic_init() {}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  using namespace stand_in;
  const cudaLaunchConfig_t given = *config;
  queue(stream_of(given.stream), "kernel", "cuda");
  if (leaves_out_kernels()) {
    return cudaSuccess;
  }
  open_addresses(true);
  launch = {&stream_of(given.stream), reinterpret_cast<const char*>(&given)};
  const bool ran = emulator::run_grid(given.gridDim.x, given.blockDim, [=] { kernel(arguments...); });
  launch.stream = nullptr;
  open_addresses(false);
  return ran ? cudaSuccess : cudaErrorInvalidConfiguration;
}

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  stand_in::queue(stand_in::stream_of(stream), "kernel", "memset");
  if (stand_in::leaves_out_kernels()) {
    return cudaSuccess;
  }
  stand_in::access(stand_in::stream_of(stream), memory, bytes, true);
  memset(stand_in::backdoor(memory), value, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  stand_in::copy(stand_in::stream_of(stream), to, from, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  stand_in::host_waits(stand_in::stream_of(stream).seen, "stream");
  return cudaSuccess;
}
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = reinterpret_cast<cudaStream_t>(stand_in::create_stream());
  return cudaSuccess;
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = reinterpret_cast<cudaEvent_t>(new stand_in::Clock{});
  return cudaSuccess;
}
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *reinterpret_cast<stand_in::Clock*>(event) = stand_in::stream_of(stream).seen;
  return cudaSuccess;
}
inline cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  stand_in::join(stand_in::stream_of(stream), *reinterpret_cast<stand_in::Clock*>(event));
  return cudaSuccess;
}
inline cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  stand_in::host_waits_for_event(*reinterpret_cast<stand_in::Clock*>(event));
  return cudaSuccess;
}
inline cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<stand_in::Clock*>(event);
  return cudaSuccess;
}
inline cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  *memory = stand_in::allocate_pinned(bytes);
  return cudaSuccess;
}
inline cudaError_t cudaFreeHost(void* memory) {
  stand_in::release_pinned(memory);
  return cudaSuccess;
}
