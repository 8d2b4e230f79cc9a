#include "attention_relative.h"

namespace fasttx::FASTTX_ISA {
namespace {

// Lane i gets x[index[i]].
FASTTX_INLINE Vec permute(Vec x, Ints index) {
#ifdef __AVX512F__
  return _mm512_permutexvar_ps(__m512i(index), x);
#else
  return _mm256_permutevar8x32_ps(x, __m256i(index));
#endif
}

// The buckets of a tile that has the tokens of one side for rows, and for every lane of its last vectors.
class Diagonals {
 public:
  const int64_t rows, columns;

  Diagonals(const Problem& p, const Tile& tile, Side side)
      : rows(side == Side::kKeys ? tile.keys.size() : tile.queries.size()),
        columns(side == Side::kKeys ? tile.queries.size() : tile.keys.size()) {
    const int64_t corner = tile.keys.first - tile.seq.position(tile.queries.first), step = side == Side::kKeys ? -1 : 1;
    for (int64_t i = first(), last = end(); i < last; i++) buckets_[kTile + i] = p.bucket(corner + step * i);
  }

  // A diagonal is a column less its row.
  int64_t first() const { return -round_up(rows, kLanes); }
  int64_t end() const { return round_up(columns, kLanes); }
  const int32_t* from(int64_t diagonal) const { return buckets_ + kTile + diagonal; }

 private:
  int32_t buckets_[2 * kTile];
};

Matrix bias_of(const Problem& p, const Tile& tile, Side side) {
  const Sequence& seq = tile.seq;
  return side == Side::kKeys ? rows_of(p.key_bias, seq.index, seq.k0 + tile.keys.first, tile.head)
                             : rows_of(p.query_bias, seq.index, seq.q0 + tile.queries.first, tile.head);
}

// A bias that all tokens share is laid out by diagonal, so that a vector of it is one load.
void add_shared_bias(const Problem& p, const Tile& tile, const Matrix& bias, float factor, float* scores) {
  const Diagonals diagonals(p, tile, Side::kKeys);
  float terms[2 * kTile], *const middle = terms + kTile;
  with_dtype(bias.dtype, [&](auto type) {
    for (int64_t i = diagonals.first(), end = diagonals.end(); i < end; i++) {
      middle[i] = to_float(*at<decltype(type)>(bias, 0, *diagonals.from(i)));
    }
  });
  for_each_score(tile, [=](int64_t key, int column, int64_t at) {
    store(scores + at, fma(load(scores + at), splat(factor), load(middle + column - key)));
  });
}

// Calls use(read), where read(row, column) gives a vector of a token's bias.
template <class Use>
FASTTX_INLINE void with_bias_reader(const Problem& p, const Matrix bias, const Diagonals& diagonals, Use&& use) {
  with_dtype(bias.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.buckets_adjoin && bias.column_stride == 1 && p.n_buckets >= kLanes) {  // one load holds a vector's buckets
      return use([&, last_start = static_cast<int32_t>(p.n_buckets - kLanes)](int64_t row, int64_t column) {
        const int32_t* buckets = diagonals.from(column - row);
        const int32_t start = std::min({buckets[0], buckets[kLanes - 1], last_start});
        Ints index;
        std::memcpy(&index, buckets, sizeof index);
        return permute(load(at<T>(bias, row) + start), index - start);
      });
    }
    use([&](int64_t row, int64_t column) __attribute__((noinline)) {
      const int32_t* buckets = diagonals.from(column - row);
      Vec x{};
      FASTTX_UNROLL for (int i = 0; i < kLanes; i++) x[i] = to_float(*at<T>(bias, row, buckets[i]));
      return x;
    });
  });
}

