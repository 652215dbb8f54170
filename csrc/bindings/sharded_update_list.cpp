// One optimizer's sharded parameters and this rank's pieces of their state, from which each
// collective step is made.
#include <array>
#include <optional>
#include <tuple>

#include "bindings/sharded_table.h"

namespace fastdp::bindings {
namespace {

// The step count, and the addresses of the master and the rule's states; 0 for what is not there.
using BoundState = std::pair<py::object, std::array<Address, 1 + kMaxStates>>;

class ShardedUpdateList {
 public:
  // Each member is a parameter's index, that of its group, and the device's address of a factor on
  // its rate, or 0.
  ShardedUpdateList(std::shared_ptr<ShardedTable> table,
                    const std::vector<std::tuple<int, int, Address>>& members)
      : table_(std::move(table)) {
    for (const auto& [parameter, group, rate] : members) {
      members_.push_back({parameter, group, pointer<float>(rate), {}});
    }
  }

  // The script has changed the state, so its addresses must be looked up again.
  void forget_state() {
    for (Member& member : members_) member.state.reset();
  }

  // Adds an update for each parameter that has a gradient, and returns those parameters.
  // `bind(index, group)` gives its BoundState. `resolve(index)` gives the address of a whole
  // gradient, or 0 for the shards, if `.grad` is in `touched` or is not the table's result.
  py::list add_updates(Step& step, bool skips_consumed, const py::set& touched,
                       const py::function& resolve, const py::function& bind) {
    py::list updated;
    for (Member& member : members_) {
      const int index = member.parameter;
      const py::object& parameter = table_->row(index).parameter;
      const py::object grad = grad_of(parameter);
      if (grad.is_none()) continue;
      updated.append(parameter);
      if (skips_consumed && grad.is(table_->stand_ins(index).consumed)) continue;
      const bool is_in_shards =
          grad.is(table_->stand_ins(index).result) && (touched.empty() || !touched.contains(index));
      add(step, member, 0, is_in_shards ? 0 : address_in(resolve(index)), bind);
    }
    return updated;
  }

  // For an update during backward: adds one for each parameter that may get a gradient. The
  // optimizer's groups start at `first_group` among the step's.
  void add_candidates(Step& step, int first_group, const py::function& bind) {
    candidates_.clear();
    for (Member& member : members_) {
      const py::object& parameter = table_->row(member.parameter).parameter;
      if (!requires_grad(parameter) && grad_of(parameter).is_none()) continue;
      candidates_.push_back(member.parameter);
      add(step, member, first_group, 0, bind);
    }
  }

  // Removes the candidates whose `.grad` is not marked as consumed, and returns them.
  std::vector<int> drop_unconsumed() {
    std::vector<int> consumed, others;
    for (const int index : candidates_) {
      const py::object grad = grad_of(table_->row(index).parameter);
      (grad.is(table_->stand_ins(index).consumed) ? consumed : others).push_back(index);
    }
    candidates_ = std::move(consumed);
    return others;
  }

  bool has_candidates() const { return !candidates_.empty(); }

 private:
  struct Member {
    int parameter;
    int group;
    const float* rate;
    std::optional<BoundState> state;
  };

  void add(Step& step, Member& member, int first_group, Address gradient,
           const py::function& bind) const {
    // The step count is an ordinary tensor, which the script may have given other `.data`.
    float* count = member.state ? table_->torch().step_count(member.state->first) : nullptr;
    if (!count) {
      member.state = bind(member.parameter, member.group).cast<BoundState>();
      count = table_->torch().step_count(member.state->first);
    }
    const ParameterSpec& spec = table_->engine().plan().parameters[member.parameter];
    const auto [master, first, second, third] = member.state->second;
    step.updates.push_back({member.parameter,
                            first_group + member.group,
                            spec.dtype,
                            spec.count,
                            pointer<char>(table_->row(member.parameter).address),
                            pointer<char>(gradient),
                            count,
                            pointer<float>(master),
                            {pointer<char>(first), pointer<char>(second), pointer<char>(third)},
                            member.rate});
  }

  std::shared_ptr<ShardedTable> table_;
  std::vector<Member> members_;
  std::vector<int> candidates_;
};

}  // namespace

void bind_sharded_update_list(py::module_& module) {
  using List = ShardedUpdateList;
  py::class_<List>(module, "ShardedUpdateList")
      .def(py::init<std::shared_ptr<ShardedTable>,
                    const std::vector<std::tuple<int, int, Address>>&>(),
           "table"_a, "members"_a)
      .def("forget_state", &List::forget_state)
      .def("add_updates", &List::add_updates)
      .def("add_candidates", &List::add_candidates)
      .def("drop_unconsumed", &List::drop_unconsumed)
      .def_property_readonly("has_candidates", &List::has_candidates);
}

}  // namespace fastdp::bindings
