// Products of a few rows, which wait for memory. Both routes read each weight once, in the order in which they lie.
#include "linear_dots.h"

namespace fasttx::FASTTX_ISA {
namespace {

constexpr int kSweepDepth = kRegisters / 4, kSweepVectors = 2;  // the weights that are held in registers
constexpr int64_t kSweepChunk = 256;                            // the depth of one partial sum
constexpr int64_t kSweepSums = 3072;                            // a block's sums, which must stay in the L1 cache

// sums[row, feature] += x[row, :kDepth] @ w[:kDepth, feature], in one pass along the rows of w.
template <int kDepth, class T>
void sweep(const float* x, int64_t rows, const Matrix& w, int64_t features, float* sums, int64_t stride) {
  const T* const first = at<T>(w, 0);
  const int64_t w_stride = w.row_stride, ahead = kDepth * w_stride * sizeof(T);
  const auto step = [&](int64_t j, int64_t remaining) __attribute__((always_inline)) {
    Vec weights[kDepth][kSweepVectors];
    FASTTX_UNROLL for (int k = 0; k < kDepth; k++) {
      FASTTX_UNROLL for (int v = 0; v < kSweepVectors; v++) {
        const T* p = first + k * w_stride + j + v * kLanes;
        if (v * kLanes * sizeof(T) % kCacheLine == 0) prefetch(p, ahead);
        weights[k][v] = load(p, lanes(remaining - v * kLanes));
      }
    }
    for (int64_t i = 0; i < rows; i++) {
      Vec sum[kSweepVectors];
      FASTTX_UNROLL for (int v = 0; v < kSweepVectors; v++) sum[v] = load(sums + i * stride + j + v * kLanes);
      FASTTX_UNROLL for (int k = 0; k < kDepth; k++) {
        const Vec factor = splat(x[i * kSweepChunk + k]);
        FASTTX_UNROLL for (int v = 0; v < kSweepVectors; v++) sum[v] = fma(factor, weights[k][v], sum[v]);
      }
      FASTTX_UNROLL for (int v = 0; v < kSweepVectors; v++) store(sums + i * stride + j + v * kLanes, sum[v]);
    }
  };
  int64_t j = 0;
  for (; j + kSweepVectors * kLanes <= features; j += kSweepVectors * kLanes) step(j, kSweepVectors * kLanes);
  if (j < features) step(j, features - j);
}

template <class T>
void sweep_chunk(const float* x, int64_t rows, const Matrix& w, int64_t features, int64_t depth, float* sums, int64_t stride) {
  int64_t k = 0;
  for (; k + kSweepDepth <= depth; k += kSweepDepth) sweep<kSweepDepth, T>(x + k, rows, from(w, k, 0), features, sums, stride);
  for (; k < depth; k++) sweep<1, T>(x + k, rows, from(w, k, 0), features, sums, stride);
}

}  // namespace

void linear_by_dots(const Linear& a, Team& team) {
  DotRows x(a.rows, a.depth);
  x.read(a.x, team.scratch(x.size() + 2 * x.sums_size()));
  float* const sums[] = {x.data + x.size(), x.data + x.size() + x.sums_size()};
  const Blocks blocks(a, kDotBlock);
  team.for_each(blocks.count(), [&](int64_t item) {
    const Block block = blocks[item];
    for (int half = 0; half <= a.gated; half++) {
      const Matrix w = from(a.parts[block.part + half].weight, block.feature, 0);
      with_dtype(w.dtype, [&](auto tag) { dot_block(x, at<decltype(tag)>(w, 0), w.row_stride, block.size, sums[half]); });
    }
    finish(a, block, {sums[0], sums[1], kDotBlock}, 0, a.rows);
  });
}

// Threads split the depth as well as the features, so that each reads long runs of memory. A second pass adds the chunks.
void linear_by_sweeps(const Linear& a, Team& team) {
  constexpr int64_t kStep = kSweepVectors * kLanes;
  const int64_t chunks = std::max<int64_t>(ceil_div(a.depth, kSweepChunk), 1), halves = 1 + a.gated;
  int64_t size = round_up(std::min(a.parts[0].features + 1, kSweepSums / a.rows), kStep);
  while (size > 2 * kStep && Blocks(a, size).count() * chunks < 4 * team.size()) size = round_up(size / 2, kStep);
  const Blocks blocks(a, size);
  const int64_t stride = size + kLanes, tile = a.rows * stride;
  float* const partials = team.shared(blocks.count() * halves * chunks * tile);
  const auto partial = [&](int64_t block, int64_t half, int64_t chunk) {
    return partials + ((block * halves + half) * chunks + chunk) * tile;
  };
  float* const x = team.scratch(a.rows * kSweepChunk);

  team.for_each(chunks * blocks.count(), [&](int64_t item) {
    const int64_t chunk = item / blocks.count(), b = item % blocks.count();
    const int64_t k = chunk * kSweepChunk, depth = std::min(kSweepChunk, a.depth - k);
    const Block block = blocks[b];
    stage(from(a.x, 0, k), a.rows, depth, x, kSweepChunk);
    for (int half = 0; half < halves; half++) {
      const Matrix w = transposed(from(a.parts[block.part + half].weight, block.feature, k));
      float* const sums = partial(b, half, chunk);
      std::fill_n(sums, tile, 0.0f);
      with_dtype(w.dtype, [&](auto tag) { sweep_chunk<decltype(tag)>(x, a.rows, w, block.size, depth, sums, stride); });
    }
  });
  team.for_each(blocks.count() * a.rows, [&](int64_t item) {
    const int64_t b = item / a.rows, row = item % a.rows;
    const Block block = blocks[b];
    for (int half = 0; half < halves; half++) {
      float* const sums = partial(b, half, 0) + row * stride;
      for (int64_t j = 0; j < block.size; j += kLanes) {
        Vec sum = load(sums + j);
        for (int64_t chunk = 1; chunk < chunks; chunk++) sum += load(sums + chunk * tile + j);
        store(sums + j, sum);
      }
    }
    finish(a, block, {partial(b, 0, 0) + row * stride, partial(b, a.gated, 0) + row * stride, stride}, row, 1);
  });
}

}  // namespace fasttx::FASTTX_ISA
