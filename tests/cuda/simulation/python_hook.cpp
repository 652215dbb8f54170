// Puts python/sitecustomize.py in the way of every Python that starts under tests/cuda/simulate.
// Setting PYTHONPATH there would not do, since a parent may give its children another.
#include <dlfcn.h>

#include <cstdlib>
#include <string>

namespace {

[[gnu::constructor]] void extend_python_path() {
  if (!dlsym(RTLD_DEFAULT, "Py_Initialize")) return;
  const char* variable = getenv("PYTHONPATH");
  const std::string path = variable ? variable : "", ours = FASTDP_SIMULATION_PYTHON;
  if (path.rfind(ours, 0) == 0) return;
  setenv("PYTHONPATH", (path.empty() ? ours : ours + ":" + path).c_str(), 1);
}

}  // namespace
