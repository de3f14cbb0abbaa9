// A few numbers from each run, which the host collects some runs later without waiting for the latest.
#pragma once

#include <cstring>
#include <vector>

#include "cuda/device.cuh"

namespace plsc::gpu {

// A ring of slots in pinned memory, each with an event. A slot is used again only once it has been collected.
class Mailbox {
 public:
  Mailbox(int slots, int floats) : floats_(floats), arrived_(slots) {}
  Mailbox(const Mailbox&) = delete;

  // Freeing pinned memory waits for the copies into it.
  ~Mailbox() {
    for (cudaEvent_t event : arrived_) {
      if (event) {
        cudaEventDestroy(event);
      }
    }
    if (memory_) {
      cudaFreeHost(memory_);
    }
  }

  int floats() const { return floats_; }
  bool is_full() const { return posted_ - collected_ == int64_t(arrived_.size()); }
  bool is_empty() const { return posted_ == collected_; }

  // The memory and the events are made here, where the thread is sure to have the right card.
  cudaError_t post(const float* values, cudaStream_t stream) {
    const int64_t slot = posted_ % arrived_.size();
    cudaError_t status = memory_ ? cudaSuccess : cudaMallocHost(&memory_, arrived_.size() * bytes());
    if (!status && !arrived_[slot]) {
      status = cudaEventCreateWithFlags(&arrived_[slot], cudaEventDisableTiming | cudaEventBlockingSync);
    }
    if (!status) {
      status = cudaMemcpyAsync(static_cast<char*>(memory_) + slot * bytes(), values, bytes(),
                               cudaMemcpyDeviceToHost, stream);
    }
    if (!status) {
      status = cudaEventRecord(arrived_[slot], stream);
    }
    if (!status) {
      ++posted_;
    }
    return status;
  }

  // Waits for the oldest slot alone.
  cudaError_t collect(float* values) {
    const int64_t slot = collected_++ % arrived_.size();
    const cudaError_t status = cudaEventSynchronize(arrived_[slot]);
    if (!status) {
      memcpy(values, static_cast<char*>(memory_) + slot * bytes(), bytes());
    }
    return status;
  }

 private:
  size_t bytes() const { return floats_ * sizeof(float); }

  int floats_;
  std::vector<cudaEvent_t> arrived_;
  void* memory_ = nullptr;
  int64_t posted_ = 0;
  int64_t collected_ = 0;
};

}  // namespace plsc::gpu
