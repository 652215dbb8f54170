// Every instruction set must give the same bits, and stay inside its arrays at any size and
// alignment. The values themselves are checked against torch in the Python tests.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include "core/hyper.h"
#include "cpu/kernels.h"
#include "native/check.h"

namespace fastdp::test {
namespace {

using Bytes = std::vector<char>;  // of exactly the size needed, so AddressSanitizer guards the end

// Finite values of magnitude about 2^-7 to 2^-1.
Bytes random_array(std::mt19937& random, DType dtype, int64_t count, bool positive = false) {
  Bytes bytes(count * size_of(dtype));
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t sign = positive ? 0 : random() & 0x80000000;
    uint32_t bits = sign | (0x3c000000 + random() % 0x3000000);
    if (dtype == DType::kBFloat16) bits >>= 16;
    if (dtype == DType::kFloat16) bits = sign >> 16 | (0x2000 + random() % 0x1800);
    std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
  return bytes;
}

// Runs all five kernels on the case that `seed` picks, and returns everything that they wrote.
Bytes run_case(const cpu::Kernels& kernels, unsigned seed) {
  std::mt19937 random(seed);
  const auto dtype = static_cast<DType>(random() % 3);
  const bool master = dtype != DType::kFloat32 && random() % 2;
  const int64_t count = random() % 100, bytes = count * size_of(dtype);
  const int sources = 1 + random() % 4;
  Hyper hyper{
      static_cast<Rule>(random() % 8), 0.01, 0.1, random() % 4 ? 0.9 : 0.0, 0.99, 0.1, 1e-3};
  for (bool* flag :
       {&hyper.nesterov, &hyper.maximize, &hyper.amsgrad, &hyper.decoupled, &hyper.l1}) {
    *flag = random() % 2;
  }

  const float pending = 0.7f;
  const auto any_compression = [&] {
    return static_cast<Compression>(dtype == DType::kFloat32 ? random() % 3 : 0);
  };
  const Compression read = any_compression(), written = any_compression();
  Bytes gradients = random_array(random, stored_as(dtype, read), sources * count);
  const int64_t stride = count * size_of(stored_as(dtype, read));
  const Bytes own = random_array(random, stored_as(dtype, read), count);
  Sources from{gradients.data(), stride, sources, 1.0f / sources, &pending, read};
  from.own_index = random() % sources;
  if (random() % 2) from.own = own.data();
  Bytes summed = random_array(random, stored_as(dtype, written), count);
  kernels.sum(dtype,
              {from, summed.data(), random() % 2 ? &pending : nullptr, count, written, true});
  const Bytes gradient = random_array(random, dtype, count);
  const double squares = kernels.sum_squares(dtype, {gradient.data(), count, nullptr});
  const uint64_t checksum =
      kernels.checksum({summed.data(), static_cast<int64_t>(summed.size()), nullptr}, 5);

  Bytes weights = random_array(random, dtype, count), masters(count * 4), states[kMaxStates];
  Bytes copy(bytes);
  UpdateTask task{
      gradient.data(), weights.data(), reinterpret_cast<float*>(masters.data()), {}, count, {},
      &pending};
  if (random() % 2) task.copy = copy.data();
  for (int k = 0; k < kMaxStates; ++k) {
    states[k] = random_array(random, master ? DType::kFloat32 : dtype, count, true);
    task.state[k] = states[k].data();
  }
  for (int step = 1; step <= 3; ++step) {
    task.scalars = hyper.scalars(step);
    kernels.update(hyper.formula(), dtype, master, task);
  }
  if (!task.copy && count > 0) kernels.copy({weights.data(), copy.data(), bytes, true});
  CHECK(copy == weights, kernels.name, " made a wrong copy with seed ", seed);

  Bytes result(16);
  std::memcpy(&result[0], &squares, 8);
  std::memcpy(&result[8], &checksum, 8);
  for (const Bytes* part : {&summed, &weights, &masters, &states[0], &states[1], &states[2]}) {
    result.insert(result.end(), part->begin(), part->end());
  }
  return result;
}

// Every fp16 value times factors that reach the ties, the subnormals and overflow.
std::vector<uint16_t> scaled_halves(const cpu::Kernels& kernels) {
  std::vector<uint16_t> all(1 << 16), scaled(all.size()), result;
  for (size_t bits = 0; bits < all.size(); ++bits) all[bits] = bits;
  for (const float factor : {1.0f, 0.5f, 1.5f, 1.0005f, 0.3f, 0.001f, 1000.0f}) {
    const Sources from{reinterpret_cast<char*>(all.data()), 0, 1, factor};
    kernels.sum(DType::kFloat16, {from, reinterpret_cast<char*>(scaled.data()), nullptr, 1 << 16});
    // A NaN's payload may differ.
    for (const uint16_t bits : scaled) result.push_back((bits & 0x7fff) > 0x7c00 ? 0x7e00 : bits);
  }
  return result;
}

// Whole runs of bf16 without masters have a loop of their own, and a single element does not. Here
// both take every value, infinities and NaNs included, and the halving rate makes many ties.
void check_runs_of_bfloat16(const cpu::Kernels& kernels) {
  constexpr int64_t kCount = 1 << 16;
  for (const Hyper& hyper :
       {Hyper{Rule::kSgd, 0.5, 0, 0.5}, Hyper{Rule::kAdam, 0.5, 0.1, 0.5, 0.5}}) {
    const auto updated = [&](int64_t at_once) {
      std::vector<uint16_t> arrays(4 * kCount);
      for (size_t i = 0; i < arrays.size(); ++i) arrays[i] = i + i / kCount * (i % 97);
      const auto array = [&](int k) { return reinterpret_cast<char*>(&arrays[k * kCount]); };
      const UpdateTask task{array(0), array(1),        nullptr, {array(2), array(3)},
                            kCount,   hyper.scalars(2)};
      for (int64_t start = 0; start < kCount; start += at_once) {
        kernels.update(hyper.formula(), DType::kBFloat16, false,
                       slice_of(task, DType::kBFloat16, start, at_once));
      }
      return arrays;
    };
    CHECK(updated(kCount) == updated(1), kernels.name, " rounds a run of bf16 differently");
  }
}

// With masters, whole tiles have one too. Here some masters lie at or just past a tie, as after a
// write to the weight.
void check_tiles_of_masters(const cpu::Kernels& kernels) {
  constexpr int64_t kCount = 1 << 16;
  const Hyper hyper{Rule::kSgd, 0.001};
  const auto updated = [&](int64_t at_once) {
    std::mt19937 random(0);
    Bytes weights = random_array(random, DType::kBFloat16, kCount), copy = weights;
    const Bytes gradients = random_array(random, DType::kBFloat16, kCount);
    std::vector<uint32_t> masters(kCount);
    for (int64_t i = 0; i < kCount; ++i) {
      const int32_t distance = random() % 500 ? random() % 0x8000 : 0x8000 + random() % 2;
      std::memcpy(&masters[i], &weights[2 * i], 2);
      masters[i] = (masters[i] << 16) + (random() % 2 ? distance : -distance);
    }
    UpdateTask task{gradients.data(), weights.data(),  reinterpret_cast<float*>(masters.data()), {},
                    kCount,           hyper.scalars(1)};
    task.copy = copy.data();
    for (int64_t start = 0; start < kCount; start += at_once) {
      kernels.update(hyper.formula(), DType::kBFloat16, true,
                     slice_of(task, DType::kBFloat16, start, at_once));
    }
    return std::tuple{weights, copy, masters};
  };
  CHECK(updated(kCount) == updated(1), kernels.name, " updates a tile of masters differently");
}

// Arrangements that any linear checksum confuses, and every change of one bit.
void check_checksums_differ(const cpu::Kernels& kernels) {
  constexpr int kSide = 6;
  std::set<uint64_t> sums;
  size_t arrays = 0;
  const auto add = [&](const auto& array) {
    const int64_t bytes = array.size() * sizeof array[0];
    sums.insert(kernels.checksum({reinterpret_cast<const char*>(array.data()), bytes, nullptr}, 0));
    ++arrays;
  };
  std::vector<int> columns(kSide);
  std::iota(columns.begin(), columns.end(), 0);
  do {  // all permutation matrices, among them the identity and its mirror image
    std::vector<float> matrix(kSide * kSide);
    for (int row = 0; row < kSide; ++row) matrix[row * kSide + columns[row]] = 1;
    add(matrix);
  } while (std::next_permutation(columns.begin(), columns.end()));
  for (int bit = 0; bit < 8 * 203; ++bit) {
    Bytes bytes(203);
    bytes[bit / 8] = 1 << bit % 8;
    add(bytes);
  }
  for (int first = 0; first < 40; ++first) {
    for (int second = 0; second < first; ++second) {
      std::vector<float> values(40, 1);
      values[first] = values[second] = -1;
      add(values);
    }
  }
  CHECK(sums.size() == arrays, kernels.name, ": ", arrays - sums.size(), " checksums collide");
}

}  // namespace
}  // namespace fastdp::test

int main() {
  using namespace fastdp;
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    for (unsigned seed = 0; seed < 3000; ++seed) {
      CHECK(test::run_case(*kernels, seed) == test::run_case(cpu::kPortable, seed), kernels->name,
            " differs from portable with seed ", seed);
    }
    CHECK(test::scaled_halves(*kernels) == test::scaled_halves(cpu::kPortable), kernels->name);
    test::check_runs_of_bfloat16(*kernels);
    test::check_tiles_of_masters(*kernels);
    test::check_checksums_differ(*kernels);
    std::printf("%s: ok\n", kernels->name);
  }
}
