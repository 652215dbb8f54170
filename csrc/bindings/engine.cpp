#include "core/engine.h"

#include <array>

#include "bindings/bindings.h"

namespace fastdp::bindings {
namespace {

// An Update's fields in order. A tuple of integers is the cheapest thing for Python to build.
using UpdateRow = std::array<Address, 5 + kMaxStates>;

Step make_step(uint64_t optimizer, std::vector<Hyper> groups, const std::vector<UpdateRow>& rows) {
  Step step{optimizer, std::move(groups), {}};
  step.updates.reserve(rows.size());
  for (const UpdateRow& row : rows) {
    step.updates.push_back({static_cast<int>(row[0]),
                            static_cast<int>(row[1]),
                            pointer<char>(row[2]),
                            pointer<float>(row[3]),
                            pointer<float>(row[4]),
                            {pointer<char>(row[5]), pointer<char>(row[6]), pointer<char>(row[7])}});
  }
  return step;
}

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
      .def(py::init(&make_step), "optimizer"_a, "groups"_a, "updates"_a);
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_step(module);

  py::enum_<Overlap>(module, "Overlap")
      .value("NONE", Overlap::kNone)
      .value("REDUCE", Overlap::kReduce)
      .value("UPDATE", Overlap::kUpdate);

  py::enum_<Offer>(module, "Offer")
      .value("NOTHING", Offer::kNothing)
      .value("GRADIENT", Offer::kGradient)
      .value("SPARSE", Offer::kSparse);

  py::enum_<Operation>(module, "Operation")
      .value("LOAD_STATE", Operation::kLoadState)
      .value("SAVE_STATE", Operation::kSaveState);

  py::class_<Engine>(module, "Engine")
      .def(py::init([](std::shared_ptr<Plan> plan, std::shared_ptr<Device> device,
                       std::shared_ptr<Transport> transport, int rank, Address pending) {
             return std::make_unique<Engine>(plan, device, transport, rank,
                                             pointer<float>(pending));
           }),
           "plan"_a, "device"_a, "transport"_a, "rank"_a, "pending"_a)
      .def("bind_weights",
           [](Engine& self, const std::vector<Address>& addresses) {
             std::vector<char*> weights;
             for (const Address address : addresses) weights.push_back(pointer<char>(address));
             self.bind_weights(std::move(weights));
           })
      .def("leave_averages_in_place", &Engine::leave_averages_in_place)
      .def("begin_backward", &Engine::begin_backward, WithoutGil())
      .def(
          "offer",
          [](Engine& self, const std::vector<std::tuple<int, int, Address, Stream>>& offers) {
            int sent = 0;
            for (const auto& [parameter, offer, gradient, stream] : offers) {
              sent =
                  self.offer(parameter, static_cast<Offer>(offer), pointer<char>(gradient), stream);
            }
            return sent;
          },
          WithoutGil())
      .def("finish_backward", &Engine::finish_backward, WithoutGil())
      .def("step", &Engine::step, WithoutGil())
      .def(
          "read_gradient",
          [](Engine& self, int parameter, Address to, Stream stream) {
            self.read_gradient(parameter, pointer<char>(to), stream);
          },
          WithoutGil())
      .def(
          "sum_squares",
          [](Engine& self, Address table, Stream stream) {
            self.sum_squares(pointer<double>(table), stream);
          },
          WithoutGil())
      .def(
          "broadcast",
          [](Engine& self, Address data, int64_t bytes, Stream stream) {
            self.broadcast(pointer<char>(data), bytes, stream);
          },
          WithoutGil())
      .def("meet", &Engine::meet, WithoutGil())
      .def("fail", &Engine::fail, WithoutGil())
      .def("check", &Engine::check, WithoutGil())
      .def_property_readonly("intact", py::cpp_function(&Engine::intact, WithoutGil()))
      .def_property_readonly("gathers", &Engine::gathers);
}

}  // namespace fastdp::bindings
