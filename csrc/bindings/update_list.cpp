// The updates of one local step, read straight from an optimizer's groups and state. It lives for
// that step alone, so whatever the script has done to them since the last one needs no watching.
#include <algorithm>
#include <deque>
#include <optional>
#include <unordered_map>

#include "bindings/tensor.h"
#include "core/update.h"

namespace fastdp::bindings {
namespace {

class UpdateList {
 public:
  // `state` is the optimizer's. `gpu` is the number of the device to take parameters from, or -1.
  UpdateList(TorchCalls torch, const py::dict& state, int gpu)
      : torch_(std::move(torch)), device_(py::int_(gpu)) {
    // Not by lookup, since a tensor's hash is a Python function.
    entries_.reserve(state.size());
    for (const auto [parameter, entry] : state) {
      entries_.emplace(parameter.ptr(), py::reinterpret_borrow<py::object>(entry));
    }
  }

  // parameters[i] multiplies its rate by the device's rates[i].
  void use_rates(const py::list& parameters, Address rates) {
    const float* rate = pointer<float>(rates);
    for (const py::handle parameter : parameters) rates_[parameter.ptr()] = rate++;
  }

  // Before any is added. The addresses are those of DeviceSettings, and the caller keeps their
  // memory. The state's step counts must then be on the device.
  void use_device_settings(const std::vector<Address>& rates, Address loss_scale, Address found_inf,
                           bool has_step_counts, Address room) {
    settings_ = {{},
                 pointer<float>(loss_scale),
                 pointer<float>(found_inf),
                 has_step_counts,
                 pointer<Coefficients>(room)};
    for (const Address rate : rates) settings_->rates.push_back(pointer<float>(rate));
  }

  // Adds each parameter that has a gradient and whose state, under `keys`, is as the kernel needs
  // it. Returns the others that have a gradient.
  py::list add_group(int group, const py::iterable& parameters, const py::tuple& keys,
                     bool saves_step, bool wants_masters) {
    py::list irregular;
    for (const py::handle parameter : parameters) {
      const py::object grad = grad_of(parameter);
      if (!grad.is_none() && !try_add(group, parameter, grad, keys, saves_step, wants_masters)) {
        irregular.append(parameter);
      }
    }
    return irregular;
  }

  // The caller vouches for these tensors. `master` may be None.
  void add(int group, py::handle parameter, const py::object& gradient, const py::object& step,
           const py::object& master, const std::vector<py::object>& state) {
    Update update =
        update_of(group, parameter, gradient, TensorForm(parameter, device_of(parameter)));
    update.step = pointer<float>(data_ptr(step));
    if (!master.is_none()) update.master = pointer<float>(data_ptr(master));
    for (size_t i = 0; i < state.size(); ++i) update.state[i] = pointer<char>(data_ptr(state[i]));
    held_.insert(held_.end(), {gradient, step, master});
    held_.insert(held_.end(), state.begin(), state.end());
    keep(parameter, update);
  }

  const py::list& parameters() const { return parameters_; }

  void run(Device& device, const std::vector<Hyper>& groups, Stream stream) const {
    const py::gil_scoped_release without_gil;
    const DeviceSettings* settings = settings_ ? &*settings_ : nullptr;
    if (!has_overlap()) return update_locally(device, groups, updates_, stream, settings);
    for (const Update& update : updates_)
      update_locally(device, groups, {update}, stream, settings);
  }

 private:
  Update update_of(int group, py::handle parameter, py::handle gradient,
                   const TensorForm& form) const {
    Update update{};
    update.group = group;
    update.dtype = torch_.native(form.dtype());
    update.count = form.count();
    update.weight = pointer<char>(data_ptr(parameter));
    update.gradient = pointer<char>(data_ptr(gradient));
    if (const auto rate = rates_.find(parameter.ptr()); rate != rates_.end()) {
      update.rate = rate->second;
    }
    return update;
  }

  void keep(py::handle parameter, const Update& update) {
    updates_.push_back(update);
    parameters_.append(parameter);
  }

