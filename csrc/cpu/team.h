// The threads that run a kernel or a whole program together, and their memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace fasttx {

constexpr int64_t kCacheLine = 64, kHugePage = 2 << 20;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Memory that is kept from call to call, since fresh pages cost more than a small product.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() { release(); }

  // Aligned to a cache line and uninitialised. Growing drops the contents.
  char* reserve(int64_t bytes);
  void release();
  int64_t capacity() const { return capacity_; }

 private:
  char* data_ = nullptr;
  int64_t capacity_ = 0;
};

// Releases the arena at the end of a scope if its capacity exceeds `max_bytes`.
class ArenaLimit {
 public:
  ArenaLimit(Arena& arena, int64_t max_bytes) : arena_(arena), max_bytes_(max_bytes) {}
  ArenaLimit(const ArenaLimit&) = delete;
  ~ArenaLimit() {
    if (arena_.capacity() > max_bytes_) arena_.release();
  }

 private:
  Arena& arena_;
  const int64_t max_bytes_;
};

// One thread's view of its team.
class Team {
 public:
  // Calls `body` on up to `threads` of torch's OpenMP threads, and rethrows the first exception that any of them threw.
  static void run(int threads, const std::function<void(Team&)>& body);

  int size() const { return size_; }

  // Calls work(i) once for each i < count, and returns when the whole team is done. Every thread must make the same
  // calls of for_each. A thread takes consecutive items from its own share, and then helps with the others' shares.
  template <class Work>
  void for_each(int64_t count, Work&& work) {
    for (int k = 0; k < size_; k++) {
      const int owner = (index_ + k) % size_;
      const int64_t begin = ceil_div(count * owner, size_), share = ceil_div(count * (owner + 1), size_) - begin;
      std::atomic<int64_t>& taken = tickets_[owner].taken[round_ % 2];
      while (taken.load(std::memory_order_relaxed) < share) {
        const int64_t i = taken.fetch_add(1, std::memory_order_relaxed);
        if (i < share) work(begin + i);
      }
    }
    barrier();
  }

  // This thread's own memory, uninitialised and valid until its next call of `scratch`.
  template <class T = float>
  T* scratch(int64_t count) {
    return reinterpret_cast<T*>(scratch_.reserve(count * sizeof(T)));
  }

  // The same, but one buffer for the team. Every thread must ask, for the same count and outside `for_each`.
  template <class T = float>
  T* shared(int64_t count) {
    return reinterpret_cast<T*>(reserve_shared(count * sizeof(T)));
  }

 private:
  struct State;
  struct alignas(kCacheLine) Tickets {
    std::atomic<int64_t> taken[2] = {};  // rounds use the two in turn, so that one can be reset while the other counts
  };

  Team(State& state, int index, int size);
  void barrier();
  char* reserve_shared(int64_t bytes);

  State& state_;
  Tickets* const tickets_;
  Arena& scratch_;
  const int index_, size_;
  uint64_t round_ = 0;
};

}  // namespace fasttx
