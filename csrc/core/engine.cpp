// The engine between steps. backward.cpp and step.cpp have the rest.
#include "core/engine.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace fastdp {
namespace {

// A smaller part would cost more to set up than to read.
constexpr int64_t kLeastComparedBytes = 4096;
// A sharded weight of this size or less is compared whole in every step.
constexpr int64_t kLeastComparedShardedBytes = 64 << 10;

}  // namespace

Engine::Engine(std::shared_ptr<const Plan> plan, std::shared_ptr<Device> device,
               std::shared_ptr<Transport> transport, int rank, const float* pending)
    : plan_(std::move(plan)),
      device_(std::move(device)),
      transport_(std::move(transport)),
      rank_(rank),
      pending_(pending),
      weights_(plan_->size()),
      order_(plan_->buckets.size()),
      arena_free_(device_->make_event()),
      process_(getpid()) {
  std::iota(order_.begin(), order_.end(), 0);
  position_of_ = order_;
  if (transport_) {
    agreement_.emplace(plan_, *device_, *transport_);
  } else if (plan_->ranks > 1 || plan_->has_shards()) {
    throw InputError("several ranks, or sharded parameters, need a transport");
  }
  if (plan_->has_shards() && !pending_) throw InputError("sharded parameters need pending factors");
  if (plan_->has_shards()) device_->prepare_for_squares();
  for (const Bucket& bucket : plan_->buckets) {
    events_.push_back(device_->make_event());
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

// An edit on one rank stays in a replicated weight, so it can wait for its part's turn. The gather
// overwrites it in a sharded weight, so every one of those has some part compared in every step.
std::vector<Extent> Engine::weights_to_compare(const std::vector<Role>& roles, int64_t turn,
                                               bool whole) const {
  std::vector<Extent> extents;
  for (int parameter = 0; parameter < plan_->size(); ++parameter) {
    const ParameterSpec& spec = plan_->parameters[parameter];
    if (!spec.compared || !weights_[parameter]) continue;
    if (std::find(roles.begin(), roles.end(), spec.role) == roles.end()) continue;
    const int64_t bytes = spec.count * size_of(spec.dtype);
    const bool sharded = spec.role == Role::kSharded;
    const int64_t part = round_up(bytes / kChecksumPeriod + 1,
                                  sharded ? kLeastComparedShardedBytes : kLeastComparedBytes);
    const int64_t turns =
        sharded ? std::max<int64_t>((bytes + part - 1) / part, 1) : kChecksumPeriod;
    const int64_t start = (turn + parameter) % turns * part;
    if (whole) {
      extents.push_back({parameter, weights_[parameter], bytes});
    } else if (start < bytes) {
      extents.push_back({parameter, weights_[parameter] + start, std::min(part, bytes - start)});
    }
  }
  return extents;
}

void Engine::note_step(const std::vector<Hyper>& groups, const std::vector<Setting>& settings,
                       uint64_t step_counts) {
  noted_.add(groups, settings, step_counts);
}

// A forked child does not have the memory that a GPU reports in.
std::string Engine::take_drift() {
  return agreement_ && getpid() == process_ ? agreement_->take_drift() : "";
}

void Engine::require_sharded(int parameter) const {
  const ParameterSpec& spec = plan_->parameters.at(parameter);
  if (spec.role != Role::kSharded)
    throw InputError(text("parameter '", spec.name, "' is not sharded"));
}

int64_t Engine::offset_in_shard(int parameter, const Piece& piece) const {
  const Bucket& bucket = plan_->buckets[plan_->placements[parameter].bucket];
  return bucket.gradient_offset + piece.in_shard * size_of(bucket.dtype);
}

void Engine::publish_shard() {
  if (transport_ && transport_->one_sided()) transport_->one_sided()->publish_shard();
}

GradientPiece Engine::gradient_piece(int parameter) const {
  require_sharded(parameter);
  const Piece piece = plan_->piece_of(parameter, rank_);
  const int64_t bytes = piece.count * size_of(plan_->parameters[parameter].dtype);
  return {transport_->shard().slice(offset_in_shard(parameter, piece), bytes), piece.in_parameter,
          piece.count};
}

void Engine::read_gradient(int parameter, char* to, Stream stream) {
  require_sharded(parameter);
  guarded(false, [&] {
    const DType dtype = plan_->parameters[parameter].dtype;
    OneSided* peers = transport_->one_sided();
    device_->follow(stream);
    if (peers) {
      peers->await_shards();
    } else {
      gather_gradient(parameter, to);
    }
    std::vector<SumTask> tasks;
    for (const Piece& piece : plan_->placements[parameter].pieces) {
      char* const place = to + piece.in_parameter * size_of(dtype);
      const Buffer& shard = peers ? peers->shard_of(piece.owner) : transport_->shard();
      const bool is_gathered = !peers && piece.owner != rank_;
      const char* from = is_gathered ? place : shard.at(offset_in_shard(parameter, piece));
      tasks.push_back({{from, 0, 1, 1, pending_ + parameter}, place, nullptr, piece.count});
    }
    device_->sum(dtype, tasks);
    device_->lead(stream);
    ++gathers_;
  });
}

// Writes the other ranks' pieces to `to`.
void Engine::gather_gradient(int parameter, char* to) {
  agreement_->on({Operation::kGather, static_cast<uint64_t>(parameter)});
  transport_->wait();
  device_->finish();  // a lone reader must get the error, not garbage
  const Placement& placement = plan_->placements[parameter];
  const Bucket& bucket = plan_->buckets[placement.bucket];
  const auto copy_into = [&](const std::vector<Segment>& segments, char* part) {
    const int64_t size = size_of(bucket.dtype);
    for (const Segment& segment : segments) {
      device_->copy(part + segment.in_part * size,
                    transport_->shard().at(offset_in_shard(parameter, segment)),
                    segment.count * size);
    }
  };
  transport_->gather(bucket, {{parameter, &placement, nullptr, to}}, copy_into, false);
  transport_->wait();
}

void Engine::sum_squares_of(int owner, const Buffer& shard, double* row, bool weights) {
  device_->zero(row, (1 + weights) * plan_->size() * sizeof(double));
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    std::vector<SquaresTask> tasks;
    for (const int parameter : bucketed_) {
      const ParameterSpec& spec = plan_->parameters[parameter];
      if (spec.role != Role::kSharded || spec.dtype != dtype) continue;
      const Piece piece = plan_->piece_of(parameter, owner);
      if (piece.count == 0) continue;
      tasks.push_back({shard.at(offset_in_shard(parameter, piece)), piece.count, row + parameter});
      if (!weights) continue;
      if (!weights_[parameter]) throw InputError(text("weight '", spec.name, "' is not bound"));
      tasks.push_back({weights_[parameter] + piece.in_parameter * size_of(dtype), piece.count,
                       row + plan_->size() + parameter});
    }
    device_->sum_squares(dtype, tasks);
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
      sum_squares_of(rank_, transport_->shard(), table + rank_ * count, weights);
      peers->publish_squares(table + rank_ * count, weights);
      // The others may not be taking a norm at all. Wait about as long as one row takes to compute.
      const auto row_time = Clock::now() - start;
      peers->await_shards();
      const auto deadline = Clock::now() + row_time + std::chrono::microseconds(200);
      for (int owner = 0; owner < plan_->ranks; ++owner) {
        double* row = table + owner * count;
        if (owner != rank_ && !peers->fetch_squares(owner, row, weights, deadline)) {
          sum_squares_of(owner, peers->shard_of(owner), row, weights);
        }
      }
    } else {
      agreement_->on({Operation::kNorms, weights});
      double* row = reinterpret_cast<double*>(transport_->report());
      sum_squares_of(rank_, transport_->shard(), row, weights);
      const auto fill_table = [&](const Board& board, int64_t) {
        std::vector<CopyTask> rows{
            {nullptr, reinterpret_cast<char*>(table + board.ranks * count),
             (plan_->ranks - board.ranks) * count * int64_t{sizeof(double)}}};
        for (int owner = 0; owner < board.ranks; ++owner) {
          rows.push_back({reinterpret_cast<const char*>(board.words + owner * board.words_per_rank),
                          reinterpret_cast<char*>(table + owner * count),
                          count * int64_t{sizeof(double)}});
        }
        device_->copy(rows);
      };
      transport_->exchange(count, {fill_table, {}, true});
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
    publish_shard();  // which the caller may have written to
    device_->finish();
  });
}

}  // namespace fastdp
