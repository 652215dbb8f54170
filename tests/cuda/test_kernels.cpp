// Every CUDA kernel against the CPU's, bit for bit.
//
// Both get the same image of memory and the same tasks. Comparing whole images afterwards also
// shows any store outside an array.
#include <cmath>
#include <cstring>
#include <random>

#include "core/hyper.h"
#include "cpu/cpu_device.h"
#include "cuda/gpu_ranks.h"
#include "cuda/tests.h"

#ifdef FASTDP_SIMULATED
#include "cuda/simulation/simulation.h"
#endif

namespace fastdp::test {
namespace {

constexpr DType kDTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
// compute-sanitizer, like the simulation, is too slow for large arrays.
const bool kSmall = kSimulated || std::getenv("FASTDP_TEST_SMALL");
const int64_t kImageBytes = kSimulated ? 4 << 20 : 64 << 20;

// Cuts arrays out of an image, with gaps between them. Equal calls give equal offsets and contents.
class Image {
 public:
  explicit Image(char* base) : base_(base) {}

  // Random values of either sign around 1, or only positive ones. `skew` elements off alignment.
  char* array(DType dtype, int64_t count, int skew = 0, bool positive = false) {
    bytes.resize((bytes.size() + 31) / 16 * 16 + skew * size_of(dtype), 'x');
    char* const start = base_ + bytes.size();
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t noise = dice_() ^ dice_() << 16, sign = positive ? 0 : noise & 1u << 31;
      const uint32_t value = dtype == DType::kFloat16 ? 0x34000000 + (noise & 0x0fffffff)
                                                      : 0x3e800000 + (noise & 0x01ffffff);
      const uint32_t bits = (sign | value) >> (32 - 8 * size_of(dtype));
      bytes.append(reinterpret_cast<const char*>(&bits), size_of(dtype));
    }
    return start;
  }

  template <class T>
  T* values(const std::vector<T>& list) {
    char* const start = array(DType::kByte, 0);
    bytes.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T));
    return reinterpret_cast<T*>(start);
  }

  Sources sources(DType dtype, int64_t count, int number, int skew) {
    const int64_t stride = (count + 7) / 8 * 8 + (number == 3 ? skew : 0);
    return {number ? array(dtype, stride * number, number == 3 ? 0 : skew) : nullptr,
            stride * size_of(dtype), number, 1.0f / 3,
            number == 2 ? values<float>({0.7f}) : nullptr};
  }

  std::string bytes;

 private:
  char* base_;
  std::minstd_rand dice_;
};

class Bench {
 public:
  // `prepare` lays out an image and returns what to run on it. Gives the images afterwards.
  template <class Prepare>
  std::pair<std::string, std::string> run(Prepare prepare) {
    Image on_cpu(host_.at(0)), on_gpu(memory_.at(0));
    const auto cpu_work = prepare(on_cpu), gpu_work = prepare(on_gpu);
    const std::string before = on_cpu.bytes + std::string(64, 'x');
    CHECK(static_cast<int64_t>(before.size()) <= kImageBytes, before.size());
    before.copy(host_.at(0), before.size());
    caller_.copy(memory_.at(0), before.data(), before.size());
    caller_.wait();
    cpu_work(cpu_);
    gpu_work(*gpu);
    gpu->finish();
    std::string want(host_.at(0), before.size());
    CHECK(want != before, "the tasks did nothing");
    return {std::move(want), caller_.read(memory_.slice(0, before.size()))};
  }

  template <class Prepare>
  void expect_same(const std::string& what, Prepare prepare) {
    const auto [want, got] = run(prepare);
    CHECK(got == want, what, ": byte ",
          std::mismatch(got.begin(), got.end(), want.begin()).first - got.begin(), " differs");
  }

  const std::shared_ptr<Device> gpu = cuda::make_device(gpu_of(0), Group{});
  // A block's share of a task is 16 to 32 elements a thread: the last size needs several blocks.
  const std::vector<int64_t> counts{
      0, 1, 7, 8, 37, cuda::CudaDevice::from(gpu)->queue().threads * (kSmall ? 35 : 299) + 3};

 private:
  cpu::CpuDevice cpu_;
  const Buffer host_ = cpu_.allocate(kImageBytes), memory_ = gpu->allocate(kImageBytes);
  const CallerStream caller_{gpu_of(0), true};
};

