// The engine between steps. backward.cpp and step.cpp have the rest.
#include "core/engine.h"

#include <numeric>
#include <utility>

namespace fastdp {

Engine::Engine(std::shared_ptr<const Plan> plan, std::shared_ptr<Device> device,
               std::shared_ptr<Transport> transport, int rank, const float* pending)
    : plan_(std::move(plan)),
      device_(std::move(device)),
      transport_(std::move(transport)),
      work_{*plan_, transport_.get(), rank, pending},
      weights_(plan_->size()),
      gathered_(plan_->buckets.size()),
      order_(plan_->buckets.size()),
      events_(plan_->buckets.size()),
      process_(getpid()) {
  std::iota(order_.begin(), order_.end(), 0);
  position_of_ = order_;
  if (transport_) {
    agreement_.emplace(plan_, *device_, *transport_);
  } else if (plan_->ranks > 1 || plan_->weight_bytes > 0) {
    throw InputError("several ranks, or sharded parameters, need a transport");
  }
  for (const Bucket& bucket : plan_->buckets) {
    bucketed_.insert(bucketed_.end(), bucket.parameters.begin(), bucket.parameters.end());
  }
}

void Engine::record_failure(std::exception_ptr error, const std::string& reason) {
  if (failure_) return;
  failure_ = std::move(error);
  if (transport_ && getpid() == process_) transport_->abandon(reason);
}

void Engine::fail(const std::string& reason) {
  record_failure(std::make_exception_ptr(TrainingError(reason)), reason);
}

void Engine::check() {
  guarded(reduction_.has_value(), [] {});
}

void Engine::bind_weights(std::vector<char*> weights) {
  guarded(false, [&] {
    if (weights.size() != weights_.size()) throw InputError("one address per parameter is needed");
    weights_ = std::move(weights);
  });
}

void Engine::read_gradient(int parameter, char* to, Stream stream) {
  guarded(false, [&] {
    const int index = plan_->placements.at(parameter).bucket;
    if (!transport_ || index < 0) throw InputError("this parameter's gradient is not averaged");
    const Bucket& bucket = plan_->buckets[index];
    device_->follow(stream);
    if (bucket.sharded && !gathered_[index]) {
      if (!transport_->one_sided()) {
        agreement_->on({Operation::kGather, static_cast<uint64_t>(index)});
        transport_->wait();
        device_->finish();  // a lone reader must get the error, not garbage
      }
      transport_->gather_gradients(bucket);
      gathered_[index] = true;
      ++gathers_;
    }
    std::vector<SumTask> tasks;
    work_.unpack(parameter, to, tasks);
    device_->sum(bucket.dtype, tasks);
    device_->lead(stream);
  });
}

void Engine::sum_squares_of(int owner, double* row, bool weights) {
  device_->zero(row, (1 + weights) * plan_->size() * sizeof(double));
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    std::vector<SquaresTask> tasks;
    for (const int parameter : bucketed_) {
      const ParameterSpec& spec = plan_->parameters[parameter];
      if (spec.role == Role::kSharded && spec.dtype == dtype) {
        work_.square(parameter, owner, row + parameter, tasks);
        double* out = row + plan_->size() + parameter;
        if (weights) work_.square_weight(parameter, owner, weights_[parameter], out, tasks);
      }
    }
    if (!tasks.empty()) device_->sum_squares(dtype, tasks);
  }
}

void Engine::sum_squares(double* table, Stream stream, bool weights) {
  guarded(false, [&] {
    if (!transport_) throw InputError("a single rank has no shards");
    const int64_t count = (1 + weights) * plan_->size();
    device_->follow(stream);
    if (OneSided* peers = transport_->one_sided()) {
      using Clock = std::chrono::steady_clock;
      const auto start = Clock::now();
      sum_squares_of(work_.rank, table + work_.rank * count, weights);
      peers->publish_squares(table + work_.rank * count, weights);
      // The others may not be taking a norm at all. Wait about as long as one row takes to compute.
      const auto deadline = Clock::now() + (Clock::now() - start) + std::chrono::microseconds(200);
      for (int owner = 0; owner < plan_->ranks; ++owner) {
        double* row = table + owner * count;
        if (owner != work_.rank && !peers->fetch_squares(owner, row, weights, deadline)) {
          sum_squares_of(owner, row, weights);
        }
      }
    } else {
      agreement_->on({Operation::kNorms, weights});
      sum_squares_of(work_.rank, reinterpret_cast<double*>(transport_->report()), weights);
      transport_->exchange(count, [&](const Board& board, int64_t) {
        device_->copy(table, board.words, plan_->ranks * count * sizeof(double));
      });
      transport_->wait();
    }
    device_->lead(stream);
  });
}

void Engine::broadcast_buffers(char* data, int64_t bytes, const BufferLayout& layout,
                               Stream stream) {
  guarded(false, [&] {
    if (!transport_) return;
    device_->follow(stream);
    agreement_->on_buffers(layout);
    transport_->broadcast(data, bytes);
    transport_->wait();
    device_->lead(stream);
  });
}

void Engine::barrier(Operation operation, Stream stream, uint64_t subject) {
  guarded(false, [&] {
    device_->follow(stream);
    if (transport_) {
      agreement_->on({operation, subject});
      transport_->wait();
    }
    device_->finish();
  });
}

}  // namespace fastdp
