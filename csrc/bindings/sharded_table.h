// A table in which a sharded gradient is freed as soon as it has been packed, and a lazy view of
// the shards takes its place in `.grad`.
#pragma once

#include "bindings/parameter_table.h"

namespace fastdp::bindings {

class ShardedTable final : public ParameterTable {
 public:
  // `probe` is a tensor whose `.grad` nothing else refers to.
  ShardedTable(std::shared_ptr<Engine> engine, const std::vector<py::object>& parameters,
               const std::vector<py::object>& layouts, int gpu, Calls calls, py::handle probe);

  // What takes the place of a sharded parameter's `.grad`.
  struct StandIns {
    py::object result;
    py::object consumed;  // instead, if it has been used for an update during backward
  };
  StandIns& stand_ins(int index) { return stand_ins_.at(index); }

  // Before a reduction: the sharded parameters whose `.grad` is a tensor subclass, or whose result
  // the script still refers to.
  std::vector<int> find_irregular() const;
  // Those whose weight can be reached in some other way than through the Parameter: by another
  // tensor over its memory, or from C++, as TorchScript does.
  std::vector<int> find_aliased_weights() const;

  void begin_backward(Overlap overlap, const std::vector<int>& carried, Step step) override;
  // After finish_backward. Returns the parameters whose `.grad` is still this rank's own tensor,
  // since the script refers to it.
  std::vector<int> release_rest();
  // In the latest backward pass.
  bool was_updated(int index) const { return is_updated_.at(index); }

 private:
  void after_gradient() override;
  void before_last_buckets() override;
  const py::object& stand_in(int index) const;
  // Puts the stand-in in `.grad`, and returns true, unless something else may refer to that tensor.
  bool try_release(int index);

  std::vector<StandIns> stand_ins_;
  std::vector<int> sharded_;
  int64_t own_references_;  // to a `.grad` that only its parameter refers to

  // During a reduction.
  std::vector<bool> is_updated_;  // in backward, by parameter
  std::vector<int> unreleased_;   // packed, but still in `.grad`
  size_t retried_ = 0;            // of those, how many have had their second try
  int released_buckets_ = 0;
};

}  // namespace fastdp::bindings