// More tasks than one launch can take.
std::vector<int64_t> many_counts() {
  std::vector<int64_t> counts(1400);
  for (size_t i = 0; i < counts.size(); ++i) counts[i] = i % 11;
  return counts;
}

void check_sum(Bench& bench, DType dtype, const std::vector<int64_t>& counts, int variants) {
  bench.expect_same(text("sum of dtype ", int(dtype)), [&](Image& image) {
    std::vector<SumTask> tasks;
    for (const int64_t count : counts) {
      for (int variant = 8 - variants; variant < 8; ++variant) {
        const Sources from = image.sources(dtype, count, variant % 4, variant / 4);
        char* to = variant == 2 ? const_cast<char*>(from.first)
                                : image.array(dtype, count, variant == 4 ? 3 : 0);
        tasks.push_back({from, to, variant % 3 ? nullptr : image.values<float>({0.3f}), count});
      }
    }
    // The kernel loads four sources at a time.
    for (const int number : {4, 5, 9}) {
      Sources from = image.sources(dtype, 37, number, 0);
      tasks.push_back({from, image.array(dtype, 37), nullptr, 37});
      from.own_index = number - 4;
      from.own = image.array(dtype, 37, number == 5);
      tasks.push_back({from, image.array(dtype, 37), nullptr, 37});
    }
    return [=](Device& device) { device.sum(dtype, tasks); };
  });
}

// Tasks that all have one source take a kernel of their own.
void check_pack(Bench& bench, DType dtype, Compression from, Compression to) {
  bench.expect_same(
      text("pack of dtype ", int(dtype), ", ", int(from), " to ", int(to)), [&](Image& image) {
        std::vector<SumTask> tasks;
        for (const int64_t count : bench.counts) {
          for (int variant = 0; variant < 4; ++variant) {
            Sources source = image.sources(stored_as(dtype, from), count, 1, variant == 1);
            source.compression = from;
            if (variant == 0) source.pending = image.values<float>({0.7f});
            char* place = variant == 3 && from == to
                              ? const_cast<char*>(source.first)
                              : image.array(stored_as(dtype, to), count, variant == 2);
            tasks.push_back({source, place, nullptr, count, to});
          }
        }
        return [=](Device& device) { device.sum(dtype, tasks); };
      });
}

void check_update(Bench& bench, rules::FormulaId formula, DType dtype, bool master,
                  const std::vector<int64_t>& counts, int variants) {
  const DType state_dtype = master ? DType::kFloat32 : dtype;
  const int states = rules::visit_formula(formula, [](auto f) { return decltype(f)::kStates; });
  const auto what = text("formula ", int(formula), ", dtype ", int(dtype), ", master ", master);
  bench.expect_same(what, [&](Image& image) {
    UpdateBatch batch{formula, dtype, master, {}};
    for (const int64_t count : counts) {
      // Each variant but the first two puts one array off alignment.
      for (int variant = 0; variant < variants; ++variant) {
        UpdateTask& task = batch.tasks.emplace_back();
        task.count = count;
        task.gradient = image.array(dtype, count, variant == 2);
        if (variant % 3 == 0) task.copy = image.array(dtype, count, variant == 3);
        if (variant % 4 == 1) task.pending = image.values<float>({0.7f});
        task.weight = image.array(dtype, count, variant == 4);
        if (master) {
          task.master = reinterpret_cast<float*>(image.array(state_dtype, count, variant == 5));
        }
        for (int k = 0; k < states; ++k) {
          task.state[k] = image.array(state_dtype, count, variant == 6 + k, true);
        }
        task.stores_gradient = variant % 8 == 1 || variant == 2;
        const bool odd = variant % 2;
        if (odd) task.rate = reinterpret_cast<float*>(image.array(DType::kFloat32, 1, false));
        task.scalars = {0.01f,
                        odd ? -1.0f : 1.0f,
                        variant ? 0.1f : 0.0f,
                        0.999f,
                        0.9f,
                        0.1f,
                        0.99f,
                        0.01f,
                        1e-3f,
                        1.2f,
                        odd,
                        variant % 3 == 1};
      }
    }
    // The first step refreshes the masters from the weights, and the second uses them.
    return [=](Device& device) {
      device.update(batch);
      device.update(batch);
    };
  });
}

