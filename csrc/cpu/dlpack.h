// Reads a tensor's layout through the C interface of DLPack that its class offers, and so without torch's headers.
#pragma once

#include <Python.h>

#include <cstdint>

namespace fasttx {

// The layouts of version 1 of DLPack's ABI, as far as they are needed.
struct DLTensor {
  enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6 };
  static constexpr int32_t kCpu = 1;

  char* data;
  int32_t device_type, device_id, ndim;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

class TensorReader {
 public:
  // With anything but a capsule of that interface, it reads no tensor.
  explicit TensorReader(PyObject* capsule) {
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (!api) PyErr_Clear();
    if (api && api->major == 1) view_ = api->view;
  }

  // `out` is valid while the tensor keeps its layout. If it is false, a Python error may be set.
  bool read(PyObject* tensor, DLTensor& out) const { return view_ && !view_(tensor, &out) && (!out.ndim || out.strides); }

 private:
  struct ExchangeApi {
    uint32_t major, minor;
    void* unused[4];
    int (*view)(void* tensor, DLTensor* out);  // dltensor_from_py_object_no_sync; may be null
  };

  decltype(ExchangeApi::view) view_ = nullptr;
};

}  // namespace fasttx
