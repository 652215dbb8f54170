// The model's parameters during a step: autograd's hooks, and what each `.grad` is before and after
// the engine averages it. The usual cases end here. Any other goes to a function that Python
// passes.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "bindings/tensor.h"
#include "core/engine.h"

namespace fastdp::bindings {

// All calls need the GIL. It holds Python objects that the garbage collector cannot see, so none of
// them may refer back to its owner.
class ParameterTable : public std::enable_shared_from_this<ParameterTable> {
 public:
  struct Row {
    py::object parameter;
    TensorForm form;
    // What takes the place of `.grad` once it has been sent: a sharded gradient, or a view of the
    // bucket. Null if the engine writes the average back into autograd's tensor.
    py::object result;
    Address result_address = 0;  // of a view
    py::object consumed;         // takes its place if it has been used for an update in backward
    py::object node;             // its gradient accumulator

    // During a reduction.
    py::object sent;          // keeps the memory that the engine reads
    bool was_copied = false;  // `sent` is not `.grad` itself
    bool is_absent = false;   // from the graph of this backward pass
    bool has_fired = false;
  };

  // `probe` is a tensor whose `.grad` nothing else refers to. `begin()` is called for a gradient
  // that arrives outside a reduction, and returns whether it has begun one. `convert(index)` gives
  // what to send for a `.grad` that is not plain or does not fit: None, or a tensor that does.
  ParameterTable(std::shared_ptr<Engine> engine, const std::vector<py::object>& parameters,
                 TorchCalls torch, py::handle probe, py::object begin, py::object convert);

  void set_result(int index, py::object result);
  // The hook for a parameter's gradient accumulator. It does not keep this table alive.
  py::object make_hook(int index, py::object node);

  // Before a reduction: the parameters whose `.grad` is a tensor subclass, or whose result the
  // script still refers to or has changed.
  std::vector<int> find_irregular() const;
  // The sharded parameters whose `.grad` is some other tensor than their result.
  std::vector<int> find_assigned() const;
  // The sharded parameters whose weight can be reached in some other way than through the
  // Parameter: by another tensor over its memory, or from C++, as TorchScript does.
  std::vector<int> find_aliased_weights() const;
  // From the start of a backward pass: notes which gradients it will not produce.
  void find_absent();
  // Outside a reduction: forgets that, and that `begin()` has declined.
  void reset();

  void begin_backward(Overlap overlap, const std::vector<int>& carried, Step step);
  // Returns the parameters whose `.grad` is still a local tensor that must receive the average,
  // since the script refers to it, and those for which only other ranks had a gradient.
  std::pair<std::vector<int>, std::vector<int>> finish_backward(Address buffers, int64_t bytes);

  const Row& row(int index) const { return rows_.at(index); }
  Row& row(int index) { return rows_.at(index); }
  const TorchCalls& torch() const { return torch_; }
  const Engine& engine() const { return *engine_; }
  bool is_averaged(int index) const { return engine_->plan().placements[index].bucket >= 0; }
  bool is_sharded(int index) const {
    return engine_->plan().parameters[index].role == Role::kSharded;
  }
  // In the latest backward pass.
  bool was_updated(int index) const { return is_updated_.at(index); }
  // Whether the latest reduction lacked a gradient of this rank's for a trainable parameter.
  bool had_unused() const { return had_unused_; }

 private:
  void on_gradient(int index);
  void mark_ready(int index);
  void release_sent_buckets();
  // Puts the result in `.grad`, and returns true, unless something else may refer to that tensor.
  bool try_release(int index);
  std::vector<int> release_rest();
  int64_t references_to_grad(py::handle parameter) const;

  std::shared_ptr<Engine> engine_;
  TorchCalls torch_;
  py::object begin_, convert_;
  std::vector<Row> rows_;
  std::vector<int> averaged_;
  int64_t own_references_;  // to a `.grad` that only its parameter refers to
  bool declined_ = false, had_unused_ = false;

  // During a reduction.
  std::vector<bool> is_updated_;  // in backward, by parameter
  std::vector<int> unreleased_;   // sent, but still in `.grad`
  size_t retried_ = 0;            // of those, how many have had their second try
  int released_buckets_ = 0;
};

}  // namespace fastdp::bindings