// Two terms are encoded, and then both summed and decoded.
void check_codec(Bench& bench, DType dtype, int bits, const std::vector<int64_t>& counts) {
  bench.expect_same(text("codec of dtype ", int(dtype), " in ", bits, " bits"), [&](Image& image) {
    const uint64_t* key = image.values<uint64_t>({77});
    CodecBatch encodes{CodecForm::kEncode, dtype, bits, key}, sums = encodes, decodes = encodes;
    sums.form = CodecForm::kSum;
    decodes.form = CodecForm::kDecode;
    for (const int64_t count : counts) {
      const int skew = sums.tasks.size() % 3 == 1;
      const int64_t padded = round_up(count, kBlockCount), part = encoded_bytes(padded, bits);
      char* const codes = image.values(std::vector<char>(3 * part));
      CodecTask task;
      task.count = count;
      task.first_block = sums.tasks.size();
      task.first_term = {codes, reinterpret_cast<uint16_t*>(codes + padded / 8 * bits)};
      task.stride = round_up(count, 8) * size_of(dtype);
      for (const int term : {0, 1}) {
        task.terms = 1 + term;
        task.plain = image.array(dtype, term * round_up(count, 8) + count, skew);
        task.base = term ? image.array(dtype, count) : nullptr;
        task.encoded = task.first_term.shifted(term * part);
        task.seed = term;
        encodes.tasks.push_back(task);
      }
      task.stride = part;
      task.scale = 1.0f / 3;
      task.encoded = task.first_term.shifted(2 * part);
      task.base = task.plain = nullptr;
      sums.tasks.push_back(task);
      task.plain = image.array(dtype, count, skew);
      if (sums.tasks.size() % 2) task.base = task.plain, task.keep = image.values<float>({0.7f});
      decodes.tasks.push_back(task);
    }
    return [=](Device& device) {
      for (const CodecBatch& batch : {encodes, sums, decodes}) device.transcode(batch);
    };
  });
}

// The two add in different orders, so here the bits may differ; but not from run to run.
void check_squares(Bench& bench, DType dtype, const std::vector<int64_t>& counts) {
  const auto prepare = [&](Image& image) {
    double* out = image.values(std::vector<double>(counts.size() + 1));
    std::vector<SquaresTask> tasks;
    for (size_t i = 0; i < counts.size(); ++i) {
      tasks.push_back({image.array(dtype, counts[i], i % 4 == 0), counts[i], out + i});
    }
    return [=](Device& device) { device.sum_squares(dtype, tasks); };
  };
  const auto [want, got] = bench.run(prepare);
  CHECK(got == bench.run(prepare).second, "a norm changed between runs");
  for (size_t i = 0; i <= counts.size(); ++i) {
    double ours, theirs;
    std::memcpy(&ours, &got[16 + 8 * i], 8);
    std::memcpy(&theirs, &want[16 + 8 * i], 8);
    CHECK(std::fabs(ours - theirs) <= 1e-12 * theirs, "task ", i, ": ", ours, ", not ", theirs);
  }
}

// More tasks than one launch can take. Powers of these numbers are exact.
void check_count(Bench& bench) {
  constexpr int kCount = 37;
  bench.expect_same("counted update", [&](Image& image) {
    std::vector<CountTask> counts;
    UpdateBatch batch{rules::FormulaId::kAdam, DType::kFloat32, false, {}};
    for (int i = 0; i < 400; ++i) {
      const auto maybe = [&](int period, float value) {
        return i % period ? image.values<float>({value}) : nullptr;
      };
      const auto array = [&](bool positive) {
        return image.array(DType::kFloat32, kCount, 0, positive);
      };
      const CountTask& count =
          counts.emplace_back(CountTask{{Rule::kAdam, 0.01, 0.1, 0.5, 0.75, 0, 1e-3},
                                        maybe(2, 0.02f),
                                        maybe(3, 1024),
                                        maybe(5, i % 7 == 0),
                                        maybe(11, i % 4),
                                        3,
                                        image.values<Coefficients>({{}})});
      UpdateTask& task = batch.tasks.emplace_back(
          UpdateTask{array(false), array(false), nullptr, {array(false), array(true)}, kCount, {}});
      task.counted = count.out;
      task.pending = &count.out->unscale;
      task.stores_gradient = count.loss_scale;
    }
    return [=](Device& device) {
      device.count(counts);
      device.update(batch);
      std::vector<CopyTask> clears;  // their padding may differ
      for (const CountTask& count : counts) {
        clears.push_back({nullptr, reinterpret_cast<char*>(count.out), sizeof *count.out});
      }
      device.copy(clears);
    };
  });
}

