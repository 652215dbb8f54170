// The state machine that averages gradients and updates sharded parameters. It knows neither the
// device nor the transport that it drives. Replicated parameters need it only during backward: see
// update.h for their update.
//
//   idle --begin_backward--> mark_ready, mark_ready, ... --finish_backward--> idle --step--> idle
//
// Any error leaves the engine failed for good, and is passed on to the other ranks.
#pragma once

#include <unistd.h>

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/reduction.h"

namespace fastdp {

// This rank's piece of a sharded parameter's mean gradient, in the weight's type and layout.
struct GradientPiece {
  Buffer memory;
  int64_t in_parameter = 0;  // elements
  int64_t count = 0;
};

// One thread at a time. `stream` is always the caller's current one. Memory that the caller passes
// is free again when finish_backward, or the call that took it, returns: on a GPU, in the order of
// the streams that were passed.
class Engine {
 public:
  // Weights are compared across ranks in at most this many parts, one in each pass or step.
  static constexpr int64_t kChecksumPeriod = 16;
  // The order in which buckets fill up is learnt in the first few reductions.
  static constexpr int64_t kLearningReductions = 2;

  // A single rank has no transport and no sharded parameters. `pending` is device memory that the
  // caller keeps and edits: a factor per parameter by which its sharded gradient is still to be
  // multiplied. A reduction folds the factors in; the caller then sets them back to 1. It may be
  // null if nothing is sharded.
  Engine(std::shared_ptr<const Plan> plan, std::shared_ptr<Device> device,
         std::shared_ptr<Transport> transport, int rank, const float* pending);

  // Every parameter's address, for checksums and norms. This rank abstains from the comparison of
  // one that is null, as all are at first.
  void bind_weights(std::vector<char*> weights);
  // Asked, inside mark_ready or finish_backward, for the memory that takes the mean of a replicated
  // parameter which only other ranks have a gradient for. Null declines it.
  void set_room(std::function<char*(int parameter)> room) { room_ = std::move(room); }

  // `carried` are the sharded parameters whose last mean this reduction adds to. `step` is for
  // kUpdate; its gradients are ignored, and a parameter that no rank used is left alone. With any
  // overlap, Step::is_unchecked keeps this rank out of the pass's drift check.
  void begin_backward(Overlap overlap, const std::vector<int>& carried, Step step);
  // This rank's gradient is final. It is dense and in the weight's layout. A replicated parameter's
  // is replaced by the mean. For a sharded one see Reduction::released.
  void mark_ready(int parameter, Gradient kind, char* gradient, Stream stream,
                  bool is_packed = false);
  // A caller that would copy a gradient to `place` may multiply it by `factor` on the way, and pass
  // `is_packed`. That gradient has then left. `place` is null if this pass cannot take it so.
  struct Packing {
    char* place;
    float factor;
  };
  Packing packing_of(int parameter) const;
  // Sends the last bucket now, if buckets leave early and all are full. Returns whether all have
  // left.
  bool try_send_all(Stream stream);
  // Sends the remaining buckets. Returns the parameters that only other ranks had a gradient for.
  std::vector<int> finish_backward(Stream stream);

  // Records a local optimizer step, for the ranks to compare in the next backward pass.
  // `step_counts` is any hash of them. It may be called at any time, and does not communicate.
  void note_step(const std::vector<Hyper>& groups, const std::vector<Setting>& settings,
                 uint64_t step_counts);
  // The cause of the first drift between the ranks, once; otherwise "". It never waits, so on a GPU
  // the answer may come some passes late.
  std::string take_drift();

  // Collective: compares the ranks, for which any difference is an error, updates this rank's
  // pieces, and gathers the new weights. With no updates it only compares.
  void step(const Step& step, Stream stream);
  // The same in two halves, between which each owner runs an optimizer's own step on its weights.
  // Of each update these read only `parameter`, `weight` and `gradient`.
  void open_step(const Step& step, Stream stream);
  void gather_weights(const Step& step, Stream stream);

  // After a step that leaves the weights gathering: those buckets, in the order of their arrival.
  // All must be waited for before the next backward pass or step, and until then their weights must
  // not be written, moved or freed.
  const std::vector<int>& gathering() const { return gathering_; }
  // For the first `buckets` of them. A GPU's streams wait, and its host does not.
  void wait_for_weights(size_t buckets, Stream stream);

  // These three read the last reduction's means, of sharded parameters only.

