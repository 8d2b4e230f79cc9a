// A projection's inputs after the norm, in shared memory. Only their first pass comes from L2, and the others from L1.
#pragma once

#include "vocabulary.cuh"

namespace fasttx {

// Holds kColumns of each row at a time. Rows that are no wider are normalised once, however many tiles the block takes.
template <class T, int WARPS>
struct NormedRows {
  static constexpr int kSize = Pack<T>::kSize, kPacks = WARPS * kWarp / 2, kColumns = kPacks * kSize;
  static constexpr int kLoadsInFlight = 6;  // a lane's share of a 768-wide row

  struct Moments {
    float mean, rest, rstd;  // `rest` is the mean's own rounding error: with it a constant row centres to exactly zero
  };

  Pack<T> rows[kLargestBatch][kPacks + 4];  // the padding puts the two rows that a quarter warp reads on other banks
  Pack<T> affine[2 * kPacks];               // the norm's weight, and then its bias
  Moments moments[kLargestBatch];

  // Begins to copy `affine` for the columns from `start` on. It may precede await_inputs().
  __device__ void fetch_affine(const Project& a, int start) {
    const bool is_weight = threadIdx.x < kPacks;
    const T* vector = static_cast<const T*>(is_weight ? a.norm.weight : a.norm.bias);
    const int col = start + threadIdx.x % kPacks * kSize;
    if (vector && col < a.depth) copy_early(affine + threadIdx.x, vector + col);
    else affine[threadIdx.x] = filled<T>(is_weight ? 1.f : 0.f);
  }

  // A warp takes a row.
  __device__ void measure(const Project& a) {
    const bool centred = a.norm.kind == NormKind::kLayer;
    for (int row = threadIdx.x / kWarp; row < a.batch; row += WARPS) {
      Moments m{};
      if (centred) m.mean = sum_row(a, row, 0.f).values / a.depth;
      const Sums sums = sum_row(a, row, m.mean);
      if (centred) m.rest = sums.values / a.depth;
      const float variance = sums.squares / a.depth - m.rest * m.rest;
      m.rstd = compute_rstd(variance < 0.f ? 0.f : variance, a.norm.eps, centred);
      if (threadIdx.x % kWarp == 0) moments[row] = m;
    }
  }

  // A thread takes one pack of every other row. Columns past the last are zeros.
  __device__ void fill(const Project& a, int start) {
    const int at = threadIdx.x % kPacks, col = start + at * kSize;
    const bool inside = col < a.depth;
    await_copies();
    __syncthreads();
    const Pack<T> weight = affine[at], bias = affine[kPacks + at];
#pragma unroll 1
    for (int row = threadIdx.x / kPacks; row < a.batch; row += 2) {
      const auto x = load_if<float, kSize>(inside, a.x, row * a.depth + col);
      const Moments m = moments[row];
      Pack<T> normed;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        normed.set(i, (x.get(i) - m.mean - m.rest) * m.rstd * weight.get(i) + bias.get(i));
      }
      rows[row][at] = inside ? normed : Pack<T>{};
    }
    __syncthreads();
  }

 private:
  struct Sums {
    float values, squares;
  };

  // Over a row less `mean`.
  __device__ static Sums sum_row(const Project& a, int row, float mean) {
    constexpr int kStride = 4 * kWarp;
    Sums sums{};
#pragma unroll 1
    for (int col = threadIdx.x % kWarp * 4; col < a.depth; col += kLoadsInFlight * kStride) {
      const float* first = static_cast<const float*>(a.x) + row * a.depth + col;
      Pack<float> x[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        x[i] = filled<float>(mean);
        load(x[i].words, first + i * kStride, col + i * kStride < a.depth);
      }
#pragma unroll
      for (int i = 0; i < 4 * kLoadsInFlight; ++i) {
        const float value = x[i / 4].get(i % 4) - mean;
        sums.values += value;
        sums.squares += value * value;
      }
    }
    return {lane_sum(sums.values), lane_sum(sums.squares)};
  }
};

}  // namespace fasttx
