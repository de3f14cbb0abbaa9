// What the kernels need from the framework around them: a stream, memory, and matrix products.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <memory>

#include "common/math.h"

namespace plsc::gpu {

constexpr int kWarp = 32;
constexpr int kThreads = 256;

PLSC_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

enum class Precision { kFloat32, kFloat16, kBFloat16 };

// Dense and row-major. `rows` and `columns` are those of the memory, before any transposition.
struct Matrix {
  const void* data;
  int64_t rows, columns;
  bool transposed = false;
};

// Device memory. It may be dropped while kernels that use it are still queued.
using Buffer = std::shared_ptr<void>;

template <class Element>
Element* as(const Buffer& buffer) {
  return static_cast<Element*>(buffer.get());
}

// The stream and its event are created on first use, and then kept.
struct SideStream {
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
};

class Device {
 public:
  static inline int64_t launches = 0;  // of kernels, for the benchmark

  explicit Device(cudaStream_t stream) : stream_(stream) {}
  virtual ~Device() = default;

  virtual Buffer allocate(int64_t bytes) = 0;
  // The product, summed in float32 and stored like its factors.
  virtual Buffer multiply(Precision precision, Matrix left, Matrix right) = 0;

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, Arguments... arguments) {
    if (blocks == 0) {
      return;
    }
    ++launches;
    cudaLaunchConfig_t config{};
    config.gridDim = {unsigned(blocks), 1, 1};
    config.blockDim = {unsigned(threads), 1, 1};
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // These launch at least one thread, or one warp, for each of `count` items.
  template <class Kernel, class... Arguments>
  void launch_threads(Kernel kernel, int64_t count, Arguments... arguments) {
    launch(kernel, divide_up(count, kThreads), kThreads, arguments...);
  }
  template <class Kernel, class... Arguments>
  void launch_warps(Kernel kernel, int64_t count, Arguments... arguments) {
    launch_threads(kernel, count * kWarp, arguments...);
  }

  int processors() {
    int card, count;
    check(cudaGetDevice(&card));
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, card));
    return count;
  }

  void set_bytes(void* memory, int value, int64_t bytes) {
    check(cudaMemsetAsync(memory, value, bytes, stream_));
  }

  // From here on, queue work on `side`, behind what has been queued so far.
  void fork(SideStream& side) {
    if (!side.stream) {
      check(cudaStreamCreateWithFlags(&side.stream, cudaStreamNonBlocking));
      check(cudaEventCreateWithFlags(&side.event, cudaEventDisableTiming));
    }
    check(cudaEventRecord(side.event, stream_));
    check(cudaStreamWaitEvent(side.stream, side.event, 0));
    stream_ = side.stream;
  }

  // Put what is queued from here on behind the work of `side`.
  void join(const SideStream& side) {
    check(cudaEventRecord(side.event, side.stream));
    check(cudaStreamWaitEvent(stream_, side.event, 0));
  }

  // This is the only call that waits for the device.
  template <class Element>
  Element fetch(const Element* element) {
    Element value;
    check(cudaMemcpyAsync(&value, element, sizeof value, cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    return value;
  }

 protected:
  // Throws, in the way that the framework reports best.
  virtual void fail(const char* message) = 0;

 private:
  void check(cudaError_t status) {
    if (status != cudaSuccess) {
      fail(cudaGetErrorString(status));
    }
  }

  cudaStream_t stream_;
};

}  // namespace plsc::gpu
