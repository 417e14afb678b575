# Enables CUDA as tools/build_backend/mixprec_toolchain.py chooses. Sets with_cuda and CMAKE_CUDA_ARCHITECTURES.

# From a CMake option, else from the environment.
function(read_setting result option variable)
  if("${${option}}" STREQUAL "")
    set(${result} "$ENV{${variable}}" PARENT_SCOPE)
  else()
    set(${result} "${${option}}" PARENT_SCOPE)
  endif()
endfunction()

if(DEFINED CACHE{CMAKE_CUDA_ARCHITECTURES})
  message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES is set, but each kernel has its own; set MIXPREC_CUDA_ARCH instead")
endif()
read_setting(mode MIXPREC_CUDA MIXPREC_CUDA)
read_setting(requested MIXPREC_CUDA_ARCH MIXPREC_CUDA_ARCH)
read_setting(named_nvcc CMAKE_CUDA_COMPILER CUDACXX)

set(nvcc "")
if(NOT mode STREQUAL "OFF")  # A cross build's Python may not run here.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/../tools/build_backend/mixprec_toolchain.py"
            "${mode}" "${requested}" "${named_nvcc}"
    RESULT_VARIABLE failed OUTPUT_VARIABLE choice ERROR_VARIABLE reason)
  if(failed)
    message(FATAL_ERROR "${reason}")
  endif()
  foreach(fact nvcc release architectures warning)
    string(JSON ${fact} GET "${choice}" ${fact})
  endforeach()
  if(warning)
    message(NOTICE "Warning: ${warning}")
  endif()
endif()

if(NOT nvcc)
  message(STATUS "Building mixprec for the CPU only")
  set(with_cuda OFF)
  return()
endif()
list(JOIN architectures ", sm_" listed)
message(STATUS "Building mixprec for the CPU and for sm_${listed}, with nvcc ${release} (${nvcc})")
set(with_cuda ON)
set(CMAKE_CUDA_ARCHITECTURES ${architectures})  # Each entry embeds PTX beside its SASS.

if(named_nvcc STREQUAL "")
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER AND "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")  # It looks in lib64, and its wheels have lib.
  string(APPEND CMAKE_CUDA_FLAGS " -L${CMAKE_MATCH_1}/lib")
  link_directories("${CMAKE_MATCH_1}/lib")
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xcompiler=-Werror=switch>")

# CMake keeps the first compiler that a build folder had.
if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^${release}\\.")
  message(FATAL_ERROR "${CMAKE_BINARY_DIR} was built with nvcc ${CMAKE_CUDA_COMPILER_VERSION}; delete it to use ${release}")
endif()
