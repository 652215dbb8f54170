cmake_minimum_required(VERSION 3.24)
project(fastdp LANGUAGES CXX)

set(FASTDP_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
option(FASTDP_PYTHON "Build the Python extension" ON)
option(FASTDP_TESTS "Build the native tests" OFF)
option(FASTDP_SIMULATED "Build the extension for tests/cuda/simulate, and not for a GPU" OFF)
option(FASTDP_BENCHMARKS "Build the programs in benchmarks/native" ON)
option(FASTDP_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FASTDP_WERROR})
include_directories(csrc)
# Without fused multiply-add, every instruction set gives the same bits.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno>")

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

file(GLOB core_sources CONFIGURE_DEPENDS csrc/core/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(csrc/cpu/kernels_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(csrc/cpu/kernels_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vl;-mavx512dq")
else()
  list(FILTER cpu_sources EXCLUDE REGEX "kernels_avx")
endif()

# The core and the CPU back end. A function, because each sanitizer needs a copy of its own.
function(fastdp_add_engine name)
  add_library(${name} STATIC ${core_sources} ${cpu_sources})
  target_link_libraries(${name} PUBLIC Threads::Threads)
endfunction()

fastdp_add_engine(fastdp_engine)
if(OpenMP_CXX_FOUND)
  target_link_libraries(fastdp_engine PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: each CPU rank will update on one thread")
endif()

include(csrc/cuda/cuda.cmake)  # defines fastdp_cuda
set(cuda_back_end fastdp_cuda)
if(FASTDP_SIMULATED)
  include(tests/cuda/simulation/preloaded.cmake)
  set(cuda_back_end fastdp_cuda_simulated)
endif()

if(FASTDP_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  pybind11_add_module(_C NO_EXTRAS ${binding_sources})
  target_link_libraries(_C PRIVATE ${cuda_back_end} fastdp_engine)
  # Most of a file's time goes to pybind11's own code, which a batch compiles once.
  set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 4)
  target_compile_options(_C PRIVATE $<$<BOOL:${FASTDP_SIMULATED}>:-O1>)
  # Our static CUDA runtime must not stand in for torch's, nor torch's for ours.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(FASTDP_TESTS)
  enable_testing()
  include(tests/native/tests.cmake)
  include(tests/cuda/tests.cmake)
endif()
if(FASTDP_BENCHMARKS)
  include(benchmarks/native/benchmarks.cmake)
endif()
