#include "snapshot.h"

#include <algorithm>
#include <memory>

#include "team.h"

namespace fasttx {
namespace {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

// In assembly, because GCC drops the calls of a function that does nothing but __builtin_prefetch.
void prefetch(const void* p, int first_line = 0, int last_line = 0) {
  for (int64_t i = first_line; i <= last_line; i++) asm volatile("prefetcht0 (%0,%1)" : : "r"(p), "r"(i * kCacheLine));
}

// Whether test(item) is true of all items. fetch(item) runs some items earlier, and fetch_further(item) in between.
template <class Item, class Fetch, class FetchFurther, class Test>
bool all_prefetched(const std::vector<Item>& items, Fetch fetch, FetchFurther fetch_further, Test test) {
  constexpr size_t kAhead = 8;
  for (size_t i = 0; i < items.size() + 2 * kAhead; i++) {  // an index below 0 wraps, and so is past the end
    if (i < items.size()) fetch(items[i]);
    if (i - kAhead < items.size()) fetch_further(items[i - kAhead]);
    if (i >= 2 * kAhead && !test(items[i - 2 * kAhead])) return false;
  }
  return true;
}

template <class Visit>
bool for_each_item(PyObject* iterable, Visit visit) {
  const Reference list(iterable ? PySequence_Fast(iterable, "expected a dict or a list") : nullptr);
  if (!list) return false;
  PyObject** const first = PySequence_Fast_ITEMS(list.get());
  return std::all_of(first, first + PySequence_Fast_GET_SIZE(list.get()), visit);
}

// Visits the items of a list, or the keys and values of a dict. Returns false as soon as `visit` does, or if `table`
// cannot be read.
template <class Visit>
bool for_each_value(PyObject* table, Visit visit) {
  if (PyDict_CheckExact(table)) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, &key, &value);) {
      if (!visit(key) || !visit(value)) return false;
    }
    return true;
  }
  if (!for_each_item(table, visit)) return false;
  return !PyDict_Check(table) || for_each_item(Reference(PyObject_CallMethod(table, "values", nullptr)).get(), visit);
}

bool has_value(PyObject* owner, PyObject* name, PyObject* expected) {
  const Reference value(PyObject_GetAttr(owner, name));
  if (value) return PyObject_RichCompareBool(value.get(), expected, Py_EQ) == 1;
  if (expected != Py_None || !PyErr_ExceptionMatches(PyExc_AttributeError)) return false;
  PyErr_Clear();
  return true;
}

bool succeeded(bool result) {
  if (!result) PyErr_Clear();
  return result;
}

}  // namespace

template <class Visit>
bool Snapshot::for_each_word(PyObject* tensor, DLTensor& view, Visit visit) const {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  const Reference requires_grad(PyObject_GetAttr(tensor, name));
  if (!requires_grad || !reader_.read(tensor, view)) return false;
  const int64_t words[] = {reinterpret_cast<int64_t>(view.data) + static_cast<int64_t>(view.byte_offset),
                           view.code << 8 | view.bits, view.ndim, requires_grad.get() == Py_True};
  return std::all_of(std::begin(words), std::end(words), visit) && std::all_of(view.shape, view.shape + view.ndim, visit) &&
         std::all_of(view.strides, view.strides + view.ndim, visit);
}

void Snapshot::watch_values(PyObject* table) {
  if ((PyDict_CheckExact(table) || PyODict_CheckExact(table)) && !PyDict_GET_SIZE(table)) return empty_dicts_.push_back(table);
  const size_t begin = values_.size();
  complete_ &= succeeded(for_each_value(table, [&](PyObject* value) { return values_.push_back(value), true; }));
  tables_.push_back({table, begin, values_.size()});
}

void Snapshot::watch_class(PyObject* object) { instances_.push_back({object, Py_TYPE(object)}); }

void Snapshot::watch_attribute(PyObject* owner, PyObject* name, PyObject* value) {
  if (PyModule_CheckExact(owner)) {
    PyObject *const dict = PyModule_GetDict(owner), *key;
    for (Py_ssize_t position = 0, next = 0; PyDict_Next(dict, &next, &key, nullptr); position = next) {
      if (key == name) return globals_.push_back({{owner, name, value}, dict, position});
    }
  }
  attributes_.push_back({owner, name, value});
}

void Snapshot::watch_layout(PyObject* tensor) {
  const size_t begin = words_.size();
  DLTensor view{};
  complete_ &= succeeded(for_each_word(tensor, view, [&](int64_t word) { return words_.push_back(word), true; }));
  layouts_.push_back({tensor, view.shape, begin, words_.size()});
}

bool Snapshot::tables_hold() const {
  const auto is_empty = [](PyObject* dict) { return !PyDict_GET_SIZE(dict); };
  const auto fetch_entries = [](const Table& table) {
    if (!PyDict_CheckExact(table.object)) return;
    const auto* dict = reinterpret_cast<const PyDictObject*>(table.object);
    const size_t entry_count = (table.end - table.begin) / 2;
    prefetch(dict->ma_keys, 0, dict->ma_values ? 0 : 1 + entry_count / 3);
    if (dict->ma_values) prefetch(dict->ma_values, -1, 1 + entry_count / 8);
  };
  const auto is_same = [&](const Table& table) {
    size_t i = table.begin;
    const auto is_next = [&](PyObject* value) { return i < table.end && value == values_[i++]; };
    return for_each_value(table.object, is_next) && i == table.end;
  };
  return std::all_of(empty_dicts_.begin(), empty_dicts_.end(), is_empty) &&
         all_prefetched(tables_, [](const Table& table) { prefetch(table.object, 0, 1); }, fetch_entries, is_same);
}

bool Snapshot::attributes_hold() const {
  const auto is_in_place = [](const Global& global) {
    const auto [owner, name, expected] = global.attribute;
    PyObject *key, *value;
    Py_ssize_t position = global.position;
    const bool found = PyModule_CheckExact(owner) && PyDict_Next(global.dict, &position, &key, &value) && key == name;
    return (found && value == expected) || has_value(owner, name, expected);
  };
  return std::all_of(instances_.begin(), instances_.end(), [](const Instance& x) { return Py_TYPE(x.object) == x.type; }) &&
         std::all_of(globals_.begin(), globals_.end(), is_in_place) &&
         all_prefetched(
             attributes_, [](const Attribute& x) { prefetch(x.owner), prefetch(x.name), prefetch(x.value); },
             [](const Attribute&) {}, [](const Attribute& x) { return has_value(x.owner, x.name, x.value); });
}

bool Snapshot::layouts_hold() const {
  const auto is_same = [&](const Layout& layout) {  // the rank is one of the words, so there cannot be too few
    size_t i = layout.begin;
    DLTensor view;
    return for_each_word(layout.tensor, view, [&](int64_t word) { return i < layout.end && word == words_[i++]; });
  };
  return all_prefetched(
      layouts_, [](const Layout& x) { prefetch(x.tensor), prefetch(x.shape, -2, 2); }, [](const Layout&) {}, is_same);
}

bool Snapshot::holds() const { return complete_ && succeeded(tables_hold() && attributes_hold() && layouts_hold()); }

}  // namespace fasttx
