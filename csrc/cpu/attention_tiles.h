// Attention's tiles as fp32 in a thread's scratch: reading, writing and multiplying them.
#pragma once

#include <utility>

#include "attention_problem.h"
#include "prefetch.h"

namespace fasttx::FASTTX_ISA {

// Rows of floats that can be read in whole vectors.
struct Panel {
  const float* data;
  int64_t pitch;
  Panel from(int64_t row) const { return {data + row * pitch, pitch}; }
};

// The left operand of a product, which is read one number at a time, and so either way round.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

FASTTX_INLINE Scalars upright(Panel x) { return {x.data, x.pitch, 1}; }
FASTTX_INLINE Scalars transposed(Panel x) { return {x.data, 1, x.pitch}; }

struct Accumulator {
  float* data;
  int64_t pitch;
  const float* keep = nullptr;  // a factor for what each row held before; without it, that is overwritten
};

// Rows that will be needed soon. At the stride of a QKV buffer the hardware does not foresee them, so a product asks
// for a few with each of its register tiles.
struct Lookahead {
  RowPrefetcher<Access::kRead> q, k, v;
  RowPrefetcher<Access::kWrite> out;
  int64_t instalment = 0;  // rows of each

  FASTTX_INLINE void advance() {
    for (int64_t i = 0; i < instalment; i++) k.advance(), v.advance(), q.advance(), out.advance();
  }
};

// c = keep * c + a @ b, on whole vectors of columns. Each element is one chain of `depth` multiply-adds from zero, so
// it does not depend on the rows and columns around it, and a sum over many tiles is a sum of short sums.
void multiply(Accumulator c, Scalars a, Panel b, int64_t rows, int64_t columns, int64_t depth, Lookahead* ahead = nullptr);

// Copies rows into `buffer`, padded with zeros to whole vectors. They lie `pitch` apart, or by default side by side.
Panel read_rows(const Matrix& m, int64_t rows, int64_t width, float* buffer, int64_t pitch = 0);

// Column c becomes row c of `buffer`, which has kTile columns. Both ways it is padded with zeros to whole vectors.
void read_transposed(const Matrix& m, int64_t rows, int64_t width, float* buffer);

// Stores row i times factors[i].
void write_rows(const Matrix& m, Panel source, const float* factors, int64_t rows, int64_t width);

// A head of k or v, with zeros for the keys that are dropped. Rows that are `reread` are always copied, because at the
// stride of a QKV buffer they would crowd into a few sets of the cache.
Panel read_keys(const View& x, const Sequence& seq, int64_t head, const Keys& keys, bool reread, float* buffer);

// One number for each row of a tile.
struct alignas(kCacheLine) PerRow {
  float values[kTile];
  PerRow() = default;
  explicit PerRow(float value) { std::fill_n(values, kTile, value); }
  operator float*() { return values; }
  operator const float*() const { return values; }
};

// Cuts the thread's scratch into buffers of these many floats.
template <class... Sizes>
std::array<float*, sizeof...(Sizes)> carve(Team& team, Sizes... sizes) {
  float* next = team.scratch((round_up(sizes, kLanes) + ...));
  return {std::exchange(next, next + round_up(sizes, kLanes))...};
}

}  // namespace fasttx::FASTTX_ISA
