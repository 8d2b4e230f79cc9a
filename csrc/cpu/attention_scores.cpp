#include "attention_scores.h"

#include "attention_relative.h"
#include "dropout.h"

namespace fasttx::FASTTX_ISA {
namespace {

void hide_outside_window(const Problem& p, const Tile& tile, float* scores) {
  // The key in row j lies corner + j - i ahead of the query in column i.
  const int64_t corner = tile.keys.first - tile.seq.position(tile.queries.first);
  if (corner + tile.keys.size() - 1 <= p.right && corner - (tile.queries.size() - 1) >= -p.left) return;
  const int least = std::max<int64_t>(-p.left - corner, -kTile), most = std::min<int64_t>(p.right - corner, kTile);
  for_each_score(tile, [=](int key, int column, int64_t at) {
    const Ints ahead = (key - column) - lane_numbers();
    const Vec score = ahead <= most ? load(scores + at) : splat(kHidden);
    store(scores + at, ahead >= least ? score : splat(kHidden));
  });
}

}  // namespace

bool read_terms(const Problem& p, const Tile& tile, float* terms) {
  const int64_t index = tile.seq.index, queries = tile.queries.size(), keys = tile.keys.size();
  if (p.bias) {
    read_rows(rows_of(p.bias, index, tile.queries.first, tile.head, tile.keys.first), queries, keys, terms, kTile);
  } else {
    std::fill_n(terms, queries * kTile, 0.0f);
  }
  Ints seen{};
  PerRow shown(1);
  for (int64_t i = 0; i < queries; i++) {
    float* row = terms + i * kTile;
    if (p.mask) {
      const int64_t step = p.mask.strides[3], start = offset(p.mask, index, tile.queries.first + i, tile.head, tile.keys.first);
      const uint8_t* flags = static_cast<const uint8_t*>(p.mask.data) + start;
      for (int64_t j = 0; j < keys; j++) shown[j] = flags[j * step];
    }
    for_each_vector(keys, [&](int64_t j, int n) {
      const Vec term = load(shown + j) != 0.0f ? load(row + j) : splat(kHidden);
      store(row + j, term);
      seen |= (term != kHidden) & (lane_numbers() < n);
    });
  }
  return reduce_sum(seen ? splat(1) : Vec{}) > 0;
}

bool compute_scores(const Problem& p, const Tile& tile, Panel k, const float* q, float* scores, float* spare,
                    float* cap_slopes, Lookahead* ahead) {
  const int64_t queries = tile.queries.size(), keys = tile.keys.size();
  if (p.bias || p.mask) {
    if (!read_terms(p, tile, scores)) return false;
    read_transposed({scores, Dtype::kFloat32, kTile, 1}, queries, keys, spare);
  }
  multiply({scores, kTile}, upright(k), {q, kTile}, keys, queries, p.dim, ahead);

  if (p.softcap) {
    for_each_score(tile, [=, cap = p.softcap, inward = p.scale / p.softcap](int64_t, int, int64_t at) {
      const Vec capped = tanh(load(scores + at) * inward);
      store(scores + at, capped * cap);
      if (cap_slopes) store(cap_slopes + at, fma(-capped, capped, splat(1)));
    });
  } else if (!p.scales_late && !p.n_buckets) {
    for_each_score(tile, [=, scale = p.scale](int64_t, int, int64_t at) { store(scores + at, load(scores + at) * scale); });
  }
  if (p.n_buckets) add_relative_bias(p, tile, p.softcap ? 1 : p.scale, scores);
  if (p.slopes) {
    const Vec slope = splat(-alibi_slope(p, tile.seq, tile.head));
    const int64_t behind = tile.seq.position(tile.queries.first) - tile.keys.first;
    for_each_score(tile, [=](int64_t key, int column, int64_t at) {
      store(scores + at, fma(slope, magnitude(counting(behind + column - key)), load(scores + at)));
    });
  }
  if (p.bias || p.mask) {
    for_each_score(tile, [=](int64_t, int, int64_t at) { store(scores + at, add_term(load(scores + at), load(spare + at))); });
  }
  hide_outside_window(p, tile, scores);
  for (uint64_t holes = tile.keys.holes; holes; holes &= holes - 1) {
    std::fill_n(scores + __builtin_ctzll(holes) * kTile, kTile, kHidden);
  }
  return true;
}

void apply_dropout(const Problem& p, const Tile& tile, float* x) {
  if (!p.drop.seed) return;
  const uint32_t stream = tile.seq.index * p.heads + tile.head;
  uint32_t of_query[kTile], of_key[kTile];
  const auto draw = [stream](uint32_t* hashes, uint32_t word, uint32_t first) {
    const uint32_t start = mix(mix(word) + stream) + first;
    for (uint32_t i = 0; i < kTile; i++) hashes[i] = mix(start + i) | 1;
  };
  draw(of_query, p.drop.seed[0], tile.queries.first);
  draw(of_key, p.drop.seed[1], tile.keys.first);
  for_each_score(tile, [&, x, drop = p.drop](int64_t key, int column, int64_t at) {
    Bits queries;
    std::memcpy(&queries, of_query + column, sizeof queries);
    store(x + at, Ints(queries * of_key[key]) >= drop.threshold ? load(x + at) * drop.scale : Vec{});
  });
}

}  // namespace fasttx::FASTTX_ISA
