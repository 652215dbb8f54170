foreach(program bench_codec bench_step bench_update)
  add_executable(${program} benchmarks/native/${program}.cpp)
  target_link_libraries(${program} PRIVATE fastdp_cuda fastdp_engine)
endforeach()
if(FASTDP_HAS_CUDA)
  target_compile_definitions(bench_update PRIVATE FASTDP_HAS_CUDA)
endif()

if(FASTDP_TESTS)  # that they run and agree with themselves; not how fast
  add_test(NAME bench_codec COMMAND bench_codec --elements 10000 --rounds 1)
  add_test(NAME bench_step COMMAND bench_step --ranks 3 --max-kib 1024 --rounds 1)
  add_test(NAME bench_update COMMAND bench_update --elements 100000 --rounds 1)
  set_tests_properties(bench_codec bench_step bench_update PROPERTIES TIMEOUT 300)
endif()
