// The model's parameters during a backward pass: autograd's hooks, and the address of each `.grad`,
// which the engine replaces with the mean. The usual cases end here. Any other goes to a function
// that Python passes.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/tensor.h"
#include "core/engine.h"

namespace fastdp::bindings {

// All calls need the GIL. It holds Python objects that the garbage collector cannot see, so none of
// them may refer back to its owner.
class ParameterTable : public std::enable_shared_from_this<ParameterTable> {
 public:
  struct Calls {
    TorchCalls torch;
    py::object stream;  // () -> the handle of the current one
    // () -> whether it has begun a reduction, for a gradient that arrives outside one.
    py::object begin;
    // (index) -> what to send for a `.grad` that is not plain or does not fit: None, or a tensor
    // that does.
    py::object convert;
    py::object allocate;  // (index) -> a new tensor that fits
    py::object multiply;  // torch.mul
  };
  // By parameter: a tensor that holds the mean, but is not yet its `.grad`.
  using Means = std::vector<std::pair<int, py::object>>;

  // `layouts` has a tensor like each parameter's gradient, or None for one that is not plain.
  ParameterTable(std::shared_ptr<Engine> engine, const std::vector<py::object>& parameters,
                 const std::vector<py::object>& layouts, int gpu, Calls calls);
  virtual ~ParameterTable() = default;

  // For gradient_as_bucket_view: each new gradient is copied into `view`, which takes its place.
  void set_view(int index, py::object view) { rows_.at(index).view = std::move(view); }
  // The hook for a parameter's gradient accumulator. It does not keep this table alive.
  py::object make_hook(int index, py::object node);
  // Whether any weight has got other memory or another type since the last call.
  bool take_moves();

  // From the start of a backward pass: notes which gradients it will not produce.
  void find_absent();
  // Outside a reduction: forgets that, and that `begin()` has declined.
  void reset();
  virtual void begin_backward(Overlap overlap, const std::vector<int>& carried, Step step);
  Means finish_backward();
  // Whether the latest reduction lacked a gradient of this rank's for a trainable parameter.
  bool had_unused() const { return had_unused_; }

  struct Row {
    py::object parameter;
    std::optional<TensorForm> form;
    py::object view;
    py::object node;  // its gradient accumulator
    // The weight as last seen.
    Address address = 0;
    py::object dtype;

    // During a reduction.
    py::object sent;         // keeps the memory that the engine reads and writes
    bool is_in_grad = true;  // `sent` is `.grad` itself
    bool is_absent = false;  // from the graph of this backward pass
    bool has_fired = false;
  };
  const Row& row(int index) const { return rows_.at(index); }
  const TorchCalls& torch() const { return calls_.torch; }
  const Engine& engine() const { return *engine_; }

 protected:
  virtual void after_gradient() {}
  virtual void before_last_buckets() {}

  std::vector<Row> rows_;
  std::vector<int> averaged_;
  std::vector<int> used_elsewhere_;  // in the latest reduction

 private:
  void follow_weights();
  // `added` is what autograd has just accumulated.
  void on_gradient(int index, const py::object& added);
  void mark_ready(int index, py::handle added = {});
  bool is_shared_with_graph(py::handle grad, py::handle added) const;
  bool move_into_view(int index, py::handle grad);
  char* room_for(int index);
  Stream stream() const { return address_in(checked(PyObject_CallNoArgs(calls_.stream.ptr()))); }

  std::shared_ptr<Engine> engine_;
  Calls calls_;
  bool declined_ = false, had_unused_ = false, has_moves_ = false;
};

}  // namespace fastdp::bindings
