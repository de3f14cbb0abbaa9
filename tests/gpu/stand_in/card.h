// The simulated GPU's memory and streams.
//
// Work is done the moment it is queued, but the card keeps the books of a real one: what each stream, and the
// host, is sure to have seen finished. From those it counts the host's waits, and refuses two accesses to one
// allocation that no event puts in order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace stand_in {

constexpr int kMostStreams = 32;
constexpr size_t kMemoryBytes = size_t(8) << 30;
// Where kernels are left out, most memory is never touched, and the card may have this much.
constexpr size_t kAddressBytes = size_t(256) << 30;

// For each stream, how many pieces of its work are known to have finished.
using Clock = std::array<int64_t, kMostStreams>;

struct Stream {
  int number;
  Clock seen{};
};

[[noreturn]] void fail(const std::string& message);

Stream* create_stream();
void queue(Stream& stream, const std::string& kind, const std::string& name);
void join(Stream& stream, const Clock& event);
// A wait counts only if the host does not already know that this work has finished.
void host_waits(const Clock& event, const std::string& cause);
void host_waits_for_all(const std::string& cause);
// The log says how many pieces of work are queued behind the event, which the card can do meanwhile.
void host_waits_for_event(const Clock& event);

// A copy into pinned memory does not wait. Its bytes show only once the host has waited for it.
void* allocate_pinned(size_t bytes);
void release_pinned(void* address);

// Whether kernels on large tensors are only logged. Small tensors start as zeros, and their kernels still
// run, so that a step takes the branches of a finite one. While nothing is logged, the host is being timed,
// and no kernel runs.
bool leaves_out_kernels();
bool is_logging();
constexpr size_t kMostSmallBytes = 256;

// A device address faults when the host touches it. `backdoor` gives the same bytes at another address.
void* allocate(size_t bytes);
void release(void* address);
size_t free_bytes();
bool is_device_address(const void* address);
char* backdoor(const void* address);
// For the emulator's kernels, which use device addresses as they are.
void open_addresses(bool open);

struct Span {
  const char *start, *end;
};
// Books an access by the work last queued on `stream`, and returns the allocation that it falls in.
Span access(Stream& stream, const void* address, size_t bytes, bool writes);

void copy(Stream& stream, void* to, const void* from, size_t bytes);

}  // namespace stand_in
