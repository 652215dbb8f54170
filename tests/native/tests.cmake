foreach(sanitizer thread address)
  fastdp_add_engine(fastdp_engine_${sanitizer})
  target_compile_options(fastdp_engine_${sanitizer} PUBLIC -fsanitize=${sanitizer} -O1 -g1)
  target_link_options(fastdp_engine_${sanitizer} PUBLIC -fsanitize=${sanitizer})
  target_include_directories(fastdp_engine_${sanitizer} PUBLIC tests)
endforeach()
# Checks that are calls compile in half the time of inlined ones.
target_compile_options(fastdp_engine_address PUBLIC
  $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)

function(fastdp_add_native_test name engine)
  add_executable(${name} tests/native/${name}.cpp)
  target_include_directories(${name} PRIVATE tests)
  target_link_libraries(${name} PRIVATE ${engine})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

fastdp_add_native_test(test_cpu_only_build fastdp_engine)
target_sources(test_cpu_only_build PRIVATE csrc/cuda/absent.cpp)
fastdp_add_native_test(test_agreement fastdp_engine_address)
fastdp_add_native_test(test_codec fastdp_engine_thread)
fastdp_add_native_test(test_kernels fastdp_engine_address)
fastdp_add_native_test(test_large_offsets fastdp_engine)
fastdp_add_native_test(test_many_ranks fastdp_engine_address)
fastdp_add_native_test(test_peer_protocol fastdp_engine_thread)
fastdp_add_native_test(test_processes fastdp_engine)
fastdp_add_native_test(test_scenarios fastdp_engine_thread)
fastdp_add_native_test(test_transports fastdp_engine_address)
fastdp_add_native_test(test_update fastdp_engine)

# The protocol test must be able to fail: without one of the waits, it sees a race or a wrong value.
set(counters reported staged published)
foreach(counter IN LISTS counters)
  list(FIND counters ${counter} number)
  add_test(NAME test_peer_protocol_without_${counter} COMMAND test_peer_protocol ${number})
  set_tests_properties(test_peer_protocol_without_${counter} PROPERTIES TIMEOUT 300
    ENVIRONMENT TSAN_OPTIONS=halt_on_error=1 PASS_REGULAR_EXPRESSION "data race|failed: ")
endforeach()
