// Bias, activation, gate and dropout, with their backward.
#include "activation.h"

#include "dropout.h"
#include "rows.h"

namespace fasttx::FASTTX_ISA {
namespace {

// `sums` gathers the bias's gradient: the first half's, and `stride` further on the gate's.
template <Activation kActivation>
void activate_row(const Activate& arguments, int64_t row, float* sums, int64_t stride) {
  const Activate a = arguments;  // a copy, which no store can change
  const RowDropout drop(a.drop, row);
  for_each_vector(a.width, [&](int64_t column, int n) __attribute__((always_inline)) {
    const auto biased = [&](int64_t at) __attribute__((always_inline)) {
      return a.bias ? load(a.x, row, at, n) + load(a.bias, 0, at, n) : load(a.x, row, at, n);
    };
    const Vec x = biased(column), gate = a.gated ? biased(a.width + column) : splat(1.0f);
    const Vec value = activate<kActivation>(x);
    if (a.y) store(a.y, row, column, drop(value * gate, column), n);
    if (!a.dy) return;
    const Vec grad = drop(load(a.dy, row, column, n), column), dx = backpropagate<kActivation>(x, grad * gate);
    if (a.dx) store(a.dx, row, column, dx, n);
    if (a.dx && a.gated) store(a.dx, row, a.width + column, grad * value, n);
    if (sums) add_to(sums + column, dx);
    if (sums && a.gated) add_to(sums + stride + column, grad * value);
  });
}

}  // namespace

template <>
void run(const Activate& a, Team& team) {
  const auto one_row = with_activation(a.activation, [](auto kind) { return &activate_row<decltype(kind)::value>; });
  if (!a.dbias) return for_each_row(team, a.rows, a.width, [&](int64_t row) { one_row(a, row, nullptr, 0); });
  const std::array totals{a.dbias, a.gated ? from(a.dbias, 0, a.width) : Matrix{}};
  sum_over_rows(team, a.rows, a.width, totals, [&](int64_t row, float* sums, int64_t stride) { one_row(a, row, sums, stride); });
}

}  // namespace fasttx::FASTTX_ISA
