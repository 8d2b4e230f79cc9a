// What Python passes to each CPU kernel. Pointers are raw, so the extension does not depend on torch's ABI.
//
// To build this module alone, and again only what changed:  python setup.py build_ext --inplace --only cpu
//
// To add a kernel:
//  1. Declare its arguments here, with a kName and FASTTX_FIELDS, and add the struct to `Step`.
//  2. Define `template <> void run(const Arguments&, Team&)` in namespace fasttx::FASTTX_ISA, in a .cpp file of this
//     folder, over vector.h. setup.py compiles that file once for each instruction set. Every thread of the team calls
//     `run`, which does all its work inside `team.for_each` (team.h) and reports bad data by throwing.
//  3. Write a launcher in fasttx_kernels/cpu that hands the fields, as nested tuples in the order of FASTTX_FIELDS, to
//     `launch`. If every pointer comes from `address` or `matrix` and every Count from `count`, the kernel can be recorded.
#pragma once

#include <array>
#include <variant>

#include "attention_api.h"
#include "operands.h"

namespace fasttx {

// Gathers or scatters rows, and converts their dtype.
struct CopyRows {
  static constexpr const char* kName = "copy_rows";
  Rows source, target;
  Count rows;
  int64_t width;
  FASTTX_FIELDS(source, target, rows, width)
};

struct Weights {
  Matrix weight;  // [features, depth], with any strides
  Matrix bias;    // [features], or absent
  int64_t features;
  FASTTX_FIELDS(weight, bias, features)
};

// out = activation(x @ weight.T + bias) + residual, for up to three weights side by side. If `gated`, there are two of
// one size, and out = activation(first product) * second product + residual.
struct Linear {
  static constexpr const char* kName = "linear";
  Matrix x;  // [rows, depth], with any strides
  std::array<Weights, 3> parts;
  Matrix residual;  // like out, and may be out itself; or absent
  Matrix out;       // [rows, all features], or [rows, one part's features] if gated
  Count rows;
  int64_t depth;
  Activation activation;
  bool gated;
  FASTTX_FIELDS(x, parts, residual, out, rows, depth, activation, gated)
};

// Two products in a row. `up.out` is `down.x`: contiguous scratch, with room for rows up to a multiple of kRowMultiple.
// With enough rows it is kept feature-major, as the first product forms it and the second reads it.
struct FeedForward {
  static constexpr const char* kName = "feed_forward";
  Linear up, down;
  FASTTX_FIELDS(up, down)
};
constexpr int64_t kRowMultiple = 16;

// y = dropout(activation(x + bias)), or if `gated` dropout(activation(first half) * second half), and its backward.
struct Activate {
  static constexpr const char* kName = "activate";
  Matrix x;     // [rows, width], or [rows, 2 * width] if gated
  Matrix bias;  // this and all that follow may be absent
  Dropout drop;
  Matrix y, dy;
  Matrix dx, dbias;
  Count rows;
  int64_t width;
  Activation activation;
  bool gated;
  FASTTX_FIELDS(x, bias, drop, y, dy, dx, dbias, rows, width, activation, gated)
};

// y = drop_output(norm(drop_term(first term + shift) + the other terms)). A residual add has plain terms, and an
// embedding has indexed ones.
struct AddNorm {
  static constexpr const char* kName = "add_norm";
  std::array<Rows, 3> terms;
  std::array<Matrix, 3> scales;  // for each term one number, which is rounded to its dtype and multiplies it; or absent
  Matrix shift;                  // [width], or absent, as are weight and bias
  NormKind kind;
  Matrix weight, bias;
  float eps, offset;  // the offset is added to the weight
  Dropout drop_term, drop_output;
  Matrix y;      // [rows, width]
  Matrix cast;   // y again in another dtype, or absent
  Matrix total;  // the sum, or absent
  Count rows;
  int64_t width;
  FASTTX_FIELDS(terms, scales, shift, kind, weight, bias, eps, offset, drop_term, drop_output, y, cast, total, rows, width)
};

struct AddNormBackward {
  static constexpr const char* kName = "add_norm_backward";
  Matrix total;  // the forward's sum; absent if there is no norm
  NormKind kind;
  Matrix weight;
  float eps, offset;
  Dropout drop_term, drop_output;
  Matrix dy, dcast, dtotal;       // the gradients that arrive; all but dy may be absent, as may all that follow
  Matrix dfirst, dothers;         // the first term's, and that of each other term
  Matrix dshift, dweight, dbias;  // [width]
  Count rows;
  int64_t width;
  FASTTX_FIELDS(total, kind, weight, eps, offset, drop_term, drop_output, dy, dcast, dtotal, dfirst, dothers, dshift, dweight,
                dbias, rows, width)
};

struct Labels {
  Integers target;  // [rows]; one that is neither a class nor ignored throws
  Matrix weight;    // [classes], or absent
  float smoothing;
  int64_t ignore_index;
  float softcap;  // 0 for none
  FASTTX_FIELDS(target, weight, smoothing, ignore_index, softcap)
};

struct CrossEntropy {
  static constexpr const char* kName = "cross_entropy";
  Matrix logits;  // [rows, classes]
  Labels labels;
  Matrix loss, stats;  // fp32 [rows, 1] and [rows, 4]
  Matrix copy;         // takes the logits of the rows that are not ignored; or absent
  Count rows;
  int64_t classes;
  FASTTX_FIELDS(logits, labels, loss, stats, copy, rows, classes)
};

struct CrossEntropyBackward {
  static constexpr const char* kName = "cross_entropy_backward";
  Matrix logits;
  Labels labels;
  Matrix dloss, stats;
  Matrix dlogits;  // may be logits itself
  Count rows;
  int64_t classes;
  FASTTX_FIELDS(logits, labels, dloss, stats, dlogits, rows, classes)
};

// Adjacent heads that turn, each after its RMS norm if there is a weight.
struct HeadGroup {
  int64_t heads;
  Matrix weight;  // [dim], or absent
  float eps, offset;
  FASTTX_FIELDS(heads, weight, eps, offset)
};

// Turns the first 2 * pairs features of the groups' heads, which come first, and copies the rest.
struct Rotation {
  Integers positions;  // [rows]
  Matrix inv_freq;     // [pairs]
  std::array<HeadGroup, 2> groups;
  int64_t heads, dim, pairs;
  float scale;
  bool interleaved;  // a feature pairs with its neighbour, and not with the one `pairs` further on
  bool by_head;      // the input is [heads / 3, 3, dim], and the output [3, heads / 3, dim]
  FASTTX_FIELDS(positions, inv_freq, groups, heads, dim, pairs, scale, interleaved, by_head)
};

struct Rotary {
  static constexpr const char* kName = "rotary";
  Rotation rotation;
  Matrix x, out;  // [rows, heads * dim]
  Count rows;
  FASTTX_FIELDS(rotation, x, out, rows)
};

struct RotaryBackward {
  static constexpr const char* kName = "rotary_backward";
  Rotation rotation;
  Matrix x;  // only a norm reads it
  Matrix dout, dx;
  std::array<Matrix, 2> dweights;  // either may be absent
  Count rows;
  FASTTX_FIELDS(rotation, x, dout, dx, dweights, rows)
};

// [rows, heads, depth], with any strides.
struct Heads {
  Matrix first;
  int64_t head_stride;
  FASTTX_FIELDS(first, head_stride)
};

// out[:, head] = scale * x[:, head] @ table[:, head].T
struct ProjectHeads {
  static constexpr const char* kName = "project_heads";
  Heads x, table;  // of `rows` and of `features` rows
  Matrix out;      // [rows, heads * features]
  Count rows;
  int64_t heads, features, depth;
  float scale;
  FASTTX_FIELDS(x, table, out, rows, heads, features, depth, scale)
};

// A head onto the vocabulary, and a coarse copy of it: weight[i] is within scales[i] / 2 of scales[i] * codes[i].
struct Screen {
  Weights head;   // fp32, and its depth is adjacent
  int8_t* codes;  // [classes, pitch]
  float* scales;  // [classes]; NaN where a weight is not finite
  int64_t depth, pitch;  // the latter is a multiple of kCodeMultiple
  FASTTX_FIELDS(head, codes, scales, depth, pitch)
};
constexpr int64_t kCodeMultiple = 16;

struct FillScreen {
  static constexpr const char* kName = "fill_screen";
  Screen screen;
  FASTTX_FIELDS(screen)
};

// The logits, but -inf for some that are proved to be below their row's `keep` highest. The classes that are `exempt`
// always get their logit, and do not count among the highest.
struct TopLogits {
  static constexpr const char* kName = "top_logits";
  Matrix x;  // [rows, depth]
  Screen screen;
  const uint8_t* exempt;  // [rows, classes], or null
  Matrix out;             // fp32 [rows, classes]
  Count rows;
  int64_t keep;
  FASTTX_FIELDS(x, screen, exempt, out, rows, keep)
};

using Step = std::variant<CopyRows, Linear, FeedForward, Activate, AddNorm, AddNormBackward, CrossEntropy,
                          CrossEntropyBackward, Rotary, RotaryBackward, ProjectHeads, AttentionForward, AttentionBackward,
                          AttentionDecode, FillScreen, TopLogits>;

class Team;

namespace avx2 {
template <class Arguments>
void run(const Arguments& arguments, Team& team);
}
namespace avx512 {
template <class Arguments>
void run(const Arguments& arguments, Team& team);
}

}  // namespace fasttx
