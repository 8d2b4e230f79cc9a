// The forward pass: a block of queries walks over its keys with an online softmax.
#include "attention_scores.h"

namespace fasttx::FASTTX_ISA {
namespace {

constexpr int kMostTiles = 8;  // of queries in a block; they share each copy of a tile of keys

// What a tile of queries has gathered so far.
struct Softmax {
  PerRow top, total;
  PerRow shrink;  // the factor that the last tile of keys put on all earlier weights
  bool started;

  void reset() { top = PerRow(kHidden), total = PerRow(0), started = false; }

  // Turns scores into weights. Taking several vectors of queries at a time hides the latency of the exponential.
  template <int kVectors = 4>
  void advance(const Tile& tile, float* scores, float to_log2, int column = 0) {
    for (; column + (kVectors - 1) * kLanes < tile.queries.size(); column += kVectors * kLanes) {
      advance_columns<kVectors>(scores + column, tile.keys.size(), column, to_log2);
    }
    if constexpr (kVectors > 1) advance<kVectors / 2>(tile, scores, to_log2, column);
  }

  template <int kVectors>
  FASTTX_INLINE void advance_columns(float* scores, int64_t keys, int column, float to_log2) {
    float* const end = scores + keys * kTile;
    Vec highest[kVectors], base[kVectors], sum[kVectors] = {};
    FASTTX_UNROLL for (int v = 0; v < kVectors; v++) highest[v] = load(top + column + v * kLanes);
    for (const float* x = scores; x < end; x += kTile) {
      FASTTX_UNROLL for (int v = 0; v < kVectors; v++) highest[v] = max(load(x + v * kLanes), highest[v]);
    }
    FASTTX_UNROLL for (int v = 0; v < kVectors; v++) base[v] = base_of(highest[v]);
    for (float* x = scores; x < end; x += kTile) {
      Vec w[kVectors];
      FASTTX_UNROLL for (int v = 0; v < kVectors; v++) w[v] = weight(load(x + v * kLanes), base[v], to_log2);
      FASTTX_UNROLL for (int v = 0; v < kVectors; v++) store(x + v * kLanes, w[v]), sum[v] += w[v];
    }
    FASTTX_UNROLL for (int v = 0; v < kVectors; v++, column += kLanes) {
      const Vec factor = weight(load(top + column), base[v], to_log2);
      store(top + column, highest[v]);
      store(shrink + column, factor);
      store(total + column, fma(load(total + column), factor, sum[v]));
    }
  }
};

class Forward {
 public:
  Forward(const Problem& p, const AttentionForward& a, Team& team, int64_t block)
      : p(p),
        out_(required(a.out, "out", p.by_query(p.value_dim))),
        stats_(optional(a.stats, "stats", p.by_query(2))),
        lse_(optional(a.lse, "lse", p.by_query(1))) {
    std::tie(q_, sums_, k_, v_, scores_, spare_) = std::tuple_cat(
        carve(team, block * p.pitch, block * p.value_pitch, kTile * p.pitch, kTile * p.value_pitch, kTileSize, kTileSize));
  }

  void attend(const Sequence& seq, int64_t head, Span block) {
    for_each_tile(block, [&](Span queries) {
      const int64_t row = queries.first - block.first;
      softmax_[row / kTile].reset();
      read_transposed(rows_of(p.q, seq.index, seq.q0 + queries.first, head), queries.size(), p.dim, q_ + row * p.pitch);
    });
    const int64_t kv_head = head / p.group;
    const Span reach = p.reach(seq, block);
    for_each_tile(reach, [&](Span span) {
      const Keys keys = p.existing(seq, span);
      if (!keys.size()) return;
      const Panel k = read_keys(p.k, seq, kv_head, keys, block.size() > kTile, k_);
      const Panel v = read_keys(p.v, seq, kv_head, keys, block.size() > kTile / 2, v_);
      ahead_ = look_ahead(seq, head, block, reach, span);
      for_each_tile(block, [&](Span queries) {
        const Keys seen = keys.within(p.reach(seq, queries));
        const int64_t skipped = seen.first - keys.first;
        if (seen.size()) take_in({seq, head, queries, seen}, queries.first - block.first, k.from(skipped), v.from(skipped));
      });
    });
    for_each_tile(block, [&](Span queries) { finish(seq, head, queries, queries.first - block.first); });
  }

