// Looks over a model, an optimizer or a graph without running Python for each tensor.
#include <unordered_set>

#include "bindings/tensor.h"

namespace fastdp::bindings {
namespace {

// Calls visit(item) for each list's items and each dict's keys and values, with Ellipsis after
// each container, until it returns false. Returns whether it never did.
template <class Visit>
bool for_each_item(const py::list& containers, Visit visit) {
  for (const py::handle container : containers) {
    if (PyDict_Check(container.ptr())) {
      PyObject *key, *value;
      for (Py_ssize_t position = 0; PyDict_Next(container.ptr(), &position, &key, &value);) {
        if (!visit(key) || !visit(value)) return false;
      }
    } else {
      for (const py::handle item : container) {
        if (!visit(item.ptr())) return false;
      }
    }
    if (!visit(Py_Ellipsis)) return false;
  }
  return true;
}

py::list items_in(const py::list& containers) {
  py::list items;
  for_each_item(containers, [&](PyObject* item) { return items.append(py::handle(item)), true; });
  return items;
}

bool has_same_items(const py::list& containers, const py::list& items) {
  const Py_ssize_t count = items.size();
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* item) {
    return next < count && PyList_GET_ITEM(items.ptr(), next++) == item;
  };
  return for_each_item(containers, is_next) && next == count;
}

bool graph_has_node(std::vector<py::object> nodes, const py::type& kind) {
  std::unordered_set<PyObject*> seen;  // `nodes` keeps them alive, so that no address is reused
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (py::isinstance(nodes[i], kind)) return true;
    for (const py::handle edge : attribute(nodes[i], FASTDP_NAME("next_functions"))) {
      py::object next = edge[py::int_(0)];
      if (!next.is_none() && seen.insert(next.ptr()).second) nodes.push_back(std::move(next));
    }
  }
  return false;
}

}  // namespace

void bind_changes(py::module_& module) {
  module.def("items_in", items_in);
  module.def("has_same_items", has_same_items);
  module.def("graph_has_node", graph_has_node);
}

}  // namespace fastdp::bindings
