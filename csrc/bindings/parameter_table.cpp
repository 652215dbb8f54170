#include "bindings/parameter_table.h"

#include <algorithm>
#include <unordered_map>

namespace fastdp::bindings {

ParameterTable::ParameterTable(std::shared_ptr<Engine> engine,
                               const std::vector<py::object>& parameters, TorchCalls torch,
                               py::handle probe, py::object begin, py::object convert)
    : engine_(std::move(engine)),
      torch_(std::move(torch)),
      begin_(std::move(begin)),
      convert_(std::move(convert)),
      rows_(engine_->plan().size()),
      own_references_(references_to_grad(probe)) {
  for (int index = 0; index < engine_->plan().size(); ++index) {
    Row& row = rows_[index];
    row.parameter = parameters.at(index);
    if (engine_->plan().parameters[index].dtype != DType::kByte) {
      row.form = TensorForm(row.parameter);
    }
    if (is_averaged(index)) averaged_.push_back(index);
  }
}

void ParameterTable::set_result(int index, py::object result) {
  rows_.at(index).result_address = is_sharded(index) ? 0 : data_ptr(result);
  rows_[index].result = std::move(result);
}

py::object ParameterTable::make_hook(int index, py::object node) {
  rows_.at(index).node = std::move(node);  // autograd holds it only weakly
  return py::cpp_function([weak = weak_from_this(), index](py::handle, py::handle) {
    if (const auto self = weak.lock()) self->on_gradient(index);
  });
}

int64_t ParameterTable::references_to_grad(py::handle parameter) const {
  return torch_.references(grad_of(parameter));
}

std::vector<int> ParameterTable::find_irregular() const {
  constexpr int64_t kOursAlone = 2;  // the row's reference, and the Python object's own
  std::vector<int> found;
  for (const int index : averaged_) {
    const Row& row = rows_[index];
    const py::object grad = grad_of(row.parameter);
    bool irregular = !grad.is_none() && !torch_.is_plain(grad);
    if (row.result && !irregular) {
      const bool is_view = !is_sharded(index);
      // A view that is still `.grad` goes on accumulating, as under DDP.
      irregular =
          (is_view && (data_ptr(row.result) != row.result_address || !row.form.fits(row.result))) ||
          (!grad.is(row.result) && (torch_.references(row.result) > kOursAlone ||
                                    (is_view && torch_.storage_of(row.result).tensors > 1)));
    }
    if (irregular) found.push_back(index);
  }
  return found;
}

std::vector<int> ParameterTable::find_assigned() const {
  std::vector<int> found;
  for (const int index : averaged_) {
    if (!is_sharded(index)) continue;
    const Row& row = rows_[index];
    const py::object grad = grad_of(row.parameter);
    if (!grad.is_none() && !grad.is(row.result) && !grad.is(row.consumed)) found.push_back(index);
  }
  return found;
}

std::vector<int> ParameterTable::find_aliased_weights() const {
  constexpr int64_t kOwnReferences = 2;  // the Python object's, and the gradient accumulator's
  constexpr int64_t kOwnTensors = 2;     // the Parameter, and the plan's own over the same memory
  std::vector<int> found;
  for (const int index : averaged_) {
    const py::object& parameter = rows_[index].parameter;
    if (is_sharded(index) &&
        (call(torch_.tensor_use_count, parameter).cast<int64_t>() > kOwnReferences ||
         torch_.storage_of(parameter).tensors > kOwnTensors)) {
      found.push_back(index);
    }
  }
  return found;
}

void ParameterTable::find_absent() {
  for (const int index : averaged_) {
    Row& row = rows_[index];
    row.is_absent = call(torch_.will_backward_run, row.node).ptr() != Py_True;
  }
}

void ParameterTable::reset() {
  declined_ = false;
  for (Row& row : rows_) row.is_absent = row.has_fired = false;
}

void ParameterTable::on_gradient(int index) {
  // The hook of a parameter that was frozen after the forward pass fires, but adds nothing.
  if (!requires_grad(rows_[index].parameter)) return;
  if (!engine_->reduction()) {
    if (declined_) return;
    declined_ = begin_().ptr() != Py_True;
    if (declined_) return;
  }
  rows_[index].has_fired = true;
  mark_ready(index);
  // A GPU reads the gradients later, on its side stream.
  if (!engine_->is_asynchronous()) release_sent_buckets();
}

void ParameterTable::begin_backward(Overlap overlap, const std::vector<int>& carried, Step step) {
  is_updated_.assign(rows_.size(), false);
  for (const Update& update : step.updates) is_updated_[update.parameter] = true;
  unreleased_.clear();
  retried_ = released_buckets_ = 0;
  engine_->begin_backward(overlap, carried, std::move(step));
  // No hook will fire for these, so they must not hold up their buckets.
  for (const int index : averaged_) {
    Row& row = rows_[index];
    row.has_fired = !requires_grad(row.parameter);  // and so is not counted as unused
    if (row.is_absent || row.has_fired) mark_ready(index);
  }
}

void ParameterTable::mark_ready(int index) {
  Row& row = rows_[index];
  py::object grad = grad_of(row.parameter);
  row.was_copied = !grad.is_none() && !(torch_.is_plain(grad) && row.form.fits(grad));
  if (row.was_copied) grad = convert_(index);
  row.was_copied &= !grad.is_none();
  Gradient kind = grad.is_none() ? Gradient::kNone : Gradient::kDense;
  if (row.was_copied && grad.attr("is_sparse").cast<bool>()) {
    kind = Gradient::kSparse;  // the engine refuses it, on every rank
  }
  char* const address = kind == Gradient::kDense ? pointer<char>(data_ptr(grad)) : nullptr;
  const Stream stream = torch_.stream();
  row.sent = std::move(grad);
  const py::gil_scoped_release without_gil;
  engine_->mark_ready(index, kind, address, stream);
}

// Frees packed gradients at once, so that the next layer's can reuse memory that is in the cache.
void ParameterTable::release_sent_buckets() {
  // Autograd refers to a gradient until its hook has returned, so each gets a second try.
  const auto released = [&](int index) { return try_release(index); };
  unreleased_.erase(std::remove_if(unreleased_.begin() + retried_, unreleased_.end(), released),
                    unreleased_.end());
  retried_ = unreleased_.size();
  for (; released_buckets_ < engine_->reduction()->sent; ++released_buckets_) {
    for (const int index : engine_->bucket_at(released_buckets_).parameters) {
      if (!try_release(index)) unreleased_.push_back(index);
    }
  }
}

bool ParameterTable::try_release(int index) {
  Row& row = rows_[index];
  const py::object& result = is_updated_[index] ? row.consumed : row.result;
  if (!result) return false;  // the engine has yet to write the average into it
  row.sent = {};
  const py::object grad = grad_of(row.parameter);
  if (grad.is_none() || grad.is(row.consumed)) return true;
  const bool is_local = !grad.is(row.result);
  // After backward(create_graph=True), the graph hangs on this very tensor.
  if (is_local && (torch_.references(grad) > own_references_ || requires_grad(grad) ||
                   torch_.storage_of(grad).tensors > 1)) {
    return false;
  }
  set_grad(row.parameter, result);
  return true;
}

// Returns those that stay.
std::vector<int> ParameterTable::release_rest() {
  // Gradients that autograd cut from one tensor, as cuDNN's RNNs do, share a storage. That is no
  // sign that the script refers to them, unless more tensors use it than these.
  std::vector<int> staying;
  std::unordered_map<Address, std::vector<int>> sharing;
  for (const int index : unreleased_) {
    Row& row = rows_[index];
    if (try_release(index)) continue;
    row.sent = {};
    const py::object grad = grad_of(row.parameter);
    if (!row.result && !is_updated_[index]) {
      if (row.was_copied && !grad.is_none()) staying.push_back(index);
    } else if (torch_.references(grad) > own_references_ || requires_grad(grad)) {
      staying.push_back(index);
    } else {
      sharing[torch_.storage_of(grad).handle].push_back(index);
    }
  }
  for (const auto& [storage, indices] : sharing) {
    const size_t tensors = torch_.storage_of(grad_of(rows_[indices[0]].parameter)).tensors;
    for (const int index : indices) {
      const Row& row = rows_[index];
      if (tensors > indices.size()) {
        staying.push_back(index);
      } else {
        set_grad(row.parameter, is_updated_[index] ? row.consumed : row.result);
      }
    }
  }
  std::sort(staying.begin(), staying.end());  // filling them in may be collective
  return staying;
}

std::pair<std::vector<int>, std::vector<int>> ParameterTable::finish_backward(Address buffers,
                                                                              int64_t bytes) {
  had_unused_ = false;
  for (const int index : averaged_) {
    had_unused_ |= !rows_[index].has_fired;
    if (!engine_->reduction() || !engine_->reduction()->entries[index].ready) mark_ready(index);
  }
  // Now, because the engine may learn a new order of the buckets when it finishes.
  for (size_t position = released_buckets_; position < engine_->plan().buckets.size(); ++position) {
    const std::vector<int>& parameters = engine_->bucket_at(position).parameters;
    unreleased_.insert(unreleased_.end(), parameters.begin(), parameters.end());
  }
  const Stream stream = torch_.stream();
  std::vector<int> used_elsewhere;
  {
    const py::gil_scoped_release without_gil;
    used_elsewhere = engine_->finish_backward(stream, pointer<char>(buffers), bytes);
  }
  std::vector<int> staying = release_rest();
  std::vector<int> lacking;
  for (const int index : used_elsewhere) {
    const Row& row = rows_[index];
    if (const py::object& result = is_updated_[index] ? row.consumed : row.result) {
      set_grad(row.parameter, result);
    } else {
      lacking.push_back(index);
    }
  }
  reset();
  return {std::move(staying), std::move(lacking)};
}

void bind_parameter_table(py::module_& module) {
  using Object = py::object;
  py::class_<TorchCalls>(module, "TorchCalls")
      .def(py::init<Object, Object, Object, Object, Object, Object>(), py::kw_only(),
           "plain_tensor_type"_a, "tensor_use_count"_a, "storage_handle"_a, "storage_use_count"_a,
           "will_backward_run"_a, "current_stream"_a);

  using Table = ParameterTable;
  py::class_<Table, std::shared_ptr<Table>>(module, "ParameterTable")
      .def(py::init<std::shared_ptr<Engine>, const std::vector<Object>&, TorchCalls, py::handle,
                    Object, Object>(),
           "engine"_a, "parameters"_a, "torch"_a, "probe"_a, "begin"_a, "convert"_a)
      .def("result", [](const Table& self, int index) { return self.row(index).result; })
      .def("set_result", &Table::set_result)
      .def("set_consumed",
           [](Table& self, int index, Object marker) { self.row(index).consumed = marker; })
      .def("consumed", [](const Table& self, int index) { return self.row(index).consumed; })
      .def("was_updated", &Table::was_updated)
      .def("make_hook", &Table::make_hook)
      .def("find_irregular", &Table::find_irregular)
      .def("find_assigned", &Table::find_assigned)
      .def("find_aliased_weights", &Table::find_aliased_weights)
      .def("find_absent", &Table::find_absent)
      .def("reset", &Table::reset)
      .def("begin_backward", &Table::begin_backward)
      .def("finish_backward", &Table::finish_backward)
      .def_property_readonly("had_unused", &Table::had_unused);
}

}  // namespace fastdp::bindings
