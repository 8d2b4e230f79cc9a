// Which rows of weights a projection's tile has, and what becomes of their products.
#pragma once

#include "vocabulary.cuh"

namespace fasttx {

constexpr int kTileRows = 8;

__host__ __device__ inline int total_rows(const Project& a) { return a.parts[0].rows + a.parts[1].rows + a.parts[2].rows; }

// With two tiles, rows come in pairs this far apart: a gate and its value, or the two that rotary mixes.
__host__ __device__ inline int pair_distance(const Project& a) {
  if (a.epilogue == Epilogue::kGated) return total_rows(a) / 2;
  return a.epilogue == Epilogue::kQkv ? a.cache.dim / 2 : kTileRows;
}

template <int TILES>
__device__ int row_of(const Project& a, int unit, int tile) {
  if (TILES == 1) return unit;
  const int distance = pair_distance(a);
  return unit / distance * 2 * distance + unit % distance + tile * distance;
}

template <class T>
struct Row {
  const T* weight = nullptr;  // null past the last row
  const T* bias = nullptr;

  __device__ Row(const Project& a, int row) {
#pragma unroll
    for (const Weights& part : a.parts) {
      if (row >= 0 && row < part.rows) {
        weight = static_cast<const T*>(part.weight) + static_cast<size_t>(row) * a.depth;
        bias = part.bias ? static_cast<const T*>(part.bias) + row : nullptr;
      }
      row -= part.rows;
    }
  }
};

__device__ inline float activate(float x, Activation kind) {
  switch (kind) {
    case Activation::kGelu: return 0.5f * x * (1.f + erff(x * 0.70710678f));
    case Activation::kGeluTanh: return 0.5f * x * (1.f + tanhf(x * (0.79788456f + 0.03567741f * x * x)));
    case Activation::kSilu: return x / (1.f + expf(-x));
    case Activation::kRelu: return x < 0.f ? 0.f : x;
    default: return x;
  }
}

// What the epilogue of one output reads. It is fetched with the weights, so that no round trip follows the product.
template <class T, int TILES>
struct Extras {
  Early<T> bias[TILES];
  Early<int> length;
  Early<float> inv_freq, residual;

  __device__ Extras(const Project& a, int tile_index) {
    const int batch = threadIdx.x / kTileRows, unit = tile_index * kTileRows + threadIdx.x % kTileRows;
    if (batch >= a.batch) return;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) bias[tile].load(Row<T>(a, row_of<TILES>(a, unit, tile)).bias);
    if (TILES == 1 || a.epilogue != Epilogue::kQkv) return;
    length.load(a.cache.lengths + batch);
    if (a.inv_freq) inv_freq.load(a.inv_freq + unit % pair_distance(a));
  }
};

template <class T>
__device__ void write_qkv(const Project& a, const Extras<T, 2>& extras, int batch, int row, float first, float second) {
  const Cache& c = a.cache;
  const int head = row / c.dim, col = row % c.dim, position = extras.length.get() - 1;
  if (position < 0 || position >= c.capacity) return;
  if (a.inv_freq && head < c.heads + c.kv_heads) {
    float sine, cosine;
    sincosf(position * extras.inv_freq.get(), &sine, &cosine);
    const float rotated = (first * cosine - second * sine) * a.rotary_scale;
    second = (second * cosine + first * sine) * a.rotary_scale;
    first = rotated;
  }
  T* out = static_cast<T*>(a.out) + (batch * c.heads + head) * c.dim;
  if (head >= c.heads) {
    const size_t slot = static_cast<size_t>(batch) * c.capacity + position;
    T* cache = static_cast<T*>(head < c.heads + c.kv_heads ? c.keys : c.values);
    out = cache + (slot * c.kv_heads + (head - c.heads) % c.kv_heads) * c.dim;
  }
  out[col] = static_cast<T>(first);
  out[col + c.dim / 2] = static_cast<T>(second);
}

template <class T, int TILES>
__device__ void write(const Project& a, const Extras<T, TILES>& extras, int batch, int unit, const float (&y)[TILES]) {
  const int rows = total_rows(a), first = row_of<TILES>(a, unit, 0);
  if constexpr (TILES == 1) {
    if (first < rows) static_cast<float*>(a.out)[batch * rows + first] = extras.residual.get() + y[0];
  } else if (a.epilogue == Epilogue::kQkv) {
    if (first < rows) write_qkv<T>(a, extras, batch, first, y[0], y[1]);
  } else if (a.epilogue == Epilogue::kGated) {
    if (unit < rows / 2) static_cast<T*>(a.out)[batch * (rows / 2) + unit] = static_cast<T>(activate(y[0], a.activation) * y[1]);
  } else {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const int row = row_of<TILES>(a, unit, tile);
      if (row >= rows) break;
      if (a.epilogue == Epilogue::kLogits) static_cast<float*>(a.out)[batch * rows + row] = y[tile];
      else static_cast<T*>(a.out)[batch * rows + row] = static_cast<T>(activate(y[tile], a.activation));
    }
  }
}

}  // namespace fasttx
