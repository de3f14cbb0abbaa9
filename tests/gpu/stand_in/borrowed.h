// Running one of the CPU's kernels on the card's memory.
#pragma once

#include <map>

#include "card.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace stand_in {

using phi::DenseTensor;
using Type = phi::DataType;

inline bool is_half(Type type) { return type == Type::FLOAT16 || type == Type::BFLOAT16; }
inline size_t bytes_of(const DenseTensor& tensor) { return tensor.numel() * phi::SizeOf(tensor.dtype()); }
inline Stream& stream_of(const phi::CustomContext& context) {
  return *static_cast<Stream*>(context.stream());
}

// What the GPU's kernel does differently from the CPU's; gpu_kernels.txt explains each.
struct Habits {
  bool mixed = false;
  bool converts = false;
  bool waits = false;
  bool view = false;
  bool shape_only = false;
  bool host_result = false;
  bool needs_sm80 = false;
  bool needs_dx = false;
  bool unbiased = false;
  std::vector<size_t> anywhere;
};

// One call. A kernel for a half type is the float32 one, between two conversions.
class BorrowedCall {
 public:
  BorrowedCall(const std::string& name, const phi::Kernel& kernel, const Habits& habits, Type type,
               phi::KernelContext& call)
      : name_(name),
        kernel_(kernel),
        habits_(habits),
        type_(type),
        call_(call),
        card_(call.GetDeviceContext<phi::CustomContext>()),
        stream_(stream_of(card_)) {}

  void run() {
    launches_ = !habits_.host_result && !(habits_.view && is_in_place());
    if (launches_) {
      queue(stream_, "kernel", name_ + " " + phi::DataTypeToString(type_));
    }
    if (launches_ && leaves_out_kernels() && (is_large() || !is_logging())) {
      return leave_out();
    }
    phi::KernelContext on_host(&cpu_);
    const auto& declared = kernel_.args_def();
    for (size_t slot = 0; slot < declared.input_defs().size(); ++slot) {
      auto range = call_.InputRangeAt(slot);
      const bool anywhere = std::count(habits_.anywhere.begin(), habits_.anywhere.end(), slot);
      for (int i = range.first; i < range.second; ++i) {
        on_host.EmplaceBackInputWithoutSetRange(input(dense(call_.MutableInputAt(i)), anywhere));
      }
      on_host.AssignInputRange(std::move(range), slot);
    }
    for (size_t i = 0; i < call_.AttrsSize(); ++i) {
      on_host.EmplaceBackAttr(call_.AttrAt(i));
    }
    for (size_t slot = 0; slot < declared.output_defs().size(); ++slot) {
      auto range = call_.OutputRangeAt(slot);
      for (int i = range.first; i < range.second; ++i) {
        on_host.EmplaceBackOutputWithoutSetRange(output(dense(call_.MutableOutputAt(i))));
      }
      on_host.AssignOutputRange(std::move(range), slot);
    }
    kernel_(&on_host);
    if (habits_.unbiased) {
      unbias(on_host);
    }
    for (auto [result, computed] : results_) {
      keep(*result, *computed);
    }
    if (habits_.waits) {
      host_waits(stream_.seen, name_);
    }
  }

 private:
  DenseTensor* dense(const phi::TensorBase* tensor) const {
    if (tensor && !DenseTensor::classof(tensor)) {
      fail(name_ + " takes dense tensors only");
    }
    return static_cast<DenseTensor*>(const_cast<phi::TensorBase*>(tensor));
  }

  static bool on_card(const DenseTensor& tensor) {
    return tensor.Holder() && is_device_address(tensor.Holder()->ptr());
  }
  static bool has_data(const DenseTensor& tensor) {
    return tensor.Holder() && tensor.numel() > 0 && tensor.Holder()->size() >= bytes_of(tensor);
  }
  bool widens(const DenseTensor& tensor) const {
    return is_half(type_) && !habits_.view && is_half(tensor.dtype());
  }

  bool is_large() const {
    auto large = [](const DenseTensor* tensor) {
      return tensor && tensor->numel() > 0 && bytes_of(*tensor) > kMostSmallBytes;
    };
    for (size_t i = 0; i < call_.InputsSize(); ++i) {
      if (large(dense(call_.MutableInputAt(i)))) {
        return true;
      }
    }
    for (size_t i = 0; i < call_.OutputsSize(); ++i) {
      if (large(dense(call_.MutableOutputAt(i)))) {
        return true;
      }
    }
    return false;
  }

  void leave_out() {
    for (size_t i = 0; i < call_.OutputsSize(); ++i) {
      DenseTensor* result = dense(call_.MutableOutputAt(i));
      if (!result) {
        continue;
      }
      if (habits_.waits && result->numel() < 0) {
        result->Resize(dense(call_.MutableInputAt(0))->dims());  // Its size depends on the values.
      }
      if (name_ == "topk") {  // Only its kernel reads k.
        auto sides = dense(call_.MutableInputAt(0))->dims();
        sides[sides.size() - 1] =
            phi::Scalar(*paddle::get<phi::TensorRef>(call_.AttrAt(0)).Get()).to<int64_t>();
        result->Resize(sides);
      }
      if (result->numel() > 0) {
        card_.Alloc(result, result->dtype());
      }
    }
    if (habits_.waits) {
      host_waits(stream_.seen, name_);
    }
  }

