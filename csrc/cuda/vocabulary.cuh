// Packs of 128 bits, reductions, and the choice of element type.
#pragma once

#include <hardware.cuh>
#include <type_traits>

namespace fasttx {

constexpr int kWarp = 32;

// A layer norm whose variance has overflowed gets NaN, since an rstd of 0 would hide that. An RMS norm gets 0, as in torch.
__device__ inline float compute_rstd(float variance, float eps, bool is_layer_norm) {
  return is_layer_norm && variance == INFINITY ? NAN : 1.f / sqrtf(variance + eps);
}

template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  uint32_t words[4];

  __device__ float get(int i) const {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(words) + i * sizeof(T), sizeof(T));
    return static_cast<float>(value);
  }
  __device__ void set(int i, float value) {
    T rounded = static_cast<T>(value);
    memcpy(reinterpret_cast<char*>(words) + i * sizeof(T), &rounded, sizeof(T));
  }
};

template <class T>
__device__ Pack<T> filled(float value) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) pack.set(i, value);
  return pack;
}

// N elements as they lie in memory. They are converted where they are used, so that no load waits for another.
template <class T, int N>
struct Raw {
  static constexpr int kSize = Pack<T>::kSize;
  Pack<T> packs[N / kSize];

  __device__ float get(int i) const { return packs[i / kSize].get(i % kSize); }
};

// From `base + offset`, which is 16-byte aligned, or zeros.
template <class T, int N = Pack<T>::kSize>
__device__ Raw<T, N> load_if(bool wanted, const void* base, size_t offset) {
  const Pack<T>* packs = reinterpret_cast<const Pack<T>*>(static_cast<const T*>(base) + offset);
  Raw<T, N> raw{};
#pragma unroll
  for (int p = 0; p < N / Pack<T>::kSize; ++p) load(raw.packs[p].words, packs + p, wanted);
  return raw;
}

// One element that is read ahead of await_inputs(), or zero. Volatile, as in load_early().
template <class T>
struct Early {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  uint32_t word = 0;

  __device__ void load(const T* address) {
    if (address) word = *reinterpret_cast<const volatile Bits*>(address);
  }
  __device__ T get() const {
    const Bits bits = word;
    T value;
    memcpy(&value, &bits, sizeof(T));
    return value;
  }
};

template <class T, int N>
__device__ void store(const float (&values)[N], void* base, size_t offset) {
  Pack<T>* packs = reinterpret_cast<Pack<T>*>(static_cast<T*>(base) + offset);
#pragma unroll
  for (int p = 0; p < N / Pack<T>::kSize; ++p) {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i) pack.set(i, values[p * Pack<T>::kSize + i]);
    packs[p] = pack;
  }
}

// The sum over each aligned group of `lanes` lanes, a power of two.
__device__ inline float lane_sum(float value, int lanes = kWarp) {
  for (int bit = lanes / 2; bit > 0; bit /= 2) value += from_lane(value, bit);
  return value;
}

// `scratch` has a float for each warp, and serves one call only.
__device__ inline float block_sum(float value, float* scratch) {
  const int lane = threadIdx.x % kWarp;
  value = lane_sum(value);
  if (lane == 0) scratch[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lane_sum(lane < static_cast<int>(blockDim.x) / kWarp ? scratch[lane] : 0.f);
}

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) body(float{});
  if (dtype == Dtype::kFloat16) body(Half{});
  if (dtype == Dtype::kBfloat16) body(Bfloat{});
}

__host__ __device__ constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }

}  // namespace fasttx
