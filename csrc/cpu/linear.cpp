// The choice of a product's route, and the work before and after it.
#include "linear.h"

#include "activation.h"

namespace fasttx::FASTTX_ISA {
namespace {

// Past these rows, panels measured faster. They read fp32 in place, and convert any 16 bits that they cannot multiply.
struct FewRows {
  int64_t dots, sweeps;
};
constexpr FewRows kFloat32Rows{1, 24}, kBf16Rows{0, 15}, kConvertedRows{kLanes == 16 ? 16 : 12, 24};
constexpr int64_t kMaxSweepProducts = int64_t{1} << 30;  // which bounds the partial sums at about 16 MB
constexpr int64_t kMinFeatureMajorRows = 37;  // below this, four rows to a vector may waste fewer lanes
static_assert(kConvertedRows.dots <= kMaxFinishRows);

// Calls use(i, activation(input(i))) for each i < count <= kMaxFinishRows.
template <Activation kActivation, class Input, class Use>
FASTTX_INLINE void activate_each(int64_t count, Input input, Use use) {
  constexpr bool kInHalves = kActivation != Activation::kIdentity && kActivation != Activation::kRelu;
  Vec begun[kMaxFinishRows];
  for (int64_t i = 0; kInHalves && i < count; i++) begun[i] = begin_activation<kActivation>(input(i));
  for (int64_t i = 0; i < count; i++) {
    use(i, kInHalves ? end_activation<kActivation>(input(i), begun[i]) : activate<kActivation>(input(i)));
  }
}

// With kPlain the output is fp32, and there is no gate and no residual.
template <Activation kActivation, bool kPlain>
void finish_with(const Linear& a, const Block& block, const Sums& sums, int64_t row, int64_t rows) {
  const Matrix out{a.out.data, kPlain ? Dtype::kFloat32 : a.out.dtype, a.out.row_stride, 1}, residual = a.residual;
  const float *const first = sums.first, *const second = sums.second;
  const int64_t stride = sums.stride, feature = block.feature, column = block.column;
  const bool gated = !kPlain && a.gated;
  for_each_vector(block.size, [&](int64_t j, int n) __attribute__((always_inline)) {
    const Vec bias = bias_of(a.parts[block.part], feature + j, n);
    const Vec second_bias = gated ? bias_of(a.parts[1], feature + j, n) : Vec{};
    const auto input = [&](int64_t i) { return load(first + i * stride + j) + bias; };
    activate_each<kActivation>(rows, input, [&](int64_t i, Vec y) __attribute__((always_inline)) {
      if (gated) y *= load(second + i * stride + j) + second_bias;
      if (!kPlain && residual) y += load(residual, row + i, column + j, n);
      store(out, row + i, column + j, y, n);
    });
  });
}

}  // namespace

void finish(const Linear& a, const Block& block, const Sums& sums, int64_t row, int64_t rows) {
  const bool plain = a.out.dtype == Dtype::kFloat32 && !a.gated && !a.residual;
  with_activation(a.activation, [&](auto kind) {
    (plain ? finish_with<kind(), true> : finish_with<kind(), false>)(a, block, sums, row, rows);
  });
}

void finish_feature_major(const Linear& a, const Block& block, const Sums& sums, float* out, int64_t stride) {
  const float *const first = sums.first, *const second = sums.second;
  const bool gated = a.gated;
  float bias[kLanes], second_bias[kLanes];
  store(bias, bias_of(a.parts[block.part], block.feature, block.size));
  store(second_bias, gated ? bias_of(a.parts[1], block.feature, block.size) : Vec{});
  with_activation(a.activation, [&](auto kind) {
    const auto input = [&](int64_t i) { return load(first + i * kLanes) + bias[i]; };
    activate_each<kind()>(block.size, input, [&](int64_t i, Vec y) {
      store(out + i * stride, gated ? y * (load(second + i * kLanes) + second_bias[i]) : y);
    });
  });
}

void stage(const Matrix& source, int64_t rows, int64_t columns, float* out, int64_t out_stride) {
  with_dtype(source.dtype, [&](auto tag) {
    using T = decltype(tag);
    const auto adjacent = [m = source](int64_t row, int64_t column, int n) { return load(at<T>(m, row, column), n); };
    if (source.column_stride == 1) return stage_directly(rows, columns, out, out_stride, adjacent);
    if (source.row_stride == 1) return stage_transposing(rows, columns, out, out_stride, adjacent);
    stage_directly(rows, columns, out, out_stride, [&](int64_t row, int64_t column, int n) {
      Vec x{};
      for (int i = 0; i < n; i++) x[i] = to_float(*at<T>(source, row, column + i));
      return x;
    });
  });
}

template <>
void run(const Linear& a, Team& team) {
  const bool by_depth = all_weights(a, [](const Matrix& w) { return w.column_stride == 1; });
  const bool by_features = all_weights(a, [](const Matrix& w) { return w.row_stride == 1; });
  if (a.rows == 0) return;
  const bool is_fp32 = a.parts[0].weight.dtype == Dtype::kFloat32;
  const FewRows few = is_fp32 ? kFloat32Rows : has_bf16_products(a) ? kBf16Rows : kConvertedRows;
  if (a.rows <= few.dots && by_depth) return linear_by_dots(a, team);
  const int64_t products = a.rows * a.depth * (a.parts[0].features + a.parts[1].features + a.parts[2].features);
  if (a.rows <= few.sweeps && products <= kMaxSweepProducts && by_features) return linear_by_sweeps(a, team);
  linear_by_panels(a, team);
}

template <>
void run(const FeedForward& a, Team& team) {
  static_assert(kRowMultiple % kLanes == 0);
  if (a.up.out.dtype == Dtype::kFloat32 && a.up.rows >= kMinFeatureMajorRows) return feed_forward_by_panels(a, team);
  run(a.up, team);
  run(a.down, team);
}

}  // namespace fasttx::FASTTX_ISA