  // Null if the parameter has no such state.
  py::handle find(py::handle parameter, py::handle key) const {
    const auto entry = entries_.find(parameter.ptr());
    if (entry == entries_.end() || !PyDict_Check(entry->second.ptr())) return {};
    return PyDict_GetItem(entry->second.ptr(), key.ptr());
  }

  bool try_add(int group, py::handle parameter, const py::object& grad, const py::tuple& keys,
               bool saves_step, bool wants_masters) {
    if (!torch_.is_plain(parameter) || !torch_.is_plain(grad) ||
        !attribute(parameter, FASTDP_NAME("layout")).is(torch_.strided) ||
        !device_of(parameter).equal(device_)) {
      return false;
    }
    const TensorForm form(parameter, device_);
    const DType dtype = torch_.native(form.dtype());
    if (dtype == DType::kByte || !form.is_dense() || !form.fits(grad)) return false;
    Update update = update_of(group, parameter, grad, form);
    if (!update.weight) return false;  // on the meta device, or with its storage freed

    const py::handle master =
        dtype == DType::kFloat32 ? py::handle() : find(parameter, FASTDP_NAME("master"));
    const py::handle state_dtype = master ? torch_.float32 : form.dtype();
    // Another thread may drop the state while the kernel runs.
    const auto address_of = [&](py::handle array) -> Address {
      if (!array || !torch_.is_plain(array) || !form.fits(array, state_dtype)) return 0;
      return data_ptr(held_.emplace_back(py::reinterpret_borrow<py::object>(array)));
    };
    if (master || (wants_masters && dtype != DType::kFloat32)) {
      if (!(update.master = pointer<float>(address_of(master)))) return false;
    }
    for (size_t i = 0; i < keys.size(); ++i) {
      if (!(update.state[i] = pointer<char>(address_of(find(parameter, keys[i]))))) return false;
    }
    if (saves_step) {
      const py::handle step = find(parameter, FASTDP_NAME("step"));
      if (!step || !(update.step = torch_.step_count(step, settings_ ? device_ : host_)))
        return false;
      held_.push_back(py::reinterpret_borrow<py::object>(step));
    } else {
      update.step = &counts_.emplace_back(1);  // such a rule only asks whether its state has begun
    }
    held_.push_back(grad);
    keep(parameter, update);
    return true;
  }

  // Of a parameter that is listed twice, or of two over one memory. torch updates those in turn.
  bool has_overlap() const {
    std::vector<std::pair<const char*, const char*>> extents;
    for (const Update& update : updates_) {
      extents.emplace_back(update.weight, update.weight + update.count * size_of(update.dtype));
    }
    std::sort(extents.begin(), extents.end());
    const auto overlap = [](const auto& a, const auto& b) { return b.first < a.second; };
    return std::adjacent_find(extents.begin(), extents.end(), overlap) != extents.end();
  }

  TorchCalls torch_;
  py::object device_, host_ = py::int_(-1);
  std::optional<DeviceSettings> settings_;
  std::unordered_map<PyObject*, py::object> entries_;
  std::unordered_map<PyObject*, const float*> rates_;
  std::vector<Update> updates_;
  py::list parameters_;
  std::vector<py::object> held_;
  std::deque<float> counts_;
};

}  // namespace

void bind_update_list(py::module_& module) {
  module.attr("COEFFICIENT_BYTES") = sizeof(Coefficients);
  py::class_<UpdateList>(module, "UpdateList")
      .def(py::init<TorchCalls, const py::dict&, int>(), "torch"_a, "state"_a, "gpu"_a)
      .def("use_rates", &UpdateList::use_rates)
      .def("use_device_settings", &UpdateList::use_device_settings)
      .def("add_group", &UpdateList::add_group)
      .def("add", &UpdateList::add)
      .def_property_readonly("parameters", &UpdateList::parameters)
      .def("run", &UpdateList::run);
}

}  // namespace fastdp::bindings
