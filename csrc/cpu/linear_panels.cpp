// Products of many rows. A thread transposes a group of rows of x into panels that stay in its L2 cache, and then
// streams the weights past them. A weight is broadcast from where it lies, unless its layout or dtype needs a copy.
#include <utility>

#include "linear_split.h"
#include "prefetch.h"

namespace fasttx::FASTTX_ISA {
namespace {

// A tile's sums take three quarters of the registers: kTileFeatures weights times up to kPanelVectors vectors of rows.
// Two tiles make a strip of kLanes features, whose totals are transposed as squares [feature, lane].
constexpr int kTileFeatures = kRegisters / 4, kSquare = kLanes * kLanes;
static_assert(2 * kTileFeatures == kLanes && kPanelRows <= kMaxFinishRows);

// Rows of weights whose words are adjacent. Past the first kTileFeatures they are ignored.
struct Tile {
  const char* data;
  int64_t row_bytes, features, words;
};

// totals[vector, feature, lane] = w[feature, :] @ panel[:, vector, lane], with a square for each vector; unless `first`,
// it adds to them. The prefetchers advance once for each cache line of the depth.
template <class Format, int kVectors>
void multiply_tile(const float* panel, const Tile& w, bool first, float* totals, Prefetcher& next_weights,
                   const RowPrefetcher<Access::kWrite>& output) {
  constexpr int64_t kLineWords = kCacheLine / Format::kWordBytes;
  const char* weights[kTileFeatures];
  FASTTX_UNROLL for (int j = 0; j < kTileFeatures; j++) weights[j] = w.data + std::min<int64_t>(j, w.features - 1) * w.row_bytes;
  const int64_t words = w.words;
  Prefetcher reads = next_weights;  // copies, which can stay in registers
  RowPrefetcher<Access::kWrite> writes = output;
  int64_t k = 0;
  do {
    Vec sum[kTileFeatures][kVectors] = {};
    const auto step = [&](int64_t word) __attribute__((always_inline)) {
      Vec x[kVectors];
      FASTTX_UNROLL for (int v = 0; v < kVectors; v++) x[v] = load(panel + (word * kVectors + v) * kLanes);
      FASTTX_UNROLL for (int j = 0; j < kTileFeatures; j++) {
        const Vec weight = Format::broadcast(weights[j] + word * Format::kWordBytes);
        FASTTX_UNROLL for (int v = 0; v < kVectors; v++) sum[j][v] = Format::multiply_add(x[v], weight, sum[j][v]);
      }
    };
    const int64_t end = std::min(k + kSumWords, words);
    while (k + kLineWords <= end) {
      reads.advance();
      writes.advance<true>();
      _Pragma("GCC unroll 1") for (const int64_t line_end = k + kLineWords; k < line_end; k++) step(k);
    }
    _Pragma("GCC unroll 1") for (; k < end; k++) step(k);
    FASTTX_UNROLL for (int j = 0; j < kTileFeatures; j++) {
      FASTTX_UNROLL for (int v = 0; v < kVectors; v++) {
        float* const total = totals + v * kSquare + j * kLanes;
        store(total, first ? sum[j][v] : load(total) + sum[j][v]);
      }
    }
    first = false;
  } while (k < words);
  next_weights = reads;
}

// Which of a product's activations lie in memory as panels, and not as rows. A panel takes the place of its rows.
enum class AsPanels { kNeither, kInput, kOutput };

// One thread's part of a product.
template <class Format>
class PanelProduct {
 public:
  PanelProduct(const Linear& a, Team& team, AsPanels as_panels = AsPanels::kNeither)
      : a_(a),
        as_panels_(as_panels),
        words_(a.depth / Format::kPerWord),
        in_place_(all_weights(a, Format::in_place)),
        all_panels_(a.rows, ceil_div(a.rows, Format::kRows), team.size()),
        split_(split_work(a, all_panels_.count(), words_, in_place_, team.size())),
        group_vectors_(std::min(ceil_div(all_panels_.count(), split_.groups) * kPanelVectors, ceil_div(a.rows, Format::kRows))) {
    const int64_t group_lanes = group_vectors_ * kLanes, block = split_.block_size;
    const int64_t sizes[] = {as_panels == AsPanels::kInput ? 0 : words_ * group_lanes, block * group_lanes,
                             in_place_ ? 0 : block * kCopyStride};
    float* next = team.scratch(sizes[0] + 2 * sizes[1] + sizes[2]);
    group_ = std::exchange(next, next + sizes[0]);
    for (float*& totals : totals_) totals = std::exchange(next, next + sizes[1]);
    copy_ = next;
  }

