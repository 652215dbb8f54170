// Each call of the engine must wait for the caller's stream, and make that stream wait for it. To
// show a missing wait every time, each call is made once with either stream held up.
#include "cuda/simulation/simulation.h"
#include "cuda/tests.h"
#include "cuda/trainee.h"

namespace fastdp::test {
namespace {

constexpr std::chrono::milliseconds kDelay{150};

enum class Late { kCaller, kEngine };

class DelayedRank {
 public:
  DelayedRank(const Group& group, std::shared_ptr<const Plan> plan)
      : group_(group),
        device_(cuda::make_device(gpu_of(group.rank), group)),
        plan_(std::move(plan)),
        trainee_(plan_, device_, connect(Way::kNccl, device_, *plan_, group), group.rank),
        caller_(gpu_of(group.rank), false) {}

  void check_all() {
    Engine& engine = trainee_.engine;
    const Stream stream = caller_.handle();
    // Parameter 1 is not sharded, so its average is written back over this rank's gradient.
    const Buffer& gradient = trainee_.gradients[1];
    write(trainee_.gradients[0], 0x3c);
    check("backward", gradient, group_.rank == 0 ? 0x44 : 0, [&] { trainee_.backward(stream); });

    const Buffer whole = device_->allocate(trainee_.gradients[0].bytes);
    check("read_gradient", whole, 0x55, [&] { engine.read_gradient(0, whole.at(0), stream); });

    const Buffer squares = device_->allocate(group_.size * plan_->size() * sizeof(double));
    check("sum_squares", squares, 0x55, [&] { engine.sum_squares(squares.as<double>(), stream); });

    const Buffer buffers = device_->allocate(64);
    const BufferLayout layout;
    check("broadcast_buffers", buffers, 1 + group_.rank,
          [&] { engine.broadcast_buffers(buffers.at(0), buffers.bytes, layout, stream); });

    check("step", trainee_.weights[1], 0x3c, [&] { engine.step(trainee_.adam(), stream); });
    check_deferred_gather();
    check_local_update();
    check_room();
    check_several_streams();
    check_release();

    // After a barrier the host, or another rank, may read what the caller's stream has written.
    const auto barrier = [&] { engine.barrier(Operation::kSaveState, stream); };
    make_steady(barrier);
    hold_up(Late::kCaller);
    write(buffers, 7);
    barrier();
    CHECK(buffers.at(0)[0] == 7, "barrier did not wait for the caller's stream");
  }

  // For a plan in which each rank owns one whole parameter.
  void check_own_step() {
    Engine& engine = trainee_.engine;
    const Stream stream = caller_.handle();
    Step step = trainee_.adam();
    const int ours = plan_->placements[0].owner == group_.rank ? 0 : 1;
    const Buffer &own = trainee_.weights[ours], &other = trainee_.weights[1 - ours];
    engine.bind_weights({nullptr, nullptr});
    // The owner's stream writes its weight, and the other rank's reads it.
    int fill = 0;
    for (const bool leaves_gathering : {false, true}) {
      step.leaves_gathering = leaves_gathering;
      for (const Late late : {Late::kCaller, Late::kEngine}) {
        make_steady([&] {
          engine.open_step(step, stream);
          engine.gather_weights(step, stream);
          engine.wait_for_weights(1, stream);
        });
        engine.open_step(step, stream);
        hold_up(late);
        write(own, ++fill);
        engine.gather_weights(step, stream);
        engine.wait_for_weights(1, stream);
        CHECK(caller_.read(other) == std::string(other.bytes, fill), "gather_weights lacks a wait");
      }
    }
    // The comparison must be over before the owner changes its weight, or it would find a
    // difference.
    engine.bind_weights({trainee_.weights[0].at(0), trainee_.weights[1].at(0)});
    step.compares_all_weights = true;
    hold_up(Late::kEngine);
    engine.open_step(step, stream);
    write(own, ++fill);
    engine.gather_weights(step, stream);
    device_->finish();
    meet(group_);
  }

 private:
  using Call = std::function<void()>;

  void check_deferred_gather() {
    const Stream stream = caller_.handle();
    Step step = trainee_.adam();
    step.leaves_gathering = true;
    const auto start = [&] { trainee_.engine.step(step, stream); };
    const auto wait = [&] { trainee_.engine.wait_for_weights(plan_->buckets.size(), stream); };
    check("the replicated part of a step", trainee_.weights[1], 0x3c, start, wait);
    check("wait_for_weights", trainee_.weights[0], 0x3c, [&] { start(), wait(); });
    check("the state of a step that leaves gathering", trainee_.state(0), 0x3c, start, wait);
  }

  void check_local_update() {
    Step step = trainee_.adam();
    check("update_locally", trainee_.weights[1], 0x3c,
          [&] { update_locally(*device_, step.groups, {step.updates[1]}, caller_.handle()); });
  }