  // Local, and without the pending factor. The address never changes. If the transport is
  // one-sided, put a barrier(kWrite) before and after a write.
  GradientPiece gradient_piece(int parameter) const;
  // All of it, times its pending factor. Collective unless the transport is one-sided.
  void read_gradient(int parameter, char* to, Stream stream);
  // Fills a table of ranks x parameters, whose columns add up to each sharded parameter's sum of
  // squares, without its pending factor. With `weights` each row is twice as long, and goes on with
  // the same for the weights, which must not change again before the next reduction or barrier.
  // Collective unless the transport is one-sided.
  void sum_squares(double* table, Stream stream, bool weights = false);

  // Collective: rank 0's bytes replace the others'.
  void broadcast_buffers(char* data, int64_t bytes, const BufferLayout& layout, Stream stream);
  // Collective: returns when every rank has come here for the same operation and subject.
  void barrier(Operation operation, Stream stream, uint64_t subject = 0);

  void fail(const std::string& reason);
  // Throws the error that the engine failed with, if any.
  void check();
  // False if an update may have reached only some of the weights and state.
  bool intact() const { return !updating_ && device_->intact(); }

  const Plan& plan() const { return *plan_; }
  Device& device() const { return *device_; }
  bool is_asynchronous() const { return device_->asynchronous(); }
  // Null outside a backward pass.
  const Reduction* reduction() const { return reduction_ ? &*reduction_ : nullptr; }
  // The bucket that leaves at this position.
  const Bucket& bucket_at(int position) const { return plan_->buckets[order_[position]]; }
  // How often read_gradient has run.
  int64_t gathers() const { return gathers_; }
  // Whether any parameter has ever got two gradients in one backward pass.
  bool had_second_gradient() const { return had_second_gradient_; }

 private:
  template <class Body>
  auto guarded(bool in_backward, Body body);
  void record_failure(std::exception_ptr error, const std::string& reason);
  void require_sharded(int parameter) const;
  bool is_sharded(const Update& update) const {
    return plan_->parameters[update.parameter].role == Role::kSharded;
  }
  int64_t offset_in_shard(int parameter, const Piece& piece) const;
  void publish_shard();
  void gather_gradient(int parameter, char* to);
  void sum_squares_of(int owner, const Buffer& shard, double* row, bool weights);
  std::vector<Extent> weights_to_compare(const std::vector<Role>& roles, int64_t turn,
                                         bool whole) const;

  // backward.cpp
  void open_reduction();
  void note_stream(Stream stream);
  void follow_producers();
  bool is_packed_by_producers(const Bucket& bucket) const;
  char* place_in_arena(int parameter) const;
  void pack_on_producers(const Bucket& bucket);
  void unpack_on(Stream stream);
  void send_next();
  void complete_next();
  void release_gradients();
  const std::vector<int>* reported_with(int position) const;
  bool is_learning_at(int position) const;
  void share_report(int position);
  void read_reports(int position);
  bool has_arena() const { return transport_ && transport_->averages(); }
  void find_room(int parameter);
  void update_bucket(const Bucket& bucket);
  void learn_order();

  // step.cpp
  void validate(const Step& step, bool has_kernel) const;
  void begin_step(const Step& step, Stream stream);
  uint64_t step_counts(const Step& step) const;
  void compare_step(Header header, const Step& step);
  void compare_edited_gradients(const Step& step);
  UpdateTask own_task(const Update& update, const Scalars& scalars) const;
  void update_pieces(const Step& step);
  void update_and_gather(const std::vector<Hyper>& groups, const std::vector<Update>& updates,
                         bool leaves_gathering);
  std::vector<Operand> sharded_weights(const std::vector<Update>& updates) const;
  void remember_weights(const Step& step);
  void copy_weights(const Step& step);
  void gather(const std::vector<Update>& updates, const Fill& fill, bool leaves_gathering);

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<Transport> transport_;
  int rank_;
  const float* pending_;
  std::optional<Agreement> agreement_;
  std::vector<char*> weights_;
  std::function<char*(int)> room_;
  std::vector<int> bucketed_;  // every parameter that is in a bucket
  // The order in which buckets leave, the same on every rank, and its inverse. Which parameters
  // share a bucket never changes, so neither does the order of any sum.
  std::vector<int> order_, position_of_;
  std::optional<Reduction> reduction_;
  StepSummary noted_;  // since the last reduction
  std::vector<int> gathering_;
  std::vector<std::shared_ptr<Event>> events_;  // by bucket: the end of its latest transfer
  std::shared_ptr<Event> arena_free_;           // the end of the latest reduction
  std::vector<Stream> model_streams_;
  Stream step_stream_ = 0;
  int64_t reductions_ = 0, steps_ = 0, gathers_ = 0;
  bool had_second_gradient_ = false;
  std::atomic<bool> busy_{false}, updating_{false};
  std::exception_ptr failure_;
  int process_;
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
