// The card's kernels: those that gpu_kernels.txt lists, and for every other op or dtype one that fails.
#include <fstream>
#include <set>
#include <sstream>

#include "borrowed.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "ring.h"

namespace stand_in {
namespace {

using phi::Backend;
using phi::Kernel;
using phi::KernelContext;
using phi::KernelKey;

constexpr auto kAnyLayout = phi::DataLayout::ALL_LAYOUT;
const std::set<std::string> kCollectives{"all_gather", "all_reduce", "broadcast", "reduce_scatter"};
// Paddle's own for plug-ins, which are the GPU's too.
const std::set<std::string> kKept{"memcpy_d2h", "memcpy_h2d", "shadow_feed", "shadow_feed_tensors",
                                  "data",       "feed",       "fetch"};

Backend backend() { return paddle::experimental::StringToBackend("standin"); }
auto& registry() { return phi::KernelFactory::Instance().kernels(); }

template <class Number>
void add_offers(const Ring& ring, size_t first, int64_t count, char* out) {
  for (int64_t i = 0; i < count; ++i) {
    Number sum = 0;
    for (int rank = 0; rank < ring.size; ++rank) {
      sum += reinterpret_cast<const Number*>(ring.offer(rank))[first + i];
    }
    reinterpret_cast<Number*>(out)[i] = sum;
  }
}

// As with NCCL, the communicator is the one that the executor put in the kernel's context.
void collective(const std::string& name, KernelContext* call) {
  const auto& card = call->GetDeviceContext<phi::CustomContext>();
  const auto* communicator = static_cast<phi::distributed::XCCLCommContext*>(card.GetCommContext());
  if (!communicator) {
    fail(name + ": CommContext is nullptr, the ring has no communicator");
  }
  Ring& ring = *static_cast<Ring*>(communicator->GetXcclComm());
  const DenseTensor x = call->InputAt<DenseTensor>(0);
  DenseTensor& result = *call->MutableOutputAt<DenseTensor>(0);
  card.Alloc(&result, x.dtype());
  queue(stream_of(card), "collective", name);
  access(stream_of(card), x.data(), bytes_of(x), false);
  access(stream_of(card), result.data(), bytes_of(result), true);
  char* out = backdoor(result.data());
  ring.exchange(name, backdoor(x.data()), bytes_of(x), [&] {
    const size_t first = name == "reduce_scatter" ? ring.rank * result.numel() : 0;
    if (name == "broadcast") {
      memcpy(out, ring.offer(call->AttrAt<int>(0)), bytes_of(x));
      return;
    }
    if (name == "all_gather") {
      for (int rank = 0; rank < ring.size; ++rank) {
        memcpy(out + rank * bytes_of(x), ring.offer(rank), bytes_of(x));
      }
      return;
    }
    if (name == "all_reduce" && call->AttrAt<int>(0) != 0) {
      fail("all_reduce only sums");
    }
    if (x.dtype() == Type::FLOAT32) {
      return add_offers<float>(ring, first, result.numel(), out);
    }
    if (x.dtype() == Type::FLOAT64) {
      return add_offers<double>(ring, first, result.numel(), out);
    }
    if (x.dtype() == Type::INT64) {
      return add_offers<int64_t>(ring, first, result.numel(), out);
    }
    fail(name + " sums float32, float64 and int64 only");
  });
}

// Paddle's C++ API, through which our operators allocate and multiply, calls a kernel with plain arguments.
void call_empty(const phi::CustomContext& card, const phi::IntArray& shape, Type type, DenseTensor* out) {
  card.Alloc(&out->Resize(common::make_ddim(shape.GetData())), type);
}

void call_matmul(phi::CustomContext& card, const DenseTensor& x, const DenseTensor& y, bool flip_x,
                 bool flip_y, DenseTensor* out) {
  KernelContext call(&card);
  call.EmplaceBackInput(&x);
  call.EmplaceBackInput(&y);
  call.EmplaceBackOutput(out);
  call.EmplaceBackAttr(flip_x);
  call.EmplaceBackAttr(flip_y);
  registry()["matmul"][KernelKey(backend(), kAnyLayout, x.dtype())](&call);
}

void call_other() { fail("Paddle's C++ API reaches only empty and matmul"); }

void offer(const std::string& name, Type type, const Kernel& model, const Habits& habits,
           phi::KernelFn body) {
  void* plain = (void*)call_other;
  if (name == "empty") {
    plain = (void*)call_empty;
  } else if (name == "matmul") {
    plain = (void*)call_matmul;
  }
  Kernel kernel(body, plain);
  *kernel.mutable_args_def() = model.args_def();
  kernel.get_kerneltype_forvar_fn_ = model.get_kerneltype_forvar_fn_;
  auto move = [&](phi::TensorArgDef& argument) {
    if (argument.backend == Backend::CPU) {
      argument.backend = backend();
    }
    if (is_half(type) && argument.dtype == Type::FLOAT32) {
      argument.dtype = type;
    }
  };
  auto& inputs = kernel.mutable_args_def()->input_defs();
  for (auto& input : inputs) {
    move(input);
  }
  for (size_t slot : habits.anywhere) {
    inputs[slot].backend = Backend::ALL_BACKEND;
  }
  if (!habits.host_result) {
    for (auto& output : kernel.mutable_args_def()->output_defs()) {
      move(output);
    }
  }
  registry()[name][KernelKey(backend(), kAnyLayout, type)] = kernel;
}

const Kernel* cpu_kernel(const std::string& name, Type type) {
  const auto& kernels = registry()[name];
  const auto found = kernels.find(KernelKey(Backend::CPU, kAnyLayout, type));
  return found == kernels.end() ? nullptr : &found->second;
}

void refuse_everything() {
  for (auto& [name, kernels] : registry()) {
    if (kKept.count(name)) {
      continue;
    }
    for (const auto& [key, kernel] : phi::KernelKeyMap(kernels)) {
      if (key.backend() == Backend::CUSTOM || key.backend() == backend()) {
        kernels.erase(key);
      }
    }
    for (const auto& [key, kernel] : phi::KernelKeyMap(kernels)) {
      if (key.backend() != Backend::CPU || key.layout() != kAnyLayout) {
        continue;
      }
      if (kernel.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION) {
        continue;
      }
      const std::string message =
          "no GPU kernel is listed for " + name + " in " + phi::DataTypeToString(key.dtype());
      offer(name, key.dtype(), kernel, {}, [message](KernelContext*) { fail(message); });
    }
  }
}

void offer_line(const std::string& line, int capability) {
  std::istringstream words(line);
  std::string name;
  words >> name;
  Habits habits;
  std::vector<Type> types;
  const std::map<std::string, bool*> flags{{"+mixed", &habits.mixed},
                                           {"+waits", &habits.waits},
                                           {"+view", &habits.view},
                                           {"+shape", &habits.shape_only},
                                           {"+host_result", &habits.host_result},
                                           {"+converts", &habits.converts},
                                           {"+sm80", &habits.needs_sm80},
                                           {"+needs_dx", &habits.needs_dx},
                                           {"+unbiased", &habits.unbiased}};
  for (std::string word; words >> word;) {
    if (flags.count(word)) {
      *flags.at(word) = true;
    } else if (word[0] == '@') {
      habits.anywhere.push_back(std::stoi(word.substr(1)));
    } else {
      types.push_back(phi::StringToDataType(word));
    }
  }
  for (const Type type : types) {
    if (kCollectives.count(name)) {
      offer(name, type, *cpu_kernel("all_gather", Type::FLOAT32), habits,
            [name](KernelContext* call) { collective(name, call); });
      continue;
    }
    Habits own = habits;
    own.view = habits.view && cpu_kernel(name, type);
    const Kernel* found = cpu_kernel(name, is_half(type) && !own.view ? Type::FLOAT32 : type);
    if (!found) {
      continue;
    }
    offer(name, type, *found, own, [=, kernel = *found](KernelContext* call) {
      if (habits.needs_sm80 && type == Type::BFLOAT16 && capability < 80) {
        fail(name + " in bfloat16 needs compute capability 8.0");
      }
      if (habits.needs_dx && !call->MutableOutputAt(0)) {
        fail(name + " is not safe on a GPU without its input's gradient");
      }
      BorrowedCall(name, kernel, own, type, *call).run();
    });
  }
}

}  // namespace
}  // namespace stand_in

extern "C" void stand_in_offer_kernels(const char* list, int capability) {
  stand_in::refuse_everything();
  std::ifstream file(list);
  for (std::string line; std::getline(file, line);) {
    if (!line.empty() && line[0] != '#') {
      stand_in::offer_line(line, capability);
    }
  }
}
