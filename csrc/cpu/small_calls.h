// Calls that take less time than their checks would in Python, and so make those here. Each declines what it cannot
// serve, and Python then takes the usual way, which also words the errors.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "dlpack.h"
#include "program.h"

namespace fasttx {

class SmallCalls {
 public:
  // `plain_types` are the classes of tensors whose memory is what it seems.
  SmallCalls(pybind11::handle exchange_api, pybind11::tuple plain_types)
      : reader_(exchange_api.ptr()), plain_types_(std::move(plain_types)) {}

  // Whether `matrix` is one of integers or flags, and each lies in [low, high].
  bool all_within(pybind11::handle matrix, int64_t low, int64_t high) const;

  struct Norm {
    NormKind kind;
    pybind11::handle weight, bias;  // these and the residual may be None
    float eps, offset;
  };

  // (norm(x + residual), the sum or None) for contiguous operands of one dtype, or else None. With `grad_enabled` it
  // declines any that requires a gradient. `allocate(x)` makes an output.
  pybind11::object add_norm(const Target& target, pybind11::handle x, pybind11::handle residual, const Norm& norm,
                            bool keep_total, bool grad_enabled, pybind11::handle allocate) const;

 private:
  std::optional<DLTensor> read_plain(pybind11::handle tensor) const;

  TensorReader reader_;
  pybind11::tuple plain_types_;
};

}  // namespace fasttx
