// Factors for bfloat16 products: two neighbours along a product's depth, rounded, in the place of one float.
#pragma once

#include "cpu/simd.h"

namespace plsc {

// A bfloat16 is the upper half of a float32.
constexpr uint32_t kUpperHalf = 0xFFFF0000;
constexpr uint32_t kQuietNanBit = 0x400000;

// Rounds to nearest, ties to even, and leaves the result in the upper 16 bits. A NaN stays a NaN.
inline Bits rounded_to_bfloat16(Vec value) {
  const Bits bits = Bits(value);
  const Bits is_odd = bits >> 16 & 1;
  const auto is_number = value == value;
  return (is_number ? bits + 0x7FFF + is_odd : bits | kQuietNanBit) & kUpperHalf;
}

inline Vec pair_up(Vec first, Vec second) {
  return Vec(rounded_to_bfloat16(first) >> 16 | rounded_to_bfloat16(second));
}

// Pairs columns 2k and 2k + 1 into column k, two whole vectors at a time. `to` may be `from`.
inline void pair_columns(const float* from, int64_t rows, int64_t columns, int64_t stride, float* to) {
  for (; rows > 0; --rows, from += stride, to += stride) {
    for (int64_t i = 0; i < columns; i += 2 * kLanes) {
      const Vec low = load(from + i);
      const Vec high = load(from + i + kLanes);
      store(to + i / 2, pair_up(evens(low, high), odds(low, high)));
    }
  }
}

// Pairs rows 2k and 2k + 1 into row k, by whole vectors; an odd last row gets zeros. `to` may be `from`.
inline void pair_rows(const float* from, int64_t rows, int64_t columns, int64_t stride, float* to) {
  for (; rows > 0; rows -= 2, from += 2 * stride, to += stride) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      store(to + i, pair_up(load(from + i), rows > 1 ? load(from + stride + i) : Vec{}));
    }
  }
}

// Adds both products of the pair at `left` with each pair of `right`, in float32.
[[gnu::always_inline]] inline Vec add_pair_products(Vec sums, const float* left, Vec right) {
  uint32_t pair;
  memcpy(&pair, left, 4);  // If it were read as a float, it might be flushed as a denormal.
  const Bits a = pair + Bits{};
  const Bits b = Bits(right);
#if defined(__AVX512BF16__)
  // With the intrinsic, GCC 12 stores the sums in every step.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  // This spells out the instruction's arithmetic, so that any processor can test the rest.
  return sums + Vec(a & kUpperHalf) * Vec(b & kUpperHalf) + Vec(a << 16) * Vec(b << 16);
#endif
}

}  // namespace plsc
