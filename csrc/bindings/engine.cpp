#include "core/engine.h"

#include "bindings/bindings.h"

namespace fastdp::bindings {
namespace {

void bind_step(py::module_& module) {
  py::enum_<Rule>(module, "Rule")
      .value("SGD", Rule::kSgd)
      .value("ADAM", Rule::kAdam)
      .value("CAFFE_SGD", Rule::kCaffeSgd)
      .value("CAFFE_NESTEROV", Rule::kCaffeNesterov)
      .value("CAFFE_ADAGRAD", Rule::kCaffeAdaGrad)
      .value("CAFFE_RMSPROP", Rule::kCaffeRmsProp)
      .value("CAFFE_ADADELTA", Rule::kCaffeAdaDelta)
      .value("CAFFE_ADAM", Rule::kCaffeAdam);

  py::class_<Hyper>(module, "Hyper")
      .def(py::init<Rule, double, double, double, double, double, double, bool, bool, bool, bool,
                    bool>(),
           py::kw_only(), "rule"_a = Rule::kSgd, "lr"_a = 0.0, "weight_decay"_a = 0.0,
           "momentum"_a = 0.0, "momentum2"_a = 0.0, "dampening"_a = 0.0, "eps"_a = 0.0,
           "nesterov"_a = false, "maximize"_a = false, "amsgrad"_a = false, "decoupled"_a = false,
           "l1"_a = false)
      .def("__eq__", &Hyper::operator==, py::is_operator());

  py::class_<Step>(module, "Step")
      .def(py::init(
               [](uint64_t optimizer, std::vector<Hyper> groups, std::vector<Setting> settings) {
                 return Step{optimizer, std::move(groups), {}, std::move(settings)};
               }),
           "optimizer"_a = 0, "groups"_a = py::list(), "settings"_a = py::list())
      .def_readwrite("settings", &Step::settings)
      .def_readwrite("leaves_gathering", &Step::leaves_gathering)
      .def_readwrite("is_unchecked", &Step::is_unchecked)
      .def_readwrite("compares_all_weights", &Step::compares_all_weights);

  py::class_<BufferLayout>(module, "BufferLayout")
      .def(py::init<std::vector<std::string>, uint64_t, int>(), "names"_a, "digest"_a,
           "first_resized"_a);
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_step(module);

  py::enum_<Overlap>(module, "Overlap")
      .value("NONE", Overlap::kNone)
      .value("REDUCE", Overlap::kReduce)
      .value("UPDATE", Overlap::kUpdate);

  py::enum_<Operation>(module, "Operation")
      .value("SAVE_STATE", Operation::kSaveState)
      .value("NEW_PLAN", Operation::kNewPlan)
      .value("WRITE", Operation::kWrite);

  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def(py::init([](std::shared_ptr<Plan> plan, std::shared_ptr<Device> device,
                       std::shared_ptr<Transport> transport, int rank, Address pending) {
             return std::make_shared<Engine>(plan, device, transport, rank,
                                             pointer<float>(pending));
           }),
           "plan"_a, "device"_a, "transport"_a, "rank"_a, "pending"_a)
      .def(
          "average",
          [](Engine& self, const std::vector<Address>& arrays, Stream stream) {
            self.begin_backward(Overlap::kReduce, {}, {});
            for (int index = arrays.size() - 1; index >= 0; --index) {  // buckets fill from the end
              self.mark_ready(index, Gradient::kDense, pointer<char>(arrays[index]), stream);
            }
            self.finish_backward(stream);
          },
          WithoutGil())
      .def("try_send_all", &Engine::try_send_all, "stream"_a, WithoutGil())
      .def(
          "lead", [](const Engine& self, Stream stream) { self.device().lead(stream); },
          WithoutGil())
      .def(
          "follow", [](const Engine& self, Stream stream) { self.device().follow(stream); },
          WithoutGil())
      .def("note_step", &Engine::note_step, "groups"_a, "settings"_a, "step_counts"_a)
      .def("take_drift", &Engine::take_drift)
      .def("step", &Engine::step, WithoutGil())
      .def("open_step", &Engine::open_step, WithoutGil())
      .def("gather_weights", &Engine::gather_weights, WithoutGil())
      .def("gradient_piece",
           [](const Engine& self, int parameter) { return self.gradient_piece(parameter).memory; })
      .def(
          "read_gradient",
          [](Engine& self, int parameter, Address to, Stream stream) {
            self.read_gradient(parameter, pointer<char>(to), stream);
          },
          WithoutGil())
      .def(
          "sum_squares",
          [](Engine& self, Address table, Stream stream, bool weights) {
            self.sum_squares(pointer<double>(table), stream, weights);
          },
          "table"_a, "stream"_a, "weights"_a = false, WithoutGil())
      .def(
          "broadcast_buffers",
          [](Engine& self, Address data, int64_t bytes, const BufferLayout& layout, Stream stream) {
            self.broadcast_buffers(pointer<char>(data), bytes, layout, stream);
          },
          WithoutGil())
      .def("barrier", &Engine::barrier, "operation"_a, "stream"_a, "subject"_a = 0, WithoutGil())
      .def("wait_for_weights", &Engine::wait_for_weights, WithoutGil())
      .def_property_readonly("gathering", &Engine::gathering)
      .def("fail", &Engine::fail, WithoutGil())
      .def("check", &Engine::check, WithoutGil())
      .def_property_readonly("intact", py::cpp_function(&Engine::intact, WithoutGil()))
      .def_property_readonly("in_backward", [](const Engine& self) { return !!self.reduction(); })
      // In the current backward pass.
      .def_property_readonly(
          "buckets_sent",
          [](const Engine& self) { return self.reduction() ? self.reduction()->sent : 0; })
      .def_property_readonly("had_second_gradient", &Engine::had_second_gradient)
      .def_property_readonly("gathers", &Engine::gathers);
}

}  // namespace fastdp::bindings
