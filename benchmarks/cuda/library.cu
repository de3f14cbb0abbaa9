// The head's kernels behind a C interface, for a caller that brings its own memory and matrix products.
// library.py declares the same structures.
#include <cstdio>
#include <stdexcept>

#include "cuda/backward.cuh"
#include "cuda/forward.cuh"
#include "cuda/sampler.cuh"

using namespace plsc::gpu;

// `allocate` and `multiply` give null if they fail.
struct Caller {
  cudaStream_t stream;
  void* (*allocate)(int64_t bytes);
  void* (*multiply)(Precision, const Matrix*, const Matrix*);
  void (*release)(void*);
};

namespace {

class CallersDevice : public Device {
 public:
  explicit CallersDevice(const Caller& caller) : Device(caller.stream), caller_(caller) {}

  Buffer allocate(int64_t bytes) override { return held(caller_.allocate(bytes)); }
  Buffer multiply(Precision precision, Matrix left, Matrix right) override {
    return held(caller_.multiply(precision, &left, &right));
  }

 private:
  Buffer held(void* memory) {
    if (!memory) fail("the caller gave no memory");
    return Buffer(memory, caller_.release);
  }
  void fail(const char* message) override { throw std::runtime_error(message); }

  const Caller& caller_;
};

// Null, or why it failed.
template <class Work>
const char* attempt(const Caller* caller, Work work) {
  static char message[256];
  try {
    CallersDevice device(*caller);
    work(device);
    return nullptr;
  } catch (const std::exception& error) {
    snprintf(message, sizeof message, "%s", error.what());
    return message;
  }
}

}  // namespace

extern "C" {

int64_t default_chunk_logits() { return kChunkLogits; }
int64_t launches() { return Device::launches; }
int64_t cache_bytes(const Problem* p) { return Cache::bytes(*p); }

const char* fill(const Caller* caller, const Table* table, int64_t rows, int64_t first_class, const int64_t* key) {
  return attempt(caller, [&](Device& device) { fill_table(device, *table, rows, first_class, key); });
}

const char* sample(const Caller* caller, const int64_t* labels, int64_t batch, int64_t first_class, int64_t classes,
                   int64_t quota, const plsc::StepKey* key, int64_t* index, int64_t* target, int64_t* length) {
  return attempt(caller, [&](Device& device) {
    const Buffer scratch = device.allocate(sampler_bytes(batch, classes, quota));
    *length = draw_sample(device, labels, batch, {first_class, classes}, quota, *key, scratch, index, target);
  });
}

const char* forward(const Caller* caller, const Problem* p, const Table* table, float* statistics, float* directions,
                    void* cache) {
  return attempt(caller, [&](Device& device) { sweep_forward(device, *p, *table, statistics, directions, cache); });
}

const char* gradient(const Caller* caller, const Problem* p, const Table* rows, const Upstream* upstream, float* out) {
  return attempt(caller, [&](Device& device) { center_gradient(device, *p, *rows, *upstream, out); });
}

const char* update(const Caller* caller, const Problem* p, const Table* table, const Upstream* upstream,
                   const Update* step) {
  return attempt(caller, [&](Device& device) { update_centers(device, *p, *table, *upstream, *step); });
}

}  // extern "C"
