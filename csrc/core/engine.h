// The step's state machine. It knows neither the device nor the transport that it drives.
//
//   idle --begin_backward--> offer, offer, ... --finish_backward--> idle --step--> idle
//
// Any error leaves the engine failed for good, and is passed on to the other ranks.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "core/agreement.h"
#include "core/work.h"

namespace fastdp {

enum class Overlap {
  kNone,    // buckets leave at the end of backward
  kReduce,  // each leaves when it is full
  kUpdate,  // each leaves, is updated and comes back when it is full
};

struct Step {
  uint64_t optimizer = 0;  // which one, to compare across ranks
  std::vector<Hyper> groups;
  std::vector<Update> updates;
};

// One thread at a time. `stream` is always the caller's current one. Memory that the caller lends
// is free again when finish_backward, or the call that took it, returns: on a GPU, in the order of
// the streams that were passed.
class Engine {
 public:
  // Weights are compared across ranks every this many steps.
  static constexpr int64_t kChecksumPeriod = 16;

  // A single rank has no transport and no sharded parameters. `pending` is device memory that the
  // caller keeps and edits: a factor per parameter by which its sharded gradient is still to be
  // multiplied. A round folds the factors in; the caller then sets them back to 1.
  Engine(std::shared_ptr<const Plan> plan, std::shared_ptr<Device> device,
         std::shared_ptr<Transport> transport, int rank, const float* pending);

  // Every parameter's address. A sharded one must lie at its place in the transport's weights.
  void bind_weights(std::vector<char*> weights);

  // From now on the caller reads replicated averages from the transport: none is written back.
  void leave_averages_in_place() { writes_back_ = false; }

  // `carried` are the sharded parameters whose last average this round adds to. `step` is for
  // kUpdate; its gradients are ignored, and a parameter that no rank used is left alone.
  void begin_backward(Overlap overlap, const std::vector<int>& carried, Step step);
  // Lends this rank's gradient, dense and in the weight's layout. For a replicated parameter the
  // average is written back to it. Returns how many buckets have left so far.
  int offer(int parameter, Offer offer, char* gradient, Stream stream);
  // Sends the remaining buckets. Returns the parameters that only other ranks had a gradient for.
  std::vector<int> finish_backward(Stream stream);

  void step(const Step& step, Stream stream);

  // These read the last round's averages. For sharded parameters they are collective unless the
  // transport is one-sided.
  void read_gradient(int parameter, char* to, Stream stream);
  // Fills a table of ranks x parameters, whose columns add up to each sharded parameter's sum of
  // squares, without its pending factor.
  void sum_squares(double* table, Stream stream);

  // Collective: rank 0's bytes replace the others'.
  void broadcast(char* data, int64_t bytes, Stream stream);
  // Collective: returns when every rank has come here for the same operation.
  void meet(Operation operation, Stream stream);

  void fail(const std::string& reason);
  // Throws the error that the engine failed with, if any.
  void check();
  // False if an update may have reached only some of the weights and state.
  bool intact() const { return !updating_ && device_->intact(); }
  int64_t gathers() const { return gathers_; }

 private:
  struct Round {
    Overlap overlap;
    Step step;
    Digest carried_digest;
    std::vector<bool> carried, offered;
    std::vector<Offer> offers;
    std::vector<char*> gradients;
    std::vector<int> missing;    // per bucket: parameters not yet offered
    std::vector<int> update_of;  // per parameter: its index in step.updates, or -1
    std::vector<Stream> streams;
    std::vector<int> used_elsewhere;
    int sent = 0, completed = 0;
  };

  template <class Body>
  auto guarded(bool in_round, Body body);
  void record_failure(std::exception_ptr error, const std::string& reason);

  void send_next();
  void complete_next();
  std::vector<bool> find_used(const std::vector<int>& parameters);
  void update_during_backward(const Bucket& bucket);

  void validate(const Step& step) const;
  void agree_on_step(const Step& step);
  void apply(const std::vector<Hyper>& groups, const std::vector<Update>& updates);
  void sum_squares_of(int owner, double* row);

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<Transport> transport_;
  Work work_;
  std::optional<Agreement> agreement_;
  std::vector<char*> weights_;
  std::vector<int> bucketed_;   // every parameter that is in a bucket
  std::vector<bool> gathered_;  // per bucket, since the last round
  std::optional<Round> round_;
  int64_t steps_ = 0, gathers_ = 0;
  std::atomic<bool> busy_{false}, updating_{false};
  std::exception_ptr failure_;
  int process_;
  bool writes_back_ = true;
};

}  // namespace fastdp
