// The part of vector.h that is written for AVX-512.
#pragma once

namespace fasttx::avx512 {

using Vec = __m512;
constexpr int kLanes = 16, kRegisters = 32;
using Halves = __m256i;  // kLanes numbers of 16 bits

FASTTX_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
FASTTX_INLINE Vec splat_quarter(const float* p) { return _mm512_broadcast_f32x4(_mm_loadu_ps(p)); }
FASTTX_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FASTTX_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
FASTTX_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
FASTTX_INLINE Vec swap_neighbours(Vec x) { return _mm512_permute_ps(x, 0xb1); }
FASTTX_INLINE float reduce_sum(Vec x) { return _mm512_reduce_add_ps(x); }
FASTTX_INLINE float reduce_max(Vec x) { return _mm512_reduce_max_ps(x); }
FASTTX_INLINE Vec permute(Vec table, Vec index) { return _mm512_permutexvar_ps(__m512i(index), table); }

FASTTX_INLINE __mmask16 first_lanes(int n) { return (1u << n) - 1; }
FASTTX_INLINE Vec load(const float* p) { return _mm512_loadu_ps(p); }
FASTTX_INLINE Vec load(const float* p, int n) { return _mm512_maskz_loadu_ps(first_lanes(n), checked(p, 4 * n)); }
FASTTX_INLINE void store(float* p, Vec x) { _mm512_storeu_ps(p, x); }
FASTTX_INLINE void store(float* p, Vec x, int n) { _mm512_mask_storeu_ps(checked(p, 4 * n), first_lanes(n), x); }
FASTTX_INLINE Halves load_halves(const void* p, int n) { return _mm256_maskz_loadu_epi16(first_lanes(n), checked(p, 2 * n)); }
FASTTX_INLINE void store_halves(void* p, Halves x, int n) { _mm256_mask_storeu_epi16(checked(p, 2 * n), first_lanes(n), x); }

FASTTX_INLINE Vec from_fp16(Halves x) { return _mm512_cvtph_ps(x); }
FASTTX_INLINE Halves to_fp16(Vec x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
FASTTX_INLINE Vec from_bf16(Halves x) { return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16)); }
FASTTX_INLINE Halves upper_halves(Vec x) { return _mm512_cvtepi32_epi16(_mm512_srli_epi32(__m512i(x), 16)); }

FASTTX_INLINE Vec from_int8(const int8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
}
FASTTX_INLINE void to_int8(int8_t* p, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
}
FASTTX_INLINE uint32_t not_below(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ); }

// sum + a * b, where each lane of a and b holds two bf16. In assembly, so that no other code can come to need the extension.
inline bool has_bf16_dot() { return __builtin_cpu_supports("avx512bf16"); }
FASTTX_INLINE Vec bf16_dot(Vec a, Vec b, Vec sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FASTTX_INLINE void transpose(Vec (&x)[kLanes]) {
  Vec y[kLanes];
  FASTTX_UNROLL for (int i = 0; i < 16; i += 2) {
    y[i] = _mm512_unpacklo_ps(x[i], x[i + 1]);
    y[i + 1] = _mm512_unpackhi_ps(x[i], x[i + 1]);
  }
  FASTTX_UNROLL for (int i = 0; i < 8; i++) {
    const int from = i / 2 * 4 + i % 2;
    x[2 * i] = _mm512_shuffle_ps(y[from], y[from + 2], 0x44);
    x[2 * i + 1] = _mm512_shuffle_ps(y[from], y[from + 2], 0xee);
  }
  FASTTX_UNROLL for (int i = 0; i < 8; i++) {
    const int from = i / 4 * 8 + i % 4;
    y[from] = _mm512_shuffle_f32x4(x[from], x[from + 4], 0x88);
    y[from + 4] = _mm512_shuffle_f32x4(x[from], x[from + 4], 0xdd);
  }
  FASTTX_UNROLL for (int i = 0; i < 8; i++) {
    x[i] = _mm512_shuffle_f32x4(y[i], y[i + 8], 0x88);
    x[i + 8] = _mm512_shuffle_f32x4(y[i], y[i + 8], 0xdd);
  }
}

FASTTX_INLINE void transpose_quarters(Vec (&x)[4]) {
  Vec y[4];
  FASTTX_UNROLL for (int i = 0; i < 2; i++) {
    y[i] = _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0x88);
    y[i + 2] = _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0xdd);
  }
  FASTTX_UNROLL for (int i = 0; i < 2; i++) {
    x[i] = _mm512_shuffle_f32x4(y[2 * i], y[2 * i + 1], 0x88);
    x[i + 2] = _mm512_shuffle_f32x4(y[2 * i], y[2 * i + 1], 0xdd);
  }
}

}  // namespace fasttx::avx512
