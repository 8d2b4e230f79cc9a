// The decode step's projections: norm, product and epilogue in one kernel.
//
// The batch is the 16 rows of a tensor-core tile, and 8 rows of weights are its columns. A block's
// warps split the inner dimension. Any order of that dimension gives the same product, so each lane
// takes 16 adjacent bytes of weights straight from memory, and does so before its inputs are ready.
#include <algorithm>

#include "epilogue.cuh"
#include "normed_rows.cuh"
#include "vocabulary.cuh"

namespace fasttx {
namespace {

constexpr int kWarps = 8;
// Two blocks with a norm and one without fill a multiprocessor's 65,536 registers. So each of a layer's kernels
// has room to fetch its weights while the one before it runs.
constexpr int kNormedRegisters = 80, kResidualRegisters = 96;

template <class T>
__device__ void multiply_packs(float (&acc)[4], const Pack<T>& top, const Pack<T>& bottom, const Pack<T>& w) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    mma<T>(acc, {top.words[i], bottom.words[i], top.words[i + 1], bottom.words[i + 1]}, {w.words[i], w.words[i + 1]});
  }
}

// Rounds to TF32, and leaves in `x` what that lost. Rounding turns the GPU's NaN, 0x7fffffff, into -0, so only the
// remainder holds it. That is therefore not rounded in turn: the tensor cores cut it short.
__device__ inline Pack<float> take_tf32(Pack<float>& x) {
  Pack<float> high;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    high.words[i] = (x.words[i] + 0x1000u) & 0xffffe000u;
    x.set(i, x.get(i) - high.get(i));
  }
  return high;
}

template <class T>
__device__ void multiply(float (&acc)[4], Pack<T> top, Pack<T> bottom, Pack<T> w) {
  if constexpr (sizeof(T) == 2) {
    multiply_packs(acc, top, bottom, w);
  } else {  // three TF32 products keep fp32 accuracy; summed apart from `acc`, since the tensor cores truncate
    const Pack<T> top_high = take_tf32(top), bottom_high = take_tf32(bottom), w_high = take_tf32(w);
    float sum[4] = {};
    multiply_packs(sum, top, bottom, w_high);
    multiply_packs(sum, top_high, bottom_high, w);
    multiply_packs(sum, top_high, bottom_high, w_high);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += sum[i];
  }
}

// Sums the warps' shares of a tile, and writes it. Thread (batch, column) has one output.
template <class T, int TILES>
__device__ void finish(const Project& a, int tile_index, const float (&acc)[TILES][4], const Extras<T, TILES>& extras) {
  __shared__ float sums[kWarps][TILES][kLargestBatch][kTileRows];
  const int warp = threadIdx.x / kWarp, group = threadIdx.x % kWarp / 4, member = threadIdx.x % 4;
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[warp][tile][group + i / 2 * 8][2 * member + i % 2] = acc[tile][i];
  }
  __syncthreads();
  const int batch = threadIdx.x / kTileRows, column = threadIdx.x % kTileRows;
  if (batch >= a.batch) return;
  float y[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    y[tile] = static_cast<float>(extras.bias[tile].get());
#pragma unroll
    for (int from = 0; from < kWarps; ++from) y[tile] += sums[from][tile][batch][column];
  }
  write<T>(a, extras, batch, tile_index * kTileRows + column, y);
}

// A lane's packs of the weights of one tile, for kColumns of the inner dimension.
template <class T, int TILES, int STEPS>
struct Fragments {
  static constexpr int kStride = kWarps * 4 * Pack<T>::kSize, kColumns = STEPS * kStride;
  Pack<T> packs[TILES][STEPS];

  __device__ static int own_pack() { return threadIdx.x / kWarp * 4 + threadIdx.x % 4; }
  __device__ static int group() { return threadIdx.x % kWarp / 4; }

  __device__ void fetch(const Project& a, int tile_index, int start) {
    const int col = start + own_pack() * Pack<T>::kSize;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const T* weight = Row<T>(a, row_of<TILES>(a, tile_index * kTileRows + group(), tile)).weight;
      const int remaining = weight ? a.depth - col : 0;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        packs[tile][step] = {};
        load_early(packs[tile][step].words, weight + col + step * kStride, step * kStride < remaining);
      }
    }
  }
};

