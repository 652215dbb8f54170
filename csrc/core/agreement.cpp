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
enum HeaderWord { kOperation, kPlan, kSubject, kGradients, kSteps, kPending, kFirstSetting };
// An optimizer with more settings than this has the rest folded into the last.
constexpr size_t kSettings = kHeaderWords - kFirstSetting;
static_assert(std::size(kFields) < kSettings);

// The low bits of the subject of Operation::kBuffers: 1 + BufferLayout::first_resized.
constexpr int kResizedBits = 24;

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
      return "collecting sharded optimizer state";
    case Operation::kNewPlan:
      return "taking in a new optimizer, parameter or comm hook";
    case Operation::kAssigned:
      return "averaging tensors that were assigned to .grad";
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
  if (either(Operation::kSaveState)) {
    return "Call optimizer.consolidate_state_dict() on every rank before one rank reads the state.";
  }
  return "Every rank must make the same backward() and step() calls, and assign .grad alike.";
}

// Past the end of any list if neither subject names a buffer.
size_t resized_buffer(const Difference& d) {
  const auto named = [](uint64_t subject) {
    return (subject >> kResizedBits ? subject % (uint64_t{1} << kResizedBits) : 0) - 1;
  };
  return std::min(named(d.first_value), named(d.value));
}

std::string setting_name(size_t index, const std::vector<std::string>& names) {
  if (index < std::size(kFields)) return kFields[index].name;
  const size_t named = index - std::size(kFields);
  return named < names.size() && index < kSettings - 1 ? names[named] : "an optimizer's setting";
}

// `names` are those of the settings or of the buffers, whichever the header is about.
std::string header_differs(const Difference& d, const std::vector<std::string>& names) {
  const std::string ranks = text("rank 0 and rank ", d.rank);
  switch (d.word) {
    case kOperation:
      return text("rank 0 is ", doing(d.first_value), " while rank ", d.rank, " is ",
                  doing(d.value), ". ", remedy(d.first_value, d.value));
    case kSubject:
      if (const size_t resized = resized_buffer(d); resized < names.size()) {
        return text("buffer '", names[resized], "' has another shape or type on rank ", d.rank,
                    " than on rank 0, so it cannot be broadcast. Name it in the model's "
                    "_ddp_params_and_buffers_to_ignore, or pass forward_sync_buffers=False.");
      }
      [[fallthrough]];
    case kPlan:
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
      return text(setting_name(d.word - kFirstSetting, names), " differs between ", ranks,
                  ". Give every rank the same optimizer settings; a scheduler that follows the "
                  "loss needs the loss averaged over ranks.");
  }
}

template <class Function>
Explain explainer(Function function) {
  return std::make_shared<Explain::element_type>(std::move(function));
}

Receiver comparison(Device& device, Explain explain) {
  return [&device, explain](const Board& board, int64_t words) {
    device.compare(board, words, explain);
  };
}

