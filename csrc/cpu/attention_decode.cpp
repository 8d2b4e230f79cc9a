// One query a row against a cache. Here the keys lie in the lanes, and the heads that share a key head are a tile's rows.
//
// A row's keys are always cut into parts of one size, so the result does not depend on how many threads share them.
#include "attention_relative.h"

namespace fasttx::FASTTX_ISA {
namespace {

constexpr int64_t kPart = 8 * kTile;

// The softmax of a group of heads over some keys, not yet divided by its total.
struct Partial {
  float *sums, *top, *total;  // [group, value_pitch], [group] and [group]
  static int64_t size(const Problem& p) { return round_up(p.group * (p.value_pitch + 2), kCacheLine / sizeof(float)); }
  Partial(const Problem& p, float* memory) : sums(memory), top(sums + p.group * p.value_pitch), total(top + p.group) {}
};

// The products of q with n rows of k. The other lanes repeat the last.
FASTTX_INLINE Vec dots(const float* q, Panel k, int n, int64_t dim) {
  Vec sums[kLanes] = {};
  for (int64_t column = 0; column < dim; column += kLanes) {
    const Vec x = load(q + column);
    const float* row = k.data + column;
    FASTTX_UNROLL for (int j = 0; j < kLanes; j++, row += j < n ? k.pitch : 0) sums[j] = fma(load(row), x, sums[j]);
  }
  transpose(sums);
  FASTTX_UNROLL for (int half = kLanes / 2; half; half /= 2) {
    FASTTX_UNROLL for (int j = 0; j < half; j++) sums[j] += sums[j + half];
  }
  return sums[0];
}

class Decode {
 public:
  Decode(const Problem& p, const AttentionDecode& a, Team& team)
      : p(p),
        lengths_(a.lengths),
        out_(required(a.out, "out", p.by_query(p.value_dim))),
        lse_(optional(a.lse, "lse", p.by_query(1))) {
    if (p.n_q != 1 || p.cu_q || p.drop.seed) {
      throw std::invalid_argument("decoding takes one query a row, unpacked and without dropout");
    }
    if (lengths_ && lengths_.size != p.batch) {
      throw std::invalid_argument("expected " + std::to_string(p.batch) + " lengths; got " + std::to_string(lengths_.size));
    }
    std::tie(q_, k_, v_, weights_, factors_, own_) = std::tuple_cat(
        carve(team, p.group * p.pitch, kTile * p.pitch, kTile * p.value_pitch, p.group * kTile, p.group, Partial::size(p)));
  }

  Partial own() const { return {p, own_}; }

  int64_t parts(int64_t index) const { return std::max<int64_t>(ceil_div(p.reach(sequence(index), {0, 1}).size(), kPart), 1); }

  void attend(int64_t index, int64_t kv_head, int64_t part, Partial partial) {
    const Sequence seq = sequence(index);
    const Span reach = p.reach(seq, {0, 1});
    const Panel q = read_rows(heads_of(p.q, index, kv_head), p.group, p.dim, q_);
    std::fill_n(partial.sums, Partial::size(p), 0.0f);
    std::fill_n(partial.top, p.group, kHidden);
    for_each_tile(reach & Span{reach.first + part * kPart, reach.first + (part + 1) * kPart}, [&](Span span) {
      const Keys keys = p.existing(seq, span);
      if (!keys.size()) return;
      const Panel k = read_keys(p.k, seq, kv_head, keys, p.group > 2, k_), v = read_keys(p.v, seq, kv_head, keys, false, v_);
      for (int64_t member = 0; member < p.group; member++) {
        float* const row = weights_ + member * kTile;
        score({seq, kv_head * p.group + member, {0, 1}, keys}, q.from(member).data, k, row);
        factors_[member] = advance(row, keys.size(), partial.top[member], partial.total[member]);
      }
      multiply({partial.sums, p.value_pitch, factors_}, upright({weights_, kTile}), v, p.group, p.value_dim, keys.size());
    });
  }

  void merge(Partial into, Partial other) const {
    for (int64_t member = 0; member < p.group; member++) {
      const Vec mine = splat(into.top[member]), theirs = splat(other.top[member]), top = max(mine, theirs);
      const Vec keep = weight(mine, base_of(top), p.to_log2), take = weight(theirs, base_of(top), p.to_log2);
      for (int64_t at = member * p.value_pitch; at < (member + 1) * p.value_pitch; at += kLanes) {
        store(into.sums + at, fma(load(into.sums + at), keep, load(other.sums + at) * take));
      }
      into.total[member] = std::fma(into.total[member], keep[0], other.total[member] * take[0]);
      into.top[member] = top[0];
    }
  }

