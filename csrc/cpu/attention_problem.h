// A checked attention problem: its sequences, the keys that a query can reach, and how the threads share its rows.
#pragma once

#include <vector>

#include "rows.h"

namespace fasttx::FASTTX_ISA {

// The queries, and the keys, of a tile. Tiles start at multiples of this in their sequence, whoever computes them.
constexpr int kTile = 64;

struct Span {
  int64_t first, end;
  int64_t size() const { return std::max<int64_t>(end - first, 0); }
  Span operator&(Span other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
};

// Calls work(part) for the part of `span` in each tile.
template <class Work>
FASTTX_INLINE void for_each_tile(Span span, Work&& work) {
  while (span.first < span.end) {
    const int64_t next = (span.first | (kTile - 1)) + 1;
    work(Span{span.first, std::min(next, span.end)});
    span.first = next;
  }
}

// Queries and keys count from the start of their sequence.
struct Sequence {
  int64_t index;
  int64_t q0, n_q, k0, n_k;  // the first row and the length, on each side
  Span keys;                 // the others may hold anything
  int64_t position(int64_t query) const { return query + n_k - n_q; }
};

// A tile's keys, less those at either end that the key mask drops.
struct Keys : Span {
  uint64_t holes;  // bit j: the key mask drops key first + j

  Keys within(Span other) const {
    const Span both = *this & other;
    if (!both.size()) return {};
    return {both, holes >> (both.first - first) & ~uint64_t{0} >> (64 - both.size())};
  }
};

using Shape = std::array<int64_t, 4>;

inline Shape shape_of(const View& x) { return {x.shape[0], x.shape[1], x.shape[2], x.shape[3]}; }

// `x` with a stride of 0 wherever it has size 1. Throws if it has another shape.
View required(View x, const char* name, const Shape& shape);
View optional(const View& x, const char* name, const Shape& shape);

FASTTX_INLINE int64_t offset(const View& x, int64_t batch, int64_t row, int64_t head, int64_t column = 0) {
  return batch * x.strides[0] + row * x.strides[1] + head * x.strides[2] + column * x.strides[3];
}

// One head's rows and columns, from the given ones on.
FASTTX_INLINE Matrix rows_of(const View& x, int64_t batch, int64_t row, int64_t head, int64_t column = 0) {
  const int64_t bytes = offset(x, batch, row, head, column) * (x.dtype == Dtype::kFloat32 ? 4 : 2);
  return {static_cast<char*>(x.data) + bytes, x.dtype, x.strides[1], x.strides[3]};
}

FASTTX_INLINE int64_t element(const Integers& x, int64_t i) { return read_index(x.data, x.bytes, i); }

struct Problem : AttentionProblem {
  explicit Problem(const AttentionProblem& given);

  int64_t batch, n_q, n_k, heads, kv_heads, group, dim, value_dim;
  int64_t pitch, value_pitch;  // the two widths, in whole vectors
  int64_t sequences;           // when packed, the rows before the first and after the last count too, and see no key
  int64_t n_buckets = 0;       // of the relative-position bias; 0 if there is none
  int64_t farthest = 0;        // keys that lie farther from their query share the first or the last entry of `buckets`
  bool buckets_adjoin = true;  // whether they only rise or only fall, and skip none
  bool scales_late;            // whether scores stay plain products, which saves a pass over them
  float unit, to_log2;         // what turns a score into a power of e, and of 2

  Shape by_query(int64_t width) const { return {batch, n_q, heads, width}; }
  Shape by_key(int64_t width) const { return {batch, n_k, heads, width}; }
  Sequence sequence(int64_t i) const;
  Keys existing(const Sequence& seq, Span tile) const;

  // For a key that lies so far `ahead` of its query.
  int32_t bucket(int64_t ahead) const {
    return static_cast<const int32_t*>(buckets.data)[(std::clamp(ahead, -farthest, farthest) + farthest) * buckets.strides[3]];
  }

  // The keys that any of `queries` can see.
  Span reach(const Sequence& seq, Span queries) const {
    return seq.keys & Span{seq.position(queries.first) - left, seq.position(queries.end) + right};
  }

 private:
  void check_relative_bias();
};

enum class Side { kQueries, kKeys };

// The most rows, up to `most`, that a thread can take at a time and still leave enough blocks to balance the team.
inline int64_t block_size(const Team& team, int64_t rows, int64_t most) {
  while (most > kTile && team.size() > 1 && rows < 6 * team.size() * most) most /= 2;
  return most;
}

// Shares out work(sequence, head, rows) for each block of queries and head, or of keys and key head. A head's blocks
// are neighbours, since they read the same memory, and under a causal rule the dearest comes first.
template <class Work>
void for_each_block(Team& team, const Problem& p, Side side, int64_t size, Work&& work) {
  const bool queries = side == Side::kQueries;
  const int64_t heads = queries ? p.heads : p.kv_heads;
  std::vector<int64_t> starts(p.sequences + 1);
  for (int64_t i = 0; i < p.sequences; i++) {
    const Sequence seq = p.sequence(i);
    starts[i + 1] = starts[i] + heads * ceil_div(queries ? seq.n_q : seq.n_k, size);
  }
  team.for_each(starts.back(), [&](int64_t item) {
    const int64_t i = std::upper_bound(starts.begin(), starts.end(), item) - starts.begin() - 1;
    const Sequence seq = p.sequence(i);
    const int64_t rows = queries ? seq.n_q : seq.n_k, blocks = ceil_div(rows, size), turn = (item - starts[i]) % blocks;
    const int64_t first = (queries ? blocks - 1 - turn : turn) * size;
    work(seq, (item - starts[i]) / blocks, Span{first, std::min(first + size, rows)});
  });
}

}  // namespace fasttx::FASTTX_ISA
