// The step's state machine. It knows neither the device nor the transport that it drives.
//
//   idle --begin_backward--> mark_ready, mark_ready, ... --finish_backward--> idle --step--> idle
//
// Any error leaves the engine failed for good, and is passed on to the other ranks.
#pragma once

#include <unistd.h>

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "core/reduction.h"

namespace fastdp {

// One thread at a time. `stream` is always the caller's current one. Memory that the caller passes
// is free again when finish_backward, or the call that took it, returns: on a GPU, in the order of
// the streams that were passed.
class Engine {
 public:
  // Weights that are not sharded are compared across ranks in this many parts, one in each step.
  static constexpr int64_t kChecksumPeriod = 16;
  // The order in which buckets fill up is learnt in the first few reductions.
  static constexpr int64_t kLearningReductions = 2;

  // A single rank has no transport and no sharded parameters. `pending` is device memory that the
  // caller keeps and edits: a factor per parameter by which its sharded gradient is still to be
  // multiplied. A reduction folds the factors in; the caller then sets them back to 1.
  Engine(std::shared_ptr<const Plan> plan, std::shared_ptr<Device> device,
         std::shared_ptr<Transport> transport, int rank, const float* pending);

  // Every parameter's address. A sharded one must lie at its place in the transport's weights.
  void bind_weights(std::vector<char*> weights);

  // From now on the caller reads replicated averages from the transport: none is written back.
  void leave_averages_in_place() { writes_back_ = false; }

  // `carried` are the sharded parameters whose last average this reduction adds to. `step` is for
  // kUpdate; its gradients are ignored, and a parameter that no rank used is left alone.
  void begin_backward(Overlap overlap, const std::vector<int>& carried, Step step);
  // This rank's gradient is final. It is dense and in the weight's layout, and for a replicated
  // parameter the average is written back to it.
  void mark_ready(int parameter, Gradient kind, char* gradient, Stream stream);
  // Sends the remaining buckets, and with the last one rank 0's `buffers`, which replace the other
  // ranks'. Returns the parameters that only other ranks had a gradient for.
  std::vector<int> finish_backward(Stream stream, char* buffers = nullptr, int64_t bytes = 0);

  // Weights that differ between the ranks are an error, unless `unequal` is given. Then a GPU's
  // host waits for the comparison, and if it lists any, nothing has been updated.
  void step(const Step& step, Stream stream, std::vector<int>* unequal = nullptr);

  // After a step that leaves the weights gathering: those buckets, in the order of their arrival.
  // All must be waited for before the next backward pass or step.
  const std::vector<int>& gathering() const { return gathering_; }
  // For the first `buckets` of them. A GPU's streams wait, and its host does not.
  void wait_for_weights(size_t buckets, Stream stream);

  // These read the last reduction's averages. For sharded parameters they are collective unless
  // the transport is one-sided.
  void read_gradient(int parameter, char* to, Stream stream);
  // Fills a table of ranks x parameters, whose columns add up to each sharded parameter's sum of
  // squares, without its pending factor. With `weights` each row is twice as long, and goes on with
  // the same for the weights, which must not change again before the next reduction.
  void sum_squares(double* table, Stream stream, bool weights = false);

  // Collective: rank 0's bytes replace the others'.
  void broadcast_buffers(char* data, int64_t bytes, const BufferLayout& layout, Stream stream);
  // Collective: returns when every rank has come here for the same operation.
  void barrier(Operation operation, Stream stream, uint64_t subject = 0);

  void fail(const std::string& reason);
  // Throws the error that the engine failed with, if any.
  void check();
  // False if an update may have reached only some of the weights and state.
  bool intact() const { return !updating_ && device_->intact(); }

  const Plan& plan() const { return *plan_; }
  bool is_asynchronous() const { return device_->asynchronous(); }
  // Null outside a backward pass.
  const Reduction* reduction() const { return reduction_ ? &*reduction_ : nullptr; }
  // The bucket that leaves at this position.
  const Bucket& bucket_at(int position) const { return plan_->buckets[order_[position]]; }
  int64_t gathers() const { return gathers_; }
  // Whether any parameter has ever got two gradients in one backward pass.
  bool had_second_gradient() const { return had_second_gradient_; }

