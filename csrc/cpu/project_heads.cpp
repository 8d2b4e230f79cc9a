// A small product for each head. Only the shapes decide the order of an output's terms.
#include "attention_tiles.h"
#include "linear.h"

namespace fasttx::FASTTX_ISA {
namespace {

constexpr int64_t kRows = 48, kColumns = 256, kDepth = 128;  // a block of the output, and the terms of one running sum
constexpr int64_t kPitch = kColumns + 16;                    // so that a panel's rows fall in different cache sets

// What starts at an element of one head.
Matrix head_from(const Heads& x, int64_t head, int64_t row, int64_t column) {
  Matrix m = from(x.first, row, column);
  m.data = static_cast<char*>(m.data) + head * x.head_stride * element_bytes(m);
  return m;
}

}  // namespace

template <>
void run(const ProjectHeads& a, Team& team) {
  const auto buffers = carve(team, kRows * kDepth, kDepth * kPitch, kRows * kPitch, kRows);
  float *const x = buffers[0], *const table = buffers[1], *const sums = buffers[2], *const ones = buffers[3];
  std::fill_n(ones, kRows, 1.0f);
  const int64_t row_blocks = ceil_div(a.rows, kRows), column_blocks = ceil_div(a.features, kColumns);
  std::pair<int64_t, int64_t> staged{-1, 0};  // a thread's next item mostly needs the same part of the table
  team.for_each(a.heads * column_blocks * row_blocks, [&](int64_t item) {
    const int64_t panel = item / row_blocks, head = panel / column_blocks;
    const int64_t row = item % row_blocks * kRows, rows = std::min(kRows, a.rows - row);
    const int64_t column = panel % column_blocks * kColumns, columns = std::min(kColumns, a.features - column);
    if (a.depth == 0) std::fill_n(sums, kRows * kPitch, 0.0f);
    for (int64_t k = 0; k < a.depth; k += kDepth) {
      const int64_t depth = std::min(kDepth, a.depth - k);
      if (std::exchange(staged, {panel, k}) != std::pair{panel, k}) {
        stage(transposed(head_from(a.table, head, column, k)), depth, columns, table, kPitch);
      }
      stage(head_from(a.x, head, row, k), rows, depth, x, kDepth);
      multiply({sums, kPitch, k ? ones : nullptr}, {x, kDepth, 1}, {table, kPitch}, rows, columns, depth);
    }
    const Matrix out = from(a.out, row, head * a.features + column);
    const float scale = a.scale;
    for (int64_t i = 0; i < rows; i++) {
      for_each_vector(columns, [&](int64_t j, int n) { store(out, i, j, load(sums + i * kPitch + j) * scale, n); });
    }
  });
}

}  // namespace fasttx::FASTTX_ISA
