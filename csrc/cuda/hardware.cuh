// Everything that needs a GPU or nvcc. The tests build the kernels for a CPU against a twin of this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "api.h"

namespace fasttx {

using Half = __half;
using Bfloat = __nv_bfloat16;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("fasttx CUDA kernel: ") + cudaGetErrorString(error));
}

inline int attribute(cudaDeviceAttr which, const Target& target) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, target.device));
  return value;
}

inline void make_current(const Target& target) {
  int current;
  check(cudaGetDevice(&current));
  if (current != target.device) check(cudaSetDevice(target.device));
}

inline int multiprocessors(const Target& target) { return attribute(cudaDevAttrMultiProcessorCount, target); }

// A multiprocessor divides its memory between L1 and shared memory once for all its blocks. Kernels that are to
// run side by side therefore ask for the same division: room for two blocks that stage their inputs, and a third.
template <class Args>
void share_multiprocessors(void (*kernel)(Args), const Target& target) {
  constexpr int kSharedBytes = 108 * 1024;
  const int percent = std::min(100 * kSharedBytes / attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, target), 100);
  make_current(target);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent));
}

// From Hopper on, a kernel starts while the one before it still runs, and must call await_inputs().
template <class Args>
void launch(void (*kernel)(Args), dim3 grid, int threads, const Target& target, const Args& args) {
  make_current(target);
  cudaLaunchAttribute chained{};
  chained.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  chained.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = threads;
  config.stream = reinterpret_cast<cudaStream_t>(target.stream);
  config.attrs = &chained;
  config.numAttrs = attribute(cudaDevAttrComputeCapabilityMajor, target) >= 9;
  check(cudaLaunchKernelEx(&config, kernel, args));
}

// Waits for the kernel before this one, then lets the next one start and fetch its weights. In that order, a
// kernel overlaps only its neighbour, and may read early whatever that one does not write.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Loads 16 bytes from global memory if they are `wanted`, and else leaves the words as they are. With a predicate in
// place of a branch, neighbouring loads are in flight together.
#define FASTTX_LOAD(NAME, INSTRUCTION)                                                                            \
  __device__ inline void NAME(uint32_t (&words)[4], const void* address, bool wanted) {                           \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p " INSTRUCTION ".v4.u32 {%0, %1, %2, %3}, [%4]; }"      \
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])                                 \
                 : "l"(address), "r"(static_cast<int>(wanted)));                                                  \
  }
FASTTX_LOAD(load, "ld.global")
// ptxas sinks an ordinary load to its first use, even below griddepcontrol.wait. This one stays, and goes past L1.
FASTTX_LOAD(load_early, "ld.volatile.global")
#undef FASTTX_LOAD

// Copies 16 bytes to shared memory without holding a register. They are there after this thread's await_copies().
__device__ inline void copy_early(void* shared, const void* address) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(address) : "memory");
}
__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Unlike a load it cannot go stale, so it suits what the kernel before this one may write.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline float from_lane(float value, int flipped_bits) { return __shfl_xor_sync(~0u, value, flipped_bits); }

// c[16, 8] += a[16, k] b[k, 8] over a warp; k is 16, or 8 for TF32. With g = lane / 4, a lane holds
// words lane % 4 and lane % 4 + 4 of a's rows g and g + 8 and of b's column g, and of c the columns
// 2 (lane % 4) and the next in rows g and g + 8.
template <class T>
__device__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

#define FASTTX_MMA(T, SHAPE, TYPE)                                                                   \
  template <>                                                                                        \
  __device__ inline void mma<T>(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {     \
    asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                             \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                \
  }
FASTTX_MMA(Half, "m16n8k16", "f16")
FASTTX_MMA(Bfloat, "m16n8k16", "bf16")
FASTTX_MMA(float, "m16n8k8", "tf32")
#undef FASTTX_MMA

}  // namespace fasttx
