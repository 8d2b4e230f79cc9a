// The backward pass. It recomputes each tile's weights, and no two threads ever add to one number.
//
// With enough heads to go round, a thread takes a whole key head and forms dq, dk and dv together, in five products a
// tile. Otherwise one pass shares out the queries and another the keys, in seven. Either way each sum meets the same
// tiles in the same order, so the choice does not show in the result.
#include "attention_relative.h"

namespace fasttx::FASTTX_ISA {
namespace {

constexpr int64_t kMostKeys = 8 * kTile;  // in a block of the pass over keys

class Backward {
 public:
  // `most_keys` is the longest span for which `differentiate` will be asked for dk and dv.
  Backward(const Problem& p, const AttentionBackward& a, Team& team, int64_t most_keys)
      : p(p),
        out_(required(a.out, "out", p.by_query(p.value_dim))),
        stats_(required(a.stats, "stats", p.by_query(2))),
        dout_(required(a.dout, "dout", p.by_query(p.value_dim))),
        dlse_(optional(a.dlse, "dlse", p.by_query(1))),
        dq_(optional(a.dq, "dq", p.by_query(p.dim))),
        dk_(optional(a.dk, "dk", {p.batch, p.n_k, p.kv_heads, p.dim})),
        dv_(optional(a.dv, "dv", {p.batch, p.n_k, p.kv_heads, p.value_dim})),
        dbias_(optional(a.dbias, "dbias", shape_of(p.bias))),
        dquery_bias_(p, Side::kQueries, a.dquery_bias),
        dkey_bias_(p, Side::kKeys, a.dkey_bias),
        scale_(p.scale) {
    const int64_t narrow = kTile * p.pitch, wide = kTile * p.value_pitch;
    const int64_t sums = std::max(most_keys * (p.pitch + p.value_pitch), dbias_ ? 2 * bias_sums() : 0);
    std::tie(q_, q_transposed_, dq_sums_, k_, dout_rows_, dout_transposed_, v_, weights_, ds_, cap_slopes_, sums_,
             dquery_bias_.sums, dkey_bias_.sums) =
        std::tuple_cat(carve(team, narrow, narrow, narrow, narrow, wide, wide, wide, kTileSize, kTileSize, kTileSize, sums,
                             dquery_bias_.scratch_size(kTile), dkey_bias_.scratch_size(most_keys)));
    if (const int64_t size = dquery_bias_.shared_size() + dkey_bias_.shared_size()) {
      float* const shared = team.shared(size);
      dquery_bias_.use_shared(shared);
      dkey_bias_.use_shared(shared + dquery_bias_.shared_size());
    }
  }

