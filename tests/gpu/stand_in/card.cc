#include "card.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "paddle/common/enforce.h"

namespace stand_in {
namespace {

struct Allocation {
  size_t bytes, room;
  Clock written{};
  Clock read{};
  std::string last_user;
};

struct Download {
  char* to;
  std::string bytes;
  Clock done;
};

constexpr size_t kAlignment = 256;

// Never destroyed: Paddle frees memory and streams as the process ends, from threads of its own.
struct Card {
  std::recursive_mutex mutex;
  std::deque<Stream> streams;
  std::array<std::string, kMostStreams> running;
  Clock host{};
  std::map<char*, Allocation> allocations;
  std::multimap<size_t, char*> holes;
  std::map<const char*, size_t> pinned;
  std::deque<Download> downloads;  // into pinned memory, and not yet waited for
  size_t end = 0;
  size_t used = 0;
  size_t peak = 0;
  bool logs = false;
  bool leaves_out = false;
  std::string log;
  const int file = memfd_create("stand-in", 0);
  char* const addresses = map(PROT_NONE);
  char* const bytes = map(PROT_READ | PROT_WRITE);

  char* map(int protection) const {
    if (ftruncate(file, kAddressBytes)) {
      fail("no memory");
    }
    return static_cast<char*>(mmap(nullptr, kAddressBytes, protection, MAP_SHARED, file, 0));
  }
  void note(const std::string& kind, int stream, const std::string& name) {
    if (logs) {
      log += kind + " " + std::to_string(stream) + " " + name + "\n";
    }
  }
};

Card& card = *new Card;

using Lock = std::lock_guard<std::recursive_mutex>;

// The first stream on which `seen` is behind `event`, or -1.
int behind(const Clock& seen, const Clock& event) {
  for (int i = 0; i < kMostStreams; ++i) {
    if (seen[i] < event[i]) {
      return i;
    }
  }
  return -1;
}

void merge(Clock& seen, const Clock& event) {
  for (int i = 0; i < kMostStreams; ++i) {
    seen[i] = std::max(seen[i], event[i]);
  }
}

}  // namespace

void fail(const std::string& message) {
  throw common::enforce::EnforceNotMet(common::errors::External("stand-in device: %s", message), __FILE__,
                                       __LINE__);
}

Stream* create_stream() {
  Lock lock(card.mutex);
  if (card.streams.size() == kMostStreams) {
    fail("too many streams");
  }
  return &card.streams.emplace_back(Stream{int(card.streams.size())});
}

void queue(Stream& stream, const std::string& kind, const std::string& name) {
  Lock lock(card.mutex);
  merge(stream.seen, card.host);
  ++stream.seen[stream.number];
  card.running[stream.number] = kind + " " + name;
  card.note(kind, stream.number, name);
}

void join(Stream& stream, const Clock& event) {
  Lock lock(card.mutex);
  merge(stream.seen, card.host);
  for (int i = 0; i < kMostStreams; ++i) {
    if (stream.seen[i] < event[i]) {
      card.note("join", stream.number, std::to_string(i));
    }
  }
  merge(stream.seen, event);
}

void host_waits(const Clock& event, const std::string& cause) {
  Lock lock(card.mutex);
  if (const int stream = behind(card.host, event); stream >= 0) {
    card.note("wait", stream, cause);
  }
  merge(card.host, event);
  while (!card.downloads.empty() && behind(card.host, card.downloads.front().done) < 0) {
    const Download& finished = card.downloads.front();
    finished.bytes.copy(finished.to, std::string::npos);
    card.downloads.pop_front();
  }
}

void host_waits_for_event(const Clock& event) {
  Lock lock(card.mutex);
  int64_t queued = 0;
  for (const Stream& stream : card.streams) {
    queued += stream.seen[stream.number] - event[stream.number];
  }
  host_waits(event, "event with " + std::to_string(queued) + " behind it");
}

void* allocate_pinned(size_t bytes) {
  Lock lock(card.mutex);
  char* address = new char[bytes];
  card.pinned[address] = bytes;
  return address;
}

void release_pinned(void* address) {
  Lock lock(card.mutex);
  host_waits_for_all("freeing pinned memory");
  card.pinned.erase(static_cast<char*>(address));
  delete[] static_cast<char*>(address);
}

void host_waits_for_all(const std::string& cause) {
  Lock lock(card.mutex);
  Clock all{};
  for (const Stream& stream : card.streams) {
    merge(all, stream.seen);
  }
  host_waits(all, cause);
}

void* allocate(size_t bytes) {
  Lock lock(card.mutex);
  const size_t room = (bytes / kAlignment + 1) * kAlignment;
  if (room > free_bytes()) {
    return nullptr;
  }
  char* address = card.addresses + card.end;
  if (const auto hole = card.holes.find(room); hole != card.holes.end()) {
    address = hole->second;
    card.holes.erase(hole);
  } else if (card.end + room > kAddressBytes) {
    return nullptr;
  } else {
    card.end += room;
  }
  card.used += room;
  card.peak = std::max(card.peak, card.used);
  card.allocations[address] = {bytes, room};
  if (!card.leaves_out) {
    // These bytes are NaN in every float type, so that reading what was never written shows.
    memset(backdoor(address), 0xFF, bytes);
  } else if (bytes <= kMostSmallBytes) {
    memset(backdoor(address), 0, bytes);
  }
  return address;
}

void release(void* address) {
  Lock lock(card.mutex);
  const size_t room = card.allocations.extract(static_cast<char*>(address)).mapped().room;
  card.used -= room;
  card.holes.emplace(room, static_cast<char*>(address));
}

size_t free_bytes() {
  const size_t all = card.leaves_out ? kAddressBytes : kMemoryBytes;
  return all - std::min(card.used, all);
}

bool is_logging() { return card.logs; }
bool leaves_out_kernels() { return card.leaves_out; }

bool is_device_address(const void* address) {
  return size_t(static_cast<const char*>(address) - card.addresses) < kAddressBytes;
}

char* backdoor(const void* address) {
  return card.bytes + (static_cast<const char*>(address) - card.addresses);
}

void open_addresses(bool open) {
  mprotect(card.addresses, kAddressBytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

Span access(Stream& stream, const void* address, size_t bytes, bool writes) {
  Lock lock(card.mutex);
  const std::string& work = card.running[stream.number];
  if (!is_device_address(address)) {
    fail(work + " was given a host pointer");
  }
  char* const at = static_cast<char*>(const_cast<void*>(address));
  auto found = card.allocations.upper_bound(at);
  if (found == card.allocations.begin()) {
    fail(work + " goes outside its memory");
  }
  --found;
  if (at + bytes > found->first + found->second.bytes) {
    fail(work + " goes outside its memory");
  }
  Allocation& allocation = found->second;
  if (card.leaves_out) {
    return {found->first, found->first + allocation.bytes};  // The books would have gaps.
  }
  merge(stream.seen, card.host);
  if (behind(stream.seen, allocation.written) >= 0 || (writes && behind(stream.seen, allocation.read) >= 0)) {
    fail(work + " races with another stream; before it came " + allocation.last_user);
  }
  allocation.last_user = work;
  Clock& accesses = writes ? allocation.written : allocation.read;
  accesses[stream.number] = stream.seen[stream.number];
  return {found->first, found->first + allocation.bytes};
}

static bool is_pinned(const void* address) {
  Lock lock(card.mutex);
  auto found = card.pinned.upper_bound(static_cast<const char*>(address));
  if (found == card.pinned.begin()) {
    return false;
  }
  --found;
  return address < found->first + found->second;
}

static void download_later(Stream& stream, char* to, const void* from, size_t bytes) {
  Lock lock(card.mutex);
  for (const Download& earlier : card.downloads) {
    if (earlier.to == to) {
      fail("pinned memory is used again before the host has waited for the copy into it");
    }
  }
  memset(to, 0xFF, bytes);
  card.downloads.push_back({to, std::string(backdoor(from), bytes), stream.seen});
}

void copy(Stream& stream, void* to, const void* from, size_t bytes) {
  const bool up = !is_device_address(from);
  const bool down = !is_device_address(to);
  if (up && down) {
    fail("a copy to or from the device was given two host pointers");
  }
  const char* kind = "copy";
  if (up) {
    kind = "upload";
  } else if (down) {
    kind = "download";
  }
  queue(stream, kind, std::to_string(bytes));
  if (!up) {
    access(stream, from, bytes, false);
  }
  if (!down) {
    access(stream, to, bytes, true);
  }
  if (down && is_pinned(to)) {
    return download_later(stream, static_cast<char*>(to), from, bytes);
  }
  memmove(down ? to : backdoor(to), up ? from : backdoor(from), bytes);
  if (down) {
    host_waits(stream.seen, "download");  // CUDA returns only when pageable memory has been filled
  }
}

}  // namespace stand_in

extern "C" size_t stand_in_free_bytes() { return stand_in::free_bytes(); }
extern "C" void stand_in_stop_log() { stand_in::card.logs = false; }
extern "C" void stand_in_leave_out_kernels(bool leave_out) { stand_in::card.leaves_out = leave_out; }
extern "C" size_t stand_in_peak_bytes() { return stand_in::card.peak; }

// What has happened since the last call, a line each: kind, stream, name. The first call starts the log.
extern "C" const char* stand_in_take_log() {
  using stand_in::card;
  stand_in::Lock lock(card.mutex);
  static std::string taken;
  taken = std::exchange(card.log, {});
  card.logs = true;
  return taken.c_str();
}
