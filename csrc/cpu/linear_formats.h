// How a panel's numbers lie in vectors. The depth is counted in words: a word is the kPerWord neighbours in depth that
// are broadcast together, and a vector holds one word of each of kRows rows. From m [rows, words],
//   pack makes a panel out[word, row], whose rows are padded with zeros to whole vectors, and
//   copy makes out[row, word], for weights that cannot be read in place.
#pragma once

#include "linear.h"

namespace fasttx::FASTTX_ISA {

constexpr int kPanelVectors = 3;  // the most that lie side by side in a panel

// Any operands, as fp32.
struct Floats {
  static constexpr int kPerWord = 1, kWordBytes = 4, kRows = kLanes;

  static bool in_place(const Matrix& w) { return w.dtype == Dtype::kFloat32 && w.column_stride == 1; }
  static FASTTX_INLINE Vec broadcast(const char* word) {
    float bits;
    std::memcpy(&bits, word, sizeof bits);
    return splat(bits);
  }
  static FASTTX_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
  static void pack(const Matrix& m, int64_t rows, int64_t words, float* out, int64_t stride) {
    stage(transposed(m), words, rows, out, stride);
  }
  static void copy(const Matrix& m, int64_t rows, int64_t words, float* out, int64_t stride) {
    stage(m, rows, words, out, stride);
  }
};

// Four rows to a vector, so that a short input wastes few lanes. A row's lanes are added at the end.
struct FourRows : Floats {
  static constexpr int kRows = 4, kPerWord = kLanes / kRows, kWordBytes = 4 * kPerWord;

  // Past one panel, vectors of this kind measured dearer, and must save a quarter of the lanes.
  static bool saves_lanes(int64_t rows) {
    return rows <= kPanelVectors * kRows || 4 * round_up(rows, kRows) <= 3 * round_up(rows, kLanes);
  }
  static bool serves(const Linear& a) {
    return saves_lanes(a.rows) && a.depth % kPerWord == 0 && in_place(a.x) && all_weights(a, in_place);
  }
  static FASTTX_INLINE Vec broadcast(const char* word) { return splat_quarter(reinterpret_cast<const float*>(word)); }
  // It moves bits, whatever their dtype.
  static void pack(const Matrix m, int64_t rows, int64_t words, float* out, int64_t stride) {
    constexpr int kQuarter = kLanes / 4;
    for (int64_t row = 0; row < rows; row += kRows) {
      for_each_vector(words * kQuarter, [&](int64_t k, int n) __attribute__((always_inline)) {
        Vec x[4];
        FASTTX_UNROLL for (int i = 0; i < 4; i++) {
          x[i] = row + i < rows ? load(static_cast<const float*>(from(m, row + i, 0).data) + k, n) : Vec{};
        }
        transpose_quarters(x);
        FASTTX_UNROLL for (int i = 0; i < 4; i++) {
          if (i * kQuarter < n) store(out + (k / kQuarter + i) * stride + row * kQuarter, x[i]);
        }
      });
    }
  }
};

#ifdef __AVX512F__
// Two bf16 to a lane, which doubles the rate of the products.
struct Bf16Pairs : Floats {
  static constexpr int kPerWord = 2;

  static bool serves(const Linear& a) {
    const auto fits = [](const Matrix& m) { return m.dtype == Dtype::kBfloat16 && (m.column_stride == 1 || m.row_stride == 1); };
    return has_bf16_dot() && a.depth % kPerWord == 0 && fits(a.x) && all_weights(a, fits);
  }
  static bool in_place(const Matrix& w) { return w.column_stride == 1; }
  static FASTTX_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return bf16_dot(a, b, sum); }

  static FASTTX_INLINE Vec along_depth(const Matrix& m, int64_t row, int64_t word, int n) {
    return load(reinterpret_cast<const float*>(at<Bfloat>(m, row, 2 * word)), n);
  }
  static FASTTX_INLINE Vec along_rows(const Matrix& m, int64_t row, int64_t word, int n) {
    return Vec(Bits(load(at<Bfloat>(m, row, 2 * word), n)) >> 16 | Bits(load(at<Bfloat>(m, row, 2 * word + 1), n)));
  }
  static void pack(const Matrix& m, int64_t rows, int64_t words, float* out, int64_t stride) {
    if (m.column_stride == 1) {
      stage_transposing(words, rows, out, stride, [m](int64_t k, int64_t row, int n) { return along_depth(m, row, k, n); });
    } else {
      stage_directly(words, rows, out, stride, [m](int64_t k, int64_t row, int n) { return along_rows(m, row, k, n); });
    }
  }
  static void copy(const Matrix& m, int64_t rows, int64_t words, float* out, int64_t stride) {
    if (m.column_stride == 1) {
      stage_directly(rows, words, out, stride, [m](int64_t row, int64_t k, int n) { return along_depth(m, row, k, n); });
    } else {
      stage_transposing(rows, words, out, stride, [m](int64_t row, int64_t k, int n) { return along_rows(m, row, k, n); });
    }
  }
};

// Both at once: a word is eight bf16.
struct FourBf16Rows : FourRows {
  static constexpr int kPerWord = 2 * FourRows::kPerWord;

  static bool in_place(const Matrix& w) { return w.dtype == Dtype::kBfloat16 && w.column_stride == 1; }
  static bool serves(const Linear& a) {
    return has_bf16_dot() && saves_lanes(a.rows) && a.depth % kPerWord == 0 && in_place(a.x) && all_weights(a, in_place);
  }
  static FASTTX_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return bf16_dot(a, b, sum); }
};
#endif

}  // namespace fasttx::FASTTX_ISA
