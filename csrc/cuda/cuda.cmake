add_library(fastdp_cuda STATIC csrc/cuda/absent.cpp)
target_link_libraries(fastdp_cuda PUBLIC fastdp_engine)