  void finish(int64_t index, int64_t kv_head, Partial partial) {
    for (int64_t member = 0; member < p.group; member++) {
      const float total = fits(index) ? partial.total[member] : NAN;
      factors_[member] = total == 0 ? 0 : 1 / total;
      if (lse_) *at<float>(heads_of(lse_, index, kv_head), member) = log_sum_exp(p, partial.top[member], total);
    }
    write_rows(heads_of(out_, index, kv_head), {partial.sums, p.value_pitch}, factors_, p.group, p.value_dim);
  }

 private:
  int64_t length(int64_t index) const { return lengths_ ? element(lengths_, index) : p.n_k; }
  bool fits(int64_t index) const { return 0 <= length(index) && length(index) <= p.n_k; }

  Sequence sequence(int64_t index) const {
    Sequence seq = p.sequence(index);
    seq.n_k = fits(index) ? length(index) : 0;
    seq.keys = seq.keys & Span{0, seq.n_k};
    return seq;
  }

  // A group's heads as the rows of a matrix.
  Matrix heads_of(const View& x, int64_t index, int64_t kv_head) const {
    Matrix m = rows_of(x, index, 0, kv_head * p.group);
    m.row_stride = x.strides[2];
    return m;
  }

  // One head's scores, with kHidden in the rest of the last vector.
  void score(const Tile& tile, const float* q, Panel k, float* row) const {
    const bool terms = p.bias || p.mask;
    if (terms) read_terms(p, tile, row);
    PerRow relative;
    if (p.n_buckets) read_relative_bias(p, tile, relative);
    const Vec slope = splat(p.slopes ? -alibi_slope(p, tile.seq, tile.head) : 0);
    for_each_vector(tile.keys.size(), [&](int64_t key, int n) {
      Vec s = dots(q, k.from(key), n, p.dim);
      if (!p.scales_late) s = p.softcap ? tanh(s * (p.scale / p.softcap)) * p.softcap : s * p.scale;
      if (p.n_buckets) s += load(relative + key, n);
      if (p.slopes) s = fma(slope, magnitude(counting(tile.keys.first + key - tile.seq.position(0))), s);
      if (terms) s = add_term(s, load(row + key));
      const Ints dropped = static_cast<int32_t>(tile.keys.holes >> key) >> lane_numbers() & 1;
      store(row + key, (dropped | (lane_numbers() >= n)) ? splat(kHidden) : s);
    });
  }

  // Turns one head's scores into weights, and returns the factor for its earlier ones.
  float advance(float* row, int64_t keys, float& top, float& total) const {
    Vec highest = splat(top), sum{};
    for (int64_t key = 0; key < keys; key += kLanes) highest = max(load(row + key), highest);
    highest = splat(reduce_max(highest));
    for (int64_t key = 0; key < keys; key += kLanes) {
      const Vec w = weight(load(row + key), base_of(highest), p.to_log2);
      store(row + key, w);
      sum += w;
    }
    const float factor = weight(splat(top), base_of(highest), p.to_log2)[0];
    top = highest[0];
    total = std::fma(total, factor, reduce_sum(sum));
    return factor;
  }

  const Problem& p;
  const Integers lengths_;
  const View out_, lse_;
  float *q_, *k_, *v_, *weights_, *factors_, *own_;
};

}  // namespace

template <>
void run(const AttentionDecode& a, Team& team) {
  const Problem p(a.problem);
  Decode decode(p, a, team);
  const int64_t groups = p.batch * p.kv_heads;
  int64_t parts = 1;
  for (int64_t index = 0; index < p.batch; index++) parts = std::max(parts, decode.parts(index));
  if (parts == 1) {
    return team.for_each(groups, [&](int64_t i) {
      decode.attend(i / p.kv_heads, i % p.kv_heads, 0, decode.own());
      decode.finish(i / p.kv_heads, i % p.kv_heads, decode.own());
    });
  }
  float* const shared = team.shared(groups * parts * Partial::size(p));
  const auto partial = [&](int64_t group, int64_t part) { return Partial(p, shared + (group * parts + part) * Partial::size(p)); };
  team.for_each(groups * parts, [&](int64_t i) {
    const int64_t kv_head = i % p.kv_heads, part = i / p.kv_heads % parts, index = i / p.kv_heads / parts;
    if (part < decode.parts(index)) decode.attend(index, kv_head, part, partial(index * p.kv_heads + kv_head, part));
  });
  team.for_each(groups, [&](int64_t i) {
    for (int64_t part = 1; part < decode.parts(i / p.kv_heads); part++) decode.merge(partial(i, 0), partial(i, part));
    decode.finish(i / p.kv_heads, i % p.kv_heads, partial(i, 0));
  });
}

}  // namespace fasttx::FASTTX_ISA
