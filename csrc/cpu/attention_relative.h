// The relative-position bias and its gradient. All scores on one diagonal of a tile share a bucket.
#pragma once

#include "attention_scores.h"

namespace fasttx::FASTTX_ISA {

// scores = scores * factor + the bias.
void add_relative_bias(const Problem& p, const Tile& tile, float factor, float* scores);

// The bias of a tile that has one query, with the keys side by side.
void read_relative_bias(const Problem& p, const Tile& tile, float* terms);

// The gradient of query_bias or of key_bias. It is formed for each token and head, by the thread that owns that token's
// dq or dk. If the bias broadcasts, those lie in the team's shared memory until `finish` sums them in a fixed order.
class RelativeGradient {
 public:
  RelativeGradient(const Problem& p, Side side, const View& gradient);
  explicit operator bool() const { return static_cast<bool>(gradient_); }

  // In floats. The owner provides both kinds of memory.
  int64_t scratch_size(int64_t most_rows) const;
  int64_t shared_size() const;
  void use_shared(float* memory);
  float* sums;  // [tile of rows, bucket, kTile]

  // For one head: `start` on some rows, the first of which starts a tile, `add` each tile of scores, and `write`.
  // Two vectors on either side of `ds` must be readable.
  void start(Span rows);
  void add(const Tile& tile, const float* ds);
  void write(const Sequence& seq, int64_t head) const;

  // The whole team calls this, once all rows are written.
  void finish(Team& team) const;

 private:
  const Problem& p;
  const Side side_;
  const Shape full_;
  const View gradient_;
  View by_token_;
  Span rows_;
};

}  // namespace fasttx::FASTTX_ISA
