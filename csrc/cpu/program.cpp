#include "program.h"

#include <stdexcept>

namespace fasttx {
namespace {

// A workspace stays allocated up to this size. A call that needs more is long enough to hide its page faults.
constexpr int64_t kKeptWorkspace = 256 << 20;

void check(const Target& target) {
  static const Isa best = best_isa();
  if (target.isa == Isa::kNone || target.isa > best) throw std::invalid_argument("this processor lacks that instruction set");
}

template <class Arguments>
void dispatch(Isa isa, const Arguments& arguments, Team& team) {
  isa == Isa::kAvx512 ? avx512::run(arguments, team) : avx2::run(arguments, team);
}

// Turns a recorded step's pointers and counts into those of one replay.
struct Resolver {
  const int64_t* places;
  const uintptr_t* addresses;
  const int64_t* counts;

  template <class T>
  void operator()(T& value) const {
    if constexpr (kHasFields<T> || kIsArray<T>) {
      for_each_member(value, *this);
    } else if constexpr (std::is_same_v<T, Count>) {
      if (value.value < 0) value.value = counts[-1 - value.value];
    } else if constexpr (std::is_pointer_v<T>) {
      const auto bits = reinterpret_cast<uintptr_t>(value);
      const uint64_t buffer = (bits & ~kRelative) >> kOffsetBits, offset = bits % (uint64_t{1} << kOffsetBits);
      if (bits & kRelative) value = reinterpret_cast<T>(addresses[places[buffer]] + offset);
    }
  }
};

}  // namespace

Isa best_isa() {
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return Isa::kNone;  // these come with F16C
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? Isa::kAvx512 : Isa::kAvx2;
}

void run_now(const Target& target, const Step& step) {
  check(target);
  Team::run(target.threads, [&](Team& team) {
    std::visit([&](const auto& arguments) { dispatch(target.isa, arguments, team); }, step);
  });
}

void Program::replay(const Target& target, Arena& workspace, std::vector<uintptr_t> addresses,
                     const std::vector<int64_t>& counts) const {
  check(target);
  const ArenaLimit workspace_limit(workspace, kKeptWorkspace);
  const auto bytes = [&](const Slot& slot) {
    const auto [count, row_bytes, row_multiple] = slot;
    return round_up(round_up(counts.at(count), row_multiple) * row_bytes, kCacheLine);
  };
  int64_t total = 0;
  for (const Slot& slot : slots_) total += bytes(slot);
  auto next = reinterpret_cast<uintptr_t>(workspace.reserve(total));
  for (const Slot& slot : slots_) addresses.push_back(std::exchange(next, next + bytes(slot)));

  const Resolver resolve{places_.data(), addresses.data(), counts.data()};
  Team::run(target.threads, [&](Team& team) {
    const auto run_step = [&](auto arguments) {
      resolve(arguments);
      dispatch(target.isa, arguments, team);
    };
    for (const Step& step : steps_) std::visit(run_step, step);
  });
}

}  // namespace fasttx
