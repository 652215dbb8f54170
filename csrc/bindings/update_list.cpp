// One optimizer's parameters and the addresses of their state, from which each step is made.
#include <array>
#include <optional>

#include "bindings/parameter_table.h"

namespace fastdp::bindings {
namespace {

// Of the step count, the master and the rule's states; 0 for what is not there.
using StateAddresses = std::array<Address, 2 + kMaxStates>;

class UpdateList {
 public:
  // Each member is a parameter's index and that of its group.
  UpdateList(std::shared_ptr<ParameterTable> table, const std::vector<std::pair<int, int>>& members)
      : table_(std::move(table)) {
    for (const auto& [parameter, group] : members) members_.push_back({parameter, group, {}});
  }

  // The script has changed the state, so its addresses must be looked up again.
  void forget_state() {
    for (Member& member : members_) member.state.reset();
  }

  // From now on, member i multiplies its rate by the device's rates[i].
  void use_rates(Address rates) {
    for (size_t i = 0; i < members_.size(); ++i) members_[i].rate = pointer<float>(rates) + i;
  }

  // Adds an update for each parameter that has a gradient, and returns those parameters.
  // `bind(index, group)` gives the addresses of its state. `resolve(index)` gives the address of a
  // gradient that is in `irregular` or is not plain, or 0 if the transport's average is current.
  py::list add_updates(Step& step, bool skips_consumed, const py::set& irregular,
                       const py::function& resolve, const py::function& bind) {
    py::list updated;
    for (Member& member : members_) {
      const int index = member.parameter;
      const ParameterTable::Row& row = table_->row(index);
      const py::object grad = grad_of(row.parameter);
      if (grad.is_none()) continue;
      updated.append(row.parameter);
      if (skips_consumed && grad.is(row.consumed)) continue;
      Address gradient = 0;
      if (table_->torch().is_plain(grad) && row.form.fits(grad)) {
        gradient = data_ptr(grad);
      } else if (!grad.is(row.result) || (!irregular.empty() && irregular.contains(index))) {
        gradient = address_in(resolve(index));
      }
      add(step, member, 0, gradient, bind);
    }
    return updated;
  }

  // For an update during backward: adds one for each parameter that may get a gradient. The
  // optimizer's groups start at `first_group` among the step's.
  void add_candidates(Step& step, int first_group, const py::function& bind) {
    candidates_.clear();
    for (Member& member : members_) {
      const py::object& parameter = table_->row(member.parameter).parameter;
      if (!table_->is_averaged(member.parameter)) continue;
      if (!requires_grad(parameter) && grad_of(parameter).is_none()) continue;
      candidates_.push_back(member.parameter);
      add(step, member, first_group, 0, bind);
    }
  }

  // Removes the candidates whose `.grad` is not marked as consumed, and returns them.
  std::vector<int> drop_unconsumed() {
    std::vector<int> consumed, others;
    for (const int index : candidates_) {
      const ParameterTable::Row& row = table_->row(index);
      (grad_of(row.parameter).is(row.consumed) ? consumed : others).push_back(index);
    }
    candidates_ = std::move(consumed);
    return others;
  }

  bool has_candidates() const { return !candidates_.empty(); }

 private:
  struct Member {
    int parameter;
    int group;
    std::optional<StateAddresses> state;
    const float* rate = nullptr;
  };

  static void add(Step& step, Member& member, int first_group, Address gradient,
                  const py::function& bind) {
    if (!member.state) member.state = bind(member.parameter, member.group).cast<StateAddresses>();
    const auto [count, master, first, second, third] = *member.state;
    step.updates.push_back({member.parameter,
                            first_group + member.group,
                            pointer<char>(gradient),
                            pointer<float>(count),
                            pointer<float>(master),
                            {pointer<char>(first), pointer<char>(second), pointer<char>(third)},
                            member.rate});
  }

  std::shared_ptr<ParameterTable> table_;
  std::vector<Member> members_;
  std::vector<int> candidates_;
};

}  // namespace

void bind_update_list(py::module_& module) {
  py::class_<UpdateList>(module, "UpdateList")
      .def(py::init<std::shared_ptr<ParameterTable>, const std::vector<std::pair<int, int>>&>(),
           "table"_a, "members"_a)
      .def("forget_state", &UpdateList::forget_state)
      .def("use_rates", &UpdateList::use_rates)
      .def("add_updates", &UpdateList::add_updates)
      .def("add_candidates", &UpdateList::add_candidates)
      .def("drop_unconsumed", &UpdateList::drop_unconsumed)
      .def_property_readonly("has_candidates", &UpdateList::has_candidates);
}

}  // namespace fastdp::bindings