 private:
  // What the products of the keys `span` fetch: the next tile of keys, and a share of the block's output and of the next
  // head's queries. A thread mostly goes on to the next head, unless sequences are so long that it does not matter.
  Lookahead look_ahead(const Sequence& seq, int64_t head, Span block, Span reach, Span span) const {
    const bool is_last = span.end == reach.end;
    const int64_t key = is_last ? reach.first : span.end, keys = std::min<int64_t>(kTile, reach.end - key);
    const int64_t kv_head = (head + is_last) % p.heads / p.group;
    const auto query_at = [&](int64_t at) { return block.first + block.size() * (at - reach.first) / reach.size(); };
    const Span queries{query_at(span.first), query_at(span.end)};
    const int64_t register_tiles = std::max<int64_t>(block.size() / 4, 4);  // about as many as those products have
    return {{rows_of(p.q, seq.index, seq.q0 + queries.first, (head + 1) % p.heads), queries.size(), p.dim},
            {rows_of(p.k, seq.index, seq.k0 + key, kv_head), keys, p.dim},
            {rows_of(p.v, seq.index, seq.k0 + key, kv_head), keys, p.value_dim},
            {rows_of(out_, seq.index, seq.q0 + queries.first, head), queries.size(), p.value_dim},
            ceil_div(kTile, register_tiles)};
  }

  // `row` is where the tile's queries start in their block.
  void take_in(const Tile& tile, int64_t row, Panel k, Panel v) {
    if (!compute_scores(p, tile, k, q_ + row * p.pitch, scores_, spare_, nullptr, &ahead_)) return;
    Softmax& softmax = softmax_[row / kTile];
    softmax.advance(tile, scores_, p.to_log2);
    apply_dropout(p, tile, scores_);
    const Accumulator sums{sums_ + row * p.value_pitch, p.value_pitch, softmax.started ? softmax.shrink.values : nullptr};
    multiply(sums, transposed({scores_, kTile}), v, tile.queries.size(), p.value_dim, tile.keys.size(), &ahead_);
    softmax.started = true;
  }

  void finish(const Sequence& seq, int64_t head, Span queries, int64_t row) {
    const Softmax& softmax = softmax_[row / kTile];
    const int64_t n = queries.size();
    const auto target = [&](const View& x, int column) { return rows_of(x, seq.index, seq.q0 + queries.first, head, column); };
    float* const sums = sums_ + row * p.value_pitch;
    if (!softmax.started) std::fill_n(sums, n * p.value_pitch, 0.0f);
    PerRow inverse;
    for (int column = 0; column < n; column += kLanes) {
      const Vec total = load(softmax.total + column);
      store(inverse + column, total == 0.0f ? Vec{} : 1.0f / total);
    }
    write_rows(target(out_, 0), {sums, p.value_pitch}, inverse, n, p.value_dim);
    for (int64_t i = 0; stats_ && i < n; i++) {
      *at<float>(target(stats_, 0), i) = softmax.top[i];
      *at<float>(target(stats_, 1), i) = inverse[i];
    }
    for (int64_t i = 0; lse_ && i < n; i++) *at<float>(target(lse_, 0), i) = log_sum_exp(p, softmax.top[i], softmax.total[i]);
  }

  const Problem& p;
  const View out_, stats_, lse_;
  float *q_, *sums_, *k_, *v_, *scores_, *spare_;
  Softmax softmax_[kMostTiles];
  Lookahead ahead_;
};

}  // namespace

template <>
void run(const AttentionForward& a, Team& team) {
  const Problem p(a.problem);
  const int64_t size = block_size(team, p.batch * p.n_q * p.heads, kMostTiles * kTile);
  Forward forward(p, a, team, size);
  for_each_block(team, p, Side::kQueries, size, [&](const Sequence& seq, int64_t head, Span block) {
    forward.attend(seq, head, block);
  });
}

}  // namespace fasttx::FASTTX_ISA
