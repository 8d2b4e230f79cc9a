// The sum of residuals or embeddings, its layer or RMS norm, and their backward.
#include <cmath>

#include "dropout.h"
#include "rows.h"

namespace fasttx::FASTTX_ISA {
namespace {

struct Statistics {
  float mean = 0, correction = 0, scale = 1;
  FASTTX_INLINE Vec normalize(Vec x) const { return ((x - mean) - correction) * scale; }
};

// The rounded mean misses the true one by `correction`. Taking that off too makes a constant row exactly 0.
Statistics measure(const float* x, int64_t width, NormKind kind, float eps, float sum) {
  if (kind == NormKind::kNone) return {};
  const float mean = kind == NormKind::kLayer ? sum / width : 0;
  constexpr int kChains = 4;  // with one, each addition would wait for the last
  Vec sums[2][kChains] = {};
  const auto add = [&](int chain, Vec deviation) __attribute__((always_inline)) {
    sums[0][chain] += deviation;
    sums[1][chain] = fma(deviation, deviation, sums[1][chain]);
  };
  int64_t first = 0;
  for (; first + kChains * kLanes <= width; first += kChains * kLanes) {
    FASTTX_UNROLL for (int chain = 0; chain < kChains; chain++) add(chain, load(x + first + chain * kLanes) - mean);
  }
  for_each_vector(width - first, [&](int64_t i, int n) { add(0, lane_numbers() < n ? load(x + first + i) - mean : Vec{}); });
  const auto total = [](const Vec (&s)[kChains]) { return (s[0] + s[1]) + (s[2] + s[3]); };
  const Vec deviations = total(sums[0]), squares = total(sums[1]);
  const float correction = kind == NormKind::kLayer ? reduce_sum(deviations) / width : 0;
  const float variance = std::max(reduce_sum(squares) / width - correction * correction, 0.0f);
  if (kind == NormKind::kLayer && std::isinf(variance)) return {mean, correction, NAN};  // a scale of 0 would hide the overflow
  return {mean, correction, 1 / std::sqrt(variance + eps)};
}

// A term's factor, as torch would hold it in the term's dtype.
float rounded_scale(const Matrix& scale, Dtype dtype) {
  if (!scale) return 1;
  float room;
  const Matrix rounded{&room, dtype, 0, 1};
  store(rounded, 0, 0, load(scale, 0, 0, 1), 1);
  return load(rounded, 0, 0, 1)[0];
}

bool all_in(Dtype dtype, std::initializer_list<Matrix> operands) {
  return std::all_of(operands.begin(), operands.end(), [=](const Matrix& m) { return !m || m.dtype == dtype; });
}

// The usual call: a norm of one or two terms, with every operand in one dtype, and nothing else.
bool is_plain(const AddNorm& a) {
  if (a.drop_term.seed || a.drop_output.seed || a.scales[0] || a.scales[1]) return false;
  if (a.shift || a.cast || a.terms[2].matrix) return false;
  return all_in(a.y.dtype, {a.terms[0].matrix, a.terms[1].matrix, a.weight, a.bias, a.total});
}

bool is_plain(const AddNormBackward& a) {
  if (a.kind == NormKind::kNone || a.drop_term.seed || a.drop_output.seed || a.dcast || a.dshift) return false;
  return all_in(a.dy.dtype, {a.total, a.weight, a.dtotal, a.dfirst, a.dothers});
}

// With kPlain, a row's loops hold no branch on the dtype, which is kDtype, or on what a plain call lacks.
template <bool kPlain, Dtype kDtype>
FASTTX_INLINE Matrix known(const Matrix& m) {
  return kPlain ? Matrix{m.data, kDtype, m.row_stride, 1} : m;
}

template <bool kPlain, Dtype kDtype = Dtype::kFloat32>
void add_norm_row(const AddNorm& arguments, const std::array<float, 3> scales, int64_t row, float* x) {
  constexpr auto local = known<kPlain, kDtype>;
  const int64_t width = arguments.width;
  Matrix terms[3];
  int64_t rows[3];
  FASTTX_UNROLL for (int t = 0; t < 3; t++) {
    terms[t] = local(arguments.terms[t].matrix);
    rows[t] = terms[t] || arguments.terms[t].index ? locate(arguments.terms[t], row) : 0;
  }
  const Matrix shift = local(arguments.shift), total = local(arguments.total);
  const RowDropout drop_term(kPlain ? Dropout{} : arguments.drop_term, row);
  const RowDropout drop_output(kPlain ? Dropout{} : arguments.drop_output, row);
  const auto term = [&](int t, int64_t column, int n) __attribute__((always_inline)) {
    return load(terms[t], rows[t], column, n) * (kPlain ? 1 : scales[t]);
  };
  Vec sum{};
  for_each_vector(width, [&](int64_t column, int n) __attribute__((always_inline)) {
    Vec value = term(0, column, n);
    if (!kPlain && shift) value += load(shift, 0, column, n);
    value = drop_term(value, column);
    if (terms[1]) value += term(1, column, n);
    if (!kPlain && terms[2]) value += term(2, column, n);
    if (total) store(total, row, column, value, n);
    store(x + column, value);
    sum += value;
  });
  const Statistics s = measure(x, width, arguments.kind, arguments.eps, reduce_sum(sum));
  const Matrix weight = local(arguments.weight), bias = local(arguments.bias);
  const Matrix y = local(arguments.y), cast = local(arguments.cast);
  const float offset = arguments.offset;
  for_each_vector(width, [&](int64_t column, int n) __attribute__((always_inline)) {
    Vec value = s.normalize(load(x + column));
    if (weight) value *= load(weight, 0, column, n) + offset;
    if (bias) value += load(bias, 0, column, n);
    value = drop_output(value, column);
    store(y, row, column, value, n);
    if (!kPlain && cast) store(cast, row, column, value, n);
  });
}

// The row is in the cache, so measuring it again costs less than a saved statistic would. `sums` gathers the gradients
// of shift, weight and bias, and `scratch` has room for two rows.
template <bool kPlain, Dtype kDtype = Dtype::kFloat32>
void backward_row(const AddNormBackward a, int64_t row, float* sums, int64_t stride, float* scratch) {
  float *const normed = scratch, *const weighted = scratch + stride;
  constexpr auto local = known<kPlain, kDtype>;
  const RowDropout drop_term(kPlain ? Dropout{} : a.drop_term, row), drop_output(kPlain ? Dropout{} : a.drop_output, row);
  const bool has_norm = kPlain || a.kind != NormKind::kNone;
  Vec sum{}, along{}, level{};
  for_each_vector(a.width, [&](int64_t column, int n) __attribute__((always_inline)) {
    const Vec x = has_norm ? load(local(a.total), row, column, n) : Vec{};
    store(normed + column, x);
    sum += x;
  });
  const Statistics s = measure(normed, a.width, a.kind, a.eps, reduce_sum(sum));
  for_each_vector(a.width, [&](int64_t column, int n) __attribute__((always_inline)) {
    const Vec x = lane_numbers() < n ? s.normalize(load(normed + column)) : Vec{};
    Vec dy = load(local(a.dy), row, column, n);
    if (!kPlain && a.dcast) dy += load(a.dcast, row, column, n);
    dy = drop_output(dy, column);
    add_to(sums + stride + column, dy * x);
    add_to(sums + 2 * stride + column, dy);
    if (a.weight) dy *= load(local(a.weight), 0, column, n) + a.offset;
    store(normed + column, x);
    store(weighted + column, dy);
    along = fma(dy, x, along);
    level += dy;
  });
  const float mean_along = has_norm ? reduce_sum(along) / a.width : 0;
  const float mean_level = a.kind == NormKind::kLayer ? reduce_sum(level) / a.width : 0;
  for_each_vector(a.width, [&](int64_t column, int n) __attribute__((always_inline)) {
    Vec dx = (load(weighted + column) - load(normed + column) * mean_along - mean_level) * s.scale;
    if (a.dtotal) dx += load(local(a.dtotal), row, column, n);
    if (a.dothers) store(local(a.dothers), row, column, dx, n);
    dx = drop_term(dx, column);
    if (a.dfirst) store(local(a.dfirst), row, column, dx, n);
    if (!kPlain) add_to(sums + column, dx);
  });
}

}  // namespace

template <>
void run(const AddNorm& a, Team& team) {
  static constexpr std::array kPlainRows{add_norm_row<true, Dtype::kFloat32>, add_norm_row<true, Dtype::kFloat16>,
                                         add_norm_row<true, Dtype::kBfloat16>};
  const auto one_row = is_plain(a) ? kPlainRows[static_cast<int>(a.y.dtype)] : add_norm_row<false>;
  std::array<float, 3> scales;
  for (int t = 0; t < 3; t++) scales[t] = rounded_scale(a.scales[t], a.terms[t].matrix.dtype);
  float* const x = team.scratch(round_up(a.width, kLanes));
  for_each_row(team, a.rows, a.width, [&](int64_t row) { one_row(a, scales, row, x); });
}

template <>
void run(const AddNormBackward& a, Team& team) {
  static constexpr std::array kPlainRows{backward_row<true, Dtype::kFloat32>, backward_row<true, Dtype::kFloat16>,
                                         backward_row<true, Dtype::kBfloat16>};
  const auto one_row = is_plain(a) ? kPlainRows[static_cast<int>(a.dy.dtype)] : backward_row<false>;
  float* const scratch = team.scratch(2 * round_up(a.width, kLanes));
  sum_over_rows(team, a.rows, a.width, std::array{a.dshift, a.dweight, a.dbias},
                [&](int64_t row, float* sums, int64_t stride) { one_row(a, row, sums, stride, scratch); });
}

}  // namespace fasttx::FASTTX_ISA