void add_key_bias(const Problem& p, const Tile& tile, const Matrix& bias, float factor, float* scores) {
  const Diagonals diagonals(p, tile, Side::kKeys);
  with_bias_reader(p, bias, diagonals, [=, keys = diagonals.rows, queries = diagonals.columns](auto read) {
    for (int64_t key = 0; key < keys; key++) {
      float* const row = scores + key * kTile;
      for (int64_t i = 0; i < queries; i += kLanes) store(row + i, fma(load(row + i), splat(factor), read(key, i)));
    }
  });
}

void add_query_bias(const Problem& p, const Tile& tile, const Matrix& bias, float factor, float* scores) {
  const Diagonals diagonals(p, tile, Side::kQueries);
  with_bias_reader(p, bias, diagonals, [=, queries = diagonals.rows, keys = diagonals.columns](auto read) {
    for (int64_t query = 0; query < queries; query += kLanes) {
      for (int64_t key = 0; key < keys; key += kLanes) {
        Vec x[kLanes];
        FASTTX_UNROLL for (int i = 0; i < kLanes; i++) x[i] = query + i < queries ? read(query + i, key) : Vec{};
        transpose(x);
        float* score = scores + key * kTile + query;
        FASTTX_UNROLL for (int i = 0; i < kLanes; i++, score += kTile) {
          if (key + i < keys) store(score, fma(load(score), splat(factor), x[i]));
        }
      }
    }
  });
}

// sums[bucket, row] += x[row, column]. Each row is read one column later than the one before, so that after a
// transposition a vector is part of one diagonal. This reads, and ignores, up to two vectors on either side of a row.
void add_by_bucket(const float* x, const Diagonals& diagonals, float* sums) {
  const int rows = diagonals.rows, columns = diagonals.columns;
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = -kLanes; column < columns; column += kLanes) {
      Vec skewed[kLanes];
      FASTTX_UNROLL for (int i = 0; i < kLanes; i++) {
        const uint32_t width = row + i < rows ? columns : 0;
        skewed[i] = Bits(lane_numbers() + (column + i)) < width ? load(x + (row + i) * kTile + column + i) : Vec{};
      }
      transpose(skewed);
      const int32_t* buckets = diagonals.from(column - row);
      FASTTX_UNROLL for (int i = 0; i < kLanes; i++) {
        float* const sum = sums + int64_t{buckets[i]} * kTile + row;
        store(sum, load(sum) + skewed[i]);
      }
    }
  }
}

}  // namespace

void add_relative_bias(const Problem& p, const Tile& tile, float factor, float* scores) {
  for (const Side side : {Side::kQueries, Side::kKeys}) {
    if (!(side == Side::kKeys ? p.key_bias : p.query_bias)) continue;
    const Matrix bias = bias_of(p, tile, side);
    const auto add = bias.row_stride == 0 ? add_shared_bias : side == Side::kKeys ? add_key_bias : add_query_bias;
    add(p, tile, bias, std::exchange(factor, 1.0f), scores);
  }
}

void read_relative_bias(const Problem& p, const Tile& tile, float* terms) {
  const int64_t keys = tile.keys.size(), corner = tile.keys.first - tile.seq.position(tile.queries.first);
  std::fill_n(terms, keys, 0.0f);
  for (const Side side : {Side::kQueries, Side::kKeys}) {
    if (!(side == Side::kKeys ? p.key_bias : p.query_bias)) continue;
    const Matrix bias = bias_of(p, tile, side);
    with_dtype(bias.dtype, [&](auto type) {
      for (int64_t key = 0; key < keys; key++) {
        terms[key] += to_float(*at<decltype(type)>(bias, side == Side::kKeys ? key : 0, p.bucket(corner + key)));
      }
    });
  }
}

RelativeGradient::RelativeGradient(const Problem& p, Side side, const View& gradient)
    : p(p),
      side_(side),
      full_(side == Side::kKeys ? p.by_key(p.n_buckets) : p.by_query(p.n_buckets)),
      gradient_(side == Side::kKeys ? optional(gradient, "dkey_bias", shape_of(p.key_bias))
                                    : optional(gradient, "dquery_bias", shape_of(p.query_bias))),
      by_token_(gradient_) {}

