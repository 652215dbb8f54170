# For tests/cuda/simulate: the stand-ins as a library to preload, and csrc/cuda built against it.
include(${CMAKE_CURRENT_LIST_DIR}/sources.cmake)

# Under the driver's name, libcuda.so.1, which torch opens to ask which GPUs have been started.
add_library(simulation SHARED ${simulation_sources} ${CMAKE_CURRENT_LIST_DIR}/python_hook.cpp)
set_target_properties(simulation PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  CXX_VISIBILITY_PRESET default)
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/python_hook.cpp PROPERTIES
  COMPILE_DEFINITIONS "FASTDP_SIMULATION_PYTHON=\"${CMAKE_CURRENT_LIST_DIR}/python\"")
target_link_libraries(simulation PRIVATE simulation_options)

add_library(fastdp_cuda_simulated STATIC ${shimmed_kernels} ${cuda_host_sources})
target_link_libraries(fastdp_cuda_simulated PRIVATE simulation simulation_options fastdp_engine)
# check_order reads every word of a kernel's arguments, so their padding must hold no old address.
set_source_files_properties(${shimmed_kernels} PROPERTIES
  COMPILE_OPTIONS -ftrivial-auto-var-init=zero)

# These build in half the time, and speed means nothing here.
target_compile_options(simulation PRIVATE -O1)
target_compile_options(fastdp_cuda_simulated PRIVATE -O1)
