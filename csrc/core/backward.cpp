// The engine during a backward pass: buckets fill up, leave and come back.
#include <algorithm>
#include <utility>

#include "core/engine.h"

namespace fastdp {
namespace {

constexpr uint64_t kNeverFilled = ~uint64_t{0};

size_t bitmap_words(size_t bits) { return (bits + 63) / 64; }

void note_stream(Reduction& reduction, Stream stream) {
  std::vector<Stream>& streams = reduction.streams;
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
}

}  // namespace

void Engine::begin_backward(Overlap overlap, const std::vector<int>& carried, Step step) {
  guarded(false, [&] {
    validate(step);
    require_whole_weights();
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
    gathered_.assign(gathered_.size(), false);
  });
}

void Engine::mark_ready(int parameter, Gradient kind, char* gradient, Stream stream) {
  guarded(true, [&] {
    Reduction& reduction = *reduction_;
    const int bucket = plan_->placements.at(parameter).bucket;
    const std::string& name = plan_->parameters[parameter].name;
    Reduction::Entry& entry = reduction.entries[parameter];
    if (bucket < 0) throw InputError(text("parameter '", name, "' is in no bucket"));
    if (position_of_[bucket] < reduction.sent ||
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
    note_stream(reduction, stream);
    if (reduction.overlap == Overlap::kNone) return;
    // The last bucket waits for the end of backward, which is near, and takes the buffers along.
    const int last = order_.size() - 1;
    while (reduction.sent < last && reduction.missing[order_[reduction.sent]] == 0) send_next();
  });
}

std::vector<int> Engine::finish_backward(Stream stream, char* buffers, int64_t bytes) {
  return guarded(true, [&] {
    Reduction& reduction = *reduction_;
    note_stream(reduction, stream);
    const int buckets = order_.size();
    while (reduction.sent < buckets) send_next(buffers, reduction.sent == buckets - 1 ? bytes : 0);
    while (reduction.completed < buckets) complete_next();
    if (buckets > 0 && is_learning_at(buckets - 1)) learn_order();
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
  Reduction& reduction = *reduction_;
  Header header{Operation::kBackward};
  for (const int parameter : bucketed_) {
    if (reduction.entries[parameter].carried) header.gradients.add(parameter);
  }
  if (header.gradients.value != 0) header.pending = work_.pending;
  if (reduction.overlap != Overlap::kUpdate) return agreement_->on(header);
  header.subject = 1;
  open_step(header, reduction.step, nullptr);
  ++steps_;
}

void Engine::send_next(char* buffers, int64_t bytes) {
  Reduction& reduction = *reduction_;
  const int position = reduction.sent;
  const Bucket& bucket = bucket_at(position);
  for (const Stream producer : reduction.streams) device_->follow(producer);
  if (transport_) {
    if (position == 0) open_reduction();
    std::vector<SumTask> tasks;
    for (const int parameter : bucket.parameters) {
      const Reduction::Entry& entry = reduction.entries[parameter];
      work_.pack(parameter, entry.gradient, entry.carried, tasks);
    }
    device_->sum(bucket.dtype, tasks);
    transport_->scatter(bucket);
    if (bytes > 0) transport_->broadcast(buffers, bytes);
  }
  share_report(position);
  if (transport_) transport_->launch();
  ++reduction.sent;
  // Completing waits for the other ranks. That is free on a side stream, but a CPU would stall.
  if (device_->asynchronous() || reduction.overlap == Overlap::kUpdate) complete_next();
}

void Engine::complete_next() {
  Reduction& reduction = *reduction_;
  const int position = reduction.completed++;
  const Bucket& bucket = bucket_at(position);
  if (transport_) transport_->complete(bucket);
  if (const std::vector<int>* reported = reported_with(position)) {
    std::vector<Update> updates;
    for (const int parameter : find_used(*reported)) {
      const Reduction::Entry& entry = reduction.entries[parameter];
      if (entry.update < 0) continue;
      updates.push_back(reduction.step.updates[entry.update]);
      updates.back().gradient = transport_ ? nullptr : entry.gradient;
    }
    if (reduction.overlap == Overlap::kUpdate) apply(reduction.step.groups, updates);
  }
  if (!transport_ || bucket.sharded || !writes_back_) return;
  std::vector<SumTask> tasks;
  for (const int parameter : bucket.parameters) {
    const Reduction::Entry& entry = reduction.entries[parameter];
    if (entry.gradient && entry.update < 0) work_.unpack(parameter, entry.gradient, tasks);
  }
  device_->sum(bucket.dtype, tasks);
}

// The parameters for which the ranks say, beside this bucket, whether they have a gradient.
const std::vector<int>* Engine::reported_with(int position) const {
  if (reduction_->overlap == Overlap::kUpdate) return &bucket_at(position).parameters;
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
    agreement_->share(sparse, words, needs_reports ? &reduction.reports : nullptr);
  } else if (sparse >= 0) {
    throw InputError(sparse_gradient(plan_->parameters[sparse]));
  }
}

// Those of the reported `parameters` for which any rank has a gradient.
std::vector<int> Engine::find_used(const std::vector<int>& parameters) {
  Reduction& reduction = *reduction_;
  std::vector<int> used;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto has = [i](const auto& report) { return report[i / 64] >> i % 64 & 1; };
    if (std::none_of(reduction.reports.begin(), reduction.reports.end(), has)) continue;
    used.push_back(parameters[i]);
    if (reduction.entries[parameters[i]].kind != Gradient::kDense) {
      reduction.used_elsewhere.push_back(parameters[i]);
    }
  }
  return used;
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
