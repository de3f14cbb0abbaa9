// The CUDA kernels of update/operators.h.
#include "update/operators.h"

#include "cuda/operator_device.cuh"
#include "mailbox.cuh"
#include "many_copies.cuh"
#include "many_updates.cuh"

namespace plsc {
namespace {

gpu::Piece piece_of(const void* from, void* to, int64_t size) {
  require(size < int64_t(1) << 32, "a tensor is too large to be copied with others");
  return {from, to, uint32_t(size), 0};
}

template <class Arguments>
const float* gradient_of(OperatorDevice& device, const Arguments& a, size_t parameter) {
  const Tensor& bucket = a.grad.at(a.buckets.at(parameter));
  require(a.offsets.at(parameter) + a.param[parameter].numel() <= bucket.numel(),
          "a gradient ends outside its bucket");
  return device.input<float>(bucket) + a.offsets[parameter];
}

}  // namespace

void many_momentum(const ManyMomentum& a) {
  OperatorDevice device(a.param[0]);
  std::vector<gpu::Parameter> parameters;
  for (size_t i = 0; i < a.param.size(); ++i) {
    parameters.push_back({device.state(a.param[i]), gradient_of(device, a, i), device.state(a.velocity[i]),
                          nullptr, nullptr, nullptr, a.param[i].numel()});
  }
  gpu::update_many(device, parameters, device.input<float>(a.lr), device.input<bool>(a.skip),
                   gpu::MomentumRule{a.mu, a.l2, a.nesterov});
}

void many_adamw(const ManyAdamW& a) {
  OperatorDevice device(a.param[0]);
  std::vector<gpu::Parameter> parameters;
  for (size_t i = 0; i < a.param.size(); ++i) {
    parameters.push_back({device.state(a.param[i]), gradient_of(device, a, i), device.state(a.moment1[i]),
                          device.state(a.moment2[i]), device.state(a.beta1_pow[i]),
                          device.state(a.beta2_pow[i]), a.param[i].numel()});
  }
  gpu::update_many(device, parameters, device.input<float>(a.lr), device.input<bool>(a.skip),
                   gpu::AdamWRule{a.beta1, a.beta2, a.epsilon, a.decay});
}

void many_casts(const ManyCasts& a) {
  OperatorDevice device(a.parts[0]);
  require(a.casts.size() == a.parts.size(), "there should be a cast for each part");
  std::vector<gpu::Piece> pieces;
  for (size_t i = 0; i < a.parts.size(); ++i) {
    require(a.casts[i].dtype() == a.casts[0].dtype(), "the casts should have one type");
    require(a.parts[i].dtype() == DataType::FLOAT32 && a.parts[i].numel() == a.casts[i].numel(),
            "a part should be float32, and as large as its cast");
    pieces.push_back(piece_of(device.input<float>(a.parts[i]), device.state(a.casts[i]), a.parts[i].numel()));
  }
  with_half_type(a.casts[0].dtype(),
                 [&](auto half) { gpu::copy_many<float, decltype(half)>(device, pieces); });
}

Tensors pack(const Packing& a) {
  OperatorDevice device(a.parts[0]);
  int64_t size = 0;
  for (const Tensor& part : a.parts) {
    size += part.numel();
  }
  const Tensor packed = empty({size}, DataType::FLOAT32, a.parts[0]);
  float* to = data_of<float>(packed);
  std::vector<gpu::Piece> pieces;
  for (const Tensor& part : a.parts) {
    require(part.dtype() == a.parts[0].dtype(), "the parts should have one type");
    pieces.push_back(piece_of(device.input<void>(part), to, part.numel()));
    to += pieces.back().size;
  }
  with_float_type(a.parts[0].dtype(),
                  [&](auto from) { gpu::copy_many<decltype(from), float>(device, pieces); });
  return {packed};
}

void unpack_if(const Unpacking& a) {
  OperatorDevice device(a.parts[0]);
  const DataType type = a.packed.dtype();
  const int words = type == DataType::FLOAT64 || type == DataType::INT64 ? 2 : 1;
  require(words == 2 || type == DataType::FLOAT32 || type == DataType::INT32,
          "the numbers should have four or eight bytes");
  const uint32_t* from = device.input<uint32_t>(a.packed);
  int64_t taken = 0;
  std::vector<gpu::Piece> pieces;
  for (const Tensor& part : a.parts) {
    require(part.dtype() == type, "the parts should have the packed tensor's type");
    pieces.push_back(piece_of(from + taken, device.state(part), words * part.numel()));
    taken += pieces.back().size;
  }
  require(taken == words * a.packed.numel(), "the parts should be as large as the packed tensor");
  gpu::copy_many<uint32_t, uint32_t>(device, pieces, device.input<bool>(a.flag), a.wanted);
}

void post(const Posting& a) {
  gpu::Mailbox& mailbox = *reinterpret_cast<gpu::Mailbox*>(a.mailbox);
  require_floats(a.values, mailbox.floats(), "values to post");
  require(!mailbox.is_full(), "the host has not collected the earlier values");
  const cudaError_t status =
      mailbox.post(data_of<float>(a.values), static_cast<cudaStream_t>(a.values.stream()));
  require(status == cudaSuccess, "cannot send a step's results to the host: %s", cudaGetErrorString(status));
}

}  // namespace plsc

// The host's end of `post`, which plsc/step/mailbox.py calls.
#pragma GCC visibility push(default)
extern "C" {

plsc::gpu::Mailbox* plsc_open_mailbox(int slots, int floats) { return new plsc::gpu::Mailbox(slots, floats); }
void plsc_close_mailbox(plsc::gpu::Mailbox* mailbox) { delete mailbox; }

// Returns null, or the reason why it failed.
const char* plsc_collect(plsc::gpu::Mailbox* mailbox, float* values) {
  if (mailbox->is_empty()) {
    return "nothing was posted";
  }
  const cudaError_t status = mailbox->collect(values);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
}
#pragma GCC visibility pop
