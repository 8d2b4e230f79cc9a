// The prefetches that ride along with a product's loops. A burst would stall them, so they go in instalments. They fetch
// into the L1 cache, which measured up to 10% faster than asking only for the L2.
#pragma once

#include <utility>

#include "rows.h"

namespace fasttx::FASTTX_ISA {

// The address need not be valid.
FASTTX_INLINE void prefetch(const void* p, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + bytes));
}

// Fetches a matrix in the order in which it lies, which measured 2 to 3% faster than a stream for each row.
class Prefetcher {
 public:
  Prefetcher() = default;
  // For matrices [rows, columns] with the strides of `like`.
  Prefetcher(const Matrix& like, int64_t rows, int64_t columns, int64_t instalments) {
    const bool by_rows = like.column_stride == 1;
    int64_t runs = by_rows ? rows : columns;
    run_bytes_ = round_up((by_rows ? columns : rows) * element_bytes(like), kCacheLine);
    stride_ = (by_rows ? like.row_stride : like.column_stride) * element_bytes(like);
    if (stride_ == run_bytes_) stride_ = run_bytes_ *= std::exchange(runs, 1);
    instalment_ = ceil_div(runs * run_bytes_ / kCacheLine, std::max<int64_t>(instalments, 1));
  }

  // The address need not be valid.
  void start(const void* corner) {
    next_ = reinterpret_cast<uintptr_t>(corner);
    run_end_ = next_ + run_bytes_;
  }

  FASTTX_INLINE void advance() {
    _Pragma("GCC unroll 1") for (int64_t i = instalment_; i > 0; i--) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_));
      next_ += kCacheLine;
      if (__builtin_expect(next_ == run_end_, false)) {
        run_end_ += stride_;
        next_ = run_end_ - run_bytes_;
      }
    }
  }

 private:
  uintptr_t next_ = 0, run_end_ = 0;
  int64_t run_bytes_ = 0, stride_ = 0, instalment_ = 0;
};

enum class Access { kRead, kWrite };

// Fetches the first columns of some rows, a row at a time. To write them it takes ownership, since another core has often
// read them last. The addresses need not be valid.
template <Access kAccess>
class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  RowPrefetcher(const Matrix& m, int64_t rows, int64_t columns)
      : next_(reinterpret_cast<uintptr_t>(m.data)),
        stride_(m.row_stride * element_bytes(m)),
        bytes_(columns * element_bytes(m)),
        rows_(m.column_stride == 1 ? rows : 0) {}

  // With kOneLine, only the row's first cache line.
  template <bool kOneLine = false>
  FASTTX_INLINE void advance() {
    if (rows_ <= 0) return;
    _Pragma("GCC unroll 1") for (int64_t at = 0; at < (kOneLine ? 1 : bytes_); at += kCacheLine) {
      if constexpr (kAccess == Access::kRead) __builtin_prefetch(reinterpret_cast<const void*>(next_ + at));
      if constexpr (kAccess == Access::kWrite) asm volatile("prefetchw (%0)" : : "r"(next_ + at));  // a no-op on Haswell
    }
    next_ += stride_;
    rows_--;
  }

 private:
  uintptr_t next_ = 0;
  int64_t stride_ = 0, bytes_ = 0, rows_ = 0;
};

}  // namespace fasttx::FASTTX_ISA
