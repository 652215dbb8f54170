#include "core/plan.h"

#include "bindings/bindings.h"

namespace fastdp::bindings {

void bind_plan(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("FLOAT32", DType::kFloat32)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16)
      .value("BYTE", DType::kByte);

  py::enum_<Compression>(module, "Compression")
      .value("NONE", Compression::kNone)
      .value("BFLOAT16", Compression::kBFloat16)
      .value("FLOAT16", Compression::kFloat16);

  py::enum_<Role>(module, "Role")
      .value("LOCAL", Role::kLocal)
      .value("WATCHED", Role::kWatched)
      .value("REPLICATED", Role::kReplicated)
      .value("SHARDED", Role::kSharded);

  py::class_<ParameterSpec>(module, "ParameterSpec")
      .def(py::init<std::string, int64_t, DType, Role, bool, int, double>(), "name"_a, "count"_a,
           "dtype"_a, "role"_a, "compared"_a = true, "optimizer"_a = -1, "cost"_a = 0.0);

  py::class_<Piece>(module, "Piece")
      .def_readonly("owner", &Piece::owner)
      .def_readonly("in_parameter", &Piece::in_parameter)
      .def_readonly("in_shard", &Piece::in_shard)
      .def_readonly("count", &Piece::count);

  py::class_<Placement>(module, "Placement")
      .def_readonly("bucket", &Placement::bucket)
      .def_readonly("offset", &Placement::offset)
      .def_readonly("owner", &Placement::owner)
      .def_readonly("pieces", &Placement::pieces);

  py::class_<Bucket>(module, "Bucket")
      .def_readonly("dtype", &Bucket::dtype)
      .def_readonly("sharded", &Bucket::sharded)
      .def_readonly("bits", &Bucket::bits)
      .def_readonly("parameters", &Bucket::parameters)
      .def_readonly("count", &Bucket::count)
      .def_readonly("shard_count", &Bucket::shard_count)
      .def_readonly("gradient_offset", &Bucket::gradient_offset);

  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init<std::vector<ParameterSpec>, int, int64_t, Compression, int>(), "specs"_a,
           "ranks"_a, "bucket_cap_bytes"_a, "compression"_a = Compression::kNone, "bits"_a = 0)
      .def_readwrite("ranks_per_machine", &Plan::ranks_per_machine)
      .def_readonly("placements", &Plan::placements)
      .def_readonly("buckets", &Plan::buckets)
      .def_readonly("arena_bytes", &Plan::arena_bytes)
      .def_readonly("shard_bytes", &Plan::shard_bytes);
}

}  // namespace fastdp::bindings
