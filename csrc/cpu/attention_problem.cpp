#include "attention_problem.h"

namespace fasttx::FASTTX_ISA {
namespace {

// An empty tensor has no data either.
bool absent(const View& x) { return !x && shape_of(x) == Shape{}; }

std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "[" : ", ") + std::to_string(size);
  return text + "]";
}

// Any of the first `axes` may have size 1.
View broadcast(const View& x, const char* name, Shape shape, int axes = 4) {
  for (int axis = 0; axis < axes; axis++) shape[axis] = x.shape[axis] == 1 ? 1 : shape[axis];
  return optional(x, name, shape);
}

void check_bounds(const Integers& cu, const char* name, int64_t total) {
  for (int64_t i = 0, earlier = 0; i < cu.size; i++) {
    const int64_t bound = element(cu, i);
    if (bound < earlier || bound > total) {
      throw std::invalid_argument(std::string(name) + " must never fall, and must lie between 0 and the " +
                                  std::to_string(total) + " tokens given; entry " + std::to_string(i) + " is " +
                                  std::to_string(bound));
    }
    earlier = bound;
  }
}

// The rows between entries i - 1 and i, where the first and the last row stand in for those that do not exist.
Span stretch(const Integers& cu, int64_t i, int64_t total) {
  return {i == 0 ? 0 : element(cu, i - 1), i == cu.size ? total : element(cu, i)};
}

}  // namespace

View required(View x, const char* name, const Shape& shape) {
  if (shape_of(x) != shape) {
    throw std::invalid_argument(std::string(name) + " must have shape " + describe(shape) + "; got " + describe(shape_of(x)));
  }
  for (int axis = 0; axis < 4; axis++) x.strides[axis] *= shape[axis] > 1;
  return x;
}

View optional(const View& x, const char* name, const Shape& shape) { return absent(x) ? x : required(x, name, shape); }

Problem::Problem(const AttentionProblem& given) : AttentionProblem(given) {
  batch = q.shape[0], n_q = q.shape[1], heads = q.shape[2], dim = q.shape[3];
  n_k = k.shape[1], kv_heads = k.shape[2], value_dim = v.shape[3];
  group = kv_heads ? heads / kv_heads : 0;
  if (group * kv_heads != heads) {
    throw std::invalid_argument("the " + std::to_string(kv_heads) + " key heads must divide the " + std::to_string(heads) +
                                " query heads");
  }
  for (int64_t* side : {&left, &right}) *side = std::clamp(*side, -n_q - n_k, n_q + n_k);  // so that no sum overflows
  pitch = round_up(dim, kLanes), value_pitch = round_up(value_dim, kLanes);
  q = required(q, "q", by_query(dim));
  k = required(k, "k", {batch, n_k, kv_heads, dim});
  v = required(v, "v", {batch, n_k, kv_heads, value_dim});

  const bool packed = cu_q || cu_k;
  if (packed) {
    if (cu_q.size != cu_k.size || cu_q.size == 0) {
      throw std::invalid_argument("cu_seqlens_q and cu_seqlens_k must both have one entry more than there are sequences");
    }
    if (batch != 1 || !absent(mask) || !absent(bias)) {
      throw std::invalid_argument("packed sequences have a batch of 1, and take no mask or bias");
    }
    check_bounds(cu_q, "cu_seqlens_q", n_q);
    check_bounds(cu_k, "cu_seqlens_k", n_k);
  }
  const int64_t live = packed ? cu_q.size - 1 : batch;
  sequences = packed ? live + 2 : live;
  slopes = broadcast(slopes, "slopes", {live, 1, heads, 1});
  key_range = optional(key_range, "key_range", {key_range.shape[0] == 1 ? 1 : live, 1, 1, 4});
  key_mask = broadcast(key_mask, "key_mask", {batch, 1, 1, n_k});
  mask = broadcast(mask, "mask", by_query(n_k));
  bias = broadcast(bias, "bias", by_query(n_k));
  if (!absent(query_bias) || !absent(key_bias)) check_relative_bias();

  scales_late = scale > 0 && !softcap && !slopes && !bias && !n_buckets;
  unit = scales_late ? scale : 1;
  to_log2 = unit * 1.4426950408889634;
}

void Problem::check_relative_bias() {
  if (buckets.shape[3] % 2 == 0) {
    throw std::invalid_argument("a relative-position bias needs buckets of shape [2 n + 1]; got " +
                                std::to_string(buckets.shape[3]) + " of them");
  }
  buckets = required(buckets, "buckets", {1, 1, 1, buckets.shape[3]});
  farthest = buckets.shape[3] / 2;
  n_buckets = std::max<int64_t>(query_bias.shape[3], key_bias.shape[3]);
  query_bias = broadcast(query_bias, "query_bias", by_query(n_buckets), 3);
  key_bias = broadcast(key_bias, "key_bias", by_key(n_buckets), 3);
  int64_t least_step = 0, most_step = 0;
  for (int64_t ahead = -farthest, earlier = bucket(ahead); ahead <= farthest; ahead++) {
    const int64_t own = bucket(ahead);
    if (own < 0 || own >= n_buckets) {
      throw std::invalid_argument("buckets must lie between 0 and " + std::to_string(n_buckets - 1) + "; entry " +
                                  std::to_string(ahead + farthest) + " is " + std::to_string(own));
    }
    least_step = std::min(least_step, own - earlier), most_step = std::max(most_step, own - earlier);
    earlier = own;
  }
  buckets_adjoin = most_step - least_step <= 1;
}

Sequence Problem::sequence(int64_t i) const {
  Sequence seq{i, 0, n_q, 0, n_k, {0, n_k}};
  if (cu_q) {
    const Span queries = stretch(cu_q, i, n_q), keys = stretch(cu_k, i, n_k);
    seq = {i - 1, queries.first, queries.size(), keys.first, keys.size(), {0, keys.size()}};
    if (i == 0 || i == cu_q.size) return {0, seq.q0, seq.n_q, seq.k0, seq.n_k, {}};
  }
  if (key_range) {
    const int32_t* range = static_cast<const int32_t*>(key_range.data) + offset(key_range, seq.index, 0, 0);
    seq.keys = seq.keys & Span{range[0], range[key_range.strides[3]]};
  }
  return seq;
}

Keys Problem::existing(const Sequence& seq, Span tile) const {
  if (!key_mask) return {tile, 0};
  const uint8_t* flags = static_cast<const uint8_t*>(key_mask.data) + offset(key_mask, seq.index, 0, 0, seq.k0 + tile.first);
  uint64_t kept = 0;
  for (int j = 0; j < tile.size(); j++) kept |= uint64_t{flags[j * key_mask.strides[3]] != 0} << j;
  if (!kept) return {};
  const int before = __builtin_ctzll(kept), after = __builtin_clzll(kept);
  return {{tile.first + before, tile.first + 64 - after}, ~kept << after >> after >> before};
}

}  // namespace fasttx::FASTTX_ISA
