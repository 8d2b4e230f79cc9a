// Runs one step, or a recorded list of them in one parallel region.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>
#include <vector>

#include "api.h"
#include "team.h"

namespace fasttx {

enum class Isa { kNone, kAvx2, kAvx512 };

// The best instruction set that this processor and its operating system support.
Isa best_isa();

struct Target {
  Isa isa;
  int threads;
};

void run_now(const Target& target, const Step& step);

// In a recorded step, a pointer with kRelative set is a buffer's number and an offset into that buffer, and a Count
// of -1 - i stands for the replay's count i.
constexpr uint64_t kRelative = uint64_t{1} << 63;
constexpr int kOffsetBits = 40;

class Program {
 public:
  // A part of the workspace: which count gives its rows, the bytes of one row, and the multiple that its rows fill up to.
  using Slot = std::array<int64_t, 3>;

  // Buffer b lies in place places[b], which counts through a replay's addresses and then through the slots.
  Program(std::vector<Step> steps, std::vector<int64_t> places, std::vector<Slot> slots)
      : steps_(std::move(steps)), places_(std::move(places)), slots_(std::move(slots)) {}

  // Changes nothing in the program, so callers may overlap if each has its own `workspace`.
  void replay(const Target& target, Arena& workspace, std::vector<uintptr_t> addresses,
              const std::vector<int64_t>& counts) const;

 private:
  std::vector<Step> steps_;
  std::vector<int64_t> places_;
  std::vector<Slot> slots_;
};

template <class T, class = void>
constexpr bool kHasFields = false;
template <class T>
constexpr bool kHasFields<T, std::void_t<decltype(&T::fields)>> = true;

template <class T>
constexpr bool kIsArray = false;
template <class T, std::size_t N>
constexpr bool kIsArray<std::array<T, N>> = true;

// Calls visit(member) for each member of a struct of api.h, or for each element of an array.
template <class T, class Visit>
void for_each_member(T& value, Visit&& visit) {
  if constexpr (kHasFields<T>) {
    std::apply([&](auto&... members) { (visit(members), ...); }, value.fields());
  } else {
    for (auto& element : value) visit(element);
  }
}

}  // namespace fasttx
