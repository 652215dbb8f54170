// The codec's kernels on every instruction set, and encoded buckets on threads that are ranks.
// tests/parallel/test_codec.py has what the codec promises to a script.
#include <cmath>
#include <cstring>
#include <random>

#include "native/model.h"

namespace fastdp::test {
namespace {

using Bytes = std::vector<char>;

// Encodes, sums and decodes the case that `seed` picks, and returns all that was written.
Bytes transcoded(const cpu::Kernels& kernels, unsigned seed) {
  std::mt19937 random(seed);
  const auto dtype = static_cast<DType>(random() % 3);
  const int bits = random() % 2 ? 8 : 4, terms = 1 + random() % 3;
  const int64_t count = random() % 200, size = size_of(dtype),
                padded = round_up(count, kBlockCount);
  const int64_t part = encoded_bytes(padded, bits);
  const uint64_t key = random();
  const bool overflows = seed % 5 == 0;
  const auto values = [&](int64_t length) {
    Bytes bytes(length * size);
    for (int64_t i = 0; i < length; ++i) {
      const bool is_half = dtype == DType::kFloat16;
      uint32_t word = random() & (is_half ? 0xbfffffff : 0xbeffffff);  // finite, or subnormal
      if (random() % 8 == 0) word = 0;
      if (overflows && random() % 99 == 0) word = is_half ? 0xfc000000 : 0xff800000;
      word >>= 32 - 8 * size;
      std::memcpy(&bytes[i * size], &word, size);
    }
    return bytes;
  };
  Bytes result((terms + 1) * part);
  const auto encoded = [&](int index) {
    char* const codes = result.data() + index * part;
    return Encoded{codes, reinterpret_cast<uint16_t*>(codes + padded / 8 * bits)};
  };

  CodecTask task;
  task.count = count;
  task.first_block = random();
  for (int term = 0; term < terms; ++term) {
    task.terms = overflows ? 1 : 1 + random() % 2;
    task.stride = count * size;
    Bytes plain = values(task.terms * count), base = values(count);
    task.plain = random() % 8 ? plain.data() : nullptr;
    task.base = random() % 2 ? base.data() : nullptr;
    task.encoded = encoded(task.seed = term);
    kernels.transcode({CodecForm::kEncode, dtype, bits, &key}, task);
  }
  task.first_term = encoded(0);
  task.terms = terms;
  task.stride = part;
  task.scale = 1.0f / terms;
  task.encoded = encoded(terms);
  kernels.transcode({CodecForm::kSum, dtype, bits, &key}, task);
  if (overflows) return result;  // the payload of a decoded NaN may differ

  const float keep = 0.7f;
  Bytes plain = values(count);
  task.plain = plain.data();
  task.base = random() % 2 ? task.plain : nullptr;
  task.keep = random() % 2 ? &keep : nullptr;
  kernels.transcode({CodecForm::kDecode, dtype, bits, &key}, task);
  result.insert(result.end(), plain.begin(), plain.end());
  return result;
}

// Six ranks, with many more chunks than slots.
void check_training(CpuWay way, Role role, int bits, int ranks_per_machine) {
  const auto specs = plan_of({9000, 77, 20011, 5000}, role, 1)->parameters;
  const auto plan = std::make_shared<Plan>(specs, 6, 20000, Compression::kNone, bits);
  plan->ranks_per_machine = ranks_per_machine;
  plan->chunk_bytes = 6000;
  std::vector<std::vector<std::vector<float>>> replicas(plan->ranks);
  on_cpu_ranks(way, plan, [&](const CpuRank& self) {
    Model model(self);
    for (int turn = 0; turn < 3; ++turn) {
      model.backward();
      Step step = model.sgd();
      step.leaves_gathering = turn == 1;
      role == Role::kSharded ? model.engine.step(step, 0)
                             : update_locally(*self.device, step.groups, step.updates, 0);
      model.engine.wait_for_weights(model.engine.gathering().size(), 0);
    }
    replicas[self.rank] = model.weights;
  });
  for (const auto& replica : replicas) CHECK(replica == replicas[0], "the replicas differ");
  for (const std::vector<float>& weight : replicas[0]) {
    double sum = 0;
    for (const float value : weight) sum += value;
    CHECK(std::fabs(sum / weight.size() + 3 * 5) < 0.01, "a mean of ", sum / weight.size());
  }
}

}  // namespace
}  // namespace fastdp::test

int main() {
  using namespace fastdp;
  using namespace fastdp::test;
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    for (unsigned seed = 0; seed < 1000; ++seed) {
      CHECK(transcoded(*kernels, seed) == transcoded(cpu::kPortable, seed), kernels->name,
            " differs from portable with seed ", seed);
    }
  }
  for (const Role role : {Role::kReplicated, Role::kSharded}) {
    check_training(CpuWay::kPeer, role, 8, 6);
    check_training(CpuWay::kCollective, role, 8, 1);
    for (const int per_machine : {2, 3}) check_training(CpuWay::kCollective, role, 4, per_machine);
  }
}
