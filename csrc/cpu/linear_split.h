// How a product of many rows is cut up: its rows into panels and groups of panels, its features into blocks, and its
// depth into slices. None of it has an effect on the results.
#pragma once

#include <unistd.h>

#include "linear_formats.h"

namespace fasttx::FASTTX_ISA {

constexpr int64_t kSumWords = 256;  // sums restart this often, which keeps them as accurate as MKL's
constexpr int64_t kPanelRows = kPanelVectors * kLanes, kMaxGroupPanels = 288 / kPanelRows;

// Share i of `count` things that are dealt evenly into `shares`.
struct Range {
  int64_t begin, size;
};
inline Range share(int64_t count, int64_t shares, int64_t i) {
  const int64_t begin = count * i / shares;
  return {begin, count * (i + 1) / shares - begin};
}

// The vectors of rows are dealt to their owners, and each owner's to as few panels as hold them. An owner with one vector
// fewer may leave its last panel empty. Only the rows and the threads decide, so one product can write the next's panels.
class Panels {
 public:
  Panels(int64_t rows, int64_t vectors, int threads)
      : vectors_(vectors),
        owners_(rows >= threads * kPanelRows ? threads : 1),
        each_(ceil_div(vectors, owners_ * kPanelVectors)) {}

  int64_t count() const { return owners_ * each_; }

  Range operator[](int64_t i) const {
    const Range owned = share(vectors_, owners_, i / each_);
    const int64_t filled = ceil_div(owned.size, kPanelVectors);
    const Range panel = i % each_ < filled ? share(owned.size, filled, i % each_) : Range{owned.size, 0};
    return {owned.begin + panel.begin, panel.size};
  }

 private:
  int64_t vectors_, owners_, each_;
};

inline int64_t l2_bytes() {
  static const int64_t bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 << 10);
  return bytes;
}

// The team's items are each group of panels times each block of features.
struct Split {
  int64_t groups, block_size;
};

inline Split split_work(const Linear& a, int64_t panels, int64_t words, bool in_place, int threads) {
  // A group's panels should fit the L2 cache, but must have enough rows to pay for fetching, or copying, the weights.
  constexpr int64_t kCachedBytes = 256 << 10, kMaxBytes = 8 << 20;
  const int64_t panel_bytes = kPanelVectors * sizeof(Vec) * std::max<int64_t>(words, 1);
  // A slice of them shares that cache with the copy, the weights for the next copy, and the totals.
  const int64_t beside_copies = l2_bytes() * 3 / 8 / (kPanelVectors * sizeof(Vec) * kSumWords);
  const int64_t least = in_place ? kMaxGroupPanels / 3 : std::min(beside_copies, kMaxGroupPanels);
  const int64_t wanted = std::clamp(ceil_div(kCachedBytes, panel_bytes), least, kMaxGroupPanels);
  Split split{ceil_div(panels, std::clamp<int64_t>(kMaxBytes / panel_bytes, 1, wanted)), 64};
  // With rows of its own, a thread finds its input in its own cache and packs it alone, but repeats any copy of weights.
  if (a.rows >= threads * kPanelRows * (in_place ? 1 : kMaxGroupPanels)) split.groups = round_up(split.groups, threads);
  // Each thread should get several items.
  while (threads > 1 && split.groups * Blocks(a, split.block_size).count() < 4 * threads) {
    if (a.rows >= 2 * split.groups * kPanelRows) {
      split.groups *= 2;
    } else if (split.block_size > 16) {
      split.block_size /= 2;
    } else {
      break;
    }
  }
  return split;
}

// How many words of depth the tiles take together. Every tile reads that much of all the group's panels, so it must stay
// in the L2 cache. Slices end where sums restart.
inline int64_t slice_words(int64_t words, int64_t vectors) {
  const int64_t slices = words * vectors * sizeof(Vec) / (l2_bytes() * 5 / 8) + 1;
  return round_up(ceil_div(words, slices), kSumWords);
}

}  // namespace fasttx::FASTTX_ISA
