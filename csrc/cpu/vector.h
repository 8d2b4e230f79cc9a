// The vector vocabulary over which each kernel is written once. All arithmetic is fp32.
//
//   Vec, Ints                 kLanes floats or int32, with + - * / and scalars on either side; `a < b ? x : y` selects
//   splat, fma, max, min      max and min give their second argument if either is NaN
//   splat_quarter(p)          the kLanes / 4 floats at p, four times over
//   transpose_quarters        transposes four vectors as a 4 x 4 matrix of such quarters
//   load(p), store(p, x)      for float, Half and Bfloat, at any alignment
//   load(p, n), store(p, x, n)  touch only the first n lanes, 0 <= n <= kLanes; the other lanes load as 0
//   from_int8(p), to_int8(p, x)  whole vectors only; it rounds to nearest
//   not_below(a, b)           a bit for each lane in which a < b is false, as it is for a NaN
//   permute(table, index)     the lanes of `table` that the low bits of `index` name
//   reduce_sum, reduce_max, swap_neighbours, transpose, magnitude, polynomial, exp, tanh
#pragma once

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "api.h"
#include "team.h"

#define FASTTX_INLINE inline __attribute__((always_inline))
#define FASTTX_UNROLL _Pragma("GCC unroll 32")

// AddressSanitizer does not see masked loads and stores, so under it a plain load shows it the last element of one.
template <class T>
FASTTX_INLINE T* checked(T* p, [[maybe_unused]] int bytes) {
#ifdef __SANITIZE_ADDRESS__
  if (bytes > 0) {
    [[maybe_unused]] const volatile char last = static_cast<const char*>(static_cast<const void*>(p))[bytes - 1];
  }
#endif
  return p;
}

#ifdef __AVX512F__
#define FASTTX_ISA avx512
#include "avx512.h"
#else
#define FASTTX_ISA avx2
#include "avx2.h"
#endif

