# The CUDA tests. One set of sources makes three programs: two in which csrc/cuda runs on stand-ins
# under a sanitizer, and one for a real GPU.

if(NOT FASTDP_HAS_CUDA)
  add_test(NAME cuda COMMAND ${CMAKE_COMMAND} -E echo "skipped: no CUDA toolkit was found")
  set_tests_properties(cuda PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

set(cuda_test_sources tests/cuda/main.cpp tests/cuda/test_kernels.cpp tests/cuda/test_training.cpp)
set(cuda_test_parts kernels training stream_order)

# Built on request, which benchmarks/gpu_check.sh makes: it is of no use without a GPU.
add_executable(cuda_on_gpu EXCLUDE_FROM_ALL ${cuda_test_sources})
target_include_directories(cuda_on_gpu PRIVATE tests)
target_link_libraries(cuda_on_gpu PRIVATE fastdp_cuda)

include(tests/cuda/simulation/sources.cmake)
set_source_files_properties(tests/cuda/simulation/blocks.cpp PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=thread)
set_source_files_properties(${simulation_sources} ${shimmed_kernels} PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

foreach(sanitizer thread address)
  set(program cuda_simulated_${sanitizer})
  add_executable(${program} ${simulation_sources} ${shimmed_kernels} ${cuda_host_sources}
    ${cuda_test_sources} tests/cuda/test_failures.cpp tests/cuda/test_stream_waits.cpp)
  target_link_libraries(${program} PRIVATE simulation_options fastdp_engine_${sanitizer})
  target_compile_options(${program} PRIVATE -Og)
  # Exported, because NCCL's functions are looked up by name.
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON UNITY_BUILD ON
    UNITY_BUILD_BATCH_SIZE 16)
  foreach(part ${cuda_test_parts} failures lifetimes stream_waits)
    add_test(NAME ${program}_${part} COMMAND ${program} ${part})
    set_tests_properties(${program}_${part} PROPERTIES TIMEOUT 300
      ENVIRONMENT TSAN_OPTIONS=halt_on_error=1)
  endforeach()
endforeach()

# NCCL's other mode, in which a call reaches its stream later.
foreach(part training failures)
  add_test(NAME cuda_simulated_nonblocking_${part} COMMAND cuda_simulated_address ${part})
  set_tests_properties(cuda_simulated_nonblocking_${part} PROPERTIES TIMEOUT 300
    ENVIRONMENT FASTDP_NCCL_NONBLOCKING=1)
endforeach()

target_compile_definitions(cuda_simulated_thread PRIVATE FASTDP_THREAD_SANITIZER)
# A GPU faults on a vector access that is not aligned.
target_compile_options(cuda_simulated_address PRIVATE -fsanitize=alignment -fno-sanitize-recover=all)
target_link_options(cuda_simulated_address PRIVATE -fsanitize=alignment)
