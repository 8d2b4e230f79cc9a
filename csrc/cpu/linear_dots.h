// Dot products of a few rows with weights whose depth is adjacent. The depth lies along the lanes.
#pragma once

#include "linear.h"
#include "prefetch.h"

namespace fasttx::FASTTX_ISA {

constexpr int kDotFeatures = 4, kDotRows = kLanes / kDotFeatures;  // a tile's sums fill one vector
constexpr int64_t kDotBlock = 16;

template <class T>
FASTTX_INLINE Vec load_weights(const T* p, int n) {
  return load(p, n);
}
FASTTX_INLINE Vec load_weights(const int8_t* p, int) { return from_int8(p); }  // their rows are padded

// sums[row, feature] for kRows rows of x and up to kDotFeatures rows of w. Each lane sums a kLanes-th of the depth.
// It prefetches what lies `ahead` bytes after each weight.
template <int kRows, class T>
void dot_tile(const float* x, int64_t x_stride, const T* w, int64_t w_stride, int features, int64_t depth, float* sums,
              int64_t ahead) {
  const T* weights[kDotFeatures];
  FASTTX_UNROLL for (int j = 0; j < kDotFeatures; j++) weights[j] = w + std::min(j, features - 1) * w_stride;
  Vec sum[kLanes] = {};
  for_each_vector(depth, [&](int64_t k, int n) __attribute__((always_inline)) {
    FASTTX_UNROLL for (int j = 0; j < kDotFeatures; j++) {
      prefetch(weights[j] + k, ahead);
      const Vec weight = load_weights(weights[j] + k, n);
      FASTTX_UNROLL for (int i = 0; i < kRows; i++) {
        sum[i * kDotFeatures + j] = fma(load(x + i * x_stride + k), weight, sum[i * kDotFeatures + j]);
      }
    }
  });
  transpose(sum);
  FASTTX_UNROLL for (int i = 1; i < kLanes; i++) sum[0] += sum[i];
  FASTTX_UNROLL for (int i = 0; i < kRows; i++) {
    FASTTX_UNROLL for (int j = 0; j < kDotFeatures; j++) sums[i * kDotBlock + j] = sum[0][i * kDotFeatures + j];
  }
}

// Rows of x as fp32, with zeros up to whole vectors and whole tiles.
struct DotRows {
  DotRows(int64_t rows, int64_t depth) : rows(rows), depth(depth), stride(round_up(depth, kLanes) + kLanes) {}
  int64_t size() const { return round_up(rows, kDotRows) * stride; }
  void read(const Matrix& x, float* buffer) {
    stage(x, rows, depth, data = buffer, stride);
    std::fill(data + rows * stride, data + size(), 0.0f);
  }
  int64_t sums_size() const { return round_up(rows, kDotRows) * kDotBlock; }

  int64_t rows, depth, stride;
  float* data = nullptr;
};

// sums[row, kDotBlock] for up to that many rows of w. If the rows after them will follow, it `streams` those in.
template <class T>
void dot_block(const DotRows& x, const T* w, int64_t w_stride, int64_t features, float* sums, bool streams = true) {
  constexpr int kTilesAhead = sizeof(T) == 1 ? 4 : 1;  // one tile of bytes is too short to cover memory's latency
  const int64_t rows = x.rows, ahead = streams * kTilesAhead * kDotFeatures * w_stride * sizeof(T);
  for (int64_t j = 0; j < features; j += kDotFeatures) {
    for (int64_t i = 0; i < rows; i += kDotRows) {
      const auto tile = rows - i == 1 ? dot_tile<1, T> : rows - i == 2 ? dot_tile<2, T> : dot_tile<kDotRows, T>;
      const int n = std::min<int64_t>(kDotFeatures, features - j);
      tile(x.data + i * x.stride, x.stride, w + j * w_stride, w_stride, n, x.depth, sums + i * kDotBlock + j,
           ahead * (1 + i / kDotRows));
    }
  }
}

}  // namespace fasttx::FASTTX_ISA