  // Makes up the difference between the CPU's running variance and cuDNN's.
  static void unbias(phi::KernelContext& norm) {
    const bool is_test = norm.AttrAt<bool>(0) && !norm.AttrAt<bool>(5);
    DenseTensor& running = *norm.MutableOutputAt<DenseTensor>(2);
    const int64_t others = norm.InputAt<DenseTensor>(0).numel() / running.numel() - 1;
    if (is_test || norm.AttrAt<bool>(4) || others == 0) {
      return;
    }
    const float* inverse_std = norm.MutableOutputAt<DenseTensor>(4)->data<float>();
    for (int64_t i = 0; i < running.numel(); ++i) {
      const float variance = 1 / (inverse_std[i] * inverse_std[i]) - norm.AttrAt<float>(2);
      running.data<float>()[i] += (1 - norm.AttrAt<float>(1)) * variance / others;
    }
  }

  bool is_in_place() const {
    const DenseTensor& result = *dense(call_.MutableOutputAt(0));
    for (size_t i = 0; i < call_.InputsSize(); ++i) {
      const auto* given = dense(call_.MutableInputAt(i));
      if (given && given->Holder() && given->Holder() == result.Holder()) {
        return true;
      }
    }
    return false;
  }

  // The tensor as the CPU may touch it. Tensors that share memory on the card share it here too.
  DenseTensor& twin_of(const DenseTensor& tensor) {
    const auto [found, is_new] = twins_.try_emplace(&tensor, tensor);
    DenseTensor& twin = found->second;
    if (is_new && on_card(tensor)) {
      const auto& memory = *tensor.Holder();
      auto& holder = holders_[tensor.Holder()];
      if (!holder) {
        holder = std::make_shared<phi::Allocation>(backdoor(memory.ptr()), memory.size(), phi::CPUPlace());
      }
      twin = DenseTensor(holder, tensor.meta());
    }
    if (is_new && widens(tensor)) {
      twin = has_data(tensor) ? converted(twin, Type::FLOAT32) : without_data(tensor, Type::FLOAT32);
    }
    return twin;
  }

  const DenseTensor* input(const DenseTensor* tensor, bool anywhere) {
    if (!tensor) {
      return nullptr;
    }
    if (has_data(*tensor) && launches_ && !habits_.shape_only && (on_card(*tensor) || !anywhere)) {
      access(stream_, tensor->data(), bytes_of(*tensor), false);
    }
    if (has_data(*tensor) && is_half(type_) && tensor->dtype() == Type::FLOAT32 && !habits_.mixed) {
      fail(name_ + " cannot mix float32 with a half type");
    }
    return &twin_of(*tensor);
  }

  DenseTensor* output(DenseTensor* tensor) {
    if (!tensor) {
      return nullptr;
    }
    DenseTensor& twin = twin_of(*tensor);
    results_.emplace_back(tensor, &twin);
    return &twin;
  }

  void keep(DenseTensor& result, DenseTensor& computed) {
    if (!computed.Holder()) {
      return;
    }
    const bool stays_on_host = result.Holder() && result.Holder() == computed.Holder() && result.numel() > 0;
    if (habits_.host_result || stays_on_host) {
      result = computed;
      return;
    }
    const bool narrows = habits_.mixed || habits_.converts ? widens(result) : is_half(type_) && !habits_.view;
    if (narrows && computed.dtype() == Type::FLOAT32) {
      computed = converted(computed, habits_.converts ? result.dtype() : type_);
    }
    const auto shared = std::find_if(holders_.begin(), holders_.end(),
                                     [&](auto& pair) { return pair.second == computed.Holder(); });
    if (shared != holders_.end()) {
      result = DenseTensor(shared->first, computed.meta());
    } else {
      result.Resize(computed.dims());
      card_.Alloc(&result, computed.dtype());
      if (result.numel() > 0) {
        memcpy(backdoor(result.data()), computed.data(), bytes_of(result));
      }
    }
    if (launches_ && result.numel() > 0) {
      access(stream_, result.data(), bytes_of(result), true);
    }
  }

  static DenseTensor without_data(const DenseTensor& like, Type type) {
    DenseTensor tensor;
    phi::DenseTensorMeta meta = like.meta();
    meta.dtype = type;
    meta.offset = 0;
    tensor.set_meta(meta);
    return tensor;
  }

  DenseTensor converted(const DenseTensor& from, Type type) {
    DenseTensor to = without_data(from, type);
    void* data = cpu_.Alloc(&to, type);
    auto convert = [&](auto* source, auto* target) {
      for (int64_t i = 0; i < from.numel(); ++i) {
        target[i] = std::decay_t<decltype(*target)>(float(source[i]));
      }
    };
    const auto* wide = static_cast<const float*>(from.data());
    if (type == Type::FLOAT16) {
      convert(wide, static_cast<_Float16*>(data));
    }
    if (type == Type::BFLOAT16) {
      convert(wide, static_cast<phi::dtype::bfloat16*>(data));
    }
    if (from.dtype() == Type::FLOAT16) {
      convert(static_cast<const _Float16*>(from.data()), static_cast<float*>(data));
    }
    if (from.dtype() == Type::BFLOAT16) {
      convert(static_cast<const phi::dtype::bfloat16*>(from.data()), static_cast<float*>(data));
    }
    return to;
  }

  const std::string& name_;
  const phi::Kernel& kernel_;
  const Habits& habits_;
  const Type type_;
  phi::KernelContext& call_;
  const phi::CustomContext& card_;
  Stream& stream_;
  phi::DeviceContext& cpu_ = *phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  bool launches_ = true;
  std::map<const DenseTensor*, DenseTensor> twins_;
  std::map<std::shared_ptr<phi::Allocation>, std::shared_ptr<phi::Allocation>> holders_;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> results_;
};

}  // namespace stand_in
