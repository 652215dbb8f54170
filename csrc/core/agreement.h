// Checks that all ranks are doing the same thing with the same settings.
//
// Every collective operation opens with a header of fixed size. Ranks that are out of step
// therefore still pair up once, and fail with a message instead of waiting for ever.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/hyper.h"
#include "core/transport.h"

namespace fastdp {

enum class Operation {
  kBackward,
  kStep,
  kNorms,
  kGather,
  kBuffers,
  kLoadState,
  kSaveState,
  kNewPlan,
  kWrite,
};

// An order-dependent hash of 64-bit words.
struct Digest {
  uint64_t value = 0;
  void add(uint64_t word);
  void add_real(double real);
};

// The hash of one of an optimizer's settings over all its groups, and that setting's name.
using Setting = std::pair<std::string, uint64_t>;

// What the ranks compare of one or more optimizer steps.
class StepSummary {
 public:
  static constexpr size_t kSettings = 42;  // any more are folded into the last

  void add(const std::vector<Hyper>& groups, const std::vector<Setting>& settings,
           uint64_t step_counts);

 private:
  friend class Agreement;

  Digest steps_;
  std::array<Digest, kSettings> settings_{};  // Hyper's fields, then one for each name
  std::vector<std::string> names_;
};

struct Header {
  Operation operation;
  uint64_t subject = 0;  // which optimizer or parameter
  Digest gradients{};    // which gradients take part, and what the script did to them
  // This rank abstains on those that are null.
  const float* pending = nullptr;  // on the device: every parameter's factor
  const StepSummary* steps = nullptr;
};

// What Header::subject is for Operation::kBuffers.
struct BufferLayout {
  std::vector<std::string> names;
  uint64_t digest = 0;     // of their shapes and types
  int first_resized = -1;  // since the ranks last agreed on them
};

// What one rank has for one parameter in a reduction.
enum class Gradient : uint8_t { kNone, kDense, kSparse };

// Part of one parameter's weight or gradient.
struct Extent {
  int parameter;
  const char* data;
  int64_t bytes;
};

// Every call is collective, and only queues its exchange on the transport.
class Agreement {
 public:
  Agreement(std::shared_ptr<const Plan> plan, Device& device, Transport& transport);

  // Opens an operation.
  void on(const Header& header);
  // Also compares checksums of `weights`.
  void on(const Header& header, const std::vector<Extent>& weights);
  // The same, but a difference in Header::steps or in the weights is no error: see take_drift.
  void on_allowing_drift(const Header& header, const std::vector<Extent>& weights);
  void on_buffers(const BufferLayout& layout);

  // These continue an operation.

  void on_gradients(const std::vector<Extent>& gradients);
  // Fails if any rank has a sparse gradient. Otherwise shares this rank's `words`, of which the
  // first `bitmaps` are to be ORed over the ranks. Of the rest, the greatest in the low kValueBits
  // is wanted. Leaves rows with that OR and those maxima in `all`, if that is given, which blocks a
  // GPU's host.
  void share(int sparse_parameter, const std::vector<uint64_t>& words, int64_t bitmaps,
             std::vector<std::vector<uint64_t>>* all);

  // Not collective. What on_allowing_drift has found first, once; otherwise "".
  std::string take_drift();

 private:
  // Writes the header to the report. Returns the hash that names its operation.
  uint64_t write(const Header& header);
  void write_checksums(const std::vector<Extent>& extents, uint64_t* sums);
  std::vector<std::vector<uint64_t>> download(const Board& board, int64_t first_word,
                                              int64_t words);
  std::vector<uint64_t> download_folded(const Board& board, int64_t words, const Flags& flags);
  Explain explain_header(const Header& header);
  Explain explain_header(const std::vector<std::string>& names);
  bool has_drifted() const;

  std::shared_ptr<const Plan> plan_;
  Device& device_;
  Transport& transport_;
  uint64_t plan_digest_;
  // By the names of settings or buffers. Kept, since a GPU refers to them by address.
  std::map<std::vector<std::string>, Explain> header_explainers_;
  Explain explain_gradients_, explain_sparse_;
  Buffer drift_;                          // a Finding
  std::vector<std::string> drift_names_;  // of the latest settings that were checked for it
  bool drift_taken_ = false;
};

std::string sparse_gradient(const ParameterSpec& parameter);

}  // namespace fastdp
