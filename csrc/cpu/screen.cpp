// The highest logits, from a quarter of the bytes. A product with the 8-bit copy puts each logit between two bounds.
// Only a class whose upper bound reaches the lower bounds of the best can be among them, and gets its true product.
#include <cfloat>
#include <functional>
#include <queue>

#include "linear_dots.h"

namespace fasttx::FASTTX_ISA {
namespace {

constexpr int64_t kClasses = 256;  // of a work item
static_assert(kCodeMultiple % kLanes == 0 && kClasses % kDotBlock == 0 && kDotBlock % kLanes == 0);

// Calls work(first, end) for each run of classes.
template <class Work>
void for_each_run(Team& team, int64_t classes, Work&& work) {
  team.for_each(ceil_div(classes, kClasses), [&](int64_t i) { work(i * kClasses, std::min((i + 1) * kClasses, classes)); });
}

// Writes a row's codes, and gives its scale: NaN unless all weights are finite, and never too small to invert.
float quantize(const float* weights, int64_t depth, int64_t ahead, int8_t* codes) {
  Vec largest{}, poison{};
  for_each_vector(depth, [&](int64_t k, int n) {
    prefetch(weights + k, ahead);
    const Vec w = load(weights + k, n);
    largest = max(magnitude(w), largest);
    poison += w - w;
  });
  const float scale = std::max(reduce_max(largest) / 127, 1e-30f), inverse = 1 / scale;
  for_each_vector(depth, [&](int64_t k, int n) { to_int8(codes + k, load(weights + k, n) * inverse); });
  return scale + reduce_sum(poison);
}

// How far a row's logit may lie from its coarse product, in units of the class's scale. A weight is off by half a unit,
// and the two products' roundings by less than 127 units times their number of terms times 2^-24 each.
float radius(const float* x, int64_t depth) {
  double sum = 0;
  for (int64_t k = 0; k < depth; k++) sum += std::fabs(x[k]);
  return sum * (0.501 + depth * 0x1p-16);
}

// Forgets the bounds of the classes whose flag is set.
void unbound(const uint8_t* flags, int64_t classes, float* lower, float* upper) {
  for (const uint8_t* at = flags; (at = static_cast<const uint8_t*>(std::memchr(at, 1, flags + classes - at))); at++) {
    lower[at - flags] = upper[at - flags] = NAN;
  }
}

// The least of the `keep` highest bounds, or -inf if there are fewer. A NaN says nothing.
float threshold(const float* lower, int64_t classes, int64_t keep) {
  std::priority_queue<float, std::vector<float>, std::greater<>> highest;
  float least = -INFINITY;
  for (int64_t first = 0; first < classes; first += kLanes) {
    for (uint32_t higher = not_below(load(lower + first), splat(least)); higher; higher &= higher - 1) {
      const int64_t i = first + __builtin_ctz(higher);
      if (i >= classes || !(lower[i] > least)) continue;
      highest.push(lower[i]);
      if (static_cast<int64_t>(highest.size()) > keep) highest.pop();
      if (static_cast<int64_t>(highest.size()) == keep) least = highest.top();
    }
  }
  return least;
}

}  // namespace

template <>
void run(const FillScreen& a, Team& team) {
  const Screen& s = a.screen;
  const Matrix& w = s.head.weight;
  const int64_t ahead = 2 * w.row_stride * sizeof(float);
  for_each_run(team, s.head.features, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; i++) s.scales[i] = quantize(at<float>(w, i), s.depth, ahead, s.codes + i * s.pitch);
  });
}

template <>
void run(const TopLogits& a, Team& team) {
  const Screen& s = a.screen;
  const int64_t classes = s.head.features, stride = round_up(classes, kLanes);
  float *const lower = team.shared(2 * a.rows * stride + a.rows), *const upper = lower + a.rows * stride;
  float* const thresholds = upper + a.rows * stride;
  DotRows x(a.rows, s.depth);
  x.read(a.x, team.scratch(x.size() + x.sums_size() + a.rows));
  float *const sums = x.data + x.size(), *const radii = sums + x.sums_size();
  for (int64_t row = 0; row < a.rows; row++) radii[row] = radius(x.data + row * x.stride, s.depth);

  // The margin also keeps the ties that a temperature's rounding makes. Where either product may overflow, it is NaN.
  for_each_run(team, classes, [&](int64_t first, int64_t end) {
    for (; first < end; first += kDotBlock) {
      const int64_t size = std::min(kDotBlock, end - first);
      dot_block(x, s.codes + first * s.pitch, s.pitch, size, sums);
      for_each_vector(size, [&](int64_t j, int n) {
        const Vec scale = load(s.scales + first + j, n), bias = bias_of(s.head, first + j, n);
        for (int64_t row = 0; row < a.rows; row++) {
          const Vec logit = fma(load(sums + row * kDotBlock + j, n), scale, bias), off = scale * radii[row];
          const Vec most = (magnitude(logit) + off) + off * 256.0f;  // of any partial sum
          const Vec margin = off + (magnitude(logit) + off) * 0x1p-20f + FLT_MIN + (most - most);
          store(lower + row * stride + first + j, logit - margin);
          store(upper + row * stride + first + j, logit + margin);
        }
      });
    }
  });
  team.for_each(a.rows, [&](int64_t row) {
    if (a.exempt) unbound(a.exempt + row * classes, classes, lower + row * stride, upper + row * stride);
    thresholds[row] = threshold(lower + row * stride, classes, a.keep);
  });

  for_each_run(team, classes, [&](int64_t first, int64_t end) {
    for_each_vector(end - first, [&](int64_t j, int n) {
      uint32_t wanted = 0;  // by any row
      for (int64_t row = 0, i = first + j; row < a.rows; row++) {
        wanted |= not_below(load(upper + row * stride + i), splat(thresholds[row]));
        store(a.out, row, i, splat(-INFINITY), n);
      }
      for (wanted &= (1u << n) - 1; wanted; wanted &= wanted - 1) {
        const int64_t i = first + j + __builtin_ctz(wanted);
        const Matrix& w = s.head.weight;
        dot_block(x, at<float>(w, i), w.row_stride, 1, sums, false);
        for (int64_t row = 0; row < a.rows; row++) store(a.out, row, i, sums[row * kDotBlock] + bias_of(s.head, i, 1), 1);
      }
    });
  });
}

}  // namespace fasttx::FASTTX_ISA