// GradScaler relies on this: the sum is finite exactly when every element is.
void check_inf(Bench& bench) {
  const float specials[] = {3e38f, INFINITY, -INFINITY, NAN};
  const std::string got =
      bench
          .run([&](Image& image) {
            double* out = image.values(std::vector<double>(4));
            std::vector<SquaresTask> tasks;
            for (int i = 0; i < 4; ++i) {
              std::vector<float> values(bench.counts.back(), 3e38f);
              values[i % 2 ? values.size() - 1 : 5] = specials[i];
              tasks.push_back(
                  {reinterpret_cast<char*>(image.values(values)), bench.counts.back(), out + i});
            }
            return [=](Device& device) { device.sum_squares(DType::kFloat32, tasks); };
          })
          .second;
  for (int i = 0; i < 4; ++i) {
    double sum;
    std::memcpy(&sum, &got[16 + 8 * i], 8);
    CHECK(std::isfinite(sum) == (i == 0), "with ", specials[i], " the sum is ", sum);
  }
}

// Every 16-bit pattern but the NaNs, scaled so that ties, subnormals and overflow all occur.
void check_rounding(Bench& bench, DType dtype) {
  bench.expect_same(text("rounding of dtype ", int(dtype)), [&](Image& image) {
    std::vector<uint16_t> patterns;
    for (int bits = 0; bits < 1 << 16; ++bits) {
      if ((bits & 0x7fff) <= (dtype == DType::kFloat16 ? 0x7c00 : 0x7f80)) patterns.push_back(bits);
    }
    char* data = reinterpret_cast<char*>(image.values(patterns));
    const SumTask task{{data, 0, 1, 1.5f}, data, nullptr, static_cast<int64_t>(patterns.size())};
    return [=](Device& device) { device.sum(dtype, {task}); };
  });
}

void check_bytes(Bench& bench, const std::vector<int64_t>& counts) {
  bench.expect_same("checksums", [&](Image& image) {
    std::vector<ChecksumTask> tasks;
    for (size_t i = 0; i < counts.size(); ++i) {
      const int skew = counts[i] < 20 ? i % 3 : 0;
      tasks.push_back({image.array(DType::kFloat32, 3 * counts[i] + 1) + skew, 11 * counts[i],
                       image.values<uint64_t>({0})});
    }
    return [=](Device& device) { device.checksum(tasks); };
  });
}

void check_copies(Bench& bench) {
  for (const int skew : {0, 1}) {
    bench.expect_same("copies", [&](Image& image) {
      const int64_t bytes = 2501;
      char* data = image.array(DType::kFloat32, 1024 * 4);
      return [=](Device& device) {
        std::string host(bytes, '\0');
        for (int64_t i = 0; i < bytes; ++i) host[i] = static_cast<char>(i % 251);
        device.copy(data + skew, data + 4096, bytes);
        device.copy({{data + 3000, data + 7008, 17},
                     {nullptr, data + 7100, 0},
                     {data + 3008, data + 7200, 600}});
        device.zero(data + 8192 + skew, bytes);
        device.upload(data + 12288 + skew, host.data(), bytes);
      };
    });
  }
}

// The lowest word and then the lowest rank are reported, and no later kernel does anything.
void check_compare() {
  const std::shared_ptr<Device> gpu = cuda::make_device(gpu_of(0), Group{});
  std::vector<uint64_t> words(3 * 700, 5);
  words[700 + 600] = words[700 + 699] = 6;
  words[1400 + 301] = 7;
  words[3] = words[700 + 4] = words[301] = 0;  // abstentions
  const Buffer board = gpu->allocate(words.size() * 8), weight = gpu->allocate(4);
  gpu->upload(board.at(0), words.data(), board.bytes);
  const auto explain = std::make_shared<Explain::element_type>([](const Difference& d) {
    return text(d.word, " ", d.first_rank, " ", d.rank, " ", d.first_value, " ", d.value);
  });
  gpu->compare({board.as<uint64_t>(), 3, 700}, 301, explain);
  const Buffer memory = gpu->allocate_mapped(sizeof(Finding));
  Finding* const finding = memory.as<Finding>();
  gpu->find_difference({board.as<uint64_t>(), 3, 700}, 301, finding);
  gpu->finish();
  CHECK(!finding->found, "an abstention counted as a difference");
  gpu->find_difference({board.as<uint64_t>(), 2, 700}, 700, finding);
  gpu->find_difference({board.as<uint64_t>(), 3, 700}, 700, finding);
  gpu->finish();
  CHECK(finding->found && (*explain)(finding->difference) == "600 0 1 5 6",
        "the first was not kept");
  gpu->compare({board.as<uint64_t>(), 3, 700}, 700, explain);
  UpdateTask task{board.at(0), weight.at(0), nullptr, {}, 1, Hyper{}.scalars(1)};
  task.scalars.rate = 1e30f;
  gpu->update({rules::FormulaId::kSgd, DType::kFloat32, false, {task}});
  const CallerStream caller(gpu_of(0), true);
  gpu->lead(caller.handle());
  CHECK(caller.read(weight) == std::string(4, '\0'), "an update ran after a disagreement");
  std::string message;
  try {
    gpu->check();
  } catch (const TrainingError& error) {
    message = error.what();
  }
  CHECK(message == "301 1 2 5 7", message);
}