  // Writes dq for the `queries` of some heads, and dk and dv for the `keys` of their key head, where wanted. Each is
  // whole only if the span on the other side is. The gradient of each side's relative-position bias goes with them.
  void differentiate(const Sequence& seq, int64_t kv_head, Span heads, Span queries, Span keys, bool for_q, bool for_kv) {
    const bool want_q = for_q && dq_, want_k = for_kv && dk_, want_v = for_kv && dv_;
    const bool want_query_bias = for_q && dquery_bias_, want_key_bias = for_kv && dkey_bias_;
    if (!(want_q || want_k || want_v || want_query_bias || want_key_bias)) return;
    float *const dk = sums_, *const dv = for_kv ? dk + keys.size() * p.pitch : dk;
    if (for_kv) std::fill_n(sums_, keys.size() * (p.pitch + p.value_pitch), 0.0f);
    for (int64_t head = heads.first; head < heads.end; head++) {
      if (want_key_bias) dkey_bias_.start(keys);
      for_each_tile(queries, [&](Span rows) {
        const int64_t n = rows.size();
        const auto own = [&](const View& x) { return rows_of(x, seq.index, seq.q0 + rows.first, head); };
        if (want_q) std::fill_n(dq_sums_, n * p.pitch, 0.0f);
        if (want_query_bias) dquery_bias_.start(rows);
        if ((p.reach(seq, rows) & keys).size()) {
          const Panel q = want_k ? read_rows(own(p.q), n, p.dim, q_) : Panel{};
          const Panel dout = want_v ? read_rows(own(dout_), n, p.value_dim, dout_rows_) : Panel{};
          walk(seq, head, rows, keys, [&](const Tile& tile, Panel k) {
            const int64_t key = tile.keys.first - keys.first, m = tile.keys.size();
            if (want_query_bias) dquery_bias_.add(tile, ds_);
            if (want_key_bias) dkey_bias_.add(tile, ds_);
            if (p.softcap) {
              for_each_score(tile, [&](int64_t, int, int64_t at) { store(ds_ + at, load(ds_ + at) * load(cap_slopes_ + at)); });
            }
            if (want_q) multiply({dq_sums_, p.pitch, ones_}, transposed({ds_, kTile}), k, n, p.dim, m);
            if (want_k) multiply({dk + key * p.pitch, p.pitch, ones_}, upright({ds_, kTile}), q, m, p.dim, n);
            if (want_v) {
              apply_dropout(p, tile, weights_);
              multiply({dv + key * p.value_pitch, p.value_pitch, ones_}, upright({weights_, kTile}), dout, m, p.value_dim, n);
            }
          });
        }
        if (want_q) write_rows(own(dq_), {dq_sums_, p.pitch}, scale_, n, p.dim);
        if (want_query_bias) dquery_bias_.write(seq, head);
      });
      if (want_key_bias) dkey_bias_.write(seq, head);
    }
    for_each_tile(for_kv ? keys : Span{}, [&](Span rows) {
      const auto own = [&](const View& x) { return rows_of(x, seq.index, seq.k0 + rows.first, kv_head); };
      const int64_t key = rows.first - keys.first;
      if (want_k) write_rows(own(dk_), Panel{dk, p.pitch}.from(key), scale_, rows.size(), p.dim);
      if (want_v) write_rows(own(dv_), Panel{dv, p.value_pitch}.from(key), ones_, rows.size(), p.value_dim);
    });
  }

  void finish_relative_bias(Team& team) const {
    dquery_bias_.finish(team);
    dkey_bias_.finish(team);
  }

  // A thread takes a tile of dbias's rows, and sums over whatever the bias broadcasts to.
  void differentiate_bias(Team& team) {
    if (!dbias_) return;
    const int64_t batch = dbias_.shape[0], n_q = dbias_.shape[1], heads = dbias_.shape[2], tiles = ceil_div(n_q, kTile);
    const auto all_or = [](int64_t size, Span own, int64_t all) { return size == 1 ? Span{0, all} : own; };
    team.for_each(batch * heads * tiles, [&](int64_t item) {
      const int64_t index = item / tiles / heads, head = item / tiles % heads, first = item % tiles * kTile;
      const Span rows = Span{first, first + kTile} & Span{0, n_q};
      const Span sequences = all_or(batch, {index, index + 1}, p.batch), sharers = all_or(heads, {head, head + 1}, p.heads);
      std::fill_n(sums_, 2 * bias_sums(), 0.0f);
      for (int64_t i = sequences.first; i < sequences.end; i++) {
        const Sequence seq = p.sequence(i);
        for (int64_t sharer = sharers.first; sharer < sharers.end; sharer++) {
          for_each_tile(all_or(n_q, rows, p.n_q), [&](Span queries) {
            walk(seq, sharer, queries, {0, p.n_k}, [&](const Tile& tile, Panel) { add_to_bias(tile); });
          });
        }
      }
      write_bias(index, head, rows);
    });
  }

