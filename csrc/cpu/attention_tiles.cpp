#include "attention_tiles.h"

namespace fasttx::FASTTX_ISA {
namespace {

// A register tile: 6 x 4 sums in 32 registers and 6 x 2 in 16. A narrower one has up to 8 rows, which is enough to
// hide the latency of two multiply-adds a cycle, and few enough to give each row a register for its address.
constexpr int kMostVectors = kRegisters / 8, kMostSums = kRegisters * 3 / 4;

template <int kRows, int kVectors>
FASTTX_INLINE void multiply_in_registers(Accumulator c, Scalars a, Panel b, int64_t depth) {
  Vec sums[kRows][kVectors] = {};
  for (int64_t i = 0; i < depth; i++, a.data += a.depth_stride, b.data += b.pitch) {
    Vec right[kVectors];
    FASTTX_UNROLL for (int v = 0; v < kVectors; v++) right[v] = load(b.data + v * kLanes);
    FASTTX_UNROLL for (int r = 0; r < kRows; r++) {
      const Vec left = splat(a.data[r * a.row_stride]);
      FASTTX_UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = fma(left, right[v], sums[r][v]);
    }
  }
  FASTTX_UNROLL for (int r = 0; r < kRows; r++, c.data += c.pitch) {
    if (c.keep) {
      const Vec keep = splat(c.keep[r]);
      FASTTX_UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = fma(load(c.data + v * kLanes), keep, sums[r][v]);
    }
    FASTTX_UNROLL for (int v = 0; v < kVectors; v++) store(c.data + v * kLanes, sums[r][v]);
  }
}

// Takes kRows at a time, and leaves the rest to a lower tile.
template <int kVectors, int kRows>
__attribute__((noinline)) void multiply_rows(const Accumulator& c, const Scalars& a, Panel b, int64_t row, int64_t end,
                                             int64_t depth, Lookahead* ahead) {
  for (; row + kRows <= end; row += kRows) {
    if (ahead) ahead->advance();
    const Accumulator sums{c.data + row * c.pitch, c.pitch, c.keep ? c.keep + row : nullptr};
    multiply_in_registers<kRows, kVectors>(sums, {a.data + row * a.row_stride, a.row_stride, a.depth_stride}, b, depth);
  }
  if constexpr (kRows > 1) {
    if (row < end) multiply_rows<kVectors, kRows - 1>(c, a, b, row, end, depth, ahead);
  }
}

template <int kVectors, int kMostRows>
FASTTX_INLINE void multiply_columns(Accumulator c, const Scalars& a, Panel b, int64_t rows, int64_t vectors, int64_t depth,
                                    Lookahead* ahead) {
  for (; vectors >= kVectors; vectors -= kVectors, c.data += kVectors * kLanes, b.data += kVectors * kLanes) {
    multiply_rows<kVectors, std::min(kMostRows, kMostSums / kVectors)>(c, a, b, 0, rows, depth, ahead);
  }
  if constexpr (kVectors > 1) multiply_columns<kVectors - 1, kMostRows>(c, a, b, rows, vectors, depth, ahead);
}

// Calls use(read), where read(row, column, n) loads n columns of `m`.
template <class Use>
FASTTX_INLINE void with_reader(const Matrix m, Use&& use) {
  with_dtype(m.dtype, [&](auto type) {
    using T = decltype(type);
    if (m.column_stride == 1) {
      const T* data = static_cast<const T*>(m.data);
      return use([=](int64_t row, int64_t column, int n) { return load(data + row * m.row_stride + column, n); });
    }
    use([=](int64_t row, int64_t column, int n) __attribute__((noinline)) {
      Vec x{};
      for (int i = 0; i < n; i++) x[i] = to_float(*at<T>(m, row, column + i));
      return x;
    });
  });
}

}  // namespace

void multiply(Accumulator c, Scalars a, Panel b, int64_t rows, int64_t columns, int64_t depth, Lookahead* ahead) {
  const int64_t vectors = ceil_div(columns, kLanes);
  if (rows == 1) return multiply_columns<8, 1>(c, a, b, rows, vectors, depth, ahead);  // a wider tile hides the latency
  multiply_columns<kMostVectors, 8>(c, a, b, rows, vectors, depth, ahead);
}

Panel read_rows(const Matrix& m, int64_t rows, int64_t width, float* buffer, int64_t pitch) {
  if (!pitch) pitch = round_up(width, kLanes);
  with_reader(m, [=](auto read) {
    for (int64_t row = 0; row < rows; row++) {
      for_each_vector(width, [&](int64_t column, int n) { store(buffer + row * pitch + column, read(row, column, n)); });
    }
  });
  return {buffer, pitch};
}

void read_transposed(const Matrix& m, int64_t rows, int64_t width, float* buffer) {
  with_reader(m, [=](auto read) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t column = 0; column < width; column += kLanes) {
        const int n = lanes(width - column);
        Vec x[kLanes];
        FASTTX_UNROLL for (int i = 0; i < kLanes; i++) x[i] = row + i < rows ? read(row + i, column, n) : Vec{};
        transpose(x);
        FASTTX_UNROLL for (int i = 0; i < kLanes; i++) store(buffer + (column + i) * kTile + row, x[i]);
      }
    }
  });
}

void write_rows(const Matrix& target, Panel source, const float* factors, int64_t rows, int64_t width) {
  with_dtype(target.dtype, [=, m = target](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < rows; row++) {
      const Vec factor = splat(factors[row]);
      for_each_vector(width, [&](int64_t column, int n) {
        const Vec x = load(source.from(row).data + column) * factor;
        if (m.column_stride == 1) return store(at<T>(m, row) + column, x, n);
        T rounded[kLanes];
        store(rounded, x);
        for (int i = 0; i < n; i++) *at<T>(m, row, column + i) = rounded[i];
      });
    }
  });
}

Panel read_keys(const View& x, const Sequence& seq, int64_t head, const Keys& keys, bool reread, float* buffer) {
  const Matrix m = rows_of(x, seq.index, seq.k0 + keys.first, head);
  const int64_t width = x.shape[3];
  if (!reread && !keys.holes && m.dtype == Dtype::kFloat32 && m.column_stride == 1 && width % kLanes == 0) {
    return {static_cast<const float*>(m.data), m.row_stride};
  }
  const Panel copy = read_rows(m, keys.size(), width, buffer);
  for (uint64_t holes = keys.holes; holes; holes &= holes - 1) {
    std::fill_n(buffer + __builtin_ctzll(holes) * copy.pitch, copy.pitch, 0.0f);
  }
  return copy;
}

}  // namespace fasttx::FASTTX_ISA
