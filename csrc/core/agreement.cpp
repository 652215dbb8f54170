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
// From kSteps on, a difference is drift: it cannot make the ranks' transfers differ.
enum HeaderWord { kOperation, kPlan, kSubject, kGradients, kPending, kSteps, kFirstSetting };
static_assert(std::size(kFields) < StepSummary::kSettings &&
              kFirstSetting + StepSummary::kSettings == kHeaderWords);

// Set in each word that must not be taken for an abstention.
constexpr uint64_t kPresent = uint64_t{1} << 63;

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
    case Operation::kWrite:
      return "writing to a sharded tensor";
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
  if (either(Operation::kWrite)) {
    return "Change sharded gradients and optimizer state on every rank alike.";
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
  return named < names.size() && index < StepSummary::kSettings - 1 ? names[named]
                                                                    : "an optimizer's setting";
}

// `names` are those of the settings or of the buffers, whichever the header is about.
std::string header_differs(Difference d, const std::vector<std::string>& names) {
  d.first_value &= ~kPresent;
  d.value &= ~kPresent;
  const std::string ranks = text("rank ", d.first_rank, " and rank ", d.rank);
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
      return text(ranks, " are working on different models, optimizers, gradients or buffers, ",
                  "or write different values to a sharded tensor. ",
                  "Make the same calls in the same order on every rank.");
    case kGradients:
    case kPending:
      return text(ranks, " have cleared, clipped or edited .grad differently. ",
                  "Do that on every rank alike.");
    case kSteps:
      return text("the optimizer's step counts differ between ", ranks,
                  ". Call step() alike, and load the same optimizer state, on every rank.");
    default:
      return text(setting_name(d.word - kFirstSetting, names), " differs between ", ranks,
                  ". Give every rank the same optimizer settings; a scheduler that follows the "
                  "loss needs the loss averaged over ranks.");
  }
}

// For a header that is followed by a checksum for each parameter.
std::string report_differs(const Difference& d, const Plan& plan,
                           const std::vector<std::string>& names) {
  if (d.word < kHeaderWords) return header_differs(d, names);
  return text("parameter '", plan.parameters[d.word - kHeaderWords].name, "' differs between rank ",
              d.first_rank, " and rank ", d.rank,
              ". Load or edit weights, and edit gradients, in the same way on every rank.");
}

template <class Function>
Explain explainer(Function function) {
  return std::make_shared<Explain::element_type>(std::move(function));
}

Receiver comparison(Device& device, Explain explain) {
  return {[&device, explain](const Board& board, int64_t words) {
    device.compare(board, words, explain);
  }};
}

uint64_t digest_of(const Plan& plan) {
  Digest digest;
  for (const ParameterSpec& spec : plan.parameters) {
    if (spec.role != Role::kLocal) digest.add(spec.count);
    digest.add(static_cast<uint64_t>(spec.role));
  }
  for (const Bucket& bucket : plan.buckets) {
    digest.add(bucket.count);
    digest.add(static_cast<uint64_t>(bucket.dtype));
    digest.add(static_cast<uint64_t>(bucket.compression));
    digest.add(bucket.bits);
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

void StepSummary::add(const std::vector<Hyper>& groups, const std::vector<Setting>& settings,
                      uint64_t step_counts) {
  steps_.add(step_counts);
  for (size_t field = 0; field < std::size(kFields); ++field) {
    for (const Hyper& group : groups) settings_[field].add_real(kFields[field].read(group));
  }
  for (const auto& [name, hash] : settings) {
    const size_t index = std::find(names_.begin(), names_.end(), name) - names_.begin();
    if (index == names_.size()) names_.push_back(name);
    settings_[std::min(std::size(kFields) + index, kSettings - 1)].add(hash);
  }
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
        const bool is_first = (d.value & ~kPresent) == 0;
        const uint64_t number = (is_first ? d.first_value : d.value) & ~kPresent;
        return text("on rank ", is_first ? d.first_rank : d.rank, ", ",
                    sparse_gradient(plan->parameters[number - 1]));
      })),
      drift_(device.allocate_mapped(sizeof(Finding))) {}

Explain Agreement::explain_header(const std::vector<std::string>& names) {
  Explain& explain = header_explainers_[names];
  if (explain) return explain;
  return explain = explainer([plan = plan_, names](const Difference& d) {
           return report_differs(d, *plan, names);
         });
}

Explain Agreement::explain_header(const Header& header) {
  return explain_header(header.steps ? header.steps->names_ : std::vector<std::string>{});
}

