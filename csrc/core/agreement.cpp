#include "core/agreement.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace fastdp {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);

struct Field {
  const char* name;
  double (*read)(const Hyper&);
};

constexpr Field kFields[] = {
    {"the optimizer's type", [](const Hyper& h) { return static_cast<double>(h.rule); }},
    {"lr", [](const Hyper& h) { return h.lr; }},
    {"weight_decay", [](const Hyper& h) { return h.weight_decay; }},
    {"momentum or betas[0]", [](const Hyper& h) { return h.momentum; }},
    {"betas[1]", [](const Hyper& h) { return h.momentum2; }},
    {"dampening", [](const Hyper& h) { return h.dampening; }},
    {"eps", [](const Hyper& h) { return h.eps; }},
    {"nesterov", [](const Hyper& h) { return 1.0 * h.nesterov; }},
    {"maximize", [](const Hyper& h) { return 1.0 * h.maximize; }},
    {"amsgrad", [](const Hyper& h) { return 1.0 * h.amsgrad; }},
    {"the kind of weight decay", [](const Hyper& h) { return 2.0 * h.l1 + h.decoupled; }},
};

// The words of a header. The first that differs is reported, so causes come before their effects.
enum HeaderWord { kOperation, kPlan, kSubject, kGradients, kSteps, kPending, kFirstField };
constexpr int64_t kHeaderWords = kFirstField + std::size(kFields);

const char* doing(uint64_t operation) {
  switch (static_cast<Operation>(operation)) {
    case Operation::kBackward:
      return "averaging gradients";
    case Operation::kStep:
      return "in optimizer.step()";
    case Operation::kNorms:
      return "taking the norm of a sharded .grad";
    case Operation::kGather:
      return "reading a sharded .grad";
    case Operation::kBuffers:
      return "synchronising buffers";
    case Operation::kLoadState:
      return "taking in optimizer state that was loaded or reset";
    case Operation::kSaveState:
      return "consolidating optimizer state";
  }
  return "doing something unknown";
}

const char* remedy(uint64_t first, uint64_t second) {
  const auto either = [&](Operation operation) {
    return first == static_cast<uint64_t>(operation) || second == static_cast<uint64_t>(operation);
  };
  if (either(Operation::kNorms) || either(Operation::kGather)) {
    return "Read .grad on every rank, or pass shard=False to fuse().";
  }
  if (either(Operation::kLoadState)) return "Call optimizer.load_state_dict() on every rank.";
  if (either(Operation::kSaveState)) return "Call consolidate_state_dict() on every rank.";
  return "Every rank must make the same backward() and step() calls, and assign .grad alike.";
}

std::string explain_header(const Difference& d) {
  const std::string ranks = text("rank 0 and rank ", d.rank);
  switch (d.word) {
    case kOperation:
      return text("rank 0 is ", doing(d.first_value), " while rank ", d.rank, " is ",
                  doing(d.value), ". ", remedy(d.first_value, d.value));
    case kPlan:
    case kSubject:
      return text(ranks, " are working on different models, optimizers, gradients or buffers. ",
                  "Make the same calls in the same order on every rank.");
    case kGradients:
    case kPending:
      return text(ranks, " have cleared, clipped or edited .grad differently. ",
                  "Do that on every rank alike.");
    case kSteps:
      return text("the optimizer's step counts differ between ", ranks,
                  ". Load the same optimizer state on every rank.");
    default:
      return text(kFields[d.word - kFirstField].name, " differs between ", ranks,
                  ". Give every rank the same optimizer settings; a scheduler that follows the "
                  "loss needs the loss averaged over ranks.");
  }
}

template <class Function>
Explain explainer(Function function) {
  return std::make_shared<Explain::element_type>(std::move(function));
}

uint64_t digest_of(const Plan& plan) {
  Digest digest;
  for (const ParameterSpec& spec : plan.parameters) {
    if (spec.role != Role::kLocal) digest.add(spec.count);
    digest.add(static_cast<uint64_t>(spec.role));
  }
  return digest.value;
}

}  // namespace

void Digest::add(uint64_t word) {
  value = (value + word + 1) * 0x9e3779b97f4a7c15;  // odd, so a change in one word always shows
  value ^= value >> 29;
}

void Digest::add_real(double real) {
  uint64_t bits;
  real += 0.0;  // -0 becomes 0
  std::memcpy(&bits, &real, sizeof bits);
  add(bits);
}