uint64_t digest_of(const Plan& plan) {
  Digest digest;
  for (const ParameterSpec& spec : plan.parameters) {
    if (spec.role != Role::kLocal) digest.add(spec.count);
    digest.add(static_cast<uint64_t>(spec.role));
  }
  for (const Bucket& bucket : plan.buckets) digest.add(bucket.bytes());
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

std::string weights_differ(const std::string& parameter, int rank, int other_rank) {
  return text("parameter '", parameter, "' differs between rank ", std::min(rank, other_rank),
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
      explain_gradients_(explainer([plan](const Difference& d) {
        return text("the .grad of '", plan->parameters[d.word].name,
                    "' was edited differently on rank 0 and rank ", d.rank,
                    ". Edit gradients alike on every rank; seed any noise alike too.");
      })),
      explain_sparse_(explainer([plan](const Difference& d) {
        return text("on rank ", d.value ? d.rank : 0, ", ",
                    sparse_gradient(plan->parameters[(d.value ? d.value : d.first_value) - 1]));
      })) {}

Explain Agreement::explain_header(const std::vector<std::string>& names) {
  Explain& explain = header_explainers_[names];
  if (explain) return explain;
  return explain = explainer([plan = plan_, names](const Difference& d) {
           if (d.word < kHeaderWords) return header_differs(d, names);
           return weights_differ(plan->parameters[d.word - kHeaderWords].name, 0, d.rank);
         });
}

Explain Agreement::explain_header(const Header& header) {
  std::vector<std::string> names;
  if (header.settings) {
    for (const Setting& setting : *header.settings) names.push_back(setting.first);
  }
  return explain_header(names);
}

uint64_t Agreement::write(const Header& header) {
  std::array<uint64_t, kHeaderWords> words{static_cast<uint64_t>(header.operation), plan_digest_,
                                           header.subject, header.gradients.value,
                                           header.steps.value};
  for (size_t field = 0; header.groups && field < std::size(kFields); ++field) {
    Digest digest;
    for (const Hyper& group : *header.groups) digest.add_real(kFields[field].read(group));
    words[kFirstSetting + field] = digest.value;
  }
  for (size_t i = 0; header.settings && i < header.settings->size(); ++i) {
    uint64_t& word = words[kFirstSetting + std::min(std::size(kFields) + i, kSettings - 1)];
    Digest digest{word};
    digest.add((*header.settings)[i].second);
    word = digest.value;
  }
  device_.upload(transport_.report(), words.data(), sizeof words);
  if (header.pending) {
    device_.checksum({{reinterpret_cast<const char*>(header.pending),
                       plan_->size() * size_of(DType::kFloat32), transport_.report() + kPending}});
  }
  Digest operation;
  for (const HeaderWord word : {kOperation, kPlan, kSubject}) operation.add(words[word]);
  return operation.value;
}

void Agreement::write_checksums(const std::vector<Extent>& extents, uint64_t* sums) {
  std::vector<ChecksumTask> tasks;
  for (const auto& [parameter, data, bytes] : extents) {
    tasks.push_back({data, bytes, sums + parameter});
  }
  device_.zero(sums, plan_->size() * kWord);
  device_.checksum(tasks);
}

std::vector<std::vector<uint64_t>> Agreement::download(const Board& board, int64_t first_word) {
  std::vector<uint64_t> words(board.ranks * board.words_per_rank);
  device_.download(words.data(), board.words, words.size() * kWord);
  std::vector<std::vector<uint64_t>> reports;
  for (auto start = words.begin(); start != words.end(); start += board.words_per_rank) {
    reports.emplace_back(start + first_word, start + board.words_per_rank);
  }
  return reports;
}

void Agreement::on(const Header& header) {
  transport_.open(write(header), kHeaderWords, comparison(device_, explain_header(header)));
}

void Agreement::on(const Header& header, const std::vector<Extent>& weights,
                   std::vector<int>* unequal) {
  const uint64_t operation = write(header);
  write_checksums(weights, transport_.report() + kHeaderWords);
  const Explain explain = explain_header(header);
  const auto list_unequal = [this, explain, unequal](const Board& board, int64_t words) {
    device_.compare(board, kHeaderWords, explain);
    if (words == kHeaderWords) return;
    const auto sums = download(board, kHeaderWords);
    for (int parameter = 0; parameter < plan_->size(); ++parameter) {
      const auto differs = [&](const auto& ours) { return ours[parameter] != sums[0][parameter]; };
      if (std::any_of(sums.begin(), sums.end(), differs)) unequal->push_back(parameter);
    }
  };
  transport_.open(operation, kHeaderWords + plan_->size(),
                  unequal ? list_unequal : comparison(device_, explain));
}

void Agreement::on_buffers(const BufferLayout& layout) {
  const uint64_t subject = (layout.digest | 1) << kResizedBits | (layout.first_resized + 1);
  transport_.open(write({Operation::kBuffers, subject}), kHeaderWords,
                  comparison(device_, explain_header(layout.names)));
}

void Agreement::on_gradients(const std::vector<Extent>& gradients) {
  write_checksums(gradients, transport_.report());
  transport_.exchange(plan_->size(), comparison(device_, explain_gradients_));
}

void Agreement::share(int sparse_parameter, const std::vector<uint64_t>& words,
                      std::vector<std::vector<uint64_t>>* all) {
  std::vector<uint64_t> report{static_cast<uint64_t>(sparse_parameter + 1)};
  report.insert(report.end(), words.begin(), words.end());
  device_.upload(transport_.report(), report.data(), report.size() * kWord);
  transport_.exchange(report.size(), [this, sparse_parameter, all](const Board& board, int64_t) {
    device_.compare(board, 1, explain_sparse_);
    if (sparse_parameter >= 0) {
      device_.finish();  // the others must have our report before this rank fails
      throw InputError(sparse_gradient(plan_->parameters[sparse_parameter]));
    }
    if (all) *all = download(board, 1);
  });
}

}  // namespace fastdp
