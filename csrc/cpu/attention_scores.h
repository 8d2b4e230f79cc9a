// Who sees whom, and with what score.
//
// A tile of scores has a key for a row and kTile queries for columns. With the queries in the lanes, the softmax needs
// no sum across a vector, and only q is transposed, once.
#pragma once

#include <cmath>

#include "attention_tiles.h"

namespace fasttx::FASTTX_ISA {

constexpr int kTileSize = kTile * kTile;
constexpr float kHidden = -INFINITY;

struct Tile {
  const Sequence& seq;
  int64_t head;
  Span queries;
  Keys keys;
};

// Calls work(key, column, at) for each vector of a tile. The first two count from the tile's corner, and `at` is the
// vector's offset.
template <class Work>
FASTTX_INLINE void for_each_score(const Tile& tile, Work&& work) {
  const int64_t keys = tile.keys.size(), queries = tile.queries.size();
  for (int column = 0; column < queries; column += kLanes) {
    for (int64_t key = 0; key < keys; key++) work(key, column, key * kTile + column);
  }
}

// Fills `scores`, with kHidden where a query does not see a key, or returns false if the mask and the bias blank the
// tile. `q` is transposed, and `spare` is one more tile. With a softcap, `cap_slopes` gets its derivative, unless null.
bool compute_scores(const Problem& p, const Tile& tile, Panel k, const float* q, float* scores, float* spare,
                    float* cap_slopes, Lookahead* ahead = nullptr);

// Zeroes what dropout drops, and scales the rest. It is linear, so it is also its own backward.
void apply_dropout(const Problem& p, const Tile& tile, float* x);

// The bias, or zero, with kHidden where the mask hides a key. Here a row is a query. Returns whether any key is seen.
bool read_terms(const Problem& p, const Tile& tile, float* terms);

FASTTX_INLINE Vec add_term(Vec score, Vec term) { return term == kHidden ? term : score + term; }

FASTTX_INLINE float alibi_slope(const Problem& p, const Sequence& seq, int64_t head) {
  return load(rows_of(p.slopes, seq.index, 0, head), 0, 0, 1)[0];
}

// from, from + 1, ... in the lanes.
FASTTX_INLINE Vec counting(int64_t from) { return __builtin_convertvector(lane_numbers(), Vec) + static_cast<float>(from); }

// What to subtract from scores whose highest is `top`. A query that has seen no key must not get inf - inf.
FASTTX_INLINE Vec base_of(Vec top) { return top == kHidden ? Vec{} : top; }

// exp2((score - base) * to_log2), for a score that is at most `base`. Subtracting before scaling keeps the highest
// weight at exactly 1, however large the scores are.
FASTTX_INLINE Vec weight(Vec score, Vec base, float to_log2) { return exp2_of_product(score - base, to_log2); }

inline float log_sum_exp(const Problem& p, float top, float total) { return std::fma(top, p.unit, std::log(total)); }

}  // namespace fasttx::FASTTX_ISA
