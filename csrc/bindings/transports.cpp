#include <atomic>

#include "bindings/tensor.h"
#include "core/agreement.h"
#include "cpu/shared_memory_transport.h"
#include "cuda/backend.h"

namespace fastdp::bindings {
namespace {

// Forwards to a Python object with the same methods: that is how Gloo is reached.
class PythonCommunicator final : public Communicator {
 public:
  explicit PythonCommunicator(py::object target) : target_(std::move(target)) {}
  ~PythonCommunicator() override {
    py::gil_scoped_acquire gil;
    target_ = {};
  }

  void maximum(const Buffer& data) override { call("maximum", data); }
  void total(const Buffer& data) override { call("total", data); }
  void reduce_scatter(const Buffer& data, DType dtype) override {
    call("reduce_scatter", data, dtype);
  }
  void all_reduce(const Buffer& data, DType dtype) override { call("all_reduce", data, dtype); }
  void all_gather(const Buffer& data) override { call("all_gather", data); }
  void all_to_all(const std::vector<Exchange>& exchanges) override {
    std::vector<std::tuple<int, Buffer, Buffer>> list;
    for (const auto& [rank, sent, received] : exchanges) list.emplace_back(rank, sent, received);
    call("all_to_all", list);
  }
  void broadcast(const Buffer& data) override { call("broadcast", data); }
  void wait() override { call("wait"); }
  void wait_for_oldest() override { call("wait_for_oldest"); }
  void abort(const std::string& reason) noexcept override {
    try {
      call("abort", reason);
    } catch (const std::exception&) {
      // The others will notice when this process exits.
    }
  }

 private:
  template <class... Arguments>
  void call(const char* method, Arguments... arguments) {
    py::gil_scoped_acquire gil;
    target_.attr(method)(std::move(arguments)...);
  }

  py::object target_;
};

Group make_group(int rank, int size, double timeout,
                 std::function<std::vector<std::string>(py::bytes)> all_gather,
                 std::function<void(const std::string&)> log, std::function<void(double)> on_wait) {
  const auto gather_bytes = [all_gather](const std::string& mine) {
    py::gil_scoped_acquire gil;
    return all_gather(py::bytes(mine));
  };
  const auto check_signals = [] {
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  const auto empty_cache = [] {
    py::gil_scoped_acquire gil;
    py::module_::import("torch.cuda").attr("empty_cache")();
  };
  return {rank,           size,          Seconds(timeout),   gather_bytes,
          std::move(log), check_signals, std::move(on_wait), empty_cache};
}

// torch knows nothing of our stream, and would reuse the tensor's memory at once. The caller may be
// capturing a graph, or hold the GIL that another rank's request is waiting for, so another thread
// watches the stream. If that takes long, the interpreter drops the tensor later.
void drop_when_idle(const std::shared_ptr<Device>& device, py::handle tensor) {
  const auto drop = [](void* object) { return Py_DECREF(static_cast<PyObject*>(object)), 0; };
  const auto is_second = std::make_shared<std::atomic<bool>>(false);
  cuda::when_idle(device, [=] {
    if (is_second->exchange(true) && Py_IsInitialized()) Py_AddPendingCall(drop, tensor.ptr());
  });
  if (!is_second->exchange(true) || !Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil;
  drop(tensor.ptr());
}

// `allocate(bytes)` gives a tensor, which the buffer then owns. It may be None, and must outlive
// the result.
Allocate from_torch(py::handle allocate, std::shared_ptr<Device> device) {
  if (allocate.is_none()) return nullptr;
  return [allocate, device](int64_t bytes) {
    const py::gil_scoped_acquire gil;
    py::object tensor = allocate(bytes);
    char* const data = pointer<char>(data_ptr(tensor));
    const int gpu = device_of(tensor).cast<int>();
    const auto free = [owner = tensor.release(), device](char*) { drop_when_idle(device, owner); };
    return Buffer{{data, free}, bytes, gpu};
  };
}

std::shared_ptr<Transport> collective_transport(std::shared_ptr<Device> device, const Plan& plan,
                                                int rank,
                                                std::shared_ptr<Communicator> communicator,
                                                const py::object& allocate) {
  const Allocate torchs = from_torch(allocate, device);
  const py::gil_scoped_release without_gil;
  return make_collective_transport(std::move(device), plan, rank, std::move(communicator), torchs);
}

std::shared_ptr<Transport> cuda_peer_transport(std::shared_ptr<Device> device, const Plan& plan,
                                               const Group& group, const py::object& allocate) {
  const Allocate torchs = from_torch(allocate, device);
  const py::gil_scoped_release without_gil;
  return cuda::make_peer_transport(std::move(device), plan, group, torchs);
}

std::vector<std::string> supported_cpu_kernels() {
  std::vector<std::string> names;
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) names.push_back(kernels->name);
  return names;
}

}  // namespace

void bind_transports(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def(py::init(&make_group), "rank"_a, "size"_a, "timeout"_a, "all_gather"_a, "log"_a,
           "on_wait"_a = py::cpp_function([](double) {}));
  module.def("gave_up", [](int rank, double timeout, const std::string& awaited) {
    return gave_up(rank, Seconds(timeout), awaited);
  });
  module.def("rank_is_gone", rank_is_gone);

  py::class_<Device, std::shared_ptr<Device>>(module, "Device")
      .def("finish", &Device::finish, WithoutGil())
      .def("check", &Device::check, WithoutGil());

  py::class_<cpu::CpuDevice, Device, std::shared_ptr<cpu::CpuDevice>>(module, "CpuDevice")
      .def(py::init<>())
      .def("set_threads", &cpu::CpuDevice::set_threads, "threads"_a)
      .def("run_stopwatch", [](cpu::CpuDevice& self, bool on) { self.stopwatch.running = on; })
      .def("read_stopwatch", [](const cpu::CpuDevice& self) { return self.stopwatch.seconds; })
      .def_property_readonly("kernels", &cpu::CpuDevice::kernels_name);

  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def(py::init([](py::object target) -> std::shared_ptr<Communicator> {
             return std::make_shared<PythonCommunicator>(std::move(target));
           }),
           "target"_a);

  py::class_<Transport, std::shared_ptr<Transport>>(module, "Transport")
      .def_property_readonly("bytes", &Transport::bytes)
      .def_property_readonly("averages", &Transport::averages, py::return_value_policy::copy)
      .def_property_readonly("one_sided", [](Transport& self) { return !!self.one_sided(); });

  module.def("supported_cpu_kernels", supported_cpu_kernels);
  module.def("shared_memory_transport", cpu::make_shared_memory_transport, "device"_a, "plan"_a,
             "group"_a, WithoutGil());
  module.def("collective_transport", collective_transport, "device"_a, "plan"_a, "rank"_a,
             "communicator"_a, "allocate"_a);
  module.def("cuda_build", cuda::build_description);
  module.def("cuda_device", cuda::make_device, "gpu"_a, "group"_a, WithoutGil());
  module.def("cuda_stream_state", cuda::stream_state, "device"_a);
  module.def("cuda_rank_has_left", cuda::rank_has_left, "device"_a, "reason"_a);
  module.def("nccl_communicator", cuda::make_nccl_communicator, "device"_a, "group"_a, "options"_a,
             WithoutGil());
  module.def("cuda_peer_transport", cuda_peer_transport, "device"_a, "plan"_a, "group"_a,
             "allocate"_a);
}

}  // namespace fastdp::bindings
