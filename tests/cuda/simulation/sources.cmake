# What it takes to run csrc/cuda on a CPU. Sets simulation_sources and shimmed_kernels, and defines
# simulation_options.
include_guard()

file(GLOB simulation_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
list(FILTER simulation_sources EXCLUDE REGEX "python_hook.cpp$")

# A file has one language, so each kernel file gets a C++ twin that includes it.
set(shimmed_kernels)
foreach(source IN LISTS cuda_kernel_sources)
  cmake_path(GET source STEM name)
  file(CONFIGURE OUTPUT shimmed/${name}.cpp
    CONTENT "#include \"cuda/simulation/shim.h\"\n#include \"cuda/${name}.cu\"\n")
  list(APPEND shimmed_kernels ${CMAKE_CURRENT_BINARY_DIR}/shimmed/${name}.cpp)
endforeach()

add_library(simulation_options INTERFACE)
target_include_directories(simulation_options INTERFACE tests)
target_include_directories(simulation_options SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(simulation_options INTERFACE FASTDP_SIMULATED ${cuda_definitions})
target_compile_options(simulation_options INTERFACE -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_libraries(simulation_options INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
