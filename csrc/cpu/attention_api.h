// What Python passes to the attention kernels; see api.h.
#pragma once

#include <array>

#include "operands.h"

namespace fasttx {

// A tensor of attention, [batch, row, head, column]. The kernels check its shape, which a replay may change.
struct View {
  void* data;
  Dtype dtype;  // of a tensor of floats
  std::array<Count, 4> shape;
  std::array<int64_t, 4> strides;
  FASTTX_FIELDS(data, dtype, shape, strides)
  explicit operator bool() const { return data != nullptr; }
};

// The options are those of fasttx/reference/attention.py. All views but q, k and v may be absent, and may broadcast.
struct AttentionProblem {
  View q, k, v;
  float scale;
  int64_t left, right;
  float softcap;  // 0 for none
  View slopes;
  View key_mask, mask;  // bool
  View bias;
  View key_range;  // int32
  Integers cu_q, cu_k;
  Dropout drop;
  View buckets;  // int32
  View query_bias, key_bias;
  FASTTX_FIELDS(q, k, v, scale, left, right, softcap, slopes, key_mask, mask, bias, key_range, cu_q, cu_k, drop, buckets,
                query_bias, key_bias)
};

struct AttentionForward {
  static constexpr const char* kName = "attention_forward";
  AttentionProblem problem;
  View out;
  View stats, lse;  // either may be absent; a query's two statistics are its highest score and 1 / its sum of weights
  FASTTX_FIELDS(problem, out, stats, lse)
};

struct AttentionBackward {
  static constexpr const char* kName = "attention_backward";
  AttentionProblem problem;
  View out, stats, dout;
  View dlse, dq, dk, dv, dbias, dquery_bias, dkey_bias;  // any may be absent
  FASTTX_FIELDS(problem, out, stats, dout, dlse, dq, dk, dv, dbias, dquery_bias, dkey_bias)
};

// One query a row, which stands at the last of that row's keys.
struct AttentionDecode {
  static constexpr const char* kName = "attention_decode";
  AttentionProblem problem;
  Integers lengths;  // absent if every row is full
  View out, lse;     // lse may be absent
  FASTTX_FIELDS(problem, lengths, out, lse)
};

}  // namespace fasttx
