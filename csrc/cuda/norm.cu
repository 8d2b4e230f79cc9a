// The norm's forward for small calls, where the launch costs more than the work. A block takes a row.
#include "vocabulary.cuh"

namespace fasttx {
namespace {

constexpr int kPerThread = 8;

template <class T>
__global__ void __launch_bounds__(kWidestNorm / kPerThread) add_norm_kernel(const AddNorm a) {
  __shared__ float scratch[3][kWarp];
  const int col = threadIdx.x * kPerThread;
  const bool inside = col < a.width;
  const size_t offset = static_cast<size_t>(blockIdx.x) * a.width + col;
  // The caller may have computed the weight and the bias just now, so they cannot be loaded yet.
  if (inside && a.norm.weight) prefetch(static_cast<const T*>(a.norm.weight) + col);
  if (inside && a.norm.bias) prefetch(static_cast<const T*>(a.norm.bias) + col);
  await_inputs();

  const auto input = load_if<T, kPerThread>(inside, a.x, offset);
  const auto residual = load_if<T, kPerThread>(inside && a.residual, a.residual, offset);
  const auto weight = load_if<T, kPerThread>(inside && a.norm.weight, a.norm.weight, col);
  const auto bias = load_if<T, kPerThread>(inside && a.norm.bias, a.norm.bias, col);
  float x[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) x[i] = input.get(i) + residual.get(i);
  if (inside && a.total) store<T>(x, a.total, offset);

  // The second round takes out the mean's own rounding error, so a constant row centres to exactly zero.
  for (int round = 0; round < (a.norm.kind == NormKind::kLayer ? 2 : 0); ++round) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) sum += x[i];
    const float mean = block_sum(sum, scratch[round]) / a.width;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) x[i] -= inside ? mean : 0.f;
  }
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) squares += x[i] * x[i];
  const float rstd = compute_rstd(block_sum(squares, scratch[2]) / a.width, a.norm.eps, a.norm.kind == NormKind::kLayer);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) x[i] = x[i] * rstd * (a.norm.weight ? weight.get(i) : 1.f) + bias.get(i);
  if (inside) store<T>(x, a.y, offset);
}

}  // namespace

void add_norm(const Target& target, const AddNorm& args) {
  const int threads = cdiv(args.width, kPerThread * kWarp) * kWarp;
  with_type(target.dtype, [&](auto t) { launch(add_norm_kernel<decltype(t)>, dim3(args.rows), threads, target, args); });
}

}  // namespace fasttx
