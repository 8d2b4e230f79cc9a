// The part of vector.h that is written for AVX2.
#pragma once

namespace fasttx::avx2 {

using Vec = __m256;
constexpr int kLanes = 8, kRegisters = 16;
using Halves = __m128i;  // kLanes numbers of 16 bits

FASTTX_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
FASTTX_INLINE Vec splat_quarter(const float* p) {
  double bits;
  std::memcpy(&bits, p, sizeof bits);
  return Vec(_mm256_set1_pd(bits));
}
FASTTX_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FASTTX_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FASTTX_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
FASTTX_INLINE Vec swap_neighbours(Vec x) { return _mm256_permute_ps(x, 0xb1); }

template <class Combine>
FASTTX_INLINE float reduce(Vec x, Combine combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4e));
  return combine(x, swap_neighbours(x))[0];
}
FASTTX_INLINE float reduce_sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; });
}
FASTTX_INLINE float reduce_max(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return max(a, b); });
}
FASTTX_INLINE Vec permute(Vec table, Vec index) { return _mm256_permutevar8x32_ps(table, __m256i(index)); }

FASTTX_INLINE __m256i first_lanes(int n) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
FASTTX_INLINE Vec load(const float* p) { return _mm256_loadu_ps(p); }
FASTTX_INLINE Vec load(const float* p, int n) {
  return n == kLanes ? load(p) : _mm256_maskload_ps(checked(p, 4 * n), first_lanes(n));
}
FASTTX_INLINE void store(float* p, Vec x) { _mm256_storeu_ps(p, x); }
FASTTX_INLINE void store(float* p, Vec x, int n) {
  n == kLanes ? store(p, x) : _mm256_maskstore_ps(checked(p, 4 * n), first_lanes(n), x);
}

// AVX2 has no masks for 16-bit numbers. The copies that stand in for them stay out of the hot loops.
[[gnu::noinline]] inline Halves load_first_halves(const void* p, int n) {
  Halves x{};
  std::memcpy(&x, p, 2 * n);
  return x;
}
[[gnu::noinline]] inline void store_first_halves(void* p, Halves x, int n) { std::memcpy(p, &x, 2 * n); }
FASTTX_INLINE Halves load_halves(const void* p, int n) {
  return n == kLanes ? _mm_loadu_si128(static_cast<const Halves*>(p)) : load_first_halves(p, n);
}
FASTTX_INLINE void store_halves(void* p, Halves x, int n) {
  n == kLanes ? _mm_storeu_si128(static_cast<Halves*>(p), x) : store_first_halves(p, x, n);
}

FASTTX_INLINE Vec from_fp16(Halves x) { return _mm256_cvtph_ps(x); }
FASTTX_INLINE Halves to_fp16(Vec x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
FASTTX_INLINE Vec from_bf16(Halves x) { return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(x), 16)); }
FASTTX_INLINE Halves upper_halves(Vec x) {
  const __m256i words = _mm256_srli_epi32(__m256i(x), 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

FASTTX_INLINE Vec from_int8(const int8_t* p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
FASTTX_INLINE void to_int8(int8_t* p, Vec x) {
  const __m256i words = _mm256_cvtps_epi32(x);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storeu_si64(p, _mm_packs_epi16(halves, halves));
}
FASTTX_INLINE uint32_t not_below(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLT_UQ)); }

FASTTX_INLINE void transpose(Vec (&x)[kLanes]) {
  Vec y[kLanes], z[kLanes];
  FASTTX_UNROLL for (int i = 0; i < 8; i += 2) {
    y[i] = _mm256_unpacklo_ps(x[i], x[i + 1]);
    y[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
  }
  FASTTX_UNROLL for (int i = 0; i < 4; i++) {
    const int from = i / 2 * 4 + i % 2;
    z[2 * i] = _mm256_shuffle_ps(y[from], y[from + 2], 0x44);
    z[2 * i + 1] = _mm256_shuffle_ps(y[from], y[from + 2], 0xee);
  }
  FASTTX_UNROLL for (int i = 0; i < 4; i++) {
    x[i] = _mm256_permute2f128_ps(z[i], z[i + 4], 0x20);
    x[i + 4] = _mm256_permute2f128_ps(z[i], z[i + 4], 0x31);
  }
}

FASTTX_INLINE void transpose_quarters(Vec (&x)[4]) {
  Vec y[4];
  FASTTX_UNROLL for (int i = 0; i < 2; i++) {
    y[i] = _mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0x44);
    y[i + 2] = _mm256_shuffle_ps(x[2 * i], x[2 * i + 1], 0xee);
  }
  FASTTX_UNROLL for (int i = 0; i < 2; i++) {
    x[i] = _mm256_permute2f128_ps(y[2 * i], y[2 * i + 1], 0x20);
    x[i + 2] = _mm256_permute2f128_ps(y[2 * i], y[2 * i + 1], 0x31);
  }
}

}  // namespace fasttx::avx2
