// The engine during a backward pass: buckets fill up, leave and come back.
#include <algorithm>
#include <utility>

#include "core/engine.h"

namespace fastdp {
namespace {

constexpr uint64_t kNeverFilled = ~uint64_t{0};

size_t bitmap_words(size_t bits) { return (bits + 63) / 64; }

float share_of_a_rank(const Plan& plan) { return 1.0f / static_cast<float>(plan.ranks); }

}  // namespace

void Engine::begin_backward(Overlap overlap, const std::vector<int>& carried, Step step) {
  guarded(false, [&] {
    validate(step, true);
    Reduction reduction{};
    reduction.overlap = overlap;
    reduction.entries.resize(plan_->size());
    for (const int parameter : carried) {
      reduction.entries.at(parameter).carried = true;
      reduction.entries[parameter].kind = Gradient::kDense;
    }
    for (const Bucket& bucket : plan_->buckets) {
      reduction.missing.push_back(bucket.parameters.size());
    }
    reduction.filled.resize(plan_->buckets.size(), kNeverFilled);
    for (size_t i = 0; i < step.updates.size(); ++i) {
      reduction.entries[step.updates[i].parameter].update = i;
    }
    reduction.step = std::move(step);
    reduction_ = std::move(reduction);
  });
}

void Engine::mark_ready(int parameter, Gradient kind, char* gradient, Stream stream,
                        bool is_packed) {
  guarded(true, [&] {
    Reduction& reduction = *reduction_;
    const int bucket = plan_->placements.at(parameter).bucket;
    const std::string& name = plan_->parameters[parameter].name;
    Reduction::Entry& entry = reduction.entries[parameter];
    if (bucket < 0) throw InputError(text("parameter '", name, "' is in no bucket"));
    if (position_of_[bucket] < reduction.sent || entry.is_packed ||
        (entry.gradient && reduction.overlap == Overlap::kUpdate)) {
      throw TrainingError(text("parameter '", name,
                               "' got a second gradient in one backward pass, "
                               "after its first had left. Reentrant checkpointing of a shared "
                               "weight does that. Pass static_graph=True or overlap=\"none\", or "
                               "use_reentrant=False to checkpoint()."));
    }
    had_second_gradient_ |= entry.gradient != nullptr;
    if (!std::exchange(entry.ready, true)) {
      ++reduction.ready;
      if (--reduction.missing[bucket] == 0) reduction.filled[bucket] = reduction.ready;
    }
    if (kind != Gradient::kNone) entry.kind = kind;
    entry.gradient = gradient;
    entry.stream = stream;
    entry.is_packed = is_packed;
    note_stream(stream);
    if (reduction.overlap == Overlap::kNone) return;
    // The last bucket waits for the end of backward, which is near, and takes the final report
    // along.
    const int last = order_.size() - 1;
    while (reduction.sent < last && reduction.missing[order_[reduction.sent]] == 0) send_next();
  });
}

bool Engine::try_send_all(Stream stream) {
  return guarded(true, [&] {
    const Reduction& reduction = *reduction_;
    const bool are_full = reduction.ready == static_cast<int>(bucketed_.size());
    if (reduction.overlap != Overlap::kReduce || !are_full) return false;
    note_stream(stream);  // which may be another model's, and allocates the room for any mean
    while (reduction.sent < static_cast<int>(order_.size())) send_next();
    // A host posts an encoded bucket's second half only when its first has arrived, and another
    // model's transfers must not come between them.
    if (!device_->asynchronous() && plan_->has_encoded()) transport_->wait();
    return true;
  });
}

std::vector<int> Engine::finish_backward(Stream stream) {
  return guarded(true, [&] {
    Reduction& reduction = *reduction_;
    note_stream(stream);
    for (Reduction::Entry& entry : reduction.entries) {
      if (!entry.ready) entry.stream = stream;
    }
    const int buckets = order_.size();
    while (reduction.sent < buckets) send_next();
    while (reduction.completed < buckets) complete_next();
    unpack_on(stream);
    if (buckets > 0 && is_learning_at(buckets - 1)) learn_order();
    publish_shard();
    // Each gradient goes back to the allocator of the stream that made it, so all must wait.
    for (const Stream producer : reduction.streams) device_->lead(producer);
    std::vector<int> used_elsewhere = std::move(reduction.used_elsewhere);
    model_streams_ = std::move(reduction.streams);
    reduction_.reset();
    ++reductions_;
    return used_elsewhere;
  });
}

void Engine::open_reduction() {
  const Reduction& reduction = *reduction_;
  const Step& step = reduction.step;
  const bool updates = reduction.overlap == Overlap::kUpdate;
  if (Encoder* encoder = transport_->encoder()) encoder->rekey(*plan_, weights_);
  Header header{Operation::kBackward, updates};
  for (const int parameter : bucketed_) {
    if (reduction.entries[parameter].carried) header.gradients.add(parameter);
  }
  if (updates && plan_->has_shards()) return compare_step(header, step);
  if (updates) note_step(step.groups, step.settings, step_counts(step));
  const StepSummary noted = std::exchange(noted_, {});
  if (step.is_unchecked) return agreement_->on_allowing_drift(header, {});
  if (header.gradients.value != 0) header.pending = pending_;
  header.steps = &noted;
  std::vector<Role> roles{Role::kReplicated};
  if (!plan_->has_shards()) roles.push_back(Role::kWatched);  // or else the step compares them
  agreement_->on_allowing_drift(header, weights_to_compare(roles, reductions_, false));
}

void Engine::note_stream(Stream stream) {
  std::vector<Stream>& streams = reduction_->streams;
  if (std::find(streams.begin(), streams.end(), stream) != streams.end()) return;
  streams.push_back(stream);
  device_->lead(stream, arena_free_.get());  // it may have had no part in the last reduction
}

void Engine::follow_producers() {
  for (const Stream producer : reduction_->streams) device_->follow(producer);
}

// As under DDP, the side stream then holds only the transfers, and never touches a gradient that
// the rest of the backward pass may be using. An update during backward needs the mean there.
bool Engine::is_packed_by_producers(const Bucket& bucket) const {
  return device_->asynchronous() && transport_ && transport_->adds_in_place() && !bucket.sharded &&
         !bucket.bits && reduction_->overlap != Overlap::kUpdate;
}

char* Engine::place_in_arena(int parameter) const {
  const Placement& placement = plan_->placements[parameter];
  const Bucket& bucket = plan_->buckets[placement.bucket];
  return transport_->averages()->at(bucket.gradient_offset +
                                    placement.offset * size_of(bucket.gradient_dtype()));
}

Engine::Packing Engine::packing_of(int parameter) const {
  const int bucket = plan_->placements.at(parameter).bucket;
  // Without overlap, autograd may yet add a second gradient to the first.
  const bool can_pack = reduction_ && reduction_->overlap == Overlap::kReduce && bucket >= 0 &&
                        is_packed_by_producers(plan_->buckets[bucket]) &&
                        plan_->buckets[bucket].compression == Compression::kNone;
  return {can_pack ? place_in_arena(parameter) : nullptr, share_of_a_rank(*plan_)};
}

void Engine::pack_on_producers(const Bucket& bucket) {
  for (const Stream producer : reduction_->streams) {
    std::vector<SumTask> tasks;
    for (const int parameter : bucket.parameters) {
      const Reduction::Entry& entry = reduction_->entries[parameter];
      const int64_t count = plan_->parameters[parameter].count;
      if (entry.stream != producer || entry.is_packed || count == 0) continue;
      const Sources from =
          entry.gradient ? Sources{entry.gradient, 0, 1, share_of_a_rank(*plan_)} : Sources{};
      tasks.push_back({from, place_in_arena(parameter), nullptr, count, bucket.compression});
    }
    device_->sum_on(producer, bucket.dtype, tasks);
  }
}

// Each bucket as it arrives, while the later ones travel.
void Engine::unpack_on(Stream stream) {
  for (const int number : order_) {
    const Bucket& bucket = plan_->buckets[number];
    if (!is_packed_by_producers(bucket)) continue;
    std::vector<SumTask> tasks;
    for (const int parameter : bucket.parameters) {
      char* const gradient = reduction_->entries[parameter].gradient;
      char* const mean = place_in_arena(parameter);
      if (!gradient || gradient == mean) continue;
      tasks.push_back(
          {packed_at(bucket, mean, 0), gradient, nullptr, plan_->parameters[parameter].count});
    }
    if (tasks.empty()) continue;
    device_->lead(stream, events_[number].get());
    device_->sum_on(stream, bucket.dtype, tasks);
  }
  device_->follow(stream);
  device_->record(arena_free_.get());
}

void Engine::send_next() {
  Reduction& reduction = *reduction_;
  const int position = reduction.sent;
  const Bucket& bucket = bucket_at(position);
  const bool is_packed = is_packed_by_producers(bucket);
  if (is_packed) pack_on_producers(bucket);
  follow_producers();
  if (transport_ && position == 0) open_reduction();
  share_report(position);
  if (!has_arena()) read_reports(position);
  if (is_packed) {
    transport_->reduce(bucket, {});
  } else if (transport_) {
    std::vector<Operand> operands;
    for (const int parameter : bucket.parameters) {
      const Reduction::Entry& entry = reduction.entries[parameter];
      operands.push_back({parameter, &plan_->placements[parameter], entry.gradient,
                          bucket.sharded ? nullptr : entry.mean(),
                          entry.carried ? pending_ + parameter : nullptr});
    }
    transport_->reduce(bucket, operands);
  }
  ++reduction.sent;
  // Completing waits for the other ranks. That is free on a side stream, but a CPU would stall.
  if (device_->asynchronous() || reduction.overlap == Overlap::kUpdate) complete_next();
  release_gradients();
}

void Engine::complete_next() {
  Reduction& reduction = *reduction_;
  const int position = reduction.completed++;
  if (transport_) transport_->wait(reduction.sent - reduction.completed);
  if (has_arena()) read_reports(position);
  if (reduction.overlap == Overlap::kUpdate) update_bucket(bucket_at(position));
}

// A GPU packs a sharded bucket later, when its side stream gets there. The streams that made the
// gradients wait for the bucket before the latest, which has had a bucket's share of backward to be
// done in.
void Engine::release_gradients() {
  Reduction& reduction = *reduction_;
  if (!device_->asynchronous()) {
    reduction.released = reduction.sent;
    return;
  }
  const int latest = reduction.sent - 1;
  device_->record(events_[order_[latest]].get());
  if (latest > 0 && bucket_at(latest - 1).sharded) {
    const Event* event = events_[order_[latest - 1]].get();
    for (const Stream producer : reduction.streams) device_->lead(producer, event);
  }
  reduction.released = latest;
}

void Engine::update_bucket(const Bucket& bucket) {
  const Reduction& reduction = *reduction_;
  std::vector<Update> updates;
  for (const int parameter : bucket.parameters) {
    const Reduction::Entry& entry = reduction.entries[parameter];
    if (!entry.used || entry.update < 0) continue;
    Update& update = updates.emplace_back(reduction.step.updates[entry.update]);
    update.gradient = bucket.sharded ? nullptr : entry.mean();
    if (!bucket.sharded && !update.gradient && update.count > 0) {
      throw InputError(text("there is no room for the gradient of parameter '",
                            plan_->parameters[parameter].name, "', which another rank used"));
    }
  }
  update_and_gather(reduction.step.groups, updates, false);
}

// The parameters for which the ranks say, beside this bucket, whether they have a gradient. That
// can wait for the last bucket, unless a bucket is updated at once or has no arena to keep its
// means in.
const std::vector<int>* Engine::reported_with(int position) const {
  if (reduction_->overlap == Overlap::kUpdate || (!has_arena() && plan_->has_replicas())) {
    return &bucket_at(position).parameters;
  }
  return position + 1 == static_cast<int>(order_.size()) ? &bucketed_ : nullptr;
}

bool Engine::is_learning_at(int position) const {
  return transport_ && reductions_ < kLearningReductions && position > 0 &&
         position + 1 == static_cast<int>(order_.size());
}

// A report is a bitmap of the gradients that this rank has and, while learning, Reduction::filled.
void Engine::share_report(int position) {
  Reduction& reduction = *reduction_;
  const std::vector<int>* parameters = reported_with(position);
  if (!parameters) return;
  std::vector<uint64_t> words(bitmap_words(parameters->size()));
  int sparse = -1;
  bool needs_reports = is_learning_at(position);
  for (size_t i = 0; i < parameters->size(); ++i) {
    const Gradient kind = reduction.entries[(*parameters)[i]].kind;
    if (kind == Gradient::kSparse) sparse = (*parameters)[i];
    words[i / 64] |= uint64_t{kind == Gradient::kDense} << i % 64;
    needs_reports |= kind != Gradient::kDense;
  }
  if (is_learning_at(position)) {
    words.insert(words.end(), reduction.filled.begin(), reduction.filled.end());
  }
  reduction.reports = {words};
  if (transport_) {
    agreement_->share(sparse, words, bitmap_words(parameters->size()),
                      needs_reports ? &reduction.reports : nullptr);
  } else if (sparse >= 0) {
    throw InputError(sparse_gradient(plan_->parameters[sparse]));
  }
}

void Engine::read_reports(int position) {
  Reduction& reduction = *reduction_;
  const std::vector<int>* parameters = reported_with(position);
  for (size_t i = 0; parameters && i < parameters->size(); ++i) {
    const int parameter = (*parameters)[i];
    Reduction::Entry& entry = reduction.entries[parameter];
    const auto has = [i](const auto& report) { return report[i / 64] >> i % 64 & 1; };
    entry.used = std::any_of(reduction.reports.begin(), reduction.reports.end(), has);
    if (!entry.used || entry.kind == Gradient::kDense) continue;
    reduction.used_elsewhere.push_back(parameter);
    if (plan_->parameters[parameter].role == Role::kReplicated) find_room(parameter);
  }
}

// With an arena the mean is already there, and is copied. Without one it has yet to be reduced.
void Engine::find_room(int parameter) {
  char* const room = reduction_->entries[parameter].room = room_ ? room_(parameter) : nullptr;
  if (!room) return;
  follow_producers();  // whose earlier work may still be using that memory
  if (!has_arena()) return;
  const Bucket& bucket = plan_->buckets[plan_->placements[parameter].bucket];
  if (bucket.bits) return transport_->decode_average(bucket, parameter, room);
  const Sources mean = packed_at(bucket, place_in_arena(parameter), 0);
  if (mean.first == room) return;
  device_->sum(bucket.dtype, {{mean, room, nullptr, plan_->parameters[parameter].count}});
}

// A bucket cannot be summed before it is full on the rank where it fills up last.
void Engine::learn_order() {
  std::vector<uint64_t> filled(order_.size());
  for (const std::vector<uint64_t>& report : reduction_->reports) {
    std::transform(filled.begin(), filled.end(), report.end() - filled.size(), filled.begin(),
                   [](uint64_t a, uint64_t b) { return std::max(a, b); });
  }
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int a, int b) { return filled[a] < filled[b]; });
  for (size_t position = 0; position < order_.size(); ++position) {
    position_of_[order_[position]] = position;
  }
}

}  // namespace fastdp
