// A communicator: the ranks' processes meet in shared memory.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "card.h"

namespace stand_in {

class Ring {
 public:
  // Rank 0's unnamed file, which the others open through /proc.
  struct Id {
    int process, file;
  };

  static Id create_id() {
    const int file = memfd_create("stand-in ring", 0);
    if (ftruncate(file, sizeof(Shared))) {
      fail("no memory for a ring");
    }
    return {getpid(), file};
  }

  Ring(Id id, int rank, int size) : rank(rank), size(size) {
    const int file =
        open(("/proc/" + std::to_string(id.process) + "/fd/" + std::to_string(id.file)).c_str(), O_RDWR);
    if (file < 0 || size > kMostRanks) {
      fail("cannot join the ring");
    }
    shared_ =
        static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    meet();
  }

  // Every rank offers `bytes`; `use` may then read each rank's `offer`. Where NCCL would hang or garble,
  // because the ranks are not in the same collective, this fails.
  template <class Use>
  void exchange(const std::string& name, const void* data, size_t bytes, Use use) {
    if (bytes > kMostBytes) {
      fail(name + " is too large");
    }
    auto& own = shared_->slots[rank];
    snprintf(own.call, sizeof own.call, "%s of %zu bytes", name.c_str(), bytes);
    memcpy(own.data, data, bytes);
    meet();
    for (int other = 0; other < size; ++other) {
      if (strcmp(own.call, shared_->slots[other].call)) {
        fail(own.call + std::string(" meets ") + shared_->slots[other].call);
      }
    }
    use();
    meet();
  }

  const char* offer(int other) const { return shared_->slots[other].data; }

  const int rank, size;

 private:
  static constexpr int kMostRanks = 8;
  static constexpr size_t kMostBytes = 256 << 20;

  struct Shared {
    std::atomic<int64_t> arrivals;
    struct {
      alignas(64) char call[64];
      alignas(64) char data[kMostBytes];
    } slots[kMostRanks];
  };

  void meet() {
    const int64_t all = (shared_->arrivals++ / size + 1) * size;
    while (shared_->arrivals < all) {
      usleep(100);
    }
  }

  Shared* shared_;
};

}  // namespace stand_in