 private:
  // Calls use(tile, k) for each tile of `keys` that is seen, with its weights and the gradient of its scores at hand.
  template <class Use>
  void walk(const Sequence& seq, int64_t head, Span queries, Span keys, Use&& use) {
    const Span reach = p.reach(seq, queries);
    if (!(reach & keys).size()) return;
    // A query's delta is the sum of its weights times their gradients, which equals out . dout. Where one tile holds
    // all its keys, the first form is at hand and has not been through the output's rounding.
    const bool one_tile = reach.first / kTile == (reach.end - 1) / kTile;
    read_queries(seq, head, queries, !one_tile);
    for_each_tile(reach & keys, [&](Span span) {
      const Tile tile{seq, head, queries, p.existing(seq, span)};
      if (!tile.keys.size()) return;
      const bool reread = queries.size() > kTile / 2;
      const Panel k = read_keys(p.k, seq, head / p.group, tile.keys, reread, k_);
      if (!compute_scores(p, tile, k, q_transposed_, weights_, ds_, cap_slopes_)) return;
      const Panel v = read_keys(p.v, seq, head / p.group, tile.keys, false, v_);
      multiply({ds_, kTile}, upright(v), {dout_transposed_, kTile}, tile.keys.size(), queries.size(), p.value_dim);
      apply_dropout(p, tile, ds_);
      one_tile ? differentiate_softmax<true>(tile) : differentiate_softmax<false>(tile);
      use(tile, k);
    });
  }

  void read_queries(const Sequence& seq, int64_t head, Span queries, bool with_out) {
    const int64_t n = queries.size();
    const auto own = [&](const View& x) { return rows_of(x, seq.index, seq.q0 + queries.first, head); };
    read_transposed(own(p.q), n, p.dim, q_transposed_);
    read_transposed(own(dout_), n, p.value_dim, dout_transposed_);
    if (with_out) read_transposed(own(out_), n, p.value_dim, v_);
    top_ = inverse_ = dlse_rows_ = PerRow(0);
    for (int64_t i = 0; i < n; i++) {
      top_[i] = *at<float>(own(stats_), i, 0);
      inverse_[i] = *at<float>(own(stats_), i, 1);
      if (dlse_) dlse_rows_[i] = *at<float>(own(dlse_), i);
    }
    for (int column = 0; with_out && column < n; column += kLanes) {
      Vec sum{};
      for (int64_t at = column; at < p.value_dim * kTile; at += kTile) sum = fma(load(v_ + at), load(dout_transposed_ + at), sum);
      store(delta_ + column, sum);
    }
  }

  // Turns scores into weights, and the gradient of the weights into that of the scores.
  template <bool kOneTile>
  void differentiate_softmax(const Tile& tile) {
    float *const weights = weights_, *const ds = ds_;
    const int64_t end = tile.keys.size() * kTile;
    const float to_log2 = p.to_log2;
    for (int column = 0; column < tile.queries.size(); column += kLanes) {
      const Vec base = base_of(load(top_ + column)), inverse = load(inverse_ + column), dlse = load(dlse_rows_ + column);
      Vec delta = kOneTile ? Vec{} : load(delta_ + column);
      Vec rest{};  // delta's own rounding error, without which a query's gradients would not add up to dlse
      const auto finish = [&](int64_t at, Vec w) { store(ds + at, w * (load(ds + at) - delta + (dlse - rest))); };
      for (int64_t at = column; at < end; at += kTile) {
        const Vec w = weight(load(weights + at), base, to_log2) * inverse;
        store(weights + at, w);
        if constexpr (kOneTile) delta = fma(w, load(ds + at), delta);
        if constexpr (!kOneTile) finish(at, w);
      }
      for (int64_t at = column; kOneTile && at < end; at += kTile) rest = fma(load(weights + at), load(ds + at) - delta, rest);
      for (int64_t at = column; kOneTile && at < end; at += kTile) finish(at, load(weights + at));
    }
  }

  // They are [key, query of the tile], with a row even where there is no key.
  int64_t bias_sums() const { return kTile * std::max<int64_t>(p.n_k, 1); }

