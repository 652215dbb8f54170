// The codec's bandwidth in each form, counting each byte that it must read or write. On a CPU,
// beside it: a loop that reads and writes the same arrays and does no maths.
#include "harness.h"

namespace fastdp::bench {
namespace {

constexpr std::pair<const char*, CodecForm> kForms[] = {{"encode", CodecForm::kEncode},
                                                        {"sum of two", CodecForm::kSum},
                                                        {"decode", CodecForm::kDecode}};
constexpr std::pair<const char*, DType> kDTypes[] = {
    {"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}};

// For each block, reads kRead bytes of each of `terms` arrays and writes kWritten.
template <int kRead, int kWritten>
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void plain_loop(const char* from, int64_t stride, int terms, char* to, int64_t blocks) {
  using Part = uint32_t __attribute__((vector_size(32), may_alias, aligned(16)));
  for (int64_t block = 0; block < blocks; ++block) {
    Part seen{};
    for (int term = 0; term < terms; ++term) {
      const Part* parts = reinterpret_cast<const Part*>(from + term * stride + block * kRead);
      for (int k = 0; k < kRead / 32; ++k) seen ^= parts[k];
    }
    Part* parts = reinterpret_cast<Part*>(to + block * kWritten);
    for (int k = 0; k < kWritten / 32; ++k) parts[k] = seen;
  }
}

void pass_over(const CodecBatch& batch) {
  const CodecTask& task = batch.tasks.front();
  const int64_t blocks = task.count / kBlockCount;
  visit_codec(batch.form, batch.dtype, batch.bits, [&](auto form, auto element, auto bits) {
    constexpr int kPlain = kBlockCount * sizeof element, kCodes = kBlockCount / 8 * bits;
    const char* const terms = task.first_term.codes;
    if constexpr (form == CodecForm::kEncode) {
      plain_loop<kPlain, kCodes>(task.plain, 0, 1, task.encoded.codes, blocks);
    } else if constexpr (form == CodecForm::kSum) {
      plain_loop<kCodes, kCodes>(terms, task.stride, task.terms, task.encoded.codes, blocks);
    } else {
      plain_loop<kCodes, kPlain>(terms, 0, 1, task.plain, blocks);
    }
  });
}

void run(const Options& options) {
  const int gpu = options.at("--gpu").value, rounds = options.at("--rounds").value;
  const int64_t count = options.at("--elements").value / kBlockCount * kBlockCount;
  const std::shared_ptr<Device> device = make_device(gpu, {});
  const Buffer plain = device->allocate(count * sizeof(float)), key = device->allocate(8);
  const Buffer parts = device->allocate(3 * encoded_bytes(count, 8));

  std::printf("%s, %ld elements, median of %d\n", name_of(gpu).c_str(), count, rounds);
  std::printf("%-12s%6s%6s%10s%10s%17s\n", "form", "bits", "dtype", "ms", "GB/s",
              gpu < 0 ? "of a plain loop" : "");
  for (const auto& [form_name, form] : kForms) {
    for (const int bits : {8, 4}) {
      for (const auto& [dtype_name, dtype] : kDTypes) {
        const bool is_sum = form == CodecForm::kSum;
        if (is_sum && dtype != DType::kFloat32) continue;
        fill(*device, plain, 0);
        fill(*device, parts, 1);
        CodecTask task;
        task.count = count;
        task.plain = plain.at(0);
        task.first_term = {parts.at(0), reinterpret_cast<uint16_t*>(parts.at(count / 8 * bits))};
        task.stride = encoded_bytes(count, bits);
        task.terms = is_sum ? 2 : 1;
        task.encoded = task.first_term.shifted(2 * task.stride);
        const CodecBatch batch{form, dtype, bits, key.as<uint64_t>(), {task}};
        const double bytes = is_sum ? 3 * task.stride : task.stride + count * size_of(dtype);

        std::vector<std::function<void()>> jobs{[&] { device->transcode(batch); }};
        if (gpu < 0) jobs.push_back([&] { pass_over(batch); });
        const std::vector<Timing> timings = time_in_turns(*device, jobs, rounds, gpu < 0 ? 1 : 20);
        const double seconds = timings[0].median;
        std::printf("%-12s%6d%6s%10.3f%10.1f", form_name, bits, dtype_name, 1e3 * seconds,
                    bytes / seconds / 1e9);
        if (gpu < 0) std::printf("%16.0f%%", 100 * timings[1].median / seconds);
        std::printf("\n");
      }
    }
  }
}

}  // namespace
}  // namespace fastdp::bench

int main(int argc, char** argv) {
  using namespace fastdp::bench;
  const Options options = parse(argc, argv, kernel_options(fastdp::kBlockCount));
  return report_errors([&] { run(options); });
}
