# Defines fastdp_cuda: the CUDA back end, or absent.cpp in its place. Sets FASTDP_HAS_CUDA.

# Sets `result` to CMake's architecture list: TORCH_CUDA_ARCH_LIST, or else all from sm_75 on.
function(fastdp_cuda_architectures result)
  string(REGEX MATCHALL "[^ ;,]+" wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
  set(architectures)
  foreach(entry IN LISTS wanted)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR
        "TORCH_CUDA_ARCH_LIST holds '${entry}'. Use compute capabilities, as in '8.0;9.0+PTX'.")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    if("${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_LESS 7.5)
      message(WARNING "fastdp needs compute capability 7.5 or more: skipping ${entry}")
      continue()
    endif()
    list(APPEND architectures ${number}-real)
    if(CMAKE_MATCH_3)
      list(APPEND architectures ${number}-virtual)
    endif()
  endforeach()

  if(NOT architectures)
    # Machine code also runs on the later minor versions of its generation, so one of each will do.
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code
      OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "[0-9]+" known "${known}")
    list(SORT known COMPARE NATURAL)
    foreach(number IN LISTS known)
      if(number EQUAL 75 OR (number GREATER 75 AND number MATCHES "0$"))
        list(APPEND architectures ${number}-real)
        set(newest ${number})
      endif()
    endforeach()
    list(APPEND architectures ${newest}-virtual)
  endif()
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

set(FASTDP_HAS_CUDA OFF)
if(FASTDP_CUDA)  # ON or AUTO
  if(DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER $ENV{CUDACXX})
  elseif(NOT CMAKE_CUDA_COMPILER)
    find_program(CMAKE_CUDA_COMPILER nvcc
      HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  endif()

  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
    string(REGEX MATCH "release ([0-9.]+)" nvcc_banner "${nvcc_banner}")
    # Kernel arguments of more than 4 KB came with 12.1.
    if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.1)
      set(FASTDP_HAS_CUDA ON)
    else()
      set(obstacle "${CMAKE_CUDA_COMPILER} is not the nvcc of CUDA 12.1 or later")
    endif()
  else()
    set(obstacle "nvcc was not found")
  endif()

  if(obstacle AND FASTDP_CUDA STREQUAL "AUTO")
    message(STATUS "Building fastdp without CUDA: ${obstacle}")
  elseif(obstacle)
    message(FATAL_ERROR "CUDA was asked for, but ${obstacle}. Put a CUDA toolkit's nvcc on PATH "
      "or set CUDA_HOME; or set FASTDP_CUDA=0 to build for CPUs only.")
  endif()
endif()

if(NOT FASTDP_HAS_CUDA)
  add_library(fastdp_cuda STATIC csrc/cuda/absent.cpp)
  target_link_libraries(fastdp_cuda PUBLIC fastdp_engine)
  return()
endif()

fastdp_cuda_architectures(CMAKE_CUDA_ARCHITECTURES)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS csrc/cuda/*.cpp)
list(FILTER cuda_host_sources EXCLUDE REGEX "absent.cpp$")

list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "(.+)-real" "sm_\\1" OUTPUT_VARIABLE targets)
list(TRANSFORM targets REPLACE "(.+)-virtual" "compute_\\1")
list(JOIN targets " " targets)
message(STATUS "Building fastdp with CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${targets}")
set(cuda_definitions "FASTDP_CUDA_ARCHITECTURES=\"${targets}\"")

add_library(fastdp_cuda STATIC ${cuda_kernel_sources} ${cuda_host_sources})
target_include_directories(fastdp_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(fastdp_cuda PRIVATE ${cuda_definitions})
target_link_libraries(fastdp_cuda PUBLIC fastdp_engine ${CMAKE_DL_LIBS})
# Without fused multiply-add the kernels give the CPU's bits. They wait for memory, so it is free.
target_compile_options(fastdp_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0;-Xcompiler=-Wall,-Wextra>")
