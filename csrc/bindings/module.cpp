#include "bindings/bindings.h"

namespace fastdp::bindings {
namespace {

void raise(const char* class_name, const std::exception& error) {
  py::set_error(py::module_::import("fastdp.errors").attr(class_name), error.what());
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    raise("InputError", error);
  } catch (const UnavailableError& error) {
    raise("UnavailableError", error);
  } catch (const TrainingError& error) {
    raise("TrainingError", error);
  } catch (const DeadlineError& error) {
    raise("DeadlineError", error);
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.doc() = "fastdp's engine. Private: it changes without notice.";
  py::register_local_exception_translator(translate);
  bind_buffer(module);
  bind_plan(module);
  bind_transports(module);
  bind_engine(module);
  bind_parameter_table(module);
  bind_sharded_table(module);
  bind_update_list(module);
  bind_sharded_update_list(module);
  bind_changes(module);
}

}  // namespace fastdp::bindings
