// Rotary positions, and the RMS norm of each head before them. A row's angles are fp32 whatever its dtype, and serve all
// its heads.
#include <cmath>

#include "rows.h"

namespace fasttx::FASTTX_ISA {
namespace {

// One head of a row, by its place in the output.
struct Head {
  int64_t source, target;  // its first column in the input, and in the output
  int64_t turned;          // how many of its features turn
  int norm;                // the group whose norm it takes, or -1
};

// What one thread keeps in its scratch.
class Rotator {
 public:
  Rotator(const Rotation& r, Team& team) : r_(r), stride_(round_up(r.dim, kLanes)), own_(team.scratch(5 * stride_)) {
    for (int group = 0; group < 2; group++) {
      const HeadGroup& g = r.groups[group];
      if (!g.weight) continue;
      for_each_vector(r.dim, [&](int64_t i, int n) { store(gain(group) + i, load(g.weight, 0, i, n) + g.offset); });
    }
  }

  float* gain(int group) const { return own_ + (2 + group) * stride_; }  // the weight with its offset
  float* spare() const { return own_ + 4 * stride_; }                    // room for one head

  // Works out the factors of each turned feature and of its partner. A `direction` of -1 turns back.
  void start_row(int64_t row, float direction) {
    const float position = read_index(r_.positions.data, r_.positions.bytes, row);
    float* const partner = own_ + stride_;
    for (int64_t i = 0; i < r_.pairs; i++) {
      const float angle = position * load(r_.inv_freq, 0, i, 1)[0];
      const int64_t first = r_.interleaved ? 2 * i : i, second = r_.interleaved ? 2 * i + 1 : i + r_.pairs;
      own_[first] = own_[second] = std::cos(angle) * r_.scale;
      partner[second] = std::sin(angle) * r_.scale * direction;
      partner[first] = -partner[second];
    }
  }

  FASTTX_INLINE Head head(int64_t i) const {
    const int64_t third = r_.heads / 3, place = r_.by_head ? i % third * 3 + i / third : i;
    const int group = i >= r_.groups[0].heads;
    const bool turns = i < r_.groups[0].heads + r_.groups[1].heads;
    return {place * r_.dim, i * r_.dim, turns ? 2 * r_.pairs : 0, turns && r_.groups[group].weight ? group : -1};
  }

  // 1 / the root mean square of a head of the input.
  FASTTX_INLINE float inverse_rms(const Matrix& x, int64_t row, const Head& h) const {
    Vec squares{};
    for_each_vector(r_.dim, [&](int64_t i, int n) __attribute__((always_inline)) {
      const Vec value = load(x, row, h.source + i, n);
      squares = fma(value, value, squares);
    });
    return 1 / std::sqrt(reduce_sum(squares) / r_.dim + r_.groups[h.norm].eps);
  }

  // Takes n features of a head at a time from read(i, n), and gives them to write(i, value, n).
  template <class Read, class Write>
  FASTTX_INLINE void turn(const Head& h, Read read, Write write) const {
    const float *const own = own_, *const partner = own_ + stride_;
    const int64_t pairs = r_.pairs, turned = h.turned;
    const auto mix = [&](int64_t i, int n, Vec value, Vec other) __attribute__((always_inline)) {
      write(i, fma(other, load(partner + i, n), value * load(own + i, n)), n);
    };
    if (r_.interleaved) {
      for_each_vector(turned, [&](int64_t i, int n) __attribute__((always_inline)) {
        const Vec value = read(i, n);
        mix(i, n, value, swap_neighbours(value));
      });
    } else {
      for_each_vector(turned / 2, [&](int64_t i, int n) __attribute__((always_inline)) {
        const Vec first = read(i, n), second = read(i + pairs, n);
        mix(i, n, first, second);
        mix(i + pairs, n, second, first);
      });
    }
    for_each_vector(r_.dim - turned, [&](int64_t i, int n) __attribute__((always_inline)) {
      write(turned + i, read(turned + i, n), n);
    });
  }

 private:
  const Rotation r_;
  const int64_t stride_;
  float* const own_;
};

FASTTX_INLINE auto reader(const Matrix m, int64_t row, int64_t start) {
  return [=](int64_t i, int n) __attribute__((always_inline)) { return load(m, row, start + i, n); };
}

FASTTX_INLINE auto writer(const Matrix m, int64_t row, int64_t start) {
  return [=](int64_t i, Vec value, int n) __attribute__((always_inline)) { store(m, row, start + i, value, n); };
}

void forward_head(const Rotary& a, const Rotator& rotator, int64_t row, const Head& h) {
  const auto x = reader(a.x, row, h.source);
  const auto out = writer(a.out, row, h.target);
  if (h.norm < 0) return rotator.turn(h, x, out);
  const float scale = rotator.inverse_rms(a.x, row, h), *const gain = rotator.gain(h.norm);
  rotator.turn(h, [&](int64_t i, int n) __attribute__((always_inline)) { return x(i, n) * scale * load(gain + i, n); }, out);
}

// `sums` gathers the gradients of the two weights.
void backward_head(const RotaryBackward& a, const Rotator& rotator, int64_t row, const Head& h, float* sums, int64_t stride) {
  const auto dout = reader(a.dout, row, h.target);
  const auto dx = writer(a.dx, row, h.source);
  if (h.norm < 0) return rotator.turn(h, dout, dx);
  float* const dy = rotator.spare();
  rotator.turn(h, dout, [&](int64_t i, Vec value, int n) __attribute__((always_inline)) { store(dy + i, value, n); });
  const auto x = reader(a.x, row, h.source);
  const float scale = rotator.inverse_rms(a.x, row, h), *const gain = rotator.gain(h.norm);
  Vec along{};
  for_each_vector(a.rotation.dim, [&](int64_t i, int n) __attribute__((always_inline)) {
    const Vec dgain = load(dy + i, n) * (x(i, n) * scale);
    add_to(sums + h.norm * stride + i, dgain);
    along = fma(dgain, load(gain + i), along);
  });
  const float mean_along = reduce_sum(along) / a.rotation.dim;
  for_each_vector(a.rotation.dim, [&](int64_t i, int n) __attribute__((always_inline)) {
    dx(i, (load(dy + i, n) * load(gain + i) - x(i, n) * scale * mean_along) * scale, n);
  });
}

}  // namespace

template <>
void run(const Rotary& a, Team& team) {
  Rotator rotator(a.rotation, team);
  for_each_row(team, a.rows, a.rotation.heads * a.rotation.dim, [&](int64_t row) {
    rotator.start_row(row, 1);
    for (int64_t i = 0; i < a.rotation.heads; i++) forward_head(a, rotator, row, rotator.head(i));
  });
}

template <>
void run(const RotaryBackward& a, Team& team) {
  Rotator rotator(a.rotation, team);
  sum_over_rows(team, a.rows, a.rotation.dim, a.dweights, [&](int64_t row, float* sums, int64_t stride) {
    rotator.start_row(row, -1);
    for (int64_t i = 0; i < a.rotation.heads; i++) backward_head(a, rotator, row, rotator.head(i), sums, stride);
  });
}

}  // namespace fasttx::FASTTX_ISA