 private:
  template <class Body>
  auto guarded(bool in_backward, Body body);
  void record_failure(std::exception_ptr error, const std::string& reason);

  // backward.cpp
  void open_reduction();
  void send_next(char* buffers = nullptr, int64_t bytes = 0);
  void complete_next();
  const std::vector<int>* reported_with(int position) const;
  bool is_learning_at(int position) const;
  void share_report(int position);
  std::vector<int> find_used(const std::vector<int>& parameters);
  void learn_order();

  // step.cpp
  void require_whole_weights() const;
  void validate(const Step& step) const;
  void open_step(Header header, const Step& step, std::vector<int>* unequal);
  std::vector<const Bucket*> sharded_buckets(const std::vector<Update>& updates) const;
  std::vector<Extent> weights_to_compare(const Step& step) const;
  void compare_edited_gradients(const Step& step);
  void hand_over(const std::vector<Update>& updates, Stream stream);
  void apply(const std::vector<Hyper>& groups, const std::vector<Update>& updates);
  void start_updates(const std::vector<Hyper>& groups, const std::vector<Update>& updates);
  void apply_and_leave_gathering(const Step& step, Stream stream);

  void sum_squares_of(int owner, double* row, bool weights);

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<Transport> transport_;
  Work work_;
  std::optional<Agreement> agreement_;
  std::vector<char*> weights_;
  std::vector<int> bucketed_;   // every parameter that is in a bucket
  std::vector<bool> gathered_;  // by bucket, since the last reduction
  // The order in which buckets leave, the same on every rank, and its inverse. Which parameters
  // share a bucket never changes, so neither does the order of any sum.
  std::vector<int> order_, position_of_;
  std::optional<Reduction> reduction_;
  std::vector<int> gathering_;
  std::vector<std::shared_ptr<Event>> events_;  // by bucket: the end of its latest gather
  std::vector<Stream> model_streams_;
  Stream step_stream_ = 0;
  int64_t reductions_ = 0, steps_ = 0, gathers_ = 0;
  bool had_second_gradient_ = false;
  std::atomic<bool> busy_{false}, updating_{false};
  std::exception_ptr failure_;
  int process_;
  bool writes_back_ = true;
};

// Every entry point runs in here. The refusals at the top change nothing, so they don't stick.
template <class Body>
auto Engine::guarded(bool in_backward, Body body) {
  if (transport_ && getpid() != process_) {
    throw TrainingError(
        "a forked process, such as a loader's worker, cannot train a fused model or read its "
        "sharded gradients. Run the model there under torch.no_grad().");
  }
  if (busy_.exchange(true)) {
    throw TrainingError(
        "fastdp was called from a second thread or a signal handler during a "
        "step. Train each fused model from one thread.");
  }
  struct Leave {
    std::atomic<bool>& busy;
    ~Leave() { busy = false; }
  } leave{busy_};
  if (failure_) std::rethrow_exception(failure_);
  if (in_backward != reduction_.has_value()) {
    throw TrainingError(in_backward ? "no backward pass is in progress"
                                    : "gradients are still being averaged. Let backward() finish "
                                      "first, or pass shard=False to read .grad inside it.");
  }
  const Stopwatch::Lap lap(device_->stopwatch,
                           transport_ ? Stopwatch::kCommunication : Stopwatch::kUpdate);
  try {
    device_->check();
    return body();
  } catch (const ReplicasDiffer& differ) {
    const TrainingError error(
        weights_differ(plan_->parameters[differ.parameter].name, work_.rank, differ.rank));
    record_failure(std::make_exception_ptr(error), error.what());
    throw error;
  } catch (const DeadlineError& error) {
    record_failure(std::current_exception(), error.what());
    throw;
  } catch (const std::exception& error) {
    // Ctrl-C, for one, must not be raised again by the next call.
    record_failure(std::make_exception_ptr(TrainingError(error.what())), error.what());
    throw;
  }
}

}  // namespace fastdp
