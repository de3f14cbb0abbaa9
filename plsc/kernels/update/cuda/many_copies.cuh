// Many tensors copied in one launch, and converted to another type on the way.
#pragma once

#include <vector>

#include "cuda/threads.cuh"

namespace plsc::gpu {

struct Piece {
  const void* from;
  void* to;
  uint32_t size;
  uint32_t end_block;  // set by copy_many
};

// It holds as many pieces as fit in a kernel's 4 KiB of arguments.
struct Pieces {
  static constexpr int kMost = 168;
  static constexpr int kOfThread = 16;

  Piece at[kMost];
  int count;
};

template <class From, class To>
__global__ void copy_pieces(Pieces all, const bool* flag, bool wanted) {
  if (flag && *flag != wanted) {
    return;
  }
  int which = 0;
  for (int beyond = all.count - 1; which < beyond;) {
    const int middle = (which + beyond) / 2;
    if (all.at[middle].end_block <= blockIdx.x) {
      which = middle + 1;
    } else {
      beyond = middle;
    }
  }
  const Piece piece = all.at[which];
  const int64_t block = blockIdx.x - (which ? all.at[which - 1].end_block : 0);
  const int64_t first = block * Pieces::kOfThread * kThreads + threadIdx.x;
  From loaded[Pieces::kOfThread];  // all before the first store, so that the loads overlap
#pragma unroll
  for (int i = 0; i < Pieces::kOfThread; ++i) {
    if (first + i * kThreads < piece.size) {
      loaded[i] = static_cast<const From*>(piece.from)[first + i * kThreads];
    }
  }
#pragma unroll
  for (int i = 0; i < Pieces::kOfThread; ++i) {
    if (first + i * kThreads >= piece.size) {
      break;
    }
    To& to = static_cast<To*>(piece.to)[first + i * kThreads];
    if constexpr (std::is_same_v<From, To>) {
      to = loaded[i];
    } else {
      narrow(widened(loaded[i]), to);
    }
  }
}

// With a `flag`, it copies only if that has the value `wanted`.
template <class From, class To>
void copy_many(Device& device, const std::vector<Piece>& pieces, const bool* flag = nullptr,
               bool wanted = true) {
  for (size_t next = 0; next < pieces.size();) {
    Pieces all{};
    uint32_t blocks = 0;
    for (; all.count < Pieces::kMost && next < pieces.size(); ++all.count, ++next) {
      blocks += uint32_t(divide_up(pieces[next].size, Pieces::kOfThread * kThreads));
      all.at[all.count] = pieces[next];
      all.at[all.count].end_block = blocks;
    }
    device.launch(copy_pieces<From, To>, blocks, kThreads, all, flag, wanted);
  }
}

}  // namespace plsc::gpu
