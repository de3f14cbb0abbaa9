// The card as a custom device of Paddle's CPU wheel.
#include <dlfcn.h>
#include <execinfo.h>

#include "card.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "ring.h"

namespace stand_in {
namespace {

constexpr size_t kCards = 2;
int selected = 0;

Stream& stream_of(C_Stream stream) { return *reinterpret_cast<Stream*>(stream); }
Clock& clock_of(C_Event event) { return *reinterpret_cast<Clock*>(event); }

// Paddle waits for a plug-in, but not for a GPU, at the end of each program or branch. Such a wait is not
// booked.
bool only_plugins_wait_here() {
  void* frames[12];
  const int depth = backtrace(frames, 12);
  for (int i = 0; i < depth; ++i) {
    Dl_info found;
    if (!dladdr(frames[i], &found) || !found.dli_sname) {
      continue;
    }
    if (strstr(found.dli_sname, "Instruction")) {
      return false;
    }
    if (strstr(found.dli_sname, "PirInterpreter")) {
      return true;
    }
  }
  return false;
}

// As cudaMemcpy: after all that is queued, and finished when it returns.
C_Status copy_and_wait(C_Device, void* to, const void* from, size_t bytes) {
  static Stream& stream = *create_stream();
  host_waits_for_all("blocking copy");
  copy(stream, to, from, bytes);
  host_waits(stream.seen, "blocking copy");
  return C_SUCCESS;
}

void offer_streams(C_DeviceInterface& device) {
  device.create_stream = [](C_Device, C_Stream* stream) {
    *stream = reinterpret_cast<C_Stream>(create_stream());
    return C_SUCCESS;
  };
  device.query_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  device.destroy_stream = device.query_stream;
  device.create_event = [](C_Device, C_Event* event) {
    *event = reinterpret_cast<C_Event>(new Clock{});
    return C_SUCCESS;
  };
  device.destroy_event = [](C_Device, C_Event event) {
    delete &clock_of(event);
    return C_SUCCESS;
  };
  device.query_event = [](C_Device, C_Event) { return C_SUCCESS; };
  device.record_event = [](C_Device, C_Stream stream, C_Event event) {
    clock_of(event) = stream_of(stream).seen;
    return C_SUCCESS;
  };
  device.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    join(stream_of(stream), clock_of(event));
    return C_SUCCESS;
  };
  device.synchronize_event = [](C_Device, C_Event event) {
    host_waits(clock_of(event), "event");
    return C_SUCCESS;
  };
  device.synchronize_device = [](C_Device) {
    host_waits_for_all("device");
    return C_SUCCESS;
  };
  device.synchronize_stream = [](C_Device, C_Stream stream) {
    if (leaves_out_kernels() && !is_logging()) {
      return C_SUCCESS;  // Finding the caller would count as the host's time.
    }
    if (!only_plugins_wait_here()) {
      host_waits(stream_of(stream).seen, "stream");
    }
    return C_SUCCESS;
  };
}

void offer_memory(C_DeviceInterface& device) {
  device.device_memory_allocate = [](C_Device, void** address, size_t bytes) {
    *address = allocate(bytes);
    return *address ? C_SUCCESS : C_FAILED;
  };
  device.device_memory_deallocate = [](C_Device, void* address, size_t) {
    release(address);
    return C_SUCCESS;
  };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    *total = kMemoryBytes;
    *free = free_bytes();
    return C_SUCCESS;
  };
  // No tensor fits in a chunk, so Paddle pools none, and the card sees each come and go.
  device.device_max_chunk_size = [](C_Device, size_t* bytes) {
    *bytes = 1;
    return C_SUCCESS;
  };
  device.device_min_chunk_size = device.device_max_chunk_size;
  device.memory_copy_h2d = copy_and_wait;
  device.memory_copy_d2h = copy_and_wait;
  device.memory_copy_d2d = copy_and_wait;
  const auto copy_on_stream = [](C_Device, C_Stream stream, void* to, const void* from, size_t bytes) {
    copy(stream_of(stream), to, from, bytes);
    return C_SUCCESS;
  };
  device.async_memory_copy_h2d = copy_on_stream;
  device.async_memory_copy_d2h = copy_on_stream;
  device.async_memory_copy_d2d = copy_on_stream;
}

void offer_rings(C_DeviceInterface& device) {
  device.xccl_get_unique_id_size = [](size_t* bytes) {
    *bytes = sizeof(Ring::Id);
    return C_SUCCESS;
  };
  device.xccl_get_unique_id = [](C_CCLRootId* id) {
    *static_cast<Ring::Id*>(id->data) = Ring::create_id();
    return C_SUCCESS;
  };
  device.xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* ring) {
    *ring = reinterpret_cast<C_CCLComm>(new Ring(*static_cast<Ring::Id*>(id->data), int(rank), int(size)));
    return C_SUCCESS;
  };
  device.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
}

}  // namespace
}  // namespace stand_in

extern "C" void InitPlugin(CustomRuntimeParams* plugin) {
  using namespace stand_in;
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(plugin);
  plugin->device_type = const_cast<char*>("standin");
  plugin->sub_device_type = const_cast<char*>("1");
  C_DeviceInterface& device = *plugin->interface;
  memset(&device, 0, sizeof device);
  device.set_device = [](C_Device card) {
    selected = card->id;
    return C_SUCCESS;
  };
  device.get_device = [](C_Device card) {
    card->id = selected;
    return C_SUCCESS;
  };
  device.get_device_count = [](size_t* count) {
    *count = kCards;
    return C_SUCCESS;
  };
  device.get_device_list = [](size_t* cards) {
    for (size_t card = 0; card < kCards; ++card) {
      cards[card] = card;
    }
    return C_SUCCESS;
  };
  offer_streams(device);
  offer_memory(device);
  offer_rings(device);
}

// Paddle gives a new NCCL communicator a device context, which its executor needs, but forgets a plug-in's.
extern "C" void stand_in_finish_communicator(const char* ring) {
  const phi::CustomPlace place("standin", stand_in::selected);
  const auto& usual = static_cast<phi::CustomContext&>(*phi::DeviceContextPool::Instance().Get(place));
  auto context = std::make_unique<phi::CustomContext>(place);
  context->SetAllocator(&usual.GetAllocator());
  context->SetZeroAllocator(&usual.GetZeroAllocator());
  context->SetHostAllocator(&usual.GetHostAllocator());
  context->SetHostZeroAllocator(&usual.GetHostZeroAllocator());
  auto* communicator = phi::distributed::CommContextManager::GetInstance().Get(ring);
  static_cast<phi::distributed::XCCLCommContext*>(communicator)->SetDevContext(std::move(context));
}
