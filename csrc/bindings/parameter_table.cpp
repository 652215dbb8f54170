#include "bindings/parameter_table.h"

namespace fastdp::bindings {

ParameterTable::ParameterTable(std::shared_ptr<Engine> engine,
                               const std::vector<py::object>& parameters,
                               const std::vector<py::object>& layouts, int gpu, Calls calls)
    : rows_(engine->plan().size()), engine_(std::move(engine)), calls_(std::move(calls)) {
  for (int index = 0; index < engine_->plan().size(); ++index) {
    rows_[index].parameter = parameters.at(index);
    if (!layouts.at(index).is_none()) rows_[index].form.emplace(layouts[index], py::int_(gpu));
    if (engine_->plan().placements[index].bucket >= 0) averaged_.push_back(index);
  }
  // The engine asks only inside this table's own calls.
  engine_->set_room([this](int index) { return room_for(index); });
  take_moves();
}

py::object ParameterTable::make_hook(int index, py::object node) {
  rows_.at(index).node = std::move(node);  // autograd holds it only weakly
  return py::cpp_function([weak = weak_from_this(), index](py::handle, const py::tuple& added) {
    if (const auto self = weak.lock()) self->on_gradient(index, added[0]);
  });
}

bool ParameterTable::take_moves() {
  follow_weights();
  return std::exchange(has_moves_, false);
}

void ParameterTable::follow_weights() {
  bool moved = false;
  for (int index = 0; index < engine_->plan().size(); ++index) {
    Row& row = rows_[index];
    if (!row.form) continue;
    // The engine writes to a sharded weight, so even other strides over the same memory matter.
    moved |=
        engine_->plan().parameters[index].role == Role::kSharded && !row.form->fits(row.parameter);
    const Address address = data_ptr(row.parameter);
    py::object dtype = dtype_of(row.parameter);
    moved |= address != row.address || !dtype.is(row.dtype);
    row.address = address;
    row.dtype = std::move(dtype);
  }
  if (!moved) return;
  has_moves_ = true;
  std::vector<char*> weights;
  for (const Row& row : rows_) {
    const bool fits = row.form && row.form->fits(row.parameter);
    weights.push_back(fits ? pointer<char>(row.address) : nullptr);
  }
  engine_->bind_weights(std::move(weights));
}

void ParameterTable::find_absent() {
  for (const int index : averaged_) {
    Row& row = rows_[index];
    row.is_absent = call(torch().will_backward_run, row.node).ptr() != Py_True;
  }
}

void ParameterTable::reset() {
  declined_ = false;
  for (Row& row : rows_) row.is_absent = row.has_fired = false;
}

void ParameterTable::on_gradient(int index, const py::object& added) {
  // The hook of a parameter that was frozen after the forward pass fires, but adds nothing.
  if (declined_ || !requires_grad(rows_[index].parameter)) return;
  if (!engine_->reduction()) {
    declined_ = calls_.begin().ptr() != Py_True;
    if (declined_) return;
  }
  rows_[index].has_fired = true;
  mark_ready(index, added);
  after_gradient();
}

void ParameterTable::begin_backward(Overlap overlap, const std::vector<int>& carried, Step step) {
  follow_weights();
  engine_->begin_backward(overlap, carried, std::move(step));
  // No hook will fire for these, so they must not hold up their buckets.
  for (const int index : averaged_) {
    Row& row = rows_[index];
    row.has_fired = !requires_grad(row.parameter);  // and so is not counted as unused
    if (row.is_absent || row.has_fired) mark_ready(index);
  }
}

// Autograd takes a view for `.grad` without a copy, even if the rest of the pass has yet to read
// its base: in `x + p.view_as(x)`, x's gradient is that same memory.
bool ParameterTable::is_shared_with_graph(py::handle grad, py::handle added) const {
  if (!added || !torch().is_plain(added) || grad.is_none() || requires_grad(grad) ||
      !attribute(added, FASTDP_NAME("layout")).is(torch().strided) ||
      data_ptr(added) != data_ptr(grad)) {
    return false;
  }
  const int64_t others = torch().storage_of(grad).tensors - 2;  // than `grad` and `added`
  if (others != 1) return others > 0;
  constexpr int64_t kOwnReferences = 2;  // the view's, and the Python object's
  const py::object base = call(torch().view_base, added);
  return base.is_none() || call(torch().tensor_use_count, base).cast<int64_t>() > kOwnReferences;
}

// Returns whether that has packed it too.
bool ParameterTable::move_into_view(int index, py::handle grad) {
  const Row& row = rows_[index];
  const auto [place, factor] = engine_->packing_of(index);
  const bool packs =
      place && place == pointer<char>(data_ptr(row.view)) && row.form->fits(row.view);
  if (packs) {
    calls_.multiply(grad, factor, "out"_a = row.view);
  } else {
    checked(PyObject_CallMethodOneArg(row.view.ptr(), FASTDP_NAME("copy_"), grad.ptr()));
  }
  set_grad(row.parameter, row.view);
  return packs;
}

void ParameterTable::mark_ready(int index, py::handle added) {
  Row& row = rows_[index];
  py::object grad = grad_of(row.parameter);
  const auto is_regular = [&] { return torch().is_plain(grad) && row.form->fits(grad); };
  row.is_in_grad = grad.is_none() || is_regular();
  bool is_packed = false;
  // After backward(create_graph=True), the graph hangs on this very tensor.
  if (row.view && row.is_in_grad && !grad.is_none() && !grad.is(row.view) && !requires_grad(grad)) {
    is_packed = move_into_view(index, grad);
    grad = row.view;
    row.is_in_grad = is_regular();  // the script may have given the view other `.data`
  }
  if (!row.is_in_grad) {
    grad = calls_.convert(index);
  } else if (added && engine_->reduction()->overlap != Overlap::kNone &&
             engine_->plan().parameters[index].role == Role::kReplicated &&
             is_shared_with_graph(grad, added)) {
    grad = call_method(grad, FASTDP_NAME("clone"));  // `.grad` gets the mean when the pass ends
    row.is_in_grad = false;
  }
  Gradient kind = grad.is_none() ? Gradient::kNone : Gradient::kDense;
  if (!row.is_in_grad && !grad.is_none() && grad.attr("is_sparse").cast<bool>()) {
    kind = Gradient::kSparse;  // the engine refuses it, on every rank
  }
  char* const address = kind == Gradient::kDense ? pointer<char>(data_ptr(grad)) : nullptr;
  const Stream current = stream();
  row.sent = std::move(grad);
  const py::gil_scoped_release without_gil;
  engine_->mark_ready(index, kind, address, current, is_packed);
}

char* ParameterTable::room_for(int index) {
  const py::gil_scoped_acquire gil;
  Row& row = rows_[index];
  row.sent = row.view && row.form->fits(row.view) ? row.view : calls_.allocate(index);
  row.is_in_grad = false;
  return pointer<char>(data_ptr(row.sent));
}

ParameterTable::Means ParameterTable::finish_backward() {
  had_unused_ = false;
  for (const int index : averaged_) {
    had_unused_ |= !rows_[index].has_fired;
    if (!engine_->reduction() || !engine_->reduction()->entries[index].ready) mark_ready(index);
  }
  before_last_buckets();
  const Stream current = stream();
  {
    const py::gil_scoped_release without_gil;
    used_elsewhere_ = engine_->finish_backward(current);
  }
  Means means;
  for (const int index : averaged_) {
    Row& row = rows_[index];
    py::object sent = std::move(row.sent);
    const bool is_replicated = engine_->plan().parameters[index].role == Role::kReplicated;
    if (is_replicated && !row.is_in_grad && !sent.is_none()) means.emplace_back(index, sent);
  }
  reset();
  return means;
}

void bind_parameter_table(py::module_& module) {
  using Object = py::object;
  py::class_<TorchCalls>(module, "TorchCalls")
      .def(py::init<Object, Object, Object, Object, Object, Object, Object, Object, Object, Object,
                    Object>(),
           py::kw_only(), "tensor_type"_a, "parameter_type"_a, "strided"_a, "float32"_a,
           "bfloat16"_a, "float16"_a, "tensor_use_count"_a, "storage_handle"_a,
           "storage_use_count"_a, "view_base"_a, "will_backward_run"_a);

  using Table = ParameterTable;
  py::class_<Table::Calls>(module, "TableCalls")
      .def(py::init<TorchCalls, Object, Object, Object, Object, Object>(), "torch"_a, "stream"_a,
           "begin"_a, "convert"_a, "allocate"_a, "multiply"_a);

  py::class_<Table, std::shared_ptr<Table>>(module, "ParameterTable")
      .def(py::init<std::shared_ptr<Engine>, const std::vector<Object>&, const std::vector<Object>&,
                    int, Table::Calls>(),
           "engine"_a, "parameters"_a, "layouts"_a, "gpu"_a, "calls"_a)
      .def("set_view", &Table::set_view)
      .def("make_hook", &Table::make_hook)
      .def("take_moves", &Table::take_moves)
      .def("find_absent", &Table::find_absent)
      .def("reset", &Table::reset)
      .def("begin_backward", &Table::begin_backward)
      .def("finish_backward", &Table::finish_backward)
      .def_property_readonly("had_unused", &Table::had_unused);
}

}  // namespace fastdp::bindings
