cmake_minimum_required(VERSION 3.26)  # 3.25.1 has no C++20 for CUDA.
project(mixprec LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
# No contraction: a fused multiply-add would change bits from one CPU to the next.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Werror=switch;-Wno-ignored-attributes>")

# A call must fit a thread's stack of 128 KB. Unoptimised and instrumented builds have larger frames.
set(small_frames -Werror=frame-larger-than=32768)
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  set(small_frames -Wframe-larger-than=32768 -Werror=frame-larger-than)
endif()
set(small_frames "$<$<CONFIG:Release>:${small_frames}>")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/cuda.cmake)

find_package(Threads REQUIRED)
find_package(pybind11 CONFIG REQUIRED)

# A new file in one of these folders joins the build by itself.
file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
file(GLOB_RECURSE operator_sources CONFIGURE_DEPENDS csrc/ops/*.cpp csrc/numerics/*.cpp)
file(GLOB cpu_runtime_sources CONFIGURE_DEPENDS csrc/cpu/runtime/*.cpp)
file(GLOB_RECURSE cpu_kernel_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
list(REMOVE_ITEM cpu_kernel_sources ${cpu_runtime_sources})
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/cuda/*.cpp)
list(FILTER cuda_sources EXCLUDE REGEX "/(gemm/sm[0-9]+/kernel|conv/tma).cu$")
list(FILTER binding_sources EXCLUDE REGEX "/(cuda|plans|tuning).cpp$")

add_library(operators OBJECT ${operator_sources} ${cpu_runtime_sources})
target_compile_options(operators PRIVATE ${small_frames})

pybind11_add_module(_native NO_EXTRAS ${binding_sources})
# Compiled as one file, because pybind11's templates take most of each file's time.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(_native PRIVATE -O2 ${small_frames})
target_link_libraries(_native PRIVATE operators Threads::Threads)
install(TARGETS _native DESTINATION mixprec)
# scikit-build-core's wheel.packages cannot give a folder another name.
install(DIRECTORY bench/ DESTINATION mixprec/_bench FILES_MATCHING PATTERN *.py REGEX "/(results|__pycache__)$" EXCLUDE)
list(JOIN CMAKE_CUDA_ARCHITECTURES ", sm_" architectures)
target_compile_definitions(_native PRIVATE
  "MIXPREC_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\""
  "MIXPREC_NVCC=\"${CMAKE_CUDA_COMPILER_VERSION}\"" "MIXPREC_ARCHITECTURES=\"sm_${architectures}\"")

# The CPU kernels for one instruction set. csrc/cpu/runtime/isa_dispatch.cpp tests for the same features.
function(add_cpu_isa name)
  add_library(cpu_${name} OBJECT ${cpu_kernel_sources})
  target_compile_definitions(cpu_${name} PRIVATE MIXPREC_ISA=${name})
  target_compile_options(cpu_${name} PRIVATE ${ARGN} ${small_frames})
  target_precompile_headers(cpu_${name} PRIVATE csrc/cpu/simd/simd.hpp)
  target_link_libraries(_native PRIVATE cpu_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_cpu_isa(sse2)
  add_cpu_isa(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 headers.
  add_cpu_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_cpu_isa(neon)
else()
  message(FATAL_ERROR "mixprec builds for x86-64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

if(with_cuda)
  add_library(cuda_common OBJECT ${cuda_sources})
  target_sources(_native PRIVATE csrc/bindings/cuda.cpp csrc/bindings/plans.cpp csrc/bindings/tuning.cpp)
  target_compile_definitions(operators PUBLIC MIXPREC_WITH_CUDA)
  target_link_libraries(_native PRIVATE cuda_common)

  # Each family of GEMM kernels is compiled in shards, so that a build can use many cores.
  set(shards 4)
  target_compile_definitions(cuda_common PRIVATE MIXPREC_SHARDS=${shards})
  function(add_gemm_family name pattern)
    set(architectures ${CMAKE_CUDA_ARCHITECTURES})
    list(FILTER architectures INCLUDE REGEX ${pattern})
    if(NOT architectures)
      return()
    endif()
    set(gemm_families "${gemm_families},${name}" PARENT_SCOPE)
    math(EXPR last "${shards} - 1")
    foreach(shard RANGE ${last})
      add_library(${name}_${shard} OBJECT csrc/cuda/gemm/${name}/kernel.cu)
      set_target_properties(${name}_${shard} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
      target_compile_definitions(${name}_${shard} PRIVATE MIXPREC_SHARD=${shard} MIXPREC_SHARDS=${shards})
      target_link_libraries(_native PRIVATE ${name}_${shard})
    endforeach()
  endfunction()
  add_gemm_family(sm80 "^(8|100|120)")
  add_gemm_family(sm90 ^9)
  if(TARGET sm90_0)
    target_sources(sm90_0 PRIVATE csrc/cuda/conv/tma.cu)
    set_property(SOURCE csrc/cuda/conv/tma_rules.cpp PROPERTY COMPILE_DEFINITIONS MIXPREC_WITH_HOPPER)
  endif()
  set_property(SOURCE csrc/cuda/gemm/matmul.cpp PROPERTY COMPILE_DEFINITIONS "MIXPREC_GEMM_FAMILIES=\"${gemm_families}\"")

  # cudart is static unless CMAKE_CUDA_RUNTIME_LIBRARY says Shared, and is then found where it was linked.
  if(CMAKE_CUDA_RUNTIME_LIBRARY MATCHES "^(Shared|SHARED|shared)$")
    set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endif()