uint64_t Agreement::write(const Header& header) {
  std::array<uint64_t, kHeaderWords> words{static_cast<uint64_t>(header.operation) | kPresent,
                                           plan_digest_ | kPresent, header.subject | kPresent,
                                           header.gradients.value | kPresent};
  if (header.steps) {
    words[kSteps] = header.steps->steps_.value | kPresent;
    for (size_t i = 0; i < StepSummary::kSettings; ++i) {
      words[kFirstSetting + i] = header.steps->settings_[i].value | kPresent;
    }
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

std::vector<std::vector<uint64_t>> Agreement::download(const Board& board, int64_t first_word,
                                                       int64_t words) {
  std::vector<uint64_t> all((board.ranks - 1) * board.words_per_rank + words);
  device_.download(all.data(), board.words, all.size() * kWord);
  std::vector<std::vector<uint64_t>> reports;
  for (int rank = 0; rank < board.ranks; ++rank) {
    const auto start = all.begin() + rank * board.words_per_rank;
    reports.emplace_back(start + first_word, start + words);
  }
  return reports;
}

// The words from the first of the flags on.
std::vector<uint64_t> Agreement::download_folded(const Board& board, int64_t words,
                                                 const Flags& flags) {
  std::vector<uint64_t> keys(key_count(words, flags)), row(flags.words);
  device_.download(keys.data(), board.words, keys.size() * kWord);
  for (int64_t bit = 0; bit < 64 * flags.words; ++bit) {
    row[bit / 64] |= keys[key_count(words, {}) + bit] << bit % 64;
  }
  for (int64_t word = flags.first_word + flags.words; word < words; ++word) {
    row.push_back(witness_of(keys.data(), word, kGreatestValue).value);
  }
  return row;
}

void Agreement::on(const Header& header) {
  transport_.open(write(header), kHeaderWords, comparison(device_, explain_header(header)));
}

void Agreement::on(const Header& header, const std::vector<Extent>& weights) {
  const uint64_t operation = write(header);
  write_checksums(weights, transport_.report() + kHeaderWords);
  transport_.open(operation, kHeaderWords + plan_->size(),
                  comparison(device_, explain_header(header)));
}

void Agreement::on_allowing_drift(const Header& header, const std::vector<Extent>& weights) {
  // Only the first drift is reported, so after it the weights need not be read.
  const bool is_looking = !has_drifted();
  if (is_looking && header.steps && !header.steps->names_.empty()) {
    drift_names_ = header.steps->names_;
  }
  const uint64_t operation = write(header);
  write_checksums(is_looking ? weights : std::vector<Extent>{}, transport_.report() + kHeaderWords);
  const Explain explain = explain_header(std::vector<std::string>{});
  const auto compare = [this, explain](const Board& board, int64_t words) {
    device_.compare(board, kSteps, explain);
    device_.find_difference(board, words, drift_.as<Finding>());
  };
  transport_.open(operation, kHeaderWords + plan_->size(), {compare});
}

// Acquire pairs with the release in Device::find_difference.
bool Agreement::has_drifted() const {
  return __atomic_load_n(&drift_.as<Finding>()->found, __ATOMIC_ACQUIRE);
}

std::string Agreement::take_drift() {
  if (!has_drifted() || std::exchange(drift_taken_, true)) return "";
  return report_differs(drift_.as<Finding>()->difference, *plan_, drift_names_);
}

void Agreement::on_buffers(const BufferLayout& layout) {
  const uint64_t subject = (layout.digest | 1) << kResizedBits | (layout.first_resized + 1);
  // A key has room for only some of the digest beside the buffer's number, so it also goes whole.
  transport_.open(write({Operation::kBuffers, subject, {layout.digest}}), kHeaderWords,
                  comparison(device_, explain_header(layout.names)));
}

void Agreement::on_gradients(const std::vector<Extent>& gradients) {
  write_checksums(gradients, transport_.report());
  transport_.exchange(plan_->size(), comparison(device_, explain_gradients_));
}

void Agreement::share(int sparse_parameter, const std::vector<uint64_t>& words, int64_t bitmaps,
                      std::vector<std::vector<uint64_t>>* all) {
  std::vector<uint64_t> report{static_cast<uint64_t>(sparse_parameter + 1) | kPresent};
  report.insert(report.end(), words.begin(), words.end());
  device_.upload(transport_.report(), report.data(), report.size() * kWord);
  const Flags flags{1, bitmaps};
  const auto take = [this, sparse_parameter, flags, all](const Board& board, int64_t count) {
    device_.compare(board, 1, explain_sparse_);
    if (sparse_parameter >= 0) {
      device_.finish();  // the others must have our report before this rank fails
      throw InputError(sparse_gradient(plan_->parameters[sparse_parameter]));
    }
    if (!all) return;
    *all = board.has_keys ? std::vector(1, download_folded(board, count, flags))
                          : download(board, 1, count);
  };
  transport_.exchange(report.size(), {take, flags});
}

}  // namespace fastdp