void check_past_two_billion(Bench& bench) {
  const int64_t count = (int64_t{1} << 31) + 11;
  const Buffer gradient = bench.gpu->allocate(2 * count), weight = bench.gpu->allocate(2 * count);
  const std::vector<uint16_t> ones(16, 0x3f80);
  bench.gpu->upload(gradient.at(2 * count - 32), ones.data(), 32);
  Hyper hyper;
  hyper.lr = -1;
  const UpdateTask task{gradient.at(0), weight.at(0), nullptr, {}, count, hyper.scalars(1)};
  bench.gpu->update({hyper.formula(), DType::kBFloat16, false, {task}});
  const Buffer out = bench.gpu->allocate(8);
  bench.gpu->sum_squares(DType::kBFloat16, {{weight.at(0), count, out.as<double>()}});
  std::vector<uint16_t> got(16);
  double sum;
  bench.gpu->download(got.data(), weight.at(2 * count - 32), 32);
  bench.gpu->download(&sum, out.at(0), 8);
  CHECK(got == ones && sum == 16, "the sum of squares is ", sum);
}

}  // namespace

void test_kernels() {
  Bench bench;
  for (const DType dtype : kDTypes) {
    check_sum(bench, dtype, bench.counts, 8);
    check_pack(bench, dtype, Compression::kNone, Compression::kNone);
    check_squares(bench, dtype, bench.counts);
    for (const int bits : {8, 4}) check_codec(bench, dtype, bits, bench.counts);
    if (dtype != DType::kFloat32) check_rounding(bench, dtype);
    for (int id = 0; id < rules::kFormulas; ++id) {
      check_update(bench, rules::FormulaId{id}, dtype, false, bench.counts, 9);
      if (dtype != DType::kFloat32)
        check_update(bench, rules::FormulaId{id}, dtype, true, bench.counts, 9);
    }
  }
  for (const Compression compression : {Compression::kBFloat16, Compression::kFloat16}) {
    check_pack(bench, DType::kFloat32, compression, Compression::kNone);
    check_pack(bench, DType::kFloat32, Compression::kNone, compression);
  }
  check_sum(bench, DType::kFloat32, many_counts(), 1);
  check_squares(bench, DType::kFloat32, many_counts());
  check_codec(bench, DType::kFloat32, 4, many_counts());
  check_update(bench, rules::FormulaId::kAdam, DType::kFloat32, false, many_counts(), 1);
  check_bytes(bench, many_counts());
  check_bytes(bench, bench.counts);
  check_count(bench);
  check_inf(bench);
  check_copies(bench);
  check_compare();
  if (!kSmall) check_past_two_billion(bench);

#if defined(FASTDP_SIMULATED) && defined(__SANITIZE_ADDRESS__)
  // Blocks of the real size, which are too many fibers for ThreadSanitizer.
  simulation::settings.threads_per_block = cuda::kMaxThreads;
  Bench wide;
  check_sum(wide, DType::kBFloat16, wide.counts, 8);
  check_squares(wide, DType::kFloat32, wide.counts);
  check_update(wide, rules::FormulaId::kAdam, DType::kBFloat16, true, wide.counts, 3);
  check_codec(wide, DType::kFloat32, 8, wide.counts);
  check_bytes(wide, wide.counts);
#endif
}

}  // namespace fastdp::test
