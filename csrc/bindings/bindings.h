// Each part of the extension registers itself. fastdp/_C.pyi describes the result.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/device.h"

namespace fastdp::bindings {

namespace py = pybind11;
using py::literals::operator""_a;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Python passes memory as the integer that Tensor.data_ptr() returns.
using Address = uintptr_t;
template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

void bind_buffer(py::module_& module);
void bind_plan(py::module_& module);
void bind_transports(py::module_& module);
void bind_engine(py::module_& module);
void bind_parameter_table(py::module_& module);
void bind_sharded_table(py::module_& module);
void bind_update_list(py::module_& module);
void bind_sharded_update_list(py::module_& module);
void bind_changes(py::module_& module);

}  // namespace fastdp::bindings