// Multiplies steps [FIRST, FIRST + COUNT) of `w`, whose columns begin at `start`, with inputs that it loads together.
template <int FIRST, int COUNT, class T, int STEPS>
__device__ void multiply_stretch(const Project& a, int start, const Fragments<T, 1, STEPS>& w, float (&acc)[4]) {
  using W = Fragments<T, 1, STEPS>;
  if (start + FIRST * W::kStride >= a.depth) return;
  const int col = start + W::own_pack() * Pack<T>::kSize;
  const T* x = static_cast<const T*>(a.x) + W::group() * a.depth + col;
  Pack<T> inputs[COUNT][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * COUNT; ++i) {
    const int ahead = (FIRST + i / 2) * W::kStride, below = i % 2 * 8;
    const bool inside = W::group() + below < a.batch && col + ahead < a.depth;
    load_early(inputs[i / 2][i % 2].words, x + below * a.depth + ahead, inside);
  }
  // The last comes first, or ptxas would put a product, and its wait, between the loads.
#pragma unroll
  for (int i = COUNT - 1; i >= 0; --i) multiply(acc, inputs[i][0], inputs[i][1], w.packs[0][FIRST + i]);
}

// Adds the product to the residual stream. A block takes one tile, and its inputs go straight to the tensor cores.
template <class T>
__global__ void __maxnreg__(kResidualRegisters) residual_kernel(const __grid_constant__ Project a) {
  using W = Fragments<T, 1, 12>;  // a lane's share of a 3072-wide row in half precision
  W w;
  w.fetch(a, blockIdx.x, 0);
  Extras<T, 1> extras(a, blockIdx.x);
  await_inputs();
  const int batch = threadIdx.x / kTileRows, row = blockIdx.x * kTileRows + threadIdx.x % kTileRows;
  if (batch < a.batch && row < total_rows(a)) extras.residual.load(static_cast<const float*>(a.out) + batch * total_rows(a) + row);

  float acc[1][4] = {};
  for (int start = 0;;) {
    // Each stretch is a round trip to L2. The weights that one uses up leave their registers to the next one's inputs.
    multiply_stretch<0, 3>(a, start, w, acc[0]);
    multiply_stretch<3, 4>(a, start, w, acc[0]);
    multiply_stretch<7, 5>(a, start, w, acc[0]);
    if ((start += W::kColumns) >= a.depth) break;
    w.fetch(a, blockIdx.x, start);
  }
  finish(a, blockIdx.x, acc, extras);
}

// Reads the residual stream through the norm. A block takes pairs of tiles until none is left.
template <class T>
__global__ void __maxnreg__(kNormedRegisters) normed_kernel(const __grid_constant__ Project a) {
  using Normed = NormedRows<T, kWarps>;
  using W = Fragments<T, 2, Normed::kPacks / (4 * kWarps)>;
  __shared__ Normed normed;
  W w;
  w.fetch(a, blockIdx.x, 0);
  normed.fetch_affine(a, 0);
  Extras<T, 2> extras(a, blockIdx.x);
  await_inputs();
  normed.measure(a);
  normed.fill(a, 0);

  float acc[2][4] = {};
  for (int tile_index = blockIdx.x, start = 0;;) {
#pragma unroll
    for (int step = 0; step < W::kColumns / W::kStride; ++step) {
      const int at = step * 4 * kWarps + W::own_pack();
      const auto input = [&](int row) { return row < a.batch ? normed.rows[row][at] : Pack<T>{}; };
      const Pack<T> top = input(W::group()), bottom = input(W::group() + 8);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) multiply(acc[tile], top, bottom, w.packs[tile][step]);
    }
    if ((start += W::kColumns) >= a.depth) {
      finish(a, tile_index, acc, extras);
      if ((tile_index += gridDim.x) * 2 * kTileRows >= total_rows(a)) return;
      __syncthreads();
      memset(acc, 0, sizeof(acc));
      extras = Extras<T, 2>(a, tile_index);
      start = 0;
    }
    w.fetch(a, tile_index, start);
    if (a.depth > W::kColumns) normed.fetch_affine(a, start), normed.fill(a, start);
  }
}

}  // namespace

void project(const Target& target, const Project& args) {
  const bool residual = args.epilogue == Epilogue::kResidual;
  const int tiles = cdiv(total_rows(args), (residual ? 1 : 2) * kTileRows);
  const dim3 grid(residual ? tiles : std::min(tiles, 2 * multiprocessors(target)));  // a block that stays normalises once
  with_type(target.dtype, [&](auto t) {
    using T = decltype(t);
    const auto kernel = residual ? residual_kernel<T> : normed_kernel<T>;
    share_multiprocessors(kernel, target);
    launch(kernel, grid, kWarps * kWarp, target, args);
  });
}

}  // namespace fasttx