namespace fasttx::FASTTX_ISA {

using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

enum class Half : uint16_t {};
enum class Bfloat : uint16_t {};

// Calls use(T{}) with the type that `dtype` names.
template <class Use>
FASTTX_INLINE decltype(auto) with_dtype(Dtype dtype, Use&& use) {
  if (dtype == Dtype::kFloat32) return use(float{});
  return dtype == Dtype::kFloat16 ? use(Half{}) : use(Bfloat{});
}

// How many lanes of a vector lie inside, when `remaining` elements do.
FASTTX_INLINE int lanes(int64_t remaining) { return std::clamp<int64_t>(remaining, 0, kLanes); }

FASTTX_INLINE Ints lane_numbers() {
  Ints numbers{};
  FASTTX_UNROLL for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// Rounds to nearest, ties to even, and keeps a NaN a NaN.
FASTTX_INLINE Halves to_bf16(Vec x) {
  const Bits bits = Bits(x);
  return upper_halves(Vec(x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000));
}

FASTTX_INLINE Vec load(const Half* p, int n = kLanes) { return from_fp16(load_halves(p, n)); }
FASTTX_INLINE Vec load(const Bfloat* p, int n = kLanes) { return from_bf16(load_halves(p, n)); }
FASTTX_INLINE void store(Half* p, Vec x, int n = kLanes) { store_halves(p, to_fp16(x), n); }
FASTTX_INLINE void store(Bfloat* p, Vec x, int n = kLanes) { store_halves(p, to_bf16(x), n); }

FASTTX_INLINE float to_float(float x) { return x; }
FASTTX_INLINE float to_float(Half x) { return _cvtsh_ss(static_cast<uint16_t>(x)); }
FASTTX_INLINE float to_float(Bfloat x) { return __builtin_bit_cast(float, static_cast<uint32_t>(x) << 16); }

template <class T>
FASTTX_INLINE T* at(const Matrix& m, int64_t row, int64_t column = 0) {
  return static_cast<T*>(m.data) + row * m.row_stride + column * m.column_stride;
}

// n adjacent columns of a matrix of any dtype, for loops in which a branch on the dtype costs nothing.
FASTTX_INLINE Vec load(const Matrix& m, int64_t row, int64_t column, int n) {
  const int64_t offset = row * m.row_stride + column;
  if (m.dtype == Dtype::kFloat32) return load(static_cast<const float*>(m.data) + offset, n);
  const Halves x = load_halves(static_cast<const uint16_t*>(m.data) + offset, n);
  return m.dtype == Dtype::kFloat16 ? from_fp16(x) : from_bf16(x);
}

FASTTX_INLINE void store(const Matrix& m, int64_t row, int64_t column, Vec x, int n) {
  const int64_t offset = row * m.row_stride + column;
  if (m.dtype == Dtype::kFloat32) return store(static_cast<float*>(m.data) + offset, x, n);
  store_halves(static_cast<uint16_t*>(m.data) + offset, m.dtype == Dtype::kFloat16 ? to_fp16(x) : to_bf16(x), n);
}

// c[0] + c[1] x + c[2] x^2 + ...
template <int N>
FASTTX_INLINE Vec polynomial(Vec x, const float (&c)[N]) {
  Vec y = splat(c[N - 1]);
  FASTTX_UNROLL for (int i = N - 2; i >= 0; i--) y = fma(y, x, splat(c[i]));
  return y;
}

// Adding kToSteps rounds a number below 2^18 to whole steps of 1 / kLanes, and leaves their count in the low bits.
constexpr float kToSteps = 0x1.8p23f / kLanes;

// 2^(n + r), for an n of whole steps in [-125, 128) and an r of at most half a step. `steps` is n + kToSteps. A register
// holds the powers of the steps, so a short series will do, and most of the work is off the two pipes that multiply.
FASTTX_INLINE Vec exp2_of_parts(Vec steps, Vec r) {
  constexpr float kPowers[] = {1.0f,        1.04427378f, 1.09050773f, 1.13878863f, 1.18920712f, 1.24185781f,
                               1.29683955f, 1.35425555f, 1.41421356f, 1.47682615f, 1.54221083f, 1.61049033f,
                               1.68179283f, 1.75625216f, 1.83400809f, 1.91520656f};  // 2^(i / 16)
  constexpr float kSeries[2][3] = {{0.693147242f, 0.240257636f, 0.0554962233f},      // (2^r - 1) / r, for 8 lanes
                                   {0.693147182f, 0.240234286f, 0.0555021353f}};     // and for 16
  constexpr int kShift = 23 - __builtin_ctz(kLanes);  // takes the count's whole part to the exponent
  Bits table;
  FASTTX_UNROLL for (int i = 0; i < kLanes; i++) table[i] = __builtin_bit_cast(uint32_t, kPowers[i * 16 / kLanes]) - (i << kShift);
  const Vec power = Vec(Bits(permute(Vec(table), steps)) + (Bits(steps) << kShift));
  return fma(power, r * polynomial(r, kSeries[kLanes / 16]), power);
}

// 2^(x * (factor + rest)) with no rounding of the product, which must be below 127.9. It is within about one ulp, and
// keeps a NaN. Below -125, -inf included, it is 0, since denormals are slow.
FASTTX_INLINE Vec exp2_of_product(Vec x, float factor, float rest = 0) {
  const Vec steps = fma(x, splat(factor), splat(kToSteps)), n = steps - kToSteps, r = fma(x, splat(factor), -n);
  const Vec kept = kLanes == 16 ? steps : max(splat(kToSteps - 125), steps);  // AVX2 computes the lanes that it drops
  return n < -125.0f ? Vec{} : exp2_of_parts(kept, rest ? fma(x, splat(rest), r) : r);
}

// For |x| <= 125.
FASTTX_INLINE Vec exp2_in_range(Vec x) {
  const Vec steps = x + kToSteps;
  return exp2_of_parts(steps, x - (steps - kToSteps));
}

// It is infinite from 88.6 on.
FASTTX_INLINE Vec exp(Vec x) {
  constexpr double kLog2e = 1.4426950408889634;
  constexpr float kHigh = kLog2e, kLow = kLog2e - kHigh;
  return x > 88.6f ? splat(INFINITY) : exp2_of_product(x, kHigh, kLow);
}

FASTTX_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// Below 1, where the closed form cancels, this is Lambert's continued fraction with seven terms.
FASTTX_INLINE Vec tanh(Vec x) {
  constexpr float kAbove[] = {45045, 2772, 27}, kBelow[] = {135135, 62370, 3150, 28};
  const Vec a = magnitude(x), square = a * a;
  const Ints small = a < 1.0f;
  const Vec above = small ? a * square * polynomial(square, kAbove) : splat(2);
  const Vec below = small ? polynomial(square, kBelow) : exp(a + a) + 1.0f;
  return Vec(Bits((small ? a : splat(1)) - above / below) | (Bits(x) & 0x80000000));
}

}  // namespace fasttx::FASTTX_ISA
