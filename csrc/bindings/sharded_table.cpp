#include "bindings/sharded_table.h"

#include <algorithm>
#include <unordered_map>

namespace fastdp::bindings {

ShardedTable::ShardedTable(std::shared_ptr<Engine> engine,
                           const std::vector<py::object>& parameters,
                           const std::vector<py::object>& layouts, int gpu, Calls calls,
                           py::handle probe)
    : ParameterTable(std::move(engine), parameters, layouts, gpu, std::move(calls)),
      stand_ins_(rows_.size()),
      own_references_(torch().references(grad_of(probe))) {
  for (const int index : averaged_) {
    if (this->engine().plan().parameters[index].role == Role::kSharded) sharded_.push_back(index);
  }
}

std::vector<int> ShardedTable::find_irregular() const {
  constexpr int64_t kOursAlone = 2;  // the table's reference, and the Python object's own
  std::vector<int> found;
  for (const int index : sharded_) {
    const py::object grad = grad_of(rows_[index].parameter);
    if ((!grad.is_none() && !torch().is_plain(grad)) ||
        torch().references(stand_ins_[index].result) > kOursAlone) {
      found.push_back(index);
    }
  }
  return found;
}

std::vector<int> ShardedTable::find_aliased_weights() const {
  constexpr int64_t kOwnReferences = 2;  // the Python object's, and the gradient accumulator's
  std::vector<int> found;
  for (const int index : sharded_) {
    const py::object& parameter = rows_[index].parameter;
    if (call(torch().tensor_use_count, parameter).cast<int64_t>() > kOwnReferences ||
        torch().storage_of(parameter).tensors > 1) {
      found.push_back(index);
    }
  }
  return found;
}

void ShardedTable::begin_backward(Overlap overlap, const std::vector<int>& carried, Step step) {
  is_updated_.assign(rows_.size(), false);
  for (const Update& update : step.updates) is_updated_[update.parameter] = true;
  unreleased_.clear();
  retried_ = released_buckets_ = 0;
  ParameterTable::begin_backward(overlap, carried, std::move(step));
}

void ShardedTable::after_gradient() {
  // Autograd refers to a gradient until its hook has returned, so each gets a second try.
  const auto released = [&](int index) { return try_release(index); };
  unreleased_.erase(std::remove_if(unreleased_.begin() + retried_, unreleased_.end(), released),
                    unreleased_.end());
  retried_ = unreleased_.size();
  for (; released_buckets_ < engine().reduction()->released; ++released_buckets_) {
    const Bucket& bucket = engine().bucket_at(released_buckets_);
    if (!bucket.sharded) continue;
    for (const int index : bucket.parameters) {
      if (!try_release(index)) unreleased_.push_back(index);
    }
  }
}

// Now, because the engine may learn a new order of the buckets when it finishes.
void ShardedTable::before_last_buckets() {
  for (size_t position = released_buckets_; position < engine().plan().buckets.size(); ++position) {
    const Bucket& bucket = engine().bucket_at(position);
    if (!bucket.sharded) continue;
    unreleased_.insert(unreleased_.end(), bucket.parameters.begin(), bucket.parameters.end());
  }
}

const py::object& ShardedTable::stand_in(int index) const {
  return is_updated_[index] ? stand_ins_[index].consumed : stand_ins_[index].result;
}

bool ShardedTable::try_release(int index) {
  Row& row = rows_[index];
  row.sent = {};
  const py::object grad = grad_of(row.parameter);
  if (grad.is_none() || grad.is(stand_ins_[index].consumed)) return true;
  const bool is_local = !grad.is(stand_ins_[index].result);
  // After backward(create_graph=True), the graph hangs on this very tensor.
  if (is_local && (torch().references(grad) > own_references_ || requires_grad(grad) ||
                   torch().storage_of(grad).tensors > 1)) {
    return false;
  }
  set_grad(row.parameter, stand_in(index));
  return true;
}

std::vector<int> ShardedTable::release_rest() {
  // Gradients that autograd cut from one tensor, as cuDNN's RNNs do, share a storage. That is no
  // sign that the script refers to them, unless more tensors use it than these.
  std::vector<int> staying;
  std::unordered_map<Address, std::vector<int>> sharing;
  for (const int index : unreleased_) {
    if (try_release(index)) continue;
    const py::object grad = grad_of(rows_[index].parameter);
    if (torch().references(grad) > own_references_ || requires_grad(grad)) {
      staying.push_back(index);
    } else {
      sharing[torch().storage_of(grad).handle].push_back(index);
    }
  }
  for (const auto& [storage, indices] : sharing) {
    const size_t tensors = torch().storage_of(grad_of(rows_[indices[0]].parameter)).tensors;
    for (const int index : indices) {
      if (tensors > indices.size()) {
        staying.push_back(index);
      } else {
        set_grad(rows_[index].parameter, stand_in(index));
      }
    }
  }
  for (const int index : used_elsewhere_) {
    if (stand_ins_[index].result) set_grad(rows_[index].parameter, stand_in(index));
  }
  std::sort(staying.begin(), staying.end());  // filling them in may be collective
  return staying;
}

void bind_sharded_table(py::module_& module) {
  using Object = py::object;
  using Table = ShardedTable;
  py::class_<Table, ParameterTable, std::shared_ptr<Table>>(module, "ShardedTable")
      .def(py::init<std::shared_ptr<Engine>, const std::vector<Object>&, const std::vector<Object>&,
                    int, Table::Calls, py::handle>(),
           "engine"_a, "parameters"_a, "layouts"_a, "gpu"_a, "calls"_a, "probe"_a)
      .def("result", [](Table& self, int index) { return self.stand_ins(index).result; })
      .def("set_result",
           [](Table& self, int index, Object result) { self.stand_ins(index).result = result; })
      .def("consumed", [](Table& self, int index) { return self.stand_ins(index).consumed; })
      .def("set_consumed",
           [](Table& self, int index, Object marker) { self.stand_ins(index).consumed = marker; })
      .def("was_updated", &Table::was_updated)
      .def("find_irregular", &Table::find_irregular)
      .def("find_aliased_weights", &Table::find_aliased_weights)
      .def("release_rest", &Table::release_rest);
}

}  // namespace fastdp::bindings
