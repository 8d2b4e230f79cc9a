// What the three routes of `Linear` share. Each adds an output's terms in an order that only the shapes decide, so
// results do not depend on the number of threads.
#pragma once

#include "rows.h"

namespace fasttx::FASTTX_ISA {

// Any operands. The rows of x lie along the lanes, and each weight is broadcast.
void linear_by_panels(const Linear& a, Team& team);
bool has_bf16_products(const Linear& a);  // whether its panels multiply in bf16, at twice the rate
// For fp32 activations. The first product writes the second's panels, so neither transposes what lies between them.
void feed_forward_by_panels(const FeedForward& a, Team& team);
// A few rows, and weights whose depth is adjacent, as in nn.Linear. The depth lies along the lanes.
void linear_by_dots(const Linear& a, Team& team);
// A few rows, and weights whose features are adjacent, as in Conv1D. The features lie along the lanes.
void linear_by_sweeps(const Linear& a, Team& team);

// Adjacent features of one part, and the column of `out` at which they start.
struct Block {
  int part;
  int64_t feature, size, column;
};

// Cuts the output's columns into blocks of at most `size`. A gated block stands for the same features of both parts.
class Blocks {
 public:
  Blocks(const Linear& a, int64_t size) : a_(a), size_(size) {}

  int64_t count() const { return a_.gated ? in_part(0) : in_part(0) + in_part(1) + in_part(2); }

  Block operator[](int64_t i) const {
    int part = 0;
    int64_t column = 0;
    for (; i >= in_part(part); part++) {
      i -= in_part(part);
      column += a_.parts[part].features;
    }
    return {part, i * size_, std::min(size_, a_.parts[part].features - i * size_), column + i * size_};
  }

 private:
  int64_t in_part(int part) const { return ceil_div(a_.parts[part].features, size_); }

  const Linear& a_;
  int64_t size_;
};

// The bare products of a block: fp32 [rows, stride], where stride is a multiple of kLanes.
struct Sums {
  const float* first;
  const float* second;  // the second part's, if gated
  int64_t stride;
};

constexpr int64_t kMaxFinishRows = 3 * kLanes;

FASTTX_INLINE Vec bias_of(const Weights& w, int64_t feature, int n) { return w.bias ? load(w.bias, 0, feature, n) : Vec{}; }

// Applies the bias, activation, gate and residual to rows [row, row + rows) of a block, and stores them.
void finish(const Linear& a, const Block& block, const Sums& sums, int64_t row, int64_t rows);

// The same without a residual, for one vector of rows and up to kLanes features. The sums are [feature, lane], and so
// is `out`, whose features lie `stride` apart.
void finish_feature_major(const Linear& a, const Block& block, const Sums& sums, float* out, int64_t stride);

// Copies m [rows, columns] to fp32 `out`, and pads each row with zeros to whole vectors.
void stage(const Matrix& m, int64_t rows, int64_t columns, float* out, int64_t out_stride);

template <class Test>
bool all_weights(const Linear& a, Test test) {
  return std::all_of(a.parts.begin(), a.parts.end(), [&](const Weights& w) { return !w.features || test(w.weight); });
}

inline Matrix transposed(const Matrix& m) { return {m.data, m.dtype, m.column_stride, m.row_stride}; }

// Copies [rows, columns] of 32-bit words to `out`, from a source that is read down its columns: read(row, column, n)
// gives n rows of one column.
template <class Read>
FASTTX_INLINE void stage_transposing(int64_t rows, int64_t columns, float* out, int64_t out_stride, Read read) {
  const auto square = [&](int64_t row, int64_t column, int n_rows, int n_columns) __attribute__((always_inline)) {
    Vec x[kLanes];
    FASTTX_UNROLL for (int i = 0; i < kLanes; i++) x[i] = i < n_columns ? read(row, column + i, n_rows) : Vec{};
    transpose(x);
    FASTTX_UNROLL for (int i = 0; i < kLanes; i++) {
      if (i < n_rows) store(out + (row + i) * out_stride + column, x[i]);
    }
  };
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      const int n_rows = lanes(rows - row), n_columns = lanes(columns - column);
      n_rows == kLanes && n_columns == kLanes ? square(row, column, kLanes, kLanes) : square(row, column, n_rows, n_columns);
    }
  }
}

// The same from a source that is read along its rows: read(row, column, n) gives n columns of one row.
template <class Read>
FASTTX_INLINE void stage_directly(int64_t rows, int64_t columns, float* out, int64_t out_stride, Read read) {
  for (int64_t row = 0; row < rows; row++) {
    for_each_vector(columns, [&](int64_t column, int n) { store(out + row * out_stride + column, read(row, column, n)); });
  }
}

}  // namespace fasttx::FASTTX_ISA
