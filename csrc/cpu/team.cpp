#include "team.h"

#include <immintrin.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <exception>
#include <new>
#include <thread>
#include <vector>

namespace fasttx {
namespace {

// libgomp's threads do not survive a fork, and a child that asks for them hangs.
std::atomic<bool> started_threads{false}, lost_threads{false};
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { lost_threads = started_threads.load(); });

// What stays allocated after a call: for each thread's scratch, and for each calling thread's shared buffer. A call that
// needs more is long enough to hide its page faults.
constexpr int64_t kMaxKeptScratchBytes = 16 << 20, kMaxKeptSharedBytes = 32 << 20;

struct TeammateFailed {};

Arena& own_scratch() {
  static thread_local Arena arena;
  return arena;
}

// Most waits end within microseconds. In a longer one, the thread that is awaited probably needs this core.
void back_off(int64_t attempt) {
  if (attempt < 1000) {
    _mm_pause();
  } else if (attempt < 3000) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

}  // namespace

char* Arena::reserve(int64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  const bool reuse = bytes == capacity_;  // so that the sanitizer sees the exact bounds
  const int64_t alignment = kCacheLine, size = bytes;
#else
  const bool reuse = bytes <= capacity_;
  const int64_t alignment = bytes < kHugePage / 8 ? kCacheLine : kHugePage, size = round_up(bytes, alignment);
#endif
  if (reuse) return data_;
  release();
  if (posix_memalign(reinterpret_cast<void**>(&data_), alignment, size)) throw std::bad_alloc();
  if (alignment == kHugePage) madvise(data_, size, MADV_HUGEPAGE);
  capacity_ = size;
  return data_;
}

void Arena::release() {
  std::free(data_);
  data_ = nullptr;
  capacity_ = 0;
}

struct Team::State {
  std::vector<Tickets> tickets;
  Arena& shared;
  std::exception_ptr error = nullptr;
  alignas(kCacheLine) std::atomic<uint64_t> arrivals{0};
  alignas(kCacheLine) std::atomic<uint64_t> round{0};
  std::atomic<bool> failed{false};
};

Team::Team(State& state, int index, int size)
    : state_(state), tickets_(state.tickets.data()), scratch_(own_scratch()), index_(index), size_(size) {}

void Team::run(int threads, const std::function<void(Team&)>& body) {
  static thread_local Arena shared;  // each caller has its own, as it has its own OpenMP threads
  if (threads < 1 || lost_threads) threads = 1;
  const ArenaLimit shared_limit(shared, kMaxKeptSharedBytes);
  State state{std::vector<Tickets>(threads), shared};
  const auto member = [&](int index, int size) {
    const ArenaLimit scratch_limit(own_scratch(), kMaxKeptScratchBytes);
    try {
      Team team(state, index, size);
      body(team);
    } catch (...) {
      if (!state.failed.exchange(true)) state.error = std::current_exception();
    }
  };
  if (threads == 1) {
    member(0, 1);
  } else {
    started_threads = true;
#pragma omp parallel num_threads(threads)
    member(omp_get_thread_num(), omp_get_num_threads());
  }
  if (state.error) std::rethrow_exception(state.error);
}

void Team::barrier() {
  round_++;
  tickets_[index_].taken[round_ % 2].store(0, std::memory_order_relaxed);
  if (state_.arrivals.fetch_add(1, std::memory_order_acq_rel) + 1 == round_ * size_) {
    state_.round.store(round_, std::memory_order_release);
    return;
  }
  for (int64_t attempt = 0; state_.round.load(std::memory_order_acquire) < round_; attempt++) {
    if (state_.failed.load(std::memory_order_relaxed)) throw TeammateFailed();
    back_off(attempt);
  }
}

char* Team::reserve_shared(int64_t bytes) {
  if (bytes > state_.shared.capacity()) {
    barrier();  // every thread has seen the old capacity
    if (index_ == 0) state_.shared.reserve(bytes);
    barrier();
  }
  return state_.shared.reserve(state_.shared.capacity());
}

}  // namespace fasttx
