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

inline py::object dtype_of(py::handle tensor) { return attribute(tensor, FASTDP_NAME("dtype")); }

// The GPU's number, or -1.
inline py::object device_of(py::handle tensor) {
  return call_method(tensor, FASTDP_NAME("get_device"));
}

inline py::object strides_of(py::handle tensor) {
  return call_method(tensor, FASTDP_NAME("stride"));
}

// What a tensor must be like for a kernel to treat its memory as it does another's.
class TensorForm {
 public:
  // `like` must be strided. It may be on the meta device, so `device` stands for its get_device().
  TensorForm(py::handle like, py::object device)
      : layout_(attribute(like, FASTDP_NAME("layout"))),
        dtype_(dtype_of(like)),
        shape_(attribute(like, FASTDP_NAME("shape"))),
        strides_(strides_of(like)),
        device_(std::move(device)) {}

  const py::object& dtype() const { return dtype_; }

  int64_t count() const {
    int64_t count = 1;
    for (size_t i = 0; i < dimensions(); ++i) count *= item(shape_, i);
    return count;
  }

  // Whether the elements fill one run of memory, in any order of the dimensions.
  bool is_dense() const {
    for (int64_t covered = 1, all = count(); covered < all;) {
      size_t next = 0;
      while (next < dimensions() && (item(shape_, next) < 2 || item(strides_, next) != covered)) {
        ++next;
      }
      if (next == dimensions()) return false;
      covered *= item(shape_, next);
    }
    return true;
  }

  bool fits(py::handle tensor) const { return fits(tensor, dtype_); }
  bool fits(py::handle tensor, py::handle dtype) const {
    if (!attribute(tensor, FASTDP_NAME("layout")).is(layout_) || !dtype_of(tensor).is(dtype) ||
        !attribute(tensor, FASTDP_NAME("shape")).equal(shape_) ||
        !device_of(tensor).equal(device_)) {
      return false;
    }
    const py::object strides = strides_of(tensor);
    for (size_t i = 0; i < dimensions(); ++i) {
      if (item(strides, i) != item(strides_, i) && item(shape_, i) > 1) return false;
    }
    return true;
  }

 private:
  size_t dimensions() const { return PyTuple_GET_SIZE(shape_.ptr()); }
  static int64_t item(py::handle tuple, size_t i) {
    return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i));
  }

  py::object layout_, dtype_, shape_, strides_, device_;
};

// What we need of torch beyond a tensor's public methods. fastdp/torch_compat.py supplies it.
struct TorchCalls {
  py::object tensor_type, parameter_type, strided;
  py::object float32, bfloat16, float16;
  py::object tensor_use_count;   // (tensor) -> references from C++
  py::object storage_handle;     // (storage) -> its address
  py::object storage_use_count;  // (that address) -> references from C++
  py::object view_base;          // (tensor) -> what it is a view of, or None
  py::object will_backward_run;  // (autograd node) -> bool

  bool is_plain(py::handle tensor) const {
    const py::handle type = py::type::handle_of(tensor);
    return type.is(tensor_type) || type.is(parameter_type);
  }

  // kByte if no kernel computes in it.
  DType native(py::handle dtype) const {
    if (dtype.is(float32)) return DType::kFloat32;
    if (dtype.is(bfloat16)) return DType::kBFloat16;
    return dtype.is(float16) ? DType::kFloat16 : DType::kByte;
  }

  // The address of a step count that can be advanced on that GPU or the host, or null.
  float* step_count(py::handle step, py::handle gpu = py::int_(-1)) const {
    const bool fits = is_plain(step) && dtype_of(step).is(float32) && device_of(step).equal(gpu);
    return fits ? pointer<float>(data_ptr(step)) : nullptr;
  }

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
