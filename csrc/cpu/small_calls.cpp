#include "small_calls.h"

#include <algorithm>

namespace py = pybind11;

namespace fasttx {
namespace {

std::optional<Dtype> dtype_of(const DLTensor& x) {
  if (x.code == DLTensor::kFloat && x.bits == 32) return Dtype::kFloat32;
  if (x.code == DLTensor::kFloat && x.bits == 16) return Dtype::kFloat16;
  if (x.code == DLTensor::kBfloat && x.bits == 16) return Dtype::kBfloat16;
  return {};
}

// The number of elements, or 0 unless they are contiguous.
int64_t contiguous_size(const DLTensor& x) {
  int64_t size = 1;
  for (int axis = x.ndim - 1; axis >= 0; size *= x.shape[axis--]) {
    if (x.shape[axis] > 1 && x.strides[axis] != size) return 0;
  }
  return size;
}

template <class T>
bool is_within(const DLTensor& m, int64_t low, int64_t high) {
  for (int64_t row = 0; row < m.shape[0]; row++) {
    const T* x = reinterpret_cast<const T*>(m.data + m.byte_offset) + row * m.strides[0];
    for (int64_t n = m.shape[1]; n > 0; n--, x += m.strides[1]) {
      if (*x < low || *x > high) return false;
    }
  }
  return true;
}

}  // namespace

// A nested or sparse tensor cannot be read. One whose storage was freed, or holds zeros that torch has not written out,
// lies at its offset from a null pointer.
std::optional<DLTensor> SmallCalls::read_plain(py::handle tensor) const {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* const offset = PyUnicode_InternFromString("storage_offset");
  const auto call = [&](PyObject* method) {
    PyObject* const result = PyObject_CallMethodNoArgs(tensor.ptr(), method);
    return result ? py::reinterpret_steal<py::object>(result).cast<int64_t>() : throw py::error_already_set();
  };
  const auto is_own_type = [&](py::handle type) { return type.is(py::type::handle_of(tensor)); };
  DLTensor x;
  if (std::none_of(plain_types_.begin(), plain_types_.end(), is_own_type) || !reader_.read(tensor.ptr(), x)) {
    PyErr_Clear();
    return {};
  }
  const bool has_memory = reinterpret_cast<int64_t>(x.data + x.byte_offset) != call(offset) * x.bits / 8;
  return x.device_type == DLTensor::kCpu && has_memory && !call(is_neg) ? std::optional(x) : std::nullopt;
}

bool SmallCalls::all_within(py::handle matrix, int64_t low, int64_t high) const {
  const auto m = read_plain(matrix);
  if (!m || m->ndim != 2) return false;
  if (m->code == DLTensor::kInt && m->bits == 64) return is_within<int64_t>(*m, low, high);
  if (m->code == DLTensor::kInt && m->bits == 32) return is_within<int32_t>(*m, low, high);
  return m->code == DLTensor::kBool && is_within<uint8_t>(*m, low, high);
}

py::object SmallCalls::add_norm(const Target& target, py::handle x, py::handle residual, const Norm& norm, bool keep_total,
                                bool grad_enabled, py::handle allocate) const {
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  const auto first = read_plain(x);
  const int64_t size = first && first->ndim && dtype_of(*first) ? contiguous_size(*first) : 0;
  if (!size) return py::none();
  const int64_t* const end = first->shape + first->ndim;
  const int64_t width = end[-1];

  bool fits = true;
  const auto operand = [&](py::handle tensor, int ndim) {  // which has the last `ndim` dimensions of x
    if (tensor.is_none()) return Matrix{};
    const auto m = tensor.is(x) ? first : read_plain(tensor);
    fits = fits && m && dtype_of(*m) == dtype_of(*first) && std::equal(m->shape, m->shape + m->ndim, end - ndim, end) &&
           contiguous_size(*m) && !(grad_enabled && py::getattr(tensor, requires_grad).ptr() == Py_True);
    return fits ? Matrix{m->data + m->byte_offset, *dtype_of(*m), width, 1} : Matrix{};
  };
  AddNorm a{};
  a.rows = {size / width}, a.width = width, a.kind = norm.kind, a.eps = norm.eps, a.offset = norm.offset;
  a.terms = {{{operand(x, first->ndim), nullptr, 0, a.rows}, {operand(residual, first->ndim), nullptr, 0, a.rows}}};
  a.weight = operand(norm.weight, 1), a.bias = operand(norm.bias, 1);
  if (!fits) return py::none();
  const py::object y = allocate(x), total = keep_total ? allocate(x) : py::none();
  a.y = operand(y, first->ndim), a.total = operand(total, first->ndim);
  if (!fits) return py::none();
  {
    py::gil_scoped_release released;
    run_now(target, a);
  }
  return py::make_tuple(y, total);
}

}  // namespace fasttx