// A tile whose first keys are dropped starts inside a vector, and adds zeros to up to one vector past the end.
int64_t RelativeGradient::scratch_size(int64_t most_rows) const {
  return gradient_ ? round_up(most_rows, kTile) * p.n_buckets + kLanes : 0;
}

int64_t RelativeGradient::shared_size() const {
  return gradient_ && shape_of(gradient_) != full_ ? full_[0] * full_[1] * full_[2] * full_[3] : 0;
}

void RelativeGradient::use_shared(float* memory) {
  if (!shared_size()) return;
  const int64_t head = full_[1] * full_[3], batch = full_[0] > 1 ? full_[2] * head : 0;
  by_token_ = {memory, Dtype::kFloat32, {}, {batch, full_[3], head, 1}};
}

void RelativeGradient::start(Span rows) {
  rows_ = rows;
  std::fill_n(sums, scratch_size(rows.size()), 0.0f);
}

void RelativeGradient::add(const Tile& tile, const float* ds) {
  const Diagonals diagonals(p, tile, side_);
  if (side_ == Side::kKeys) {
    const int64_t row = tile.keys.first - rows_.first;
    return add_by_bucket(ds, diagonals, sums + row / kTile * kTile * p.n_buckets + row % kTile);
  }
  alignas(kCacheLine) float with_margins[kTileSize + 4 * kLanes];
  float* const by_query = with_margins + 2 * kLanes;
  read_transposed({const_cast<float*>(ds), Dtype::kFloat32, kTile, 1}, diagonals.columns, diagonals.rows, by_query);
  add_by_bucket(by_query, diagonals, sums);
}

void RelativeGradient::write(const Sequence& seq, int64_t head) const {
  const int64_t first_row = side_ == Side::kKeys ? seq.k0 : seq.q0;
  const PerRow ones(1);
  alignas(kCacheLine) float by_row[kTileSize];
  for_each_tile(rows_, [&](Span rows) {
    float* const own = sums + (rows.first - rows_.first) * p.n_buckets;
    for_each_tile({0, p.n_buckets}, [&](Span buckets) {
      read_transposed({own + buckets.first * kTile, Dtype::kFloat32, kTile, 1}, buckets.size(), rows.size(), by_row);
      const Matrix target = rows_of(by_token_, seq.index, first_row + rows.first, head, buckets.first);
      write_rows(target, {by_row, kTile}, ones, rows.size(), buckets.size());
    });
  });
}

void RelativeGradient::finish(Team& team) const {
  if (!gradient_ || shape_of(gradient_) == full_) return;
  const Shape shape = shape_of(gradient_);
  const auto sharers = [&](int axis, int64_t i) { return shape[axis] == 1 ? Span{0, full_[axis]} : Span{i, i + 1}; };
  team.for_each(shape[0] * shape[1] * shape[2], [&](int64_t item) {
    const int64_t index = item / shape[2] / shape[1], row = item / shape[2] % shape[1], head = item % shape[2];
    const Span batch = sharers(0, index), rows = sharers(1, row), heads = sharers(2, head);
    for_each_tile({0, p.n_buckets}, [&](Span buckets) {
      double total[kTile] = {};
      for (int64_t b = batch.first; b < batch.end; b++) {
        for (int64_t h = heads.first; h < heads.end; h++) {
          for (int64_t r = rows.first; r < rows.end; r++) {
            const float* x = static_cast<const float*>(by_token_.data) + offset(by_token_, b, r, h, buckets.first);
            for (int64_t i = 0; i < buckets.size(); i++) total[i] += x[i];
          }
        }
      }
      PerRow rounded;
      std::copy_n(total, kTile, rounded.values);
      write_rows(rows_of(gradient_, index, row, head, buckets.first), {rounded, kTile}, PerRow(1), 1, buckets.size());
    });
  });
}

}  // namespace fasttx::FASTTX_ISA