  // An allocator gives out memory that earlier work of its stream is still to write.
  void check_room() {
    Engine& engine = trainee_.engine;
    const Buffer& room = trainee_.gradients[1];
    write(room, 0x44);
    engine.set_room([&](int) {
      hold_up(Late::kCaller);
      write(room, 0x55);
      return room.at(0);
    });
    engine.begin_backward(Overlap::kReduce, {}, {});
    if (group_.rank == 0) engine.mark_ready(1, Gradient::kDense, room.at(0), caller_.handle());
    engine.finish_backward(caller_.handle());
    // In fp16, 0x4444 is twice 0x4044.
    CHECK(caller_.read(room).substr(0, 2) == "\x44\x40", "the mean did not wait for its room");
    meet(group_);
  }

  // One stream makes a gradient, another ends the pass, and a third makes the next gradient.
  void check_several_streams() {
    Engine& engine = trainee_.engine;
    const CallerStream producer(gpu_of(group_.rank), false), next(gpu_of(group_.rank), false);
    const Buffer &gradient = trainee_.gradients[1], second = device_->allocate(gradient.bytes);
    const auto backward = [&](const Buffer& buffer, Stream from, Stream to) {
      engine.begin_backward(Overlap::kNone, {}, {});
      for (int index = 0; index < plan_->size(); ++index) {
        const Buffer& own = index == 1 ? buffer : trainee_.gradients[index];
        engine.mark_ready(index, Gradient::kDense, own.at(0), from);
      }
      engine.finish_backward(to);
    };
    for (const Late late : {Late::kCaller, Late::kEngine}) {
      make_steady([&] { trainee_.backward(caller_.handle()); });
      write(gradient, group_.rank == 0 ? 0x44 : 0);
      caller_.wait();
      hold_up(late);
      backward(gradient, producer.handle(), caller_.handle());
      backward(second, next.handle(), next.handle());
      CHECK(producer.read(gradient).substr(0, 2) == "\x44\x40", "a stream did not wait for a mean");
      next.wait();
      device_->finish();
      meet(group_);
    }
  }

  void check_release() {
    Engine& engine = trainee_.engine;
    make_steady([&] { trainee_.backward(caller_.handle()); });
    const int first = engine.bucket_at(0).parameters[0];
    const Buffer& gradient = trainee_.gradients[first];
    write(gradient, 0x3c);
    hold_up(Late::kEngine);
    engine.begin_backward(Overlap::kReduce, {}, {});
    for (int index = plan_->size() - 1; engine.reduction()->released == 0; --index) {
      engine.mark_ready(index, Gradient::kDense, trainee_.gradients[index].at(0), caller_.handle());
    }
    caller_.poison(gradient);
    engine.finish_backward(caller_.handle());
    const Buffer mean = engine.gradient_piece(first).memory;
    CHECK(mean.bytes > 0 && caller_.read(mean) == std::string(mean.bytes, 0x3c),
          "a gradient was released before it had been packed");
    meet(group_);
  }

  // The first calls of a kind make the host wait, which would hide a wait that a stream lacks.
  void make_steady(const Call& call) {
    for (int i = 0; i < 4; ++i) call();
    device_->finish();
    caller_.wait();
    meet(group_);
  }

  // `complete` is what must follow `call` before it can be made again.
  void check(
      const char* name, const Buffer& buffer, int fill, const Call& call,
      const Call& complete = [] {}) {
    make_steady([&] { call(), complete(); });
    for (const Late late : {Late::kCaller, Late::kEngine}) {
      expect(name, late, buffer, fill, call, complete);
    }
  }

  // The caller's stream fills `buffer`, the call changes it, and the caller's stream reads it.
  void expect(const char* name, Late late, const Buffer& buffer, int fill, const Call& call,
              const Call& complete) {
    hold_up(late);
    write(buffer, fill);
    call();
    const std::string seen = caller_.read(buffer);
    complete();
    device_->finish();
    const bool is_source = name == std::string("broadcast_buffers") && group_.rank == 0;
    CHECK(seen == caller_.read(buffer), "the caller's stream did not wait for ", name);
    CHECK(is_source || seen != std::string(buffer.bytes, fill), name,
          " did not wait for the caller's stream");
    meet(group_);
  }

  void hold_up(Late late) {
    const cudaStream_t stream = late == Late::kCaller
                                    ? reinterpret_cast<cudaStream_t>(caller_.handle())
                                    : cuda::CudaDevice::from(device_)->queue().stream;
    simulation::enqueue(stream, [] { std::this_thread::sleep_for(kDelay); });
  }

  void write(const Buffer& buffer, int fill) {
    caller_.copy(buffer.at(0), std::string(buffer.bytes, fill).data(), buffer.bytes);
  }

  Group group_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<const Plan> plan_;
  Trainee trainee_;
  CallerStream caller_;
};

}  // namespace

void test_stream_waits() {
  run_ranks(2, Seconds{60},
            [](const Group& group) { DelayedRank(group, trainee_plan(group.size)).check_all(); });
  run_ranks(2, Seconds{60}, [](const Group& group) {
    const ParameterSpec owned{"owned", 300, DType::kFloat32, Role::kSharded, true, 0, 1};
    const std::vector<ParameterSpec> specs(group.size, owned);
    DelayedRank(group, std::make_shared<Plan>(specs, group.size, 1 << 20)).check_own_step();
  });
}

}  // namespace fastdp::test