  void run(Team& team) {
    const Blocks blocks(a_, split_.block_size);
    const int64_t n_blocks = blocks.count();
    int64_t taken_group = -1;
    team.for_each(split_.groups * n_blocks, [&](int64_t item) {
      const int64_t group = item / n_blocks;
      const Block block = blocks[item % n_blocks];
      if (std::exchange(taken_group, group) != group) take_group(share(all_panels_.count(), split_.groups, group));
      if (!n_panels_) return;
      if (a_.gated) multiply(block, 0, weights(block, 1));
      multiply(block, a_.gated, weights(blocks[(item + 1) % n_blocks], 0));
    });
  }

 private:
  static constexpr int64_t kCopyStride = kSumWords + 16;  // so that a tile's rows fall in different cache sets

  // Some vectors of the packed group, as [words, vectors, kLanes].
  struct Panel {
    const float* data;
    int64_t first_vector, vectors;  // in the group
    int64_t first_row, rows;        // in x
  };

  Matrix weights(const Block& block, int half) const { return from(a_.parts[block.part + half].weight, block.feature, 0); }

  // Packs its panels, unless x lies so already.
  void take_group(const Range& group) {
    n_panels_ = 0;
    int64_t first = 0;
    for (int64_t p = group.begin; p < group.begin + group.size; p++) {
      const auto [begin, vectors] = all_panels_[p];
      if (!vectors) continue;
      const int64_t row = begin * Format::kRows, rows = std::min(vectors * Format::kRows, a_.rows - row);
      float* const data = as_panels_ == AsPanels::kInput ? at<float>(a_.x, row) : group_ + first * kLanes * words_;
      if (as_panels_ != AsPanels::kInput) Format::pack(from(a_.x, row, 0), rows, words_, data, vectors * kLanes);
      panels_[n_panels_++] = {data, std::exchange(first, first + vectors), vectors, row, rows};
    }
    slice_words_ = in_place_ ? slice_words(words_, first) : kSumWords;
  }

  // The features from `column` on, of an output that lies as panels. Each vector is a row of the result.
  Matrix output_panel(const Panel& panel, int64_t column) const {
    return {at<float>(a_.out, panel.first_row, column * panel.vectors * kLanes), Dtype::kFloat32, kLanes, 1};
  }

  // The half of a strip's output that one of its two tiles prefetches.
  RowPrefetcher<Access::kWrite> claim_output(const Block& strip, const Panel& panel, bool second) const {
    const bool is_panel = as_panels_ == AsPanels::kOutput;
    const Matrix lines = is_panel ? output_panel(panel, strip.column) : from(a_.out, panel.first_row, strip.column);
    const int64_t count = is_panel ? strip.size * panel.vectors : panel.rows, half = ceil_div(count, 2);
    return {from(lines, second ? count - half : 0, 0), half, 1};
  }

  // Multiplies the group by a block's weights, or by one half of them if gated. The weights of `next` will follow.
  void multiply(const Block& block, int half, const Matrix& next) {
    int64_t k = 0;
    do {
      const int64_t words = std::min(slice_words_, words_ - k);
      const Matrix slice = from(weights(block, half), 0, k * Format::kPerWord);
      multiply_slice(block, half, {k, words}, slice, k + words == words_ ? next : from(slice, 0, words * Format::kPerWord));
      k += words;
    } while (k < words_);
  }

