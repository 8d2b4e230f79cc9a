// Python's view of api.h, program.h, small_calls.h and snapshot.h. Addresses and enums arrive as integers, and structs as
// tuples of fields.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <string_view>

#include "program.h"
#include "small_calls.h"
#include "snapshot.h"
#include "team.h"

namespace py = pybind11;

namespace fasttx {
namespace {

// None leaves zeros, and so does an array that ends early.
template <class T>
void read(py::handle source, T& value) {
  if (source.is_none()) return;
  if constexpr (kHasFields<T> || kIsArray<T>) {
    const auto tuple = source.cast<py::tuple>();
    size_t members = 0;
    for_each_member(value, [&](auto& member) {
      if (members < tuple.size()) read(PyTuple_GET_ITEM(tuple.ptr(), members), member);
      members++;
    });
    if (kIsArray<T> ? tuple.size() > members : tuple.size() != members) {
      throw py::type_error("expected " + std::to_string(members) + " fields; got " + std::to_string(tuple.size()));
    }
  } else if constexpr (std::is_pointer_v<T>) {
    value = reinterpret_cast<T>(source.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(source.cast<int>());
  } else if constexpr (std::is_same_v<T, Count>) {
    value.value = source.cast<int64_t>();
  } else {
    value = source.cast<T>();
  }
}

template <size_t I = 0>
Step read_step(std::string_view name, py::handle fields) {
  if constexpr (I == std::variant_size_v<Step>) {
    throw py::value_error("no CPU kernel is named " + std::string(name));
  } else {
    std::variant_alternative_t<I, Step> arguments{};
    if (name != arguments.kName) return read_step<I + 1>(name, fields);
    read(fields, arguments);
    return arguments;
  }
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  m.attr("BEST_ISA") = static_cast<int>(best_isa());
  m.attr("RELATIVE") = kRelative;
  m.attr("OFFSET_BITS") = kOffsetBits;
  m.attr("ROW_MULTIPLE") = kRowMultiple;
  m.attr("CODE_MULTIPLE") = kCodeMultiple;
  m.def("run", [](int isa, int threads, std::string_view name, py::handle fields) {
    const Step step = read_step(name, fields);
    py::gil_scoped_release released;
    run_now({static_cast<Isa>(isa), threads}, step);
  });
  m.def("prefer_huge_pages", [](uintptr_t address, uintptr_t bytes) {  // only advice, so a refusal does not matter
    const uintptr_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  });
  py::class_<Arena>(m, "Arena", py::module_local()).def(py::init<>()).def_property_readonly("capacity", &Arena::capacity);
  py::class_<Program>(m, "Program", py::module_local())
      .def(py::init([](const std::vector<std::pair<std::string, py::object>>& calls, std::vector<int64_t> places,
                       std::vector<Program::Slot> slots) {
        std::vector<Step> steps;
        for (const auto& [name, fields] : calls) steps.push_back(read_step(name, fields));
        return Program(std::move(steps), std::move(places), std::move(slots));
      }))
      .def("replay", [](const Program& program, int isa, int threads, Arena& workspace, std::vector<uintptr_t> addresses,
                        const std::vector<int64_t>& counts) {
        py::gil_scoped_release released;
        program.replay({static_cast<Isa>(isa), threads}, workspace, std::move(addresses), counts);
      });
  py::class_<SmallCalls>(m, "SmallCalls", py::module_local())
      .def(py::init<py::handle, py::tuple>())
      .def("all_within", &SmallCalls::all_within)
      .def("add_norm", [](const SmallCalls& calls, int isa, int threads, py::handle x, py::handle residual, int kind,
                          py::handle weight, py::handle bias, float eps, float offset, bool keep_total, bool grad_enabled,
                          py::handle allocate) {
        const SmallCalls::Norm norm{static_cast<NormKind>(kind), weight, bias, eps, offset};
        return calls.add_norm({static_cast<Isa>(isa), threads}, x, residual, norm, keep_total, grad_enabled, allocate);
      });
  py::class_<Snapshot>(m, "Snapshot", py::module_local())
      .def(py::init([](py::handle exchange_api, py::list tables, py::list objects, py::list owners, py::list names,
                       py::list values, py::list tensors) {
        Snapshot snapshot(exchange_api.ptr());
        for (py::handle table : tables) snapshot.watch_values(table.ptr());
        for (py::handle object : objects) snapshot.watch_class(object.ptr());
        for (size_t i = 0; i < owners.size(); i++) snapshot.watch_attribute(owners[i].ptr(), names[i].ptr(), values[i].ptr());
        for (py::handle tensor : tensors) snapshot.watch_layout(tensor.ptr());
        return snapshot;
      }))
      .def("holds", &Snapshot::holds);
}

}  // namespace fasttx
