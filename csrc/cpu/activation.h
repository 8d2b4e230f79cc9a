// The activations, on vectors.
#pragma once

#include <type_traits>

#include "vector.h"

namespace fasttx::FASTTX_ISA {

// log2 Phi(-|x|), up to |x| = 6, past which Phi is below 1e-9. The series is a minimax fit, weighted so that Phi is
// closer than fp32's own rounding of 1 + erf.
FASTTX_INLINE Vec log2_normal_tail(Vec x) {
  constexpr float kSeries[] = {-1.0f, -1.15110641f, -0.459195662f, -0.0525393108f, 0.00713184185f,
                               -0.00019330176f, -0.000161404811f, 3.3895427e-05f, -2.35727118e-06f};
  return polynomial(min(magnitude(x), splat(6.0f)), kSeries);
}

// (1 + tanh(u)) / 2 = sigmoid(2 u), so the tanh form of gelu is x sigmoid(kLinear x + kCubic x^3).
constexpr double kLinear = 2 * 0.7978845608028654, kCubic = kLinear * 0.044715;

// An activation is one long chain of dependent steps, so few of them fit in flight. A loop over this first half and then
// one over the second takes two thirds of the time.
template <Activation kActivation>
FASTTX_INLINE Vec begin_activation(Vec x) {
  if constexpr (kActivation == Activation::kGelu) return log2_normal_tail(x);
  if constexpr (kActivation == Activation::kGeluTanh) return exp(x * fma(x * x, splat(-kCubic), splat(-kLinear)));
  if constexpr (kActivation == Activation::kSilu) return exp(-x);
  return x;
}

template <Activation kActivation>
FASTTX_INLINE Vec end_activation(Vec x, Vec begun) {
  if constexpr (kActivation == Activation::kGelu) {  // max(x, 0) - |x| Phi(-|x|)
    const Vec a = magnitude(x), positive = max(Vec{}, x);
    return a < 6.0f ? fma(-a, exp2_in_range(begun), positive) : positive;
  }
  if constexpr (kActivation == Activation::kGeluTanh || kActivation == Activation::kSilu) return x / (1.0f + begun);
  if constexpr (kActivation == Activation::kRelu) return max(Vec{}, x);
  return x;
}

template <Activation kActivation>
FASTTX_INLINE Vec activate(Vec x) {
  return end_activation<kActivation>(x, begin_activation<kActivation>(x));
}

// The derivative of x sigmoid(u), where `du` is du/dx. x du may overflow where `smaller` is 0, so that product is never formed.
FASTTX_INLINE Vec slope_of_sigmoid_gate(Vec x, Vec u, Vec du) {
  const Vec e = exp(-magnitude(u)), larger = 1.0f / (1.0f + e), smaller = e * larger;
  return fma(x, (du * larger) * smaller, u < 0.0f ? smaller : larger);
}

// The derivative of `activate`, for all kinds but ReLU.
template <Activation kActivation>
FASTTX_INLINE Vec slope(Vec x) {
  if constexpr (kActivation == Activation::kGelu) {
    const Vec tail = magnitude(x) < 6.0f ? exp2_in_range(log2_normal_tail(x)) : Vec{};
    return fma(x * 0.3989422804f, exp(-0.5f * x * x), x < 0.0f ? tail : 1.0f - tail);
  }
  if constexpr (kActivation == Activation::kGeluTanh) {
    return slope_of_sigmoid_gate(x, x * fma(x * x, splat(kCubic), splat(kLinear)), fma(x * x, splat(3 * kCubic), splat(kLinear)));
  }
  if constexpr (kActivation == Activation::kSilu) return slope_of_sigmoid_gate(x, x, splat(1.0f));
  return splat(1.0f);
}

// The gradient of `activate`'s input. As in torch, an inactive ReLU gives 0 even for an infinite `grad`.
template <Activation kActivation>
FASTTX_INLINE Vec backpropagate(Vec x, Vec grad) {
  if constexpr (kActivation == Activation::kRelu) return x <= 0.0f ? Vec{} : grad;
  return grad * slope<kActivation>(x);
}

// Calls use(kind), where decltype(kind)::value is `activation`.
template <class Use>
FASTTX_INLINE decltype(auto) with_activation(Activation activation, Use&& use) {
  switch (activation) {
    case Activation::kGelu: return use(std::integral_constant<Activation, Activation::kGelu>{});
    case Activation::kGeluTanh: return use(std::integral_constant<Activation, Activation::kGeluTanh>{});
    case Activation::kSilu: return use(std::integral_constant<Activation, Activation::kSilu>{});
    case Activation::kRelu: return use(std::integral_constant<Activation, Activation::kRelu>{});
    default: return use(std::integral_constant<Activation, Activation::kIdentity>{});
  }
}

}  // namespace fasttx::FASTTX_ISA
