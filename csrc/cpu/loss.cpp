// Cross entropy over rows of logits. fasttx_kernels/loss.py has the formula.
#include <cmath>

#include "rows.h"

namespace fasttx::FASTTX_ISA {
namespace {

struct Statistics {
  float top;     // the highest logit
  float total;   // the sum of exp(logit - top)
  float rest;    // the same without the label, whose gradient, softmax - 1, is minus the others' share
  float spread;  // the part of the target that smoothing hands out
};

// The row's label, or -1 if it is ignored.
int64_t label_of(const Labels& labels, int64_t row, int64_t classes) {
  const int64_t label = read_index(labels.target.data, labels.target.bytes, row);
  if (label == labels.ignore_index) return -1;
  if (label < 0 || label >= classes) throw std::out_of_range("Target " + std::to_string(label) + " is out of bounds.");
  return label;
}

FASTTX_INLINE Vec class_weights(const Labels& labels, int64_t column, int n) {
  return labels.weight ? load(labels.weight, 0, column, n) : splat(1.0f);
}

float share_of_label(const Labels& labels, int64_t label) { return class_weights(labels, label, 1)[0] * (1 - labels.smoothing); }

// A logit after the cap, if there is one, and the cap's slope there.
struct Capped {
  Vec value, slope;
};

FASTTX_INLINE Capped cap(Vec x, float softcap) {
  if (softcap == 0) return {x, splat(1.0f)};
  const Vec t = tanh(x * (1 / softcap));
  return {t * softcap, fma(-t, t, splat(1.0f))};
}

// The sum of term(column, n) along a row. It restarts often, since a vocabulary is too long for one running sum.
template <class Term>
FASTTX_INLINE float sum_along(int64_t width, Term&& term) {
  constexpr int64_t kRun = 512;
  double total = 0;
  for (int64_t first = 0; first < width; first += kRun) {
    Vec sum{};
    for_each_vector(std::min(kRun, width - first), [&](int64_t column, int n) __attribute__((always_inline)) {
      sum += lane_numbers() < n ? term(first + column, n) : Vec{};
    });
    total += reduce_sum(sum);
  }
  return total;
}

float forward_row(const CrossEntropy a, int64_t row, int64_t label, Statistics& s) {
  Vec highest = splat(-INFINITY);
  for_each_vector(a.classes, [&](int64_t column, int n) __attribute__((always_inline)) {
    const Vec x = load(a.logits, row, column, n);
    if (a.copy) store(a.copy, row, column, x, n);
    highest = lane_numbers() < n ? max(x, highest) : highest;
  });
  const float top = cap(splat(reduce_max(highest)), a.labels.softcap).value[0];
  const auto lowered = [&](int64_t column, int n) __attribute__((always_inline)) {
    return cap(load(a.logits, row, column, n), a.labels.softcap).value - top;
  };
  const float picked = lowered(label, 1)[0];
  const float rest = sum_along(a.classes, [&](int64_t column, int n) __attribute__((always_inline)) {
    return lane_numbers() == static_cast<int>(label - column) ? Vec{} : exp(lowered(column, n));
  });
  s = {top, rest + std::exp(picked), rest, 0};
  const float log_total = std::log(s.total), loss = share_of_label(a.labels, label) * (log_total - picked);
  if (a.labels.smoothing == 0) return loss;
  const float each = a.labels.smoothing / a.classes;
  s.spread = each * sum_along(a.classes, [&](int64_t column, int n) { return class_weights(a.labels, column, n); });
  return loss + each * sum_along(a.classes, [&](int64_t column, int n) {
    return class_weights(a.labels, column, n) * (log_total - lowered(column, n));
  });
}

void backward_row(const CrossEntropyBackward a, int64_t row) {
  const int64_t label = label_of(a.labels, row, a.classes);
  if (label < 0) return for_each_vector(a.classes, [&](int64_t column, int n) { store(a.dlogits, row, column, Vec{}, n); });
  const Statistics s = *reinterpret_cast<const Statistics*>(at<float>(a.stats, row));
  const float share = share_of_label(a.labels, label), dloss = *at<float>(a.dloss, row);
  const float per_total = 1 / s.total, each = a.labels.smoothing / a.classes;
  for_each_vector(a.classes, [&](int64_t column, int n) __attribute__((always_inline)) {
    const Capped x = cap(load(a.logits, row, column, n), a.labels.softcap);
    const Vec p = exp(x.value - s.top) * per_total;
    Vec grad = share * (lane_numbers() == static_cast<int>(label - column) ? splat(-s.rest * per_total) : p);
    if (each != 0) grad += s.spread * p - each * class_weights(a.labels, column, n);
    store(a.dlogits, row, column, grad * x.slope * dloss, n);
  });
}

}  // namespace

template <>
void run(const CrossEntropy& a, Team& team) {
  for_each_row(team, a.rows, a.classes, [&](int64_t row) {
    const int64_t label = label_of(a.labels, row, a.classes);
    Statistics& s = *reinterpret_cast<Statistics*>(at<float>(a.stats, row)) = {};
    *at<float>(a.loss, row) = label < 0 ? 0 : forward_row(a, row, label, s);
  });
}

template <>
void run(const CrossEntropyBackward& a, Team& team) {
  for_each_row(team, a.rows, a.classes, [&](int64_t row) { backward_row(a, row); });
}

}  // namespace fasttx::FASTTX_ISA
