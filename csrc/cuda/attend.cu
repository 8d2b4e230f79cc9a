// The decode step's attention: a block takes one head of one row, or a stretch of its keys.
#include "vocabulary.cuh"

namespace fasttx {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kKeysInFlight = 4;
constexpr int kKeysPerSplit = 256;  // below this, merging costs more than splitting saves
constexpr float kLowest = -3e38f;

// A softmax over some keys: their top score, their total weight, and one column of weighted values.
struct Partial {
  float top = kLowest, total = 0.f, value = 0.f;
};

// `at(i)` gives part i of `count`.
template <class Parts>
__device__ Partial merge(int count, Parts at) {
  Partial merged;
  for (int i = 0; i < count; ++i) merged.top = fmaxf(merged.top, at(i).top);
  for (int i = 0; i < count; ++i) {
    const Partial part = at(i);
    const float share = expf(part.top - merged.top);
    merged.total += share * part.total;
    merged.value += share * part.value;
  }
  return merged;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3) attend_kernel(const Attend a) {
  constexpr int N = Pack<T>::kSize;
  __shared__ float tops[kWarps], totals[kWarps];
  alignas(16) __shared__ float values[kThreads * N];
  __shared__ bool merges;
  const Cache& c = a.cache;
  int lanes = 1;  // these many neighbouring lanes, a team, share a key
  while (lanes * N < c.dim) lanes *= 2;
  const int teams = kThreads / lanes, team = threadIdx.x / lanes, col = threadIdx.x % lanes * N;
  const int batch = blockIdx.x / c.heads, kv_head = blockIdx.x % c.heads / (c.heads / c.kv_heads);
  Early<int> stored_length;
  stored_length.load(c.lengths + batch);
  const int length = min(stored_length.get(), c.capacity);
  const int splits = max(min(a.splits, cdiv(length, kKeysPerSplit)), 1), split = blockIdx.y;
  if (split >= splits) return;
  const int first = split * cdiv(length, splits), end = min(first + cdiv(length, splits), length);

  // Of the keys that a round takes from `start` on, and their values, this loads those in [from, to).
  Pack<T> k[kKeysInFlight] = {}, v[kKeysInFlight] = {};
  const auto fetch = [&](int start, int from, int to) {
#pragma unroll
    for (int j = 0; j < kKeysInFlight; ++j) {
      const int key = start + j * teams + team;
      const size_t offset = ((static_cast<size_t>(batch) * c.capacity + key) * c.kv_heads + kv_head) * c.dim + col;
      const bool wanted = key >= from && key < to && col < c.dim;
      load_early(k[j].words, static_cast<const T*>(c.keys) + offset, wanted);
      load_early(v[j].words, static_cast<const T*>(c.values) + offset, wanted);
    }
  };
  fetch(first, first, min(end, length - 1));
  await_inputs();
  Pack<T> q{};
  load_early(q.words, static_cast<const T*>(a.q) + blockIdx.x * c.dim + col, col < c.dim);
  fetch(first, length - 1, end);

  float acc[N] = {}, top = kLowest, total = 0.f;
  const auto raise_top = [&](float higher) {
    const float shrink = expf(top - higher);
    top = higher;
    total *= shrink;
#pragma unroll
    for (float& value : acc) value *= shrink;
  };
  for (int start = first; start < end; start += kKeysInFlight * teams) {
    if (start > first) fetch(start, start, end);
    float scores[kKeysInFlight] = {}, higher = top;
#pragma unroll
    for (int i = 0; i < kKeysInFlight * N; ++i) scores[i / N] += q.get(i % N) * k[i / N].get(i % N);
    for (int bit = lanes / 2; bit > 0; bit /= 2) {
#pragma unroll
      for (float& score : scores) score += from_lane(score, bit);
    }
#pragma unroll
    for (int j = 0; j < kKeysInFlight; ++j) {
      scores[j] = __fmul_rn(scores[j], a.scale);  // rounded, so that the top score less itself is 0
      if (start + j * teams + team < end) higher = fmaxf(higher, scores[j]);
    }
    raise_top(higher);
#pragma unroll
    for (int j = 0; j < kKeysInFlight; ++j) {
      if (start + j * teams + team >= end) continue;
      const float p = expf(scores[j] - top);
      total += p;
#pragma unroll
      for (int i = 0; i < N; ++i) acc[i] += p * v[j].get(i);
    }
  }

  // A warp's teams merge by shuffles, and the warps through shared memory.
  float warp_top = top;
  for (int bit = lanes; bit < kWarp; bit *= 2) warp_top = fmaxf(warp_top, from_lane(warp_top, bit));
  raise_top(warp_top);
  for (int bit = lanes; bit < kWarp; bit *= 2) {
    total += from_lane(total, bit);
#pragma unroll
    for (float& value : acc) value += from_lane(value, bit);
  }
  if (threadIdx.x % kWarp == 0) tops[threadIdx.x / kWarp] = top, totals[threadIdx.x / kWarp] = total;
  if (static_cast<int>(threadIdx.x % kWarp) < lanes) store<float>(acc, values, threadIdx.x * N);
  __syncthreads();

  const int own = threadIdx.x;  // from here on a thread has one column
  Partial result;
  if (own < c.dim) result = merge(kWarps, [&](int i) { return Partial{tops[i], totals[i], values[i * kWarp * N + own]}; });
  if (splits > 1) {  // the block that finishes last merges all of them, in a fixed order
    const int width = c.dim + 2;
    volatile float* parts = a.partials + static_cast<size_t>(blockIdx.x) * a.splits * width;
    if (own < c.dim) parts[split * width + 2 + own] = result.value;
    if (own == 0) parts[split * width] = result.top, parts[split * width + 1] = result.total;
    __threadfence();
    __syncthreads();
    if (own == 0) merges = atomicAdd(a.tickets + blockIdx.x, 1) == splits - 1;
    __syncthreads();
    if (!merges) return;
    __threadfence();
    if (own == 0) a.tickets[blockIdx.x] = 0;
    if (own < c.dim) {
      result = merge(splits, [&](int i) { return Partial{parts[i * width], parts[i * width + 1], parts[i * width + 2 + own]}; });
    }
  }
  if (own < c.dim) static_cast<T*>(a.out)[blockIdx.x * c.dim + own] = static_cast<T>(result.value / result.total);
}

}  // namespace

void attend(const Target& target, const Attend& args) {
  const dim3 grid(args.batch * args.cache.heads, args.splits);
  with_type(target.dtype, [&](auto t) {
    share_multiprocessors(attend_kernel<decltype(t)>, target);
    launch(attend_kernel<decltype(t)>, grid, kThreads, target, args);
  });
}

}  // namespace fasttx
