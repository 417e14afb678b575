# Settles whether to build CUDA, with which nvcc and for which GPUs. Sets with_cuda and CMAKE_CUDA_ARCHITECTURES.

# From a CMake option, else from the environment.
function(read_setting name default)
  foreach(value "${${name}}" "$ENV{${name}}" "${default}")
    if(NOT value STREQUAL "")
      string(TOUPPER "${value}" value)
      set(${name} "${value}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

function(is_recent result nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "release ([0-9.]+)" release "${banner}")
  if(NOT CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.1)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

read_setting(MIXPREC_CUDA AUTO)
if(NOT MIXPREC_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "MIXPREC_CUDA is '${MIXPREC_CUDA}'; set it to AUTO, ON or OFF")
endif()
if(DEFINED CACHE{CMAKE_CUDA_ARCHITECTURES})
  message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES is set, but each kernel has its own; set MIXPREC_CUDA_ARCH instead")
endif()
read_setting(MIXPREC_CUDA_ARCH "80,89,90")
string(REGEX REPLACE "SM_|[.A]" "" architectures "${MIXPREC_CUDA_ARCH}")
if(NOT architectures MATCHES "^(80|89|90)([,; ]+(80|89|90))*$")
  message(FATAL_ERROR "MIXPREC_CUDA_ARCH is '${MIXPREC_CUDA_ARCH}'; set it to 80 for Ampere, 90 for Hopper, 89 for Ada "
                      "and Blackwell, or several with commas between")
endif()

set(with_cuda OFF)
if(MIXPREC_CUDA STREQUAL "OFF")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  # The wheel that backend/mixprec_backend.py asks for where these places have none.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution; print(distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda ${wheel}
               PATH_SUFFIXES bin VALIDATOR is_recent NO_CACHE)
  if(NOT nvcc AND MIXPREC_CUDA STREQUAL "ON")
    message(FATAL_ERROR "MIXPREC_CUDA is ON but no nvcc of 12.1 or later was found; put it on PATH or set CUDA_HOME")
  elseif(NOT nvcc)
    message(WARNING "No nvcc of 12.1 or later was found, so this build of mixprec runs on the CPU only")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER AND "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")  # It looks in lib64, and its wheels have lib.
  string(APPEND CMAKE_CUDA_FLAGS " -L${CMAKE_MATCH_1}/lib")
  link_directories("${CMAKE_MATCH_1}/lib")
endif()

# Each entry embeds PTX beside its SASS. Later GPUs compile sm_89's.
string(REPLACE 90 90a architectures "${architectures}")
string(REGEX MATCHALL "[0-9a]+" CMAKE_CUDA_ARCHITECTURES "${architectures}")
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
set(with_cuda ON)
