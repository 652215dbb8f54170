// Proof that all ranks are doing the same thing with the same settings.
//
// Every collective operation opens with a header of fixed size. Ranks that are out of step
// therefore still pair up once, and fail with a message instead of waiting for ever.
#pragma once

#include <memory>
#include <vector>

#include "core/hyper.h"
#include "core/transport.h"

namespace fastdp {

enum class Operation { kBackward, kStep, kNorms, kGather, kBuffers, kLoadState, kSaveState };

// An order-dependent hash of 64-bit words.
struct Digest {
  uint64_t value = 0;
  void add(uint64_t word);
  void add_real(double real);
};

struct Header {
  Operation operation;
  uint64_t subject = 0;  // which optimizer, bucket or buffers
  Digest gradients{};    // which gradients take part, and what the script did to them
  Digest steps{};        // the step count of each parameter
  const std::vector<Hyper>* groups = nullptr;
  const float* pending = nullptr;  // on the device: every parameter's factor, to compare as well
};

// What one rank brings to a round for one parameter.
enum class Offer : uint8_t { kNothing, kGradient, kSparse };

// Every call is collective.
class Agreement {
 public:
  Agreement(std::shared_ptr<const Plan> plan, Device& device, Transport& transport);

  void on(const Header& header);
  // Compares checksums of the weights whose address is not null.
  void on_weights(const std::vector<const char*>& weights);
  // The same for gradients.
  void on_gradients(const std::vector<const char*>& gradients);
  // Fails if any rank offers a sparse gradient. With `need_answer`, which blocks a GPU's host,
  // returns whether any rank has a gradient for each of `parameters`; otherwise all true.
  std::vector<bool> on_offers(const std::vector<int>& parameters, const std::vector<Offer>& offers,
                              bool need_answer);

 private:
  void on_checksums(const std::vector<const char*>& arrays, const Explain& explain);

  std::shared_ptr<const Plan> plan_;
  Device& device_;
  Transport& transport_;
  uint64_t plan_digest_;
  Explain explain_header_, explain_weights_, explain_gradients_, explain_sparse_;
};

std::string weights_differ(const ParameterSpec& parameter, int rank, int other_rank);
std::string sparse_gradient(const ParameterSpec& parameter);

}  // namespace fastdp