  // A whole batch may add to one number, so each sum carries its rounding error, as Kahan's does.
  void add_to_bias(const Tile& tile) {
    float *const sums = sums_ + tile.keys.first * kTile, *const errors = sums + bias_sums();
    for_each_score(tile, [&](int64_t, int column, int64_t at) {
      const Vec term = load(ds_ + at, lanes(tile.queries.size() - column)) - load(errors + at);
      const Vec before = load(sums + at), after = before + term;
      store(sums + at, after);
      store(errors + at, (after - before) - term);
    });
  }

  void write_bias(int64_t index, int64_t head, Span rows) {
    const int64_t n_k = dbias_.shape[3];
    if (n_k == 1) {
      for (int64_t i = 0; i < kTile; i++) sums_[i] = sum_of(sums_ + i, p.n_k, kTile);
    }
    if (dbias_.shape[1] == 1) {
      for (int64_t key = 0; key < n_k; key++) sums_[key * kTile] = sum_of(sums_ + key * kTile, kTile, 1);
    }
    for_each_tile({0, n_k}, [&](Span keys) {
      read_transposed({sums_ + keys.first * kTile, Dtype::kFloat32, kTile, 1}, keys.size(), rows.size(), ds_);
      write_rows(rows_of(dbias_, index, rows.first, head, keys.first), {ds_, kTile}, ones_, rows.size(), keys.size());
    });
  }

  static double sum_of(const float* x, int64_t count, int64_t stride) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += x[i * stride];
    return sum;
  }

  const Problem& p;
  const View out_, stats_, dout_, dlse_, dq_, dk_, dv_, dbias_;
  RelativeGradient dquery_bias_, dkey_bias_;
  const PerRow scale_, ones_{1};
  PerRow top_, inverse_, delta_, dlse_rows_;
  float *q_, *q_transposed_, *dq_sums_, *k_, *dout_rows_, *dout_transposed_, *v_;
  float *weights_, *ds_, *cap_slopes_;
  float* sums_;  // of dk and dv, or of dbias
};

}  // namespace

template <>
void run(const AttentionBackward& a, Team& team) {
  const Problem p(a.problem);
  int64_t longest = 0;
  double dearest = 1, share = 0;  // in pairs of a query and a key: one head's, and one thread's
  for (int64_t i = 0; i < p.sequences; i++) {
    const Sequence seq = p.sequence(i);
    const double pairs = static_cast<double>(seq.n_q) * seq.keys.size();
    longest = std::max(longest, seq.n_k);
    dearest = std::max(dearest, pairs);
    share += pairs * p.kv_heads / team.size();
  }
  const bool one_pass = team.size() == 1 || 5 * std::ceil(share / dearest) * dearest <= 7 * share;
  const int64_t keys = one_pass ? longest : block_size(team, p.batch * p.n_k * p.kv_heads, kMostKeys);
  Backward backward(p, a, team, keys);
  const auto over_keys = [&](const Sequence& seq, int64_t kv_head, Span block) {
    backward.differentiate(seq, kv_head, {kv_head * p.group, (kv_head + 1) * p.group}, {0, seq.n_q}, block, one_pass, true);
  };
  if (one_pass) {
    team.for_each(p.sequences * p.kv_heads, [&](int64_t item) {
      const Sequence seq = p.sequence(item / p.kv_heads);
      over_keys(seq, item % p.kv_heads, {0, seq.n_k});
    });
  } else {
    for_each_block(team, p, Side::kKeys, keys, over_keys);
    for_each_block(team, p, Side::kQueries, kTile, [&](const Sequence& seq, int64_t head, Span block) {
      backward.differentiate(seq, head / p.group, {head, head + 1}, block, {0, seq.n_k}, true, false);
    });
  }
  backward.finish_relative_bias(team);
  backward.differentiate_bias(team);
}

}  // namespace fasttx::FASTTX_ISA