std::string weights_differ(const ParameterSpec& parameter, int rank, int other_rank) {
  return text("parameter '", parameter.name, "' differs between rank ", std::min(rank, other_rank),
              " and rank ", std::max(rank, other_rank),
              ". Load or edit weights, and edit gradients, in the same way on every rank.");
}

std::string sparse_gradient(const ParameterSpec& parameter) {
  return text("parameter '", parameter.name,
              "' has a sparse gradient, which fastdp does not support. Use sparse=False.");
}

Agreement::Agreement(std::shared_ptr<const Plan> plan, Device& device, Transport& transport)
    : plan_(plan),
      device_(device),
      transport_(transport),
      plan_digest_(digest_of(*plan)),
      explain_header_(explainer(explain_header)),
      explain_weights_(explainer([plan](const Difference& d) {
        return weights_differ(plan->parameters[d.word], 0, d.rank);
      })),
      explain_gradients_(explainer([plan](const Difference& d) {
        return text("the .grad of '", plan->parameters[d.word].name,
                    "' was edited differently on rank 0 and rank ", d.rank,
                    ". Edit gradients alike on every rank; seed any noise alike too.");
      })),
      explain_sparse_(explainer([plan](const Difference& d) {
        return text("on rank ", d.value ? d.rank : 0, ", ",
                    sparse_gradient(plan->parameters[(d.value ? d.value : d.first_value) - 1]));
      })) {}

void Agreement::on(const Header& header) {
  const Stopwatch::Lap lap(device_.stopwatch, Stopwatch::kWaiting);
  std::array<uint64_t, kHeaderWords> words{static_cast<uint64_t>(header.operation), plan_digest_,
                                           header.subject, header.gradients.value,
                                           header.steps.value};
  for (size_t field = 0; header.groups && field < std::size(kFields); ++field) {
    Digest digest;
    for (const Hyper& group : *header.groups) digest.add_real(kFields[field].read(group));
    words[kFirstField + field] = digest.value;
  }
  device_.upload(transport_.report(), words.data(), sizeof words);
  if (header.pending) {
    device_.checksum({{reinterpret_cast<const char*>(header.pending),
                       plan_->size() * size_of(DType::kFloat32), transport_.report() + kPending}});
  }
  device_.compare(transport_.exchange(kHeaderWords), kHeaderWords, explain_header_);
}

void Agreement::on_weights(const std::vector<const char*>& weights) {
  on_checksums(weights, explain_weights_);
}

void Agreement::on_gradients(const std::vector<const char*>& gradients) {
  on_checksums(gradients, explain_gradients_);
}

void Agreement::on_checksums(const std::vector<const char*>& arrays, const Explain& explain) {
  uint64_t* sums = transport_.report();
  std::vector<ChecksumTask> tasks;
  for (int index = 0; index < plan_->size(); ++index) {
    const ParameterSpec& spec = plan_->parameters[index];
    if (arrays[index]) {
      tasks.push_back({arrays[index], spec.count * size_of(spec.dtype), sums + index});
    }
  }
  device_.zero(sums, plan_->size() * kWord);
  device_.checksum(tasks);
  device_.compare(transport_.exchange(plan_->size()), plan_->size(), explain);
}

std::vector<bool> Agreement::on_offers(const std::vector<int>& parameters,
                                       const std::vector<Offer>& offers, bool need_answer) {
  // Word 0 is 1 + the index of a parameter with a sparse gradient, or 0. The bitmap follows.
  const int64_t count = 1 + (parameters.size() + 63) / 64;
  std::vector<uint64_t> words(count);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (offers[parameters[i]] == Offer::kGradient) words[1 + i / 64] |= uint64_t{1} << i % 64;
    if (offers[parameters[i]] == Offer::kSparse) words[0] = parameters[i] + 1;
  }
  device_.upload(transport_.report(), words.data(), count * kWord);
  const Board board = transport_.exchange(count);
  device_.compare(board, 1, explain_sparse_);
  if (words[0] != 0) {
    device_.finish();  // the others must have our report before this rank fails
    throw InputError(sparse_gradient(plan_->parameters[words[0] - 1]));
  }

  std::vector<bool> used(parameters.size(), !need_answer);
  if (!need_answer) return used;
  words.resize(board.ranks * count);
  device_.download(words.data(), board.words, board.ranks * count * kWord);
  for (int rank = 0; rank < board.ranks; ++rank) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (words[rank * count + 1 + i / 64] >> i % 64 & 1) used[i] = true;
    }
  }
  return used;
}

}  // namespace fastdp