  // A strip is stored as soon as one panel has its totals, so that the stores drain behind the next tile's arithmetic.
  void multiply_slice(const Block& block, int half, const Range& words, const Matrix& w, const Matrix& next) {
    static constexpr std::array kTiles{multiply_tile<Format, 1>, multiply_tile<Format, 2>, multiply_tile<Format, 3>};
    const bool finishes = words.begin + words.size == words_ && half == a_.gated;
    const bool keeps_totals = words.size < words_ || a_.gated;  // otherwise all strips take turns in the same memory
    const char* const source = static_cast<const char*>(in_place_ ? w.data : copy_);
    const int64_t row_bytes = in_place_ ? w.row_stride * element_bytes(w) : 4 * kCopyStride;
    if (!in_place_) Format::copy(w, block.size, words.size, copy_, kCopyStride);

    // Weights that are read in place are fetched one tile ahead, and the others one copy ahead.
    const int64_t tiles_ahead = in_place_ ? 1 : ceil_div(block.size, kTileFeatures);
    const int64_t instalments = tiles_ahead * n_panels_ * (words.size * Format::kWordBytes / kCacheLine);
    Prefetcher next_weights(in_place_ ? w : next, tiles_ahead * kTileFeatures, words.size * Format::kPerWord, instalments);
    next_weights.start(next.data);

    for (int64_t j = 0; j < block.size; j += kTileFeatures) {
      const Tile tile{source + j * row_bytes, row_bytes, block.size - j, words.size};
      const bool last_tile = tile.features <= kTileFeatures;
      if (in_place_) next_weights.start(last_tile ? next.data : tile.data + kTileFeatures * row_bytes);
      const int64_t in_strip = j % kLanes, first = j - in_strip;
      const Block strip{block.part, block.feature + first, std::min<int64_t>(kLanes, block.size - first), block.column + first};
      for (int64_t p = 0; p < n_panels_; p++) {
        const Panel& panel = panels_[p];
        const int64_t offset = (keeps_totals ? first * group_vectors_ * kLanes : 0) + panel.first_vector * kSquare;
        const auto output = finishes ? claim_output(strip, panel, in_strip) : RowPrefetcher<Access::kWrite>();
        kTiles[panel.vectors - 1](panel.data + words.begin * panel.vectors * kLanes, tile, words.begin == 0,
                                  totals_[half] + offset + in_strip * kLanes, next_weights, output);
        if (finishes && (in_strip || last_tile)) store_strip(strip, panel, offset);
      }
    }
  }

  void store_strip(const Block& strip, const Panel& panel, int64_t offset) const {
    if (as_panels_ == AsPanels::kOutput) {
      for (int64_t v = 0; v < panel.vectors; v++, offset += kSquare) {
        const Sums sums{totals_[0] + offset, totals_[1] + offset, kLanes};
        finish_feature_major(a_, strip, sums, at<float>(output_panel(panel, strip.column), v), panel.vectors * kLanes);
      }
      return;
    }
    constexpr int kRowLanes = kLanes / Format::kRows;
    alignas(Vec) float sums[2][kPanelVectors * Format::kRows * kLanes];  // [half, row, feature]
    for (int half = 0; half <= a_.gated; half++) {
      for (int64_t v = 0; v < panel.vectors; v++) {
        Vec x[kLanes];
        FASTTX_UNROLL for (int i = 0; i < kLanes; i++) x[i] = load(totals_[half] + offset + v * kSquare + i * kLanes);
        transpose(x);
        FASTTX_UNROLL for (int row = 0; row < Format::kRows; row++) {
          FASTTX_UNROLL for (int i = 1; i < kRowLanes; i++) x[row * kRowLanes] += x[row * kRowLanes + i];
          store(sums[half] + (v * Format::kRows + row) * kLanes, x[row * kRowLanes]);
        }
      }
    }
    finish(a_, strip, {sums[0], sums[1], kLanes}, panel.first_row, panel.rows);
  }

  const Linear& a_;
  const AsPanels as_panels_;
  const int64_t words_;  // the depth
  const bool in_place_;
  const Panels all_panels_;
  const Split split_;
  const int64_t group_vectors_;  // at most
  float *group_, *copy_;
  float* totals_[2];  // [strip, vector, feature, lane]; the second is for a gate
  Panel panels_[kMaxGroupPanels];
  int64_t n_panels_ = 0, slice_words_ = 0;
};

}  // namespace

bool has_bf16_products([[maybe_unused]] const Linear& a) {
#ifdef __AVX512F__
  return Bf16Pairs::serves(a);
#else
  return false;
#endif
}

void linear_by_panels(const Linear& a, Team& team) {
#ifdef __AVX512F__
  if (FourBf16Rows::serves(a)) return PanelProduct<FourBf16Rows>(a, team).run(team);
  if (Bf16Pairs::serves(a)) return PanelProduct<Bf16Pairs>(a, team).run(team);
#endif
  if (FourRows::serves(a)) return PanelProduct<FourRows>(a, team).run(team);
  PanelProduct<Floats>(a, team).run(team);
}

void feed_forward_by_panels(const FeedForward& a, Team& team) {
  PanelProduct<Floats>(a.up, team, AsPanels::kOutput).run(team);
  PanelProduct<Floats>(a.down, team, AsPanels::kInput).run(team);
}

}  // namespace fasttx::FASTTX_ISA
