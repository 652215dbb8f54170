// A torch.Tensor, reached through its Python methods, so that the build needs no libtorch.
// Everything here needs the GIL, and none of it runs Python code for a plain tensor.
#pragma once

#include "bindings/bindings.h"

// An attribute name that is interned once and never freed.
#define FASTDP_NAME(name)                                               \
  ([] {                                                                 \
    static PyObject* const interned = PyUnicode_InternFromString(name); \
    return interned;                                                    \
  }())

namespace fastdp::bindings {

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object attribute(py::handle object, PyObject* name) {
  return checked(PyObject_GetAttr(object.ptr(), name));
}

inline py::object call_method(py::handle object, PyObject* name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name));
}

inline py::object call(py::handle function, py::handle argument) {
  return checked(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

inline Address address_in(py::handle number) { return PyLong_AsUnsignedLongLong(number.ptr()); }

inline py::object grad_of(py::handle tensor) { return attribute(tensor, FASTDP_NAME("grad")); }

inline void set_grad(py::handle tensor, py::handle grad) {
  if (PyObject_SetAttr(tensor.ptr(), FASTDP_NAME("grad"), grad.ptr())) {
    throw py::error_already_set();
  }
}

inline bool requires_grad(py::handle tensor) {
  return attribute(tensor, FASTDP_NAME("requires_grad")).ptr() == Py_True;
}

inline Address data_ptr(py::handle tensor) {
  return address_in(call_method(tensor, FASTDP_NAME("data_ptr")));
}

inline py::object strides_of(py::handle tensor) {
  return call_method(tensor, FASTDP_NAME("stride"));
}

// What a tensor must be like for a kernel to treat its memory as it does a weight's.
class TensorForm {
 public:
  TensorForm() = default;
  explicit TensorForm(py::handle weight)
      : layout_(weight.attr("layout")),
        dtype_(weight.attr("dtype")),
        shape_(weight.attr("shape")),
        strides_(strides_of(weight)),
        device_(weight.attr("get_device")()) {}

  bool fits(py::handle tensor) const {
    return attribute(tensor, FASTDP_NAME("layout")).is(layout_) &&
           attribute(tensor, FASTDP_NAME("dtype")).is(dtype_) &&
           strides_of(tensor).equal(strides_) &&
           attribute(tensor, FASTDP_NAME("shape")).equal(shape_) &&
           call_method(tensor, FASTDP_NAME("get_device")).equal(device_);
  }

 private:
  py::object layout_, dtype_, shape_, strides_, device_;
};

// What we need of torch beyond a tensor's public methods. fastdp/torch_compat.py supplies it.
struct TorchCalls {
  py::object plain_tensor_type;
  py::object tensor_use_count;   // (tensor) -> references from C++
  py::object storage_handle;     // (storage) -> its address
  py::object storage_use_count;  // (that address) -> references from C++
  py::object will_backward_run;  // (autograd node) -> bool
  py::object current_stream;     // () -> handle

  bool is_plain(py::handle tensor) const {
    return py::type::handle_of(tensor).is(plain_tensor_type);
  }
  Stream stream() const { return address_in(checked(PyObject_CallNoArgs(current_stream.ptr()))); }

  // To the tensor object, from Python and from C++.
  int64_t references(py::handle tensor) const {
    return tensor.ref_count() + address_in(call(tensor_use_count, tensor));
  }

  struct Storage {
    Address handle;
    int64_t tensors;  // that use it
  };
  Storage storage_of(py::handle tensor) const {
    const py::object storage = call_method(tensor, FASTDP_NAME("untyped_storage"));
    const py::object handle = call(storage_handle, storage);
    return {address_in(handle),
            static_cast<int64_t>(address_in(call(storage_use_count, handle))) - 1};
  }
};

}  // namespace fastdp::bindings
