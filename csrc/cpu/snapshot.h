// A shortcut for fasttx/runtime/fingerprint.py, which decides what to watch and has the last word on any difference.
//
// The kernels push a model's Python objects out of every cache, so a check spends its time waiting for memory. This one
// compares addresses without touching what they point to, and prefetches what it must read.
#pragma once

#include <Python.h>

#include <cstdint>
#include <vector>

#include "dlpack.h"

namespace fasttx {

// It owns no reference, so the collector sees every cycle. The caller keeps all that it watches alive, and holds the GIL.
class Snapshot {
 public:
  // `exchange_api` is the capsule of DLPack's C interface that the tensors' class offers.
  explicit Snapshot(PyObject* exchange_api) : reader_(exchange_api) {}

  void watch_values(PyObject* table);  // the keys and values of a dict, or the items of a list
  void watch_class(PyObject* object);
  void watch_attribute(PyObject* owner, PyObject* name, PyObject* value);  // an absent one counts as None
  void watch_layout(PyObject* tensor);                                     // with its dtype and requires_grad

  // True only if nothing has changed. It raises nothing, and is false if anything could not be read.
  bool holds() const;

 private:
  struct Table {
    PyObject* object;
    size_t begin, end;  // in values_
  };
  struct Instance {
    PyObject* object;
    PyTypeObject* type;
  };
  struct Attribute {
    PyObject *owner, *name, *value;
  };
  struct Global {  // an attribute of a plain module, and where its entry lies
    Attribute attribute;
    PyObject* dict;
    Py_ssize_t position;
  };
  struct Layout {
    PyObject* tensor;
    const int64_t* shape;  // only to prefetch
    size_t begin, end;     // in words_
  };

  template <class Visit>
  bool for_each_word(PyObject* tensor, DLTensor& view, Visit visit) const;
  bool tables_hold() const;
  bool attributes_hold() const;
  bool layouts_hold() const;

  TensorReader reader_;
  bool complete_ = true;  // all could be read at first
  std::vector<PyObject*> empty_dicts_, values_;
  std::vector<Table> tables_;
  std::vector<Instance> instances_;
  std::vector<Global> globals_;
  std::vector<Attribute> attributes_;
  std::vector<Layout> layouts_;
  std::vector<int64_t> words_;
};

}  // namespace fasttx
