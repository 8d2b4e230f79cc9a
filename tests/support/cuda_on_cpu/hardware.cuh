// csrc/cuda/hardware.cuh for a CPU, so that the kernels' arithmetic and indexing are tested without a GPU.
// Blocks run one after another. Each thread is a fiber that runs until it has to wait for others.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "api.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace fasttx {

using std::max;
using std::min;
using Half = _Float16;

struct Bfloat {
  uint16_t bits;
  Bfloat() = default;
  explicit Bfloat(float value) {
    uint32_t word;
    memcpy(&word, &value, 4);
    bits = std::isnan(value) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    const uint32_t word = bits << 16;
    float value;
    memcpy(&value, &word, 4);
    return value;
  }
};

namespace fibers {

constexpr size_t kStack = 1 << 15;
inline std::function<void()> body;
inline bool finished[1024];

// Fibers switch by the compiler's own jumps, since swapcontext makes a system call.
using Context = void* [5];
inline Context scheduler, contexts[1024];
[[gnu::noinline]] inline void resume(Context& to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] inline void switch_to(Context& to, Context& from) {
  if (!__builtin_setjmp(from)) resume(to);
}

// A fiber serves its thread in every block.
[[gnu::noinline]] inline void start_fiber(char* stack) {
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stack, 0, kStack};
  makecontext(&start, [] {
    for (;; body(), finished[threadIdx.x] = true) switch_to(scheduler, contexts[threadIdx.x]);
  }, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

struct Barrier {
  unsigned arrived = 0, round = 0;
  void wait(unsigned count) {
    const unsigned mine = round;
    if (++arrived == count) arrived = 0, ++round;
    while (round == mine) switch_to(scheduler, contexts[threadIdx.x]);
  }
};
inline Barrier block, warps[32];
inline void sync_warp() { warps[threadIdx.x / 32].wait(32); }

inline void run_block() {
  static std::unique_ptr<char[]> stacks(new char[1024 * kStack]);
  for (static unsigned started = 0; started < blockDim.x; ++started) {
    threadIdx.x = started, start_fiber(stacks.get() + started * kStack);
  }
  std::fill_n(finished, blockDim.x, false);
  // A warp runs until it needs the others, and the last goes first: a missing barrier then shows.
  while (std::count(finished, finished + blockDim.x, false)) {
    for (int warp = blockDim.x / 32 - 1; warp >= 0; --warp) {
      for (unsigned round = ~warps[warp].round; round != warps[warp].round;) {
        round = warps[warp].round;
        for (int t = warp * 32; t < warp * 32 + 32; ++t) {
          if (!finished[t]) threadIdx.x = t, switch_to(contexts[t], scheduler);
        }
      }
    }
  }
}

}  // namespace fibers

inline int multiprocessors(const Target&) { return 2; }

template <class Args>
void share_multiprocessors(void (*)(Args), const Target&) {}

template <class Args>
void launch(void (*kernel)(Args), dim3 grid, int threads, const Target&, const Args& args) {
  gridDim = grid, blockDim = threads;
  fibers::body = [&] { kernel(args); };
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) fibers::run_block();
  }
}

inline void await_inputs() {}
inline void load(uint32_t (&words)[4], const void* address, bool wanted) {
  if (wanted) memcpy(words, address, 16);
}
inline void load_early(uint32_t (&words)[4], const void* address, bool wanted) { load(words, address, wanted); }
inline std::vector<std::pair<void*, const void*>> pending_copies[1024];
inline void copy_early(void* shared, const void* address) { pending_copies[threadIdx.x].emplace_back(shared, address); }
inline void await_copies() {
  for (const auto& [shared, address] : pending_copies[threadIdx.x]) memcpy(shared, address, 16);
  pending_copies[threadIdx.x].clear();
}
inline void prefetch(const void*) {}
inline void __syncthreads() { fibers::block.wait(blockDim.x); }
inline void __threadfence() {}
inline float __fmul_rn(float a, float b) { return a * b; }
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }

inline float from_lane(float value, int flipped_bits) {
  static float shown[1024];
  shown[threadIdx.x] = value;
  fibers::sync_warp();
  value = shown[threadIdx.x ^ flipped_bits];
  fibers::sync_warp();
  return value;
}

// The fragment layouts of mma.m16n8k16 and, for TF32, mma.m16n8k8, as the PTX manual gives them.
template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  constexpr int kInWord = 4 / sizeof(T), kDepth = 8 * kInWord;
  static float left[32][16][kDepth], right[32][kDepth][8];
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const auto element = [](uint32_t word, int i) {
    T values[kInWord];
    if (kInWord == 1) word &= 0xffffe000u;
    memcpy(values, &word, 4);
    return static_cast<float>(values[i]);
  };
  for (int i = 0; i < kInWord; ++i) {
    for (int r = 0; r < 4; ++r) left[warp][group + r % 2 * 8][(member + r / 2 * 4) * kInWord + i] = element(a[r], i);
    for (int r = 0; r < 2; ++r) right[warp][(member + r * 4) * kInWord + i][group] = element(b[r], i);
  }
  fibers::sync_warp();
  for (int r = 0; r < 4; ++r) {
    for (int k = 0; k < kDepth; ++k) c[r] += left[warp][group + r / 2 * 8][k] * right[warp][k][2 * member + r % 2];
  }
  fibers::sync_warp();
}

}  // namespace fasttx
