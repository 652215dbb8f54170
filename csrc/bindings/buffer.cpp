// Lends the engine's memory to torch through DLPack, which needs no libtorch.
#include "bindings/bindings.h"

namespace fastdp::bindings {
namespace {

constexpr const char* kCapsuleName = "dltensor";  // a consumer renames the capsule when it takes it

// DLPack's DLManagedTensor, whose layout is frozen, set up as a vector of bytes.
struct ManagedTensor {
  void* data;
  int32_t device_type;  // 1: CPU, 2: CUDA
  int32_t device_id;
  int32_t dimensions = 1;
  uint8_t type_code = 1;  // unsigned
  uint8_t type_bits = 8;
  uint16_t type_lanes = 1;
  int64_t* shape = nullptr;
  int64_t* strides = nullptr;
  uint64_t byte_offset = 0;
  void* owner = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
};

struct Export {
  ManagedTensor tensor;
  Buffer buffer;
  int64_t stride = 1;
};

py::capsule to_dlpack(const Buffer& buffer) {
  const bool on_gpu = buffer.gpu >= 0;
  auto* owner = new Export{{buffer.at(0), on_gpu ? 2 : 1, on_gpu ? buffer.gpu : 0}, buffer};
  ManagedTensor& tensor = owner->tensor;
  tensor.shape = &owner->buffer.bytes;
  tensor.strides = &owner->stride;
  tensor.owner = owner;
  tensor.deleter = [](ManagedTensor* self) { delete static_cast<Export*>(self->owner); };
  return py::capsule(&tensor, kCapsuleName, [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, kCapsuleName)) return;
    auto* unclaimed = static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
    unclaimed->deleter(unclaimed);
  });
}

Buffer checked_slice(const Buffer& buffer, int64_t offset, int64_t bytes) {
  if (offset < 0 || bytes < 0 || bytes > buffer.bytes - offset) {
    throw InputError(text(bytes, " bytes at ", offset, " lie outside a buffer of ", buffer.bytes));
  }
  return buffer.slice(offset, bytes);
}

}  // namespace

void bind_buffer(py::module_& module) {
  py::class_<Buffer>(module, "Buffer")
      .def_readonly("bytes", &Buffer::bytes)
      .def("slice", checked_slice, "offset"_a, "bytes"_a)
      .def("to_dlpack", to_dlpack);
}

}  // namespace fastdp::bindings
